"""Checking the kernels' arguments, allocating their results, and launching them.

A `dry` call returns the result unfilled. That is how `torch.compile` learns its shape and type.
"""

import math
import sys
from functools import partial
from typing import Any

import numpy as np

from samebits.base.errors import BadType, BadValue
from samebits.base.wording import listed
from samebits.formats.arrays import is_mlx, is_tensor
from samebits.formats.format import BF16, FP16, FP32, Format, as_format, type_name
from samebits.gemm.shapes import result_shape
from samebits.kernels import epilogue, flash, fused_norm, products, rotation
from samebits.kernels.arguments import new, taken
from samebits.kernels.invariant import rows
from samebits.plans.call import FP8_FORMATS, natural_output
from samebits.tile.language.tiles import REGISTER_FORMATS
from samebits.units.catalog import Gpu

HALVES = (FP16, BF16)
HEAD_SIZES = (64, 128)
_MAX_BATCH_DIMENSIONS = 3


def _product_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape of a @ b. If b is a matrix, `torch.compile`'s symbolic sizes stay symbolic."""
    if a and len(b) == 2 and a[-1] == b[0]:
        return *a[:-1], b[1]
    return result_shape(tuple(map(int, a)), tuple(map(int, b)))


def _batched(x: Any, batch: tuple[int, ...]) -> Any:
    """Give x as many batch dimensions as the result. If the kernel takes fewer, merge them, which may copy."""
    if len(batch) <= _MAX_BATCH_DIMENSIONS:
        return x[(None,) * (len(batch) + 2 - x.ndim)]
    whole = (*batch, *x.shape[-2:])
    spread = sys.modules["mlx.core"].broadcast_to if is_mlx(x) else np.broadcast_to
    return (x.expand(whole) if is_tensor(x) else spread(x, whole)).reshape(math.prod(batch), *x.shape[-2:])


def _check_vector(name: str, x: Any, columns: int) -> None:
    if x is not None and tuple(x.shape) != (columns,):
        raise BadValue(f"{name} must have one value for each of {columns} columns, not shape {tuple(x.shape)}")


def gemm(
    a: Any, b: Any, bias: Any, activation: str | None, out_dtype: Any, fused: bool, gpu: Gpu | None, dry: bool = False
) -> Any:
    a, format = taken(a, "a", HALVES + FP8_FORMATS, dry)
    b, _ = taken(b, "b", FP8_FORMATS if format in FP8_FORMATS else (format,), dry)
    shape, function = _product_shape(tuple(a.shape), tuple(b.shape)), epilogue.function_of(activation)
    b = b if b.ndim > 1 else b[:, None]
    if bias is not None:
        bias, _ = taken(bias, "bias", REGISTER_FORMATS, dry)
        _check_vector("bias", bias, b.shape[-1])
    if (out := natural_output(format) if out_dtype is None else as_format(out_dtype)) not in REGISTER_FORMATS:
        raise BadValue(f"out_dtype must be {listed(REGISTER_FORMATS)}, not {out}")
    result = new(shape, out, a, b, bias)
    if dry:
        return result
    if b.ndim > 2:
        batch = np.broadcast_shapes(tuple(a.shape[:-2]), tuple(b.shape[:-2]))
        a, b = _batched(a if a.ndim > 1 else a[None], batch), _batched(b, batch)
    elif a.ndim != 2:
        a = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
    flat = (*(x if y == 1 else y for x, y in zip(a.shape[:-2], b.shape, strict=False)), a.shape[-2], b.shape[-1])
    stored, between = result if flat == shape else result.reshape(flat), partial(new, flat, FP32, result)
    for kernel, arguments in products.steps(a, b, stored, bias, function, None if fused else between):
        kernel(*arguments, gpu=gpu)
    return stored.reshape(shape) if is_mlx(stored) else result  # MLX has no views


def attention_operands(q: Any, k: Any, v: Any, dry: bool) -> tuple[Any, Any, Any, Format]:
    q, format = taken(q, "q", HALVES, dry)
    (k, _), (v, _) = taken(k, "k", (format,), dry), taken(v, "v", (format,), dry)
    problem = None
    if q.ndim != 4 or k.ndim != 4 or (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3]):
        problem = "each must be (batch, heads, length, D), with the same batch and D"
    elif tuple(k.shape) != tuple(v.shape):
        problem = "k and v must have the same shape"
    elif q.shape[3] not in HEAD_SIZES:
        problem = f"the head size must be {listed(HEAD_SIZES)}"
    elif not k.shape[1] or q.shape[1] % k.shape[1]:
        problem = "q's number of heads must be a multiple of k's"
    elif not k.shape[2]:
        problem = "a softmax needs at least one key"
    if problem:
        raise BadValue(f"q, k and v have shapes {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}; {problem}")
    return q, k, v, format


def attention(q: Any, k: Any, v: Any, causal: bool, gpu: Gpu | None, dry: bool = False) -> Any:
    q, k, v, format = attention_operands(q, k, v, dry)
    result = new(tuple(q.shape), format, q, k, v)
    if not dry:
        flash.attention(q, k, v, result, q.shape[3], causal, gpu=gpu)
    return result


def attention_forward(q: Any, k: Any, v: Any, causal: bool, gpu: Gpu | None, dry: bool = False) -> tuple[Any, Any]:
    """Return attention's result, and what its backward pass needs."""
    q, k, v, format = attention_operands(q, k, v, dry)
    result, log_sums = new(tuple(q.shape), format, q, k, v), new(tuple(q.shape[:3]), FP32, q, k, v)
    if not dry:
        flash.attention(q, k, v, result, q.shape[3], causal, log_sums, gpu=gpu)
    return result, log_sums


def floats(x: Any, name: str, dry: bool) -> tuple[Any, Format]:
    """Take an argument of a kernel that writes through views of its results, which MLX does not have."""
    if is_mlx(x):
        raise BadType(f"{name} is an MLX array, but this kernel takes only NumPy arrays and PyTorch tensors")
    return taken(x, name, REGISTER_FORMATS, dry)


def rotary(x: Any, cos: Any, sin: Any, is_backward: bool, gpu: Gpu | None, dry: bool = False) -> Any:
    (x, format), (cos, _), (sin, _) = floats(x, "x", dry), floats(cos, "cos", dry), floats(sin, "sin", dry)
    if x.ndim != 4 or x.shape[3] % 2:
        raise BadValue(f"x must be (batch, heads, length, D) with an even D, not {tuple(x.shape)}")
    table = x.shape[2], x.shape[3] // 2
    if tuple(cos.shape) != tuple(sin.shape) or tuple(cos.shape) not in (table, (1, *table), (x.shape[0], *table)):
        expected = f"both be (length, D / 2) = {table}, with or without a batch axis before"
        raise BadValue(f"cos and sin must {expected}, not {tuple(cos.shape)} and {tuple(sin.shape)}")
    result = new(tuple(x.shape), format, x, cos, sin)
    if not dry:
        halves, out = (each.reshape(*x.shape[:3], 2, table[1]).swapaxes(2, 3) for each in (x, result))
        cos, sin = (each if each.ndim == 3 else each[None] for each in (cos, sin))
        rotation.rotary(halves, cos, sin, out, is_backward, gpu=gpu)
    return result


def as_rows(x: Any) -> Any:
    """Return an array as a matrix, whose columns are its last axis."""
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def dropout_add_layer_norm(
    x: Any, residual: Any, weight: Any, bias: Any, seed: Any, p: float, eps: float, gpu: Gpu | None, dry: bool = False
) -> tuple[Any, Any]:
    (x, format), (residual, summed) = floats(x, "x", dry), floats(residual, "residual", dry)
    if not x.ndim or tuple(x.shape) != tuple(residual.shape):
        raise BadValue(f"x and residual must have one shape, not {tuple(x.shape)} and {tuple(residual.shape)}")
    weight, bias = floats(weight, "weight", dry)[0], None if bias is None else floats(bias, "bias", dry)[0]
    for name, each in (("weight", weight), ("bias", bias)):
        _check_vector(name, each, x.shape[-1])
    check_dropout(p, seed)
    if not 0 <= eps < math.inf:
        raise BadValue(f"eps must be finite and at least 0, not {eps}")
    out, sums = new(tuple(x.shape), format, x, residual), new(tuple(x.shape), summed, x, residual)
    if dry:
        return out, sums
    given = as_rows(x), as_rows(residual), seed.reshape(1) if p else None
    if blocks := rows.held_blocks(x.shape[-1], max(format.itemsize, summed.itemsize)):
        fused_norm.dropout_add_layer_norm(*given, weight, bias, as_rows(sums), as_rows(out), p, eps, blocks, gpu=gpu)
    else:  # registers cannot hold a row, so the norm reads the sums back
        fused_norm.dropout_add_layer_norm(*given, None, None, as_rows(sums), None, p, eps, 0, gpu=gpu)
        rows.norm(as_rows(sums), as_rows(out), weight, bias, eps, True, gpu=gpu)
    return out, sums


def check_dropout(p: float, seed: Any) -> None:
    if not 0 <= p < 1:
        raise BadValue(f"p must be at least 0 and below 1, not {p}")
    if p and seed is None:
        raise BadValue("dropout needs a seed; give each call a new one")
    if p and (type_name(seed.dtype) != "int32" or math.prod(seed.shape) != 1):
        raise BadValue(f"a seed in an array must be one int32, not {tuple(seed.shape)} of {type_name(seed.dtype)}")
