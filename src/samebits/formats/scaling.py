"""Block-scaled formats: values that share a scale along one axis."""

import math
from typing import Any

import numpy as np

from samebits.base.checks import check_choice
from samebits.base.errors import BadValue
from samebits.base.wording import listed
from samebits.compiled import in_default_fp_state
from samebits.formats.arrays import Array, like
from samebits.formats.casting import round_to, to_numbers
from samebits.formats.format import E8M0, FP32, FP64, SCALED_FORMATS, Format, as_format

_SCALE_RULES = ("floor", "ceil", "even", "rceil", "down", "up")


def quantize(x: Any, dtype: Any, *, axis: int = -1, scale_rounding: str = "floor") -> tuple[Any, Any]:
    """Convert x to a block-scaled format, in which each block of values shares one scale.

    By default an e8m0 scale is 2^(e - emax), as in the OCP Microscaling specification. Here e is the exponent of the
    block's largest magnitude, and emax is that of the format's largest value. An NVFP4 scale is the largest magnitude
    divided by 6, rounded to nearest even in e4m3. Each value is divided by its scale and rounded to nearest even, with
    saturation. A block that holds Inf or NaN gets a NaN scale.

    Args:
        x: A NumPy array, a torch tensor or Python numbers.
        dtype: A block-scaled format, such as `mxfp8`, `mxfp4` or `nvfp4`.
        axis: The axis along which blocks run. It should be K: -1 for a, and -2 for b. The last block may be short.
        scale_rounding: The rule for an e8m0 scale, by torchao's names. `floor` is OCP's. `ceil` rounds e up, and `even`
            first rounds the magnitude to the values' precision. `rceil` is cuBLAS's: the least power of two by which
            nothing is clipped. `down` and `up` are other names for `floor` and `rceil`.

    Returns:
        The values, with x's shape, and the scales. For a tensor they are tensors, except that 4- and 6-bit values are
            NumPy arrays, because PyTorch has no type for them.

    Example:
        >>> values, scales = sb.quantize(np.ones((4, 64)), "mxfp8")
        >>> values.shape, scales.shape, float(values[0, 0]), float(scales[0, 0])
        ((4, 64), (4, 2), 256.0, 0.00390625)
    """
    values, scales = quantized(to_numbers(x, "x"), as_format(dtype), axis, scale_rounding)
    return values if as_format(dtype).specials == "none" else like(values, x), like(scales, x)


@in_default_fp_state
def quantized(x: Array, format: Format, axis: int, rule: str = "floor") -> tuple[Array, Array]:
    check_choice("scale_rounding", rule, _SCALE_RULES if format.scale == E8M0 else ("floor",))
    if not format.scale:
        raise BadValue(f"{format} has no scales; choose {listed(SCALED_FORMATS)}")
    if not isinstance(axis, int | np.integer) or not -x.ndim <= axis < x.ndim:
        raise BadValue(f"an array of shape {x.shape} has no axis {axis!r}")
    lines = np.moveaxis(round_to(x, FP64), axis, -1)
    size = lines.shape[-1]
    starts = np.arange(0, size, format.scale_block)
    with np.errstate(all="ignore"):
        largest = np.maximum.reduceat(np.abs(lines), starts, axis=-1)
        finite = np.isfinite(largest)
        if format.scale == E8M0:
            exponents = np.where(largest > 0, _scale_exponents(largest, format, rule), -E8M0.bias)
            codes = np.where(finite, np.clip(exponents + E8M0.bias, 0, E8M0.max_code), 255)
            scales = codes.astype(np.uint8).view(E8M0.dtype)
        else:
            scales = round_to(np.where(finite, largest / format.largest, np.nan), format.scale, saturate=True)
        divisors = _spread(scales, format, -1, size)
        lines = np.divide(lines, divisors, out=np.zeros_like(lines), where=divisors > 0)
    values = round_to(lines, format, saturate=True)
    return np.moveaxis(values, -1, axis), np.moveaxis(scales, -1, axis)


def _scale_exponents(largest: Array, format: Format, rule: str) -> Array:
    if rule in ("rceil", "up"):
        quotient = np.clip(largest / format.largest, 2.0**-149, FP32.largest).astype(np.float32)
        fraction, exponent = np.frexp(quotient)
        return np.asarray(exponent - (fraction == 0.5))
    fraction, exponent = np.frexp(largest)
    goes_up = {"ceil": fraction > 0.5, "even": fraction >= 1 - format.roundoff / 2}.get(rule, 0)
    return np.asarray(exponent + goes_up - math.frexp(format.largest)[1])


@in_default_fp_state
def held(x: Array, format: Format, axis: int) -> Array:
    """Round x to a format, scaled or not, and return the values that it then represents, as float64."""
    if not format.scale:
        return round_to(round_to(x, format), FP64)
    values, scales = quantized(x, format, axis)
    return np.asarray(round_to(values, FP64) * _spread(scales, format, axis, x.shape[axis]))


@in_default_fp_state
def clipped(x: Array, format: Format, axis: int = -1) -> Array:
    """Mark the finite values that are too large for the format and its scales, beyond ordinary rounding."""
    half_step = math.ldexp(1, math.frexp(format.largest)[1] - format.fraction_bits - 2)
    scales = _spread(quantized(x, format, axis)[1], format, axis, x.shape[axis]) if format.scale else 1
    sizes = np.abs(round_to(x, FP64))
    return np.asarray(np.isfinite(sizes) & (scales > 0) & (sizes > scales * (format.largest + half_step)))


def _spread(scales: Array, format: Format, axis: int, size: int) -> Array:
    """Repeat each block's scale for every value in the block."""
    return round_to(scales, FP64).take(np.arange(size) // format.scale_block, axis)
