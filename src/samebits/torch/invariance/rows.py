"""Sums, norms and softmax, whose order depends on nothing but the axes that they run along."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from samebits.kernels.invariant import rows as kernels
from samebits.torch.invariance.run import Uncovered, launch

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def _axes(x: Any, dims: Sequence[int]) -> list[int]:
    axes = sorted({dim % x.ndim for dim in dims if -x.ndim <= dim < x.ndim})
    if len(axes) < len(dims):
        raise Uncovered("its axes do not exist")
    return axes


def _as_type(x: Any, dtype: Any) -> tuple[Any, Any]:
    """Return the input and the type of the result. As in PyTorch, the input is first converted to that type."""
    if dtype not in (None, *FLOATS):
        raise Uncovered(f"{dtype} is not covered")
    return (x if dtype in (None, torch.float32) else x.to(dtype)), dtype or x.dtype


def total(is_mean: bool, x: Any, dims: Sequence[int] | None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    """Sum or average along some axes. With none named, it is over the whole batch, and there is nothing to keep."""
    if not dims or not x.ndim:
        return NotImplemented
    (x, dtype), axes = _as_type(x, dtype), _axes(x, dims)
    kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
    out = x.new_empty(kept, dtype=dtype)
    if axes[0] == len(kept):
        rows = x.reshape(out.numel(), -1)
        launch(kernels.row_sums, rows, out.view(-1), is_mean, kernels.unrolled_blocks(rows.shape[1]))
    else:
        width = x.shape[-1] if axes[-1] < x.ndim - 1 else 1
        layers = x.movedim(axes, list(range(len(axes)))).reshape(-1, out.numel() // width, width)
        launch(kernels.layer_sums, layers, out.view(-1, width), is_mean)
    return out.view([1 if axis in axes else size for axis, size in enumerate(x.shape)]) if keepdim else out


def softmax(is_log: bool, x: Any, dim: int, dtype: Any = None) -> Any:
    if not x.ndim:
        return NotImplemented
    (x, dtype), (axis,) = _as_type(x, dtype), _axes(x, [dim])
    x = x.movedim(axis, -1)
    out = x.new_empty(x.shape, dtype=dtype)
    launch(kernels.softmax, x.reshape(-1, x.shape[-1]), out.view(-1, x.shape[-1]), is_log)
    return out.movedim(-1, axis).contiguous()


def layer_norm(x: Any, shape: list[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, _: Any = None) -> Any:
    return _norm(x, shape, weight, bias, eps, is_centred=True)


def rms_norm(x: Any, shape: list[int], weight: Any = None, eps: float | None = None) -> Any:
    return _norm(x, shape, weight, None, torch.finfo(torch.float32).eps if eps is None else eps, is_centred=False)


def _norm(x: Any, shape: list[int], weight: Any, bias: Any, eps: float, is_centred: bool) -> Any:
    shapes = [x.shape[-len(shape) :], *(each.shape for each in (weight, bias) if each is not None)]
    if not shape or any(list(each) != list(shape) for each in shapes):
        raise Uncovered("its operands do not match")
    out, width = x.new_empty(x.shape), math.prod(shape)
    weight, bias = (each if each is None else each.reshape(width) for each in (weight, bias))
    blocks = 0 if is_centred else kernels.held_blocks(width, x.itemsize)  # a layer norm's would spill
    launch(kernels.norm, x.reshape(-1, width), out.view(-1, width), weight, bias, float(eps), is_centred, blocks)
    return out
