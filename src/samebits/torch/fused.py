"""Give a gradient to a kernel that only CUDA has."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from samebits.torch.mode import Mode, open_mode


class Fused(NamedTuple):
    """A call of some tensors, any of which may be None.

    Attributes:
        name: What a report calls it.
        forward: Takes the tensors. It returns the result, and then whatever else `backward` needs.
        backward: Takes the result's gradient, which tensors need one, the tensors, and all that `forward` returned.
            It returns a gradient for each tensor.
        unfused: Takes the tensors, and returns the result by operators that a CPU can differentiate.
    """

    name: str
    forward: Callable[..., Sequence[Any]]
    backward: Callable[..., Sequence[Any]]
    unfused: Callable[..., Any]

    def __call__(self, mode: Mode, *tensors: Any) -> Any:
        if not needs_gradient(*tensors):
            return self.forward(*tensors)[0]
        return _Function.apply(mode, self, *tensors)  # type: ignore[no-untyped-call]


def needs_gradient(*tensors: Any) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mode: Mode, call: Fused, *tensors: Any) -> Any:
        ctx.mode, ctx.call = mode, call
        ctx.save_for_backward(*tensors, *(results := call.forward(*tensors)))
        return results[0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        """If the context has closed, or refuses the call, the gradient is that of `unfused`, and its report says so."""
        needed, saved, mode = ctx.needs_input_grad[2:], ctx.saved_tensors, open_mode()
        if mode and mode.takes_all:
            with contextlib.suppress(NotImplementedError):  # the call was left to the CPU, which has no such kernel
                return None, None, *ctx.call.backward(gradient, needed, *saved)
        ctx.mode.skip(f"the backward pass of {ctx.call.name}", "its kernel is not modelled for this call")
        tensors = [x.detach().requires_grad_() if own else x for x, own in zip(saved, needed, strict=False)]
        with torch.enable_grad():
            out = ctx.call.unfused(*tensors)
        found = iter(torch.autograd.grad(out, [x for x, own in zip(tensors, needed, strict=True) if own], gradient))
        return None, None, *(next(found) if own else None for own in needed)
