"""Floating-point arithmetic, exact and approximate."""

import itertools
import operator
from collections.abc import Callable

import numpy as np

from samebits.base.errors import NotReproduced
from samebits.formats.arrays import Array, differing, words_of
from samebits.formats.casting import round_to
from samebits.formats.format import FP32, FP64, Format, Rounding, format_of
from samebits.gemm.products import mma
from samebits.ptx.instructions.integers import COMPARISONS, write_comparison
from samebits.ptx.instructions.table import execute, handles
from samebits.ptx.parsing import Instruction, Operand
from samebits.ptx.threads import Threads, format_named
from samebits.scalar import approximate, functions
from samebits.scalar.formulas import Real, evaluate, fma, sqrt
from samebits.units.arithmetic import Edges, FusedSum
from samebits.units.unit import Unit

TYPE = r"(?P<type>f32|f64|b?f16(?:x2)?)"
FTZ = r"(?P<ftz>\.ftz)?"
ROUNDINGS: dict[str | None, Rounding] = {None: "nearest_even", "rn": "nearest_even", "rz": "toward_zero"}
ROUNDINGS |= {"rm": "down", "rp": "up"}
_FP64_FMA = Unit(FP64, FP64, FP64, 1, FusedSum(1), Edges(0xFFC00000, negative_zero=True))


def _reciprocal(x: Real) -> Real:
    return 1 / x


_IN_FP32: dict[str, Callable[..., Real]] = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "fma": fma}
_IN_FP32 |= {"div": operator.truediv, "rcp": _reciprocal, "sqrt": sqrt}
_IN_FP64: dict[str, Callable[..., Array]] = {"add": np.add, "sub": np.subtract, "mul": np.multiply}
_IN_FP64 |= {"div": np.divide, "rcp": np.reciprocal, "sqrt": np.sqrt}


def _format(x: Array) -> Format:
    format = format_of(x.dtype)
    assert format
    return format


def flushed(x: Array, ftz: object = True) -> Array:
    """If `ftz` is set, make each subnormal a zero of its sign."""
    if not ftz:
        return x
    format, words = _format(x), words_of(x)
    is_tiny = words & format.sign_bit - 1 < 1 << format.fraction_bits
    return np.asarray(np.where(is_tiny, words & format.sign_bit, words).view(x.dtype))


def rounded(x: Array, format: Format, rounding: Rounding = "nearest_even", saturate: bool = False) -> Array:
    """Round to a format. Below float64, a GPU gives one NaN, which has all the bits but the sign."""
    result = round_to(x, format, rounding, saturate)
    if format != FP64:
        words_of(result)[np.isnan(x)] = format.sign_bit - 1
    return result


def saturated(x: Array) -> Array:
    """Clamp to the range from 0 to 1. NaN gives 0."""
    wide = round_to(x, FP64)
    return round_to(np.where(wide > 0, np.minimum(wide, 1), 0.0), _format(x))


def _sum_to_odd(x: Array, y: Array, rounding: Rounding) -> Array:
    """Add in float64, and set the last bit of a sum that is not exact, so that it can be rounded again."""
    total = -(-x - y) if rounding == "down" else x + y  # which gives an exact zero its sign
    of_y = total - x
    error = (x - (total - of_y)) + (y - of_y)
    is_even = np.isfinite(total) & (error != 0) & (words_of(total) & 1 == 0)
    return np.asarray(np.where(is_even, np.nextafter(total, np.copysign(np.inf, error)), total))


def _check_one_nan(name: str, operands: list[Array]) -> None:
    """float64 passes on one operand's NaN, and the assembler is free to exchange those of a sum or a product."""
    for x, y in itertools.combinations(operands if name != "div" else (), 2):
        if (np.isnan(x) & np.isnan(y) & differing(x, y)).any():
            raise NotReproduced("which of two different NaNs comes out is not known")


def computed(name: str, operands: list[Array], rounding: Rounding = "nearest_even") -> Array:
    """Return the correctly rounded result of one of IEEE 754's operations."""
    format, is_nearest = _format(operands[0]), rounding == "nearest_even"
    if is_nearest and format == FP32:
        return evaluate(_IN_FP32[name], *operands)
    if is_nearest and format == FP64:
        _check_one_nan(name, operands)
        if name == "fma":
            return np.asarray(mma(*(x.reshape(-1, 1, 1) for x in operands), unit=_FP64_FMA, threads=1).reshape(-1))
        return _IN_FP64[name](*operands)
    if format == FP64 or name not in ("add", "sub", "mul", "fma"):
        raise NotReproduced("this rounding is not modelled for it")
    x, y, *z = (round_to(each, FP64) for each in operands)
    if name == "mul":
        return rounded(x * y, format, rounding)
    first, second = (x * y, z[0]) if z else (x, -y if name == "sub" else y)
    return rounded(_sum_to_odd(first, second, rounding), format, rounding)


def _check_not_rounded_up_to_normal(name: str, operands: list[Array], result: Array) -> None:
    """An H100 flushes some results that would round up to the smallest normal number, and perhaps not all."""
    format = _format(result)
    at_edge = words_of(result) & format.sign_bit - 1 == 1 << format.fraction_bits
    x, y, *z, edge = (round_to(each[at_edge], FP64) for each in np.broadcast_arrays(*operands, result))
    exact = x / y if name == "div" else _sum_to_odd(x * y, z[0], "nearest_even") if z else x * y
    if (abs(exact) < abs(edge)).any():
        raise NotReproduced("whether a result just below the smallest normal number is flushed is not known")


@handles(rf"(?P<name>add|sub|mul|fma|div|rcp|sqrt)(?:\.(?P<mode>r[nzmp]))?{FTZ}(?P<sat>\.sat)?\.{TYPE}")
def _arithmetic(
    t: Threads, d: Operand, *operands: Operand, name: str, mode: str, ftz: str, sat: str, type: str
) -> None:
    values = [flushed(t.read(each, type), ftz) for each in operands]
    result = flushed(computed(name, values, ROUNDINGS[mode]), ftz)
    if ftz and name in ("mul", "fma", "div"):
        _check_not_rounded_up_to_normal(name, values, result)
    t.write(d, saturated(result) if sat else result)


@handles(rf"(?P<name>neg|abs){FTZ}\.{TYPE}")
def _signed(t: Threads, d: Operand, a: Operand, *, name: str, ftz: str, type: str) -> None:
    x, format = flushed(t.read(a, type), ftz), format_named(type)
    words = words_of(x) ^ format.sign_bit if name == "neg" else words_of(x) & format.sign_bit - 1
    t.write(d, rounded(words.view(x.dtype), format))


@handles(r"copysign\.f(?P<bits>32|64)")
def _copy_sign(t: Threads, d: Operand, sign: Operand, size: Operand, *, bits: str) -> None:
    mask = (1 << int(bits) - 1) - 1
    t.write(d, t.read(sign, f"b{bits}") & mask + 1 | t.read(size, f"b{bits}") & mask)


@handles(rf"(?P<name>min|max){FTZ}(?P<nan>\.NaN)?(?P<xorsign>\.xorsign\.abs)?\.{TYPE}")
def _extreme(
    t: Threads, d: Operand, a: Operand, b: Operand, *, name: str, ftz: str, nan: str, xorsign: str, type: str
) -> None:
    """+0 is larger than -0. A NaN loses to a number, unless the instruction says `.NaN`."""
    x, y = (round_to(flushed(t.read(each, type), ftz), FP64) for each in (a, b))
    sign = np.copysign(1, x) * np.copysign(1, y) if xorsign else 1
    x, y = (abs(x), abs(y)) if xorsign else (x, y)
    is_less = (x < y) | (x == y) & np.signbit(x)
    takes_x = np.where(np.isnan(x), bool(nan), np.where(np.isnan(y), not nan, is_less == (name == "min")))
    t.write(d, rounded(np.where(takes_x, x, y) * sign, format_named(type)))


def _holds(test: str, x: Array, y: Array) -> Array:
    x, y = (each if each.itemsize > 2 else round_to(each, FP32) for each in (x, y))
    is_unordered = np.isnan(x) | np.isnan(y)
    if test in ("nan", "num"):
        return np.asarray(is_unordered == (test == "nan"))
    return np.asarray(np.where(is_unordered, test.endswith("u"), COMPARISONS[test[:2]](x, y)))


_TEST = r"(?P<test>(?:eq|ne|lt|le|gt|ge)u?|nan|num)"


@handles(rf"setp\.{_TEST}(?:\.(?P<join>and|or|xor))?{FTZ}\.{TYPE}")
def _compare(
    t: Threads, d: Operand, a: Operand, b: Operand, c: Operand = 0, *, test: str, join: str, ftz: str, type: str
) -> None:
    write_comparison(t, d, _holds(test, flushed(t.read(a, type), ftz), flushed(t.read(b, type), ftz)), join, c)


@handles(r"testp\.(?P<test>finite|infinite|number|notanumber)\.(?P<type>f32|f64)")
def _classify(t: Threads, d: Operand, a: Operand, *, test: str, type: str) -> None:
    x = t.read(a, type)
    t.write(d, {"finite": np.isfinite(x), "infinite": np.isinf(x), "number": x == x, "notanumber": x != x}[test])


_APPROXIMATE: dict[str, tuple[Callable[..., Real], Callable[..., Real]]] = {
    "ex2": (functions.exp2, approximate.exp2),
    "rsqrt": (functions.rsqrt, approximate.rsqrt),
    "sqrt": (approximate.sqrt_of_any, approximate.sqrt),
    "rcp": (approximate.reciprocal_of_any, approximate.reciprocal),
}
"""Each function as it is without `.ftz`, and with it."""


@handles(rf"(?P<name>{'|'.join(_APPROXIMATE)})\.approx{FTZ}\.f32")
def _approximate(t: Threads, d: Operand, a: Operand, *, name: str, ftz: str) -> None:
    t.write(d, rounded(evaluate(_APPROXIMATE[name][bool(ftz)], t.read(a, "f32")), FP32))


@handles(rf"lg2\.approx{FTZ}\.f32")
def _logarithm(t: Threads, d: Operand, a: Operand, *, ftz: str) -> None:
    x = flushed(t.read(a, "f32"), ftz)
    is_usual, lift = (x > 0) & (x < np.inf), np.where(x < approximate.SMALLEST_NORMAL, 24, 0)
    usual = approximate.log2(np.ldexp(np.where(is_usual, x, 1), lift)) - lift.astype(np.float32)
    t.write(d, rounded(np.where(is_usual, usual, np.log2(x)), FP32))


_EXACT: dict[str, Callable[[Array], Array]] = {"ex2": np.exp2, "lg2": np.log2, "sqrt": np.sqrt, "rcp": np.reciprocal}
_EXACT["rsqrt"] = lambda x: 1 / np.sqrt(x)


@handles(rf"(?P<name>{'|'.join(_EXACT)})\.approx\.constant{FTZ}\.f32")
def _of_a_constant(t: Threads, d: Operand, a: Operand, *, name: str, ftz: str) -> None:
    """The result is certain only if the GPU and an exact assembler would agree on it."""
    exact = rounded(_EXACT[name](t.read(a, "f32").astype(np.float64)), FP32)
    execute(t, Instruction(f"{name}.approx{ftz or ''}.f32", (d, a)))
    if differing(t.read(d, "f32"), exact).any():
        raise NotReproduced("how the assembler rounds this function of a constant is not known; compute it in Python")


@handles(rf"div\.(?P<kind>full|approx)(?P<part>\.dividend|\.reciprocal)?(?P<constant>\.constant)?{FTZ}\.f32")
def _quotient(t: Threads, d: Operand, a: Operand, b: Operand, *, kind: str, part: str, constant: str, ftz: str) -> None:
    """The quotient is a product with a reciprocal. `fusing` asks for one `part` of that, which PTX itself cannot."""
    x, y = (flushed(t.read(each, "f32"), ftz) for each in (a, b))
    factors = evaluate(
        approximate.quotient_factors, x, y, into=(FP32, FP32), is_full=kind == "full", is_exact=bool(constant)
    )
    dividend, reciprocal = (flushed(each, ftz) for each in factors)
    if part:
        t.write(d, dividend if part == ".dividend" else reciprocal)
    else:
        t.write(d, flushed(computed("mul", [dividend, reciprocal]), ftz))
