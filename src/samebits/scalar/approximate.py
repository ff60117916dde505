"""NVIDIA's approximate instructions, from tables of what an H100 gave for every significand.

The functions here flush subnormal operands and results to zero, as the instructions with `.ftz` do.
"""

import contextvars
import functools
import lzma
import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from samebits.base import packaged
from samebits.base.errors import BadValue
from samebits.formats.arrays import Array
from samebits.scalar.formulas import Real, Table, where

RECORDED_ON = "hopper"
SMALLEST_NORMAL = 2.0**-126
TURNS_PER_RADIAN = float(np.float32(0.5 / math.pi))
ONE, _FRACTION, _EXPONENT, _SIGN = 0x3F800000, 0x7FFFFF, 0x7F800000, 1 << 31


class TableFormat(NamedTuple):
    """A table's file is xz. It holds the difference between each bit pattern and the one before, or else `start`."""

    entries: int
    step_type: str
    start: int


TABLES = {
    "exp2": TableFormat(1 << 23, "i1", ONE),
    "rcp": TableFormat(1 << 23, "i1", ONE),
    "rsqrt": TableFormat(1 << 24, "i1", ONE),
    "lg2": TableFormat(1 << 23, "<i4", 0),
    "lg2_below_one": TableFormat(1 << 23, "<i4", 0),
    "sin": TableFormat(1 << 23, "<i4", 0),
}
"""The tables that PyTorch's kernels use, which a capture checks."""
_ALL_TABLES = TABLES | {"sqrt": TableFormat(1 << 24, "i1", ONE)}
other_tables = contextvars.ContextVar[Mapping[str, bytes]]("other_tables", default=MappingProxyType({}))
"""The files of another card's tables, which take the place of the shipped ones."""


def steps(name: str, file: bytes | None = None) -> Array:
    """Read a table's file, by default the shipped one."""
    if file is None:
        file = (packaged.ROOT / f"scalar/data/{name}-{RECORDED_ON}.xz").read_bytes()
    entries, step_type, _ = _ALL_TABLES[name]
    size = entries * np.dtype(step_type).itemsize
    try:
        data = lzma.LZMADecompressor(memlimit=1 << 27).decompress(file, size + 1)
    except lzma.LZMAError as error:
        raise BadValue(f"the table {name} cannot be read: {error}") from None
    if len(data) != size:
        raise BadValue(f"the table {name} does not have {entries:,} entries")
    return np.frombuffer(data, step_type)


def file_of(name: str, values: Array) -> bytes | None:
    """Return the file for a table of int32 bit patterns, or None if the shipped table is the same."""
    own = np.diff(values, prepend=np.int32(TABLES[name].start))
    if np.array_equal(own, steps(name)):
        return None
    if TABLES[name].step_type == "i1" and np.abs(own.reshape(-1, 32).cumsum(1)).max() > 127:
        raise BadValue(f"this GPU's {name} is too unlike an H100's for samebits to store it")
    return lzma.compress(own.astype(TABLES[name].step_type).tobytes(), preset=1)


@functools.lru_cache(maxsize=8)
def _read(name: str, file: bytes | None) -> Table:
    offsets = steps(name, file).reshape(-1, 32).cumsum(1, np.int8)
    totals = offsets[:, -1].astype(np.int32)
    return totals.cumsum(dtype=np.int32) - totals + np.int32(ONE), offsets.ravel()


def exp2_table() -> Table:
    """2^x for the 2^23 evenly spaced points of [0, 1)."""
    return _read("exp2", other_tables.get().get("exp2"))


def reciprocal_table() -> Table:
    """1 / x for every x of [1, 2)."""
    return _read("rcp", other_tables.get().get("rcp"))


def rsqrt_table() -> Table:
    """1 / sqrt(x) for every x of [1, 4)."""
    return _read("rsqrt", other_tables.get().get("rsqrt"))


def sqrt_table() -> Table:
    """sqrt(x) for every x of [1, 4)."""
    return _read("sqrt", None)


@functools.lru_cache(maxsize=4)
def _read_whole(name: str, file: bytes | None) -> Array:
    return steps(name, file).cumsum(dtype=np.int32).view(np.float32)


def _values(name: str) -> Array:
    """Return `lg2` for every x of [1, 2), `lg2_below_one` for every x of [1/2, 1), or `sin` for a quarter turn."""
    return _read_whole(name, other_tables.get().get(name))


def flushed(x: Real) -> Real:
    """Make a subnormal a zero of its sign."""
    return where(abs(x) < SMALLEST_NORMAL, x * 0, x)


def flushed_sum(x: Real, y: Real) -> Real:
    """Return x + y as `add.ftz.f32` does, and an atomic addition of float32."""
    return flushed(flushed(x) + flushed(y))


def flushed_product(x: Real, y: Real) -> Real:
    """Return x * y as `mul.ftz.f32` does. It flushes a product that only the subnormals' spacing would round up."""
    x, y = flushed(x), flushed(y)
    return where(abs(x * 2.0**24 * y) < SMALLEST_NORMAL * 2.0**24, x * y * 0, x * y)


def exp2(x: Real) -> Real:
    """Return 2^x as `ex2.approx.ftz.f32` does.

    The hardware truncates |x| to fixed point with 23 fraction bits. If x is negative and has a fraction, it then takes
    the ones' complement instead of negating. The fraction indexes the table, and the rest goes into the exponent.
    """
    fixed = (abs(x) * 2.0**23).to_int()
    fixed = (x < 0).choose((fixed & _FRACTION).choose(~fixed, 0 - fixed), fixed)
    value = (fixed.looked_up(exp2_table) + (fixed & ~_FRACTION)).as_real
    return where(x < -126, 0, where(x < 128, value, x + math.inf))


def reciprocal(x: Real) -> Real:
    """Return 1 / x as `rcp.approx.ftz.f32` does."""
    size = abs(x)
    value = (x.bits.looked_up(reciprocal_table) + ONE - (x.bits & _EXPONENT)).as_real
    value = where(size < SMALLEST_NORMAL, math.inf, where(size > 2.0**126, 0, value))
    return where(x.is_nan, x + x, (value.bits | x.bits & _SIGN).as_real)


def rsqrt(x: Real) -> Real:
    """Return 1 / sqrt(x) as `rsqrt.approx.ftz.f32` does."""
    from_one = x.bits - ONE
    value = (from_one.looked_up(rsqrt_table) - (from_one >> 24 << 23)).as_real
    value = where(x.equals(math.inf), 0, where(x > 0, value, x * math.nan))
    return where(abs(x) < SMALLEST_NORMAL, (x.bits & _SIGN | _EXPONENT).as_real, value)


def sqrt(x: Real) -> Real:
    """Return sqrt(x) as `sqrt.approx.ftz.f32` does."""
    from_one = x.bits - ONE
    value = (from_one.looked_up(sqrt_table) + (from_one >> 24 << 23)).as_real
    value = where(x.equals(math.inf), x, where(x > 0, value, x * math.nan))
    return where(abs(x) < SMALLEST_NORMAL, (x.bits & _SIGN).as_real, value)


def sqrt_of_any(x: Real) -> Real:
    """Return sqrt(x) as `sqrt.approx.f32` does, which scales a subnormal first."""
    is_tiny = abs(x) < SMALLEST_NORMAL
    return where(is_tiny, sqrt(x * 2.0**24) * 2.0**-12, sqrt(x))


def quotient_factors(x: Real, y: Real, is_full: bool, is_exact: bool = False) -> tuple[Real, Real]:
    """Return the two numbers whose product is x / y by `div.full.f32`, or else by `div.approx.f32`.

    Both scale the operands if y is subnormal. Only the first does so if 1 / y would be. If y is a constant, the
    assembler takes its exact reciprocal.
    """
    scale = where(abs(y) < SMALLEST_NORMAL, 2.0**24, where(abs(y) > 2.0**126, 0.25 if is_full else 1, 1))
    return x * scale, 1 / (y * scale) if is_exact else reciprocal(y * scale)


def reciprocal_of_any(x: Real) -> Real:
    """Return 1 / x as `rcp.approx.f32` does."""
    scale, inverse = quotient_factors(Real.constant(1), x, is_full=True)
    return scale * inverse


def log2(x: Array) -> Array:
    """Return log2(x) as `lg2.approx.f32` does, for an array whose values are finite, positive and normal.

    The hardware adds the exponent to the logarithm of the significand in fixed point, and truncates the sum.
    """
    bits, exact = x.view(np.int32), np.empty(x.shape)
    for name, first, own in (("lg2", ONE, bits >= ONE), ("lg2_below_one", ONE - (1 << 23), bits < ONE)):
        if own.any():
            exact[own] = _values(name)[bits[own] & _FRACTION].astype(np.float64) + ((bits[own] - first) >> 23)
    return _truncated(exact)


def _truncated(x: Array) -> Array:
    """Round float64 to float32, toward zero."""
    return np.asarray((x.view(np.int64) & -(1 << 29)).view(np.float64).astype(np.float32))


def sin_and_cos(x: Array) -> tuple[Array, Array]:
    """Return what `sin.approx.f32` and `cos.approx.f32` do, for an array of angles from 0 to a full turn.

    The hardware truncates the angle in turns to float32, and then to 25 bits. Odd quarters read the table backwards.
    """
    fixed = (_truncated(x.astype(np.float64) * TURNS_PER_RADIAN) * 2**25).astype(np.int32)

    def sine(angle: Array) -> Array:
        size = _values("sin")[np.where(angle & 1 << 23, ~angle, angle) & _FRACTION]
        return np.asarray(np.where(angle & 1 << 24, -size, size))

    return sine(fixed), sine(fixed + (1 << 23))
