"""`cvt`, between any two of the integer and floating-point types."""

from collections.abc import Callable

import numpy as np

from samebits.formats.arrays import Array, words_of
from samebits.formats.casting import round_to
from samebits.formats.format import FP64, TF32, Format
from samebits.ptx.instructions.floats import FTZ, ROUNDINGS, flushed, rounded, saturated
from samebits.ptx.instructions.table import handles
from samebits.ptx.parsing import Operand
from samebits.ptx.threads import Threads, dtypes, format_named

_WHOLE, _FLOAT = r"[su](?:8|16|32|64)", r"f64|f32|b?f16(?:x2)?|(?:e4m3|e5m2)x2"
_TO_WHOLE: dict[str, Callable[[Array], Array]] = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


@handles(rf"cvt(?P<sat>\.sat)?\.(?P<to>{_WHOLE})\.(?P<of>{_WHOLE})")
def _between_integers(t: Threads, d: Operand, a: Operand, *, sat: str, to: str, of: str) -> None:
    x, dtype = t.read(a, of), dtypes(to)[1]
    if sat:
        x = x.clip(max(np.iinfo(dtype).min, np.iinfo(x.dtype).min), min(np.iinfo(dtype).max, np.iinfo(x.dtype).max))
    t.write(d, x.astype(dtype))


@handles(rf"cvt\.(?P<mode>r[nzmp])\.(?P<to>{_FLOAT})\.(?P<of>{_WHOLE})")
def _from_integer(t: Threads, d: Operand, a: Operand, *, mode: str, to: str, of: str) -> None:
    t.write(d, round_to(t.read(a, of), format_named(to), ROUNDINGS[mode]))


@handles(rf"cvt\.(?P<mode>r[nzmp]i){FTZ}(?:\.sat)?\.(?P<to>{_WHOLE})\.(?P<of>{_FLOAT})")
def _to_integer(t: Threads, d: Operand, a: Operand, *, mode: str, ftz: str, to: str, of: str) -> None:
    """It saturates. NaN gives 0, or only the top bit where either type has 64 bits."""
    x, dtype = _TO_WHOLE[mode](round_to(flushed(t.read(a, of), ftz), FP64)), dtypes(to)[1]
    limits = np.iinfo(dtype)
    inside = np.where((x > limits.min) & (x < limits.max), x, 0).astype(dtype)
    result = np.where(x >= limits.max, limits.max, np.where(x <= limits.min, limits.min, inside))
    if "64" in to + of:
        words_of(result)[np.isnan(x)] = 1 << limits.bits - 1
    t.write(d, result)


def _narrowed_nans(words: Array, format: Format) -> Array:
    """A NaN of float64 keeps its sign and the top of its fraction, and becomes quiet."""
    fraction = words % (1 << FP64.fraction_bits) >> FP64.fraction_bits - format.fraction_bits
    quiet = format.sign_bit - (1 << format.fraction_bits - 1)
    return np.asarray((words >> 63) * format.sign_bit | quiet | fraction)


@handles(
    rf"cvt(?:\.(?P<mode>r[nzmp]i?))?{FTZ}(?P<sat>\.sat)?(?P<finite>\.satfinite)?\.(?P<to>{_FLOAT})\.(?P<of>{_FLOAT})"
)
def _between_floats(
    t: Threads, d: Operand, *operands: Operand, mode: str, ftz: str, sat: str, finite: str, to: str, of: str
) -> None:
    """Of two operands, the first goes into the upper half. `.ftz` applies to float32 alone."""
    x = flushed(np.stack([t.read(each, of) for each in operands[::-1]], 1), ftz and of == "f32")
    if mode in _TO_WHOLE:
        x = _TO_WHOLE[mode](round_to(x, FP64))
    if (of, to) == ("bf16", "f32"):  # a shift, which keeps a NaN's bits
        result = (words_of(x).astype(np.uint32) << 16).view(np.float32)
    else:
        result = rounded(x, format_named(to), ROUNDINGS.get(mode, "nearest_even"), bool(finite))
    if of == "f64" != to:
        words_of(result)[np.isnan(x)] = _narrowed_nans(words_of(x)[np.isnan(x)], format_named(to))
    result = flushed(result, ftz and to == "f32")
    t.write(d, saturated(result) if sat else result)


@handles(r"cvt\.rna\.tf32\.f32")
def _to_tf32(t: Threads, d: Operand, a: Operand) -> None:
    words, step = t.read(a, "b32"), 1 << TF32.padding
    t.write(d, np.where(np.isfinite(words.view(np.float32)), words + step // 2, words) // step * step)
