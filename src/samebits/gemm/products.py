"""`mma` and `matmul`: which formats they take, and what they do with them."""

from typing import Any

from samebits.engines.choose import engine_named, thread_count
from samebits.engines.product import Coded
from samebits.errors import BadType, BadValue
from samebits.formats.arrays import Array, is_literal, like
from samebits.formats.casting import exactly, round_to, to_numbers
from samebits.formats.format import FP32, FP64, TF32, Format, as_format, format_of
from samebits.gemm.shapes import arrange, result_shape
from samebits.units import catalog
from samebits.units.catalog import NoSuchInputs
from samebits.units.unit import Unit


def mma(a: Any, b: Any, c: Any = None, *, unit: Unit, engine: str = "auto", threads: int | None = None) -> Any:
    """c + a @ b, chained through a unit in ascending K, in the accumulator's type.

    Args:
        a: (..., M, K) in the unit's format, with `np.matmul`'s rules for batches and vectors. A tf32
            unit takes float32 and ignores the low 13 bits, as the hardware does.
        b: (..., K, N), likewise.
        c: In the accumulator's format; it broadcasts to the result. Zero by default.
        unit: From `samebits.unit`.
        engine: `auto`, `cpu`, `reference`, or one build: `avx512`, `avx2`, `neon`, `baseline`.
        threads: The most to use; by default, one for each CPU that the process may run on.

    Python numbers and lists are taken if the format holds them exactly. Nothing is rounded on the way in.
    """
    check_unit(unit)
    run, count = engine_named(engine), thread_count(threads)
    start = None if c is None else Coded(_words(c, "c", unit.accumulator), unit.accumulator)
    result, product = arrange(unit, _words(a, "a", unit.a), _words(b, "b", unit.b), start, None, unit.accumulator)
    if product.a.words.size == 0:  # no instruction runs, so even a NaN's payload stays
        product.d.words[...] = product.c.words if product.c else 0
    elif result.size:
        run(product, count)
    return like(result, a, b, c)


def matmul(
    a: Any,
    b: Any,
    *,
    gpu: str | Unit,
    bias: Any = None,
    dtype: Any = None,
    out_dtype: Any = None,
    plan: None = None,
    engine: str = "auto",
    threads: int | None = None,
) -> Any:
    """a @ b + bias as a GPU computes it with one ascending chain of matrix instructions.

    Args:
        a: (..., M, K), with `np.matmul`'s rules for batches and vectors.
        b: (..., K, N).
        gpu: A card, an architecture, a driver's device name or a Unit.
        bias: Added in fp32 after the chain; it broadcasts to the result.
        dtype: Round a and b to this format first, to nearest even, and the bias to the result's default
            type. Without it, operands that the GPU cannot take as they are raise an error.
        out_dtype: The result is rounded to this once, to nearest even. By default the operands' type,
            or float32 for tf32 and 8-bit operands.
        plan: None, which means the one ascending chain.
        engine: As for `mma`.
        threads: As for `mma`.
    """
    if plan is not None:
        raise BadValue("plan must be None, which means one ascending chain")
    run, count = engine_named(engine), thread_count(threads)
    x, y = to_numbers(a, "a"), to_numbers(b, "b")
    result_shape(x.shape, y.shape)
    unit = unit_for(x, y, gpu, dtype)
    natural = unit.a if unit.a.word.itemsize == 2 else FP32
    out = natural if out_dtype is None else as_format(out_dtype)
    if out.padding or not FP32.holds(out):
        raise BadValue(f"out_dtype must be fp32 or a 16- or 8-bit format, not {out}")
    if dtype is not None:
        x, y = rounded(x, unit.a), rounded(y, unit.b)
    added = None if bias is None else _bias(bias, None if dtype is None else natural)
    result, product = arrange(unit, x.view(unit.a.word), y.view(unit.b.word), None, added, out)
    if result.size:
        run(product, count)
    return like(result, a, b, bias)


def unit_for(a: Array, b: Array, gpu: str | Unit, dtype: Any, **choices: Any) -> Unit:
    """The unit that `matmul` uses for these operands. `choices` are further arguments of `unit`."""
    if isinstance(gpu, Unit):
        choices.setdefault("accumulator", gpu.accumulator)
    else:
        catalog.architecture(gpu)  # a wrong name is the first thing to report
    if dtype is not None:
        return catalog.unit(gpu, dtype, **choices)
    own_a, own_b = _own_format(a, "a"), _own_format(b, "b")
    try:
        return catalog.unit(gpu, own_a, b_dtype=own_b, **choices)
    except NoSuchInputs as error:
        raise NoSuchInputs(f"{error}; dtype= rounds the operands to one that it has") from None


def rounded(x: Array, format: Format) -> Array:
    """x to nearest even in the format, with no copy if it is there already."""
    return x if format_of(x.dtype) == format else round_to(x, format)


def check_unit(unit: object) -> None:
    if not isinstance(unit, Unit):
        raise BadType(f"unit must be a Unit, such as sb.unit('h100', 'bf16'), not {type(unit).__name__}")


def _own_format(x: Array, name: str) -> Format:
    format = format_of(x.dtype)
    if format is None or format in (FP32, FP64):
        example = TF32 if format == FP32 else "fp16"
        raise BadType(
            f"{name} is {x.dtype.name}, which the matrix unit does not take; "
            f"say what to round it to with dtype=, such as dtype='{example}'"
        )
    return format


def _words(x: object, name: str, format: Format) -> Array:
    array = to_numbers(x, name)
    advice = f"round it with sb.cast({name}, dtype='{format}')"
    if is_literal(x):
        array = exactly(array, format, name, advice)
    elif array.dtype != format.dtype:
        if array.dtype == format.word:
            advice += f", or if it holds bit patterns, view it as {format.dtype.name}"
        raise BadType(f"{name} is {array.dtype.name}, but the unit takes {format}; {advice}")
    return array.view(format.word)


def _bias(bias: object, target: Format | None) -> Coded:
    array = to_numbers(bias, "bias")
    if target:
        array = rounded(array, target)
    elif is_literal(bias):
        array = exactly(array, FP32, "bias", "round it with sb.cast, or pass dtype=")
    format = format_of(array.dtype)
    if format is None or not FP32.holds(format):
        raise BadType(f"bias is {array.dtype.name}, but it is added in fp32; round it with sb.cast, or pass dtype=")
    return Coded(array.view(format.word), format)
