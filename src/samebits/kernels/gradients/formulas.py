"""The derivative of each of `torch.ops.samebits`, written in those operators so that `torch.compile` can follow it."""

import math
import sys
from collections.abc import Callable
from typing import Any

from samebits.formats.format import type_name


def _operators() -> Any:
    return sys.modules["torch"].ops.samebits


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    """Save a call's arguments. `_given` returns them."""
    is_tensor = sys.modules["torch"].is_tensor
    ctx.save_for_backward(*(x if is_tensor(x) else None for x in inputs))
    ctx.others = [None if is_tensor(x) else x for x in inputs]


def _given(ctx: Any) -> list[Any]:
    return [other if x is None else x for x, other in zip(ctx.saved_tensors, ctx.others, strict=True)]


def no_derivative(*_: object) -> None:
    raise NotImplementedError("samebits.kernels have no derivatives of backward passes, and no forward mode")


def _gemm(ctx: Any, d_out: Any) -> tuple[Any, ...]:
    """The sums' gradient is multiplied in the operands' type. An activation's input is computed again."""
    (a, b, bias, activation, _, _, gpu), ops = _given(ctx), _operators()
    if a.itemsize == 1:
        raise NotImplementedError("a product of fp8 operands has no gradient")
    left, right, dtype = a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None], type_name(a.dtype)
    if right.ndim == 2:
        left = left.flatten(0, -2)
    batch = sys.modules["torch"].broadcast_shapes(left.shape[:-2], right.shape[:-2])
    d_sums = d_out.reshape(*batch, left.shape[-2], right.shape[-1])
    if activation:
        sums = ops.gemm(left, right, bias, None, "fp32", True, gpu)
        d_sums = ops.activation_backward(sums, d_sums, activation, type_name(d_out.dtype), gpu)
    rounded = d_sums if d_sums.dtype == a.dtype else ops.activation_backward(None, d_sums, None, dtype, gpu)

    wants_a, wants_b, wants_bias = ctx.needs_input_grad[:3]
    return (
        _product_like(left, rounded, right.mT, gpu).reshape(a.shape) if wants_a else None,
        _product_like(right, left.mT, rounded, gpu).reshape(b.shape) if wants_b else None,
        ops.column_sums(d_sums, type_name(bias.dtype), gpu) if wants_bias else None,
        *[None] * 4,
    )


def _product_like(operand: Any, x: Any, y: Any, gpu: str | None) -> Any:
    """Return x @ y as an operand's gradient: in its layout, and summed over the batch axes that it was broadcast to."""
    ops, batch = _operators(), sys.modules["torch"].broadcast_shapes(x.shape[:-2], y.shape[:-2])
    if operand.stride(-2) == 1 != operand.stride(-1):
        return _product_like(operand.mT, y.mT, x.mT, gpu).mT
    own = (1,) * (len(batch) + 2 - operand.ndim) + tuple(operand.shape)
    if not (spread := [axis for axis, size in enumerate(batch) if own[axis] != size]):
        return ops.gemm(x, y, None, None, None, True, gpu)
    parts = ops.gemm(x, y, None, None, "fp32", True, gpu).movedim(spread, list(range(len(spread))))
    terms = parts.reshape(math.prod(parts.shape[: len(spread)]), operand.numel())
    return ops.column_sums(terms, type_name(operand.dtype), gpu).view(operand.shape)


def _attention(ctx: Any, d_out: Any) -> tuple[Any, ...]:
    """This operator keeps nothing for a backward pass, so the forward pass runs again."""
    (q, k, v, causal, gpu), ops = _given(ctx), _operators()
    return (
        *ops.attention_backward(q, k, v, *ops.attention_forward(q, k, v, causal, gpu), d_out, causal, gpu),
        None,
        None,
    )


def _keep_attention(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    _keep(ctx, (*inputs, *output), output)
    ctx.mark_non_differentiable(output[1])


def _attention_forward(ctx: Any, d_out: Any, _: Any) -> tuple[Any, ...]:
    q, k, v, causal, gpu, out, log_sums = _given(ctx)
    return *_operators().attention_backward(q, k, v, out, log_sums, d_out, causal, gpu), None, None


def _keep_angles(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    _keep(ctx, inputs[1:], output)


def _rotary(ctx: Any, d_out: Any) -> tuple[Any, ...]:
    cos, sin, is_backward, gpu = _given(ctx)
    if any(ctx.needs_input_grad[1:3]):
        raise NotImplementedError("rotary has no gradient for cos and sin; detach them")
    return _operators().rotary(d_out, cos, sin, not is_backward, gpu), *[None] * 4


def _keep_sums(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    _keep(ctx, (output[1], *inputs[2:]), output)


def _dropout_add_layer_norm(ctx: Any, d_out: Any, d_sums: Any) -> tuple[Any, ...]:
    sums, weight, bias, seed, p, eps, gpu = _given(ctx)
    *found, d_bias = _operators().dropout_add_layer_norm_backward(sums, weight, seed, d_out, d_sums, p, eps, gpu)
    return *found, None if bias is None else d_bias.to(bias.dtype), *[None] * 4


FORMULAS: dict[str, tuple[Callable[..., Any], Callable[..., None]]] = {
    "gemm": (_gemm, _keep),
    "attention": (_attention, _keep),
    "attention_forward": (_attention_forward, _keep_attention),
    "rotary": (_rotary, _keep_angles),
    "dropout_add_layer_norm": (_dropout_add_layer_norm, _keep_sums),
}
"""For each operator that has a derivative, the function that computes it and the one that saves what that needs."""
