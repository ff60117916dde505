"""Sums, norms and softmax, whose order depends on nothing but the axes that they run along."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from samebits.kernels.gradients.calls import NormGradients, norm_gradients
from samebits.kernels.invariant import rows as kernels
from samebits.torch.invariance.autograd import differentiated
from samebits.torch.invariance.run import Uncovered, gpu_for, launch, ourselves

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
    shape, kept = x.shape, [1 if axis in axes else size for axis, size in enumerate(x.shape)]

    def backward(_: Any, upstream: Any) -> list[Any]:
        each = upstream.reshape(kept)
        return [(each / (shape.numel() // each.numel()) if is_mean else each).expand(shape)]

    out = differentiated(lambda x: (_total(is_mean, x, axes, dtype), ()), backward, x)
    return out.view(kept) if keepdim else out


def _total(is_mean: bool, x: Any, axes: list[int], dtype: Any) -> Any:
    out = x.new_empty([size for axis, size in enumerate(x.shape) if axis not in axes], dtype=dtype)
    if axes[0] == out.ndim:
        rows = x.reshape(out.numel(), -1)
        launch(kernels.row_sums, rows, out.view(-1), is_mean, kernels.unrolled_blocks(rows.shape[1]))
    else:
        width = x.shape[-1] if axes[-1] < x.ndim - 1 else 1
        layers = x.movedim(axes, list(range(len(axes)))).reshape(-1, out.numel() // width, width)
        launch(kernels.layer_sums, layers, out.view(-1, width), is_mean)
    return out


def softmax(is_log: bool, x: Any, dim: int, dtype: Any = None) -> Any:
    if not x.ndim:
        return NotImplemented
    (x, dtype), (axis,) = _as_type(x, dtype), _axes(x, [dim])

    def forward(x: Any) -> tuple[Any, list[Any]]:
        out = x.new_empty(x.shape, dtype=dtype)
        launch(kernels.softmax, x.reshape(-1, x.shape[-1]), out.view(-1, x.shape[-1]), is_log)
        return out, [out]

    def backward(_: Any, upstream: Any, out: Any) -> list[Any]:
        """PyTorch's own kernel repeats."""
        kernel = torch._log_softmax_backward_data if is_log else torch._softmax_backward_data
        return [kernel(upstream, out, out.ndim - 1, dtype)]

    return differentiated(forward, backward, x.movedim(axis, -1)).movedim(-1, axis).contiguous()


def layer_norm(x: Any, shape: list[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, _: Any = None) -> Any:
    return _norm(x, shape, weight, bias, eps, is_centred=True)


def rms_norm(x: Any, shape: list[int], weight: Any = None, eps: float | None = None) -> Any:
    return _norm(x, shape, weight, None, torch.finfo(torch.float32).eps if eps is None else eps, is_centred=False)


def _norm(x: Any, shape: list[int], weight: Any, bias: Any, eps: float, is_centred: bool) -> Any:
    shapes = [x.shape[-len(shape) :], *(each.shape for each in (weight, bias) if each is not None)]
    if not shape or any(list(each) != list(shape) for each in shapes):
        raise Uncovered("its operands do not match")
    width = math.prod(shape)
    weight, bias = (each if each is None else each.reshape(width) for each in (weight, bias))

    def forward(x: Any, weight: Any, bias: Any) -> tuple[Any, list[Any]]:
        out, blocks = x.new_empty(x.shape), kernels.held_blocks(width, x.itemsize)
        launch(kernels.norm, x.reshape(-1, width), out.view(-1, width), weight, bias, float(eps), is_centred, blocks)
        return out, [x, weight, bias]

    def backward(wanted: Sequence[bool], upstream: Any, *operands: Any) -> Sequence[Any]:
        find = _differentiable_gradients if torch.is_grad_enabled() else _norm_gradients
        return find(wanted, upstream.reshape(-1, width), operands, float(eps), is_centred)

    return differentiated(forward, backward, x, weight, bias)


def _norm_gradients(wanted: Sequence[bool], upstream: Any, operands: Any, eps: float, is_centred: bool) -> list[Any]:
    with ourselves():
        (x, weight, _), flags = operands, (True, *wanted[1:])
        found: list[Any] = [
            each.new_empty(each.shape) if flag else None for each, flag in zip(operands, flags, strict=True)
        ]
        into = NormGradients(found[0].view(upstream.shape), None, *found[1:])
        norm_gradients(x.reshape(upstream.shape), weight, upstream, into, eps, is_centred, gpu_for(x))
    return found


def _differentiable_gradients(
    wanted: Sequence[bool], upstream: Any, operands: Any, eps: float, is_centred: bool
) -> list[Any]:
    """Return a norm's gradients by operators that autograd can follow, as `create_graph` asks."""
    x, weight, _ = operands
    values, upstream = x.reshape(upstream.shape).float(), upstream.float()
    d_normed = upstream if weight is None else upstream * weight
    if is_centred:
        values, d_normed = (each - each.mean(-1, keepdim=True) for each in (values, d_normed))
    factor = (values.square().mean(-1, keepdim=True) + eps).rsqrt()
    normed = values * factor
    d_x = (d_normed - normed * (d_normed * normed).mean(-1, keepdim=True)) * factor
    return [
        d_x.view(x.shape),
        (upstream * normed).sum(0) if wanted[1] else None,
        upstream.sum(0) if wanted[2] else None,
    ]
