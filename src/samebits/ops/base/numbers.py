"""How PyTorch's CUDA kernels read and write floating-point numbers."""

import numpy as np

from samebits.formats.arrays import Array
from samebits.formats.format import BF16, FP16, FP32, Format, as_format, format_of
from samebits.formats.tensors import TensorLayout
from samebits.ops.base.call import SameEverywhere, Unsupported
from samebits.scalar.formulas import Real, evaluate

MASKED = -5000
"""A score below this is masked, since masks add -10,000 or less."""
_READABLE = (FP32.dtype, FP16.dtype, BF16.dtype)


def float_format(dtype: str) -> Format:
    """Return the format of a result of this type, or leave the call to PyTorch unless it is fp32, fp16 or bf16."""
    if dtype == "bool" or "int" in dtype:
        raise SameEverywhere("its result is whole numbers")
    format = format_of(dtype)
    if format is None or format not in (FP32, FP16, BF16):
        raise Unsupported(f"its result is {dtype}")
    return format


def readable(x: Array) -> Array:
    """Return an array that formulas and trees can read. Types other than fp32, fp16 and bf16 are rounded to fp32."""
    if x.dtype in _READABLE:
        return x
    with np.errstate(all="ignore"):
        return x.astype(np.float32)


def same(x: Real) -> Real:
    return x


def cast(x: Array, format: Format) -> Array:
    """Convert an array as a CUDA kernel does, by way of float32. One that has the format already is not copied."""
    return x if x.dtype == format.dtype else evaluate(same, readable(x), into=format)


def truncated(x: Array, dtype: str) -> Array:
    """Convert floats to integers as CUDA does. It saturates, and NaN becomes 0 as an int32 and the least int64."""
    limits = np.iinfo(dtype)
    with np.errstate(invalid="ignore"):
        whole = np.trunc(x.astype(np.float64))
    fits = (whole >= limits.min) & (whole < limits.max + 1)
    if dtype not in ("int32", "int64") and not fits.all():
        raise Unsupported(f"it casts a value that {dtype} cannot hold")
    out = np.where(fits, whole, 0).astype(dtype)
    out[~fits] = limits.min
    out[~fits & (whole > 0)] = limits.max
    out[np.isnan(whole) & (dtype == "int32")] = 0
    return out


def new_array(layout: TensorLayout) -> Array:
    """Allocate an array with a layout's strides."""
    memory = np.empty(layout.extent, as_format(layout.dtype).dtype)
    return np.ndarray(
        layout.shape, memory.dtype, memory.view(np.uint8), 0, [x * memory.itemsize for x in layout.strides]
    )
