"""Give a gradient to a kernel that only CUDA has."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from samebits.torch.mode import Mode, open_mode


class Fused(NamedTuple):
    """A call of some tensors, any of which may be None.

    Attributes:
        name: What a report calls it.
        forward: Takes the tensors. It returns the result, and then whatever else `backward` needs.
        backward: Takes the result's gradient, which tensors need one, the tensors, and all that `forward` returned.
            It returns a gradient for each tensor.
        unfused: Takes the tensors, and returns the result by operators that a CPU can differentiate.
        reads_result: Whether `backward` reads the result. If not, it gets None, and the result may be changed in place.
    """

    name: str
    forward: Callable[..., Sequence[Any]]
    backward: Callable[..., Sequence[Any]]
    unfused: Callable[..., Any]
    reads_result: bool = True

    def __call__(self, mode: Mode, *tensors: Any) -> Any:
        if not needs_gradient(*tensors):
            return self.forward(*tensors)[0]
        if is_transformed(*tensors):
            mode.skip(self.name, "it is differentiated by torch.func or in forward mode")
            return self.unfused(*tensors)
        return _Function.apply(mode, self, *tensors)  # type: ignore[no-untyped-call]


def needs_gradient(*tensors: Any) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def is_transformed(*tensors: Any) -> bool:
    """Whether a transform of `torch.func` is active, or a tensor has a tangent."""
    if torch._C._are_functorch_transforms_active():
        return True
    duals = (forward_ad.unpack_dual(x) for x in tensors if x is not None)  # type: ignore[no-untyped-call]
    return any(dual.tangent is not None for dual in duals)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mode: Mode, call: Fused, *tensors: Any) -> Any:
        ctx.mode, ctx.call = mode, call
        out, *others = call.forward(*tensors)
        ctx.save_for_backward(*tensors, out if call.reads_result else None, *others)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        """Where the kernel cannot be used, the gradient is that of `unfused`, and the report says so."""
        needed, saved, mode = ctx.needs_input_grad[2:], ctx.saved_tensors, open_mode()
        keeps_graph = torch.is_grad_enabled()  # for a second derivative
        if mode and mode.takes_all and not keeps_graph:
            with contextlib.suppress(NotImplementedError):  # the call was left to the CPU, which has no such kernel
                return None, None, *ctx.call.backward(gradient, needed, *saved)
        reason = "it creates a graph" if keeps_graph else "its kernel is not modelled for this call"
        ctx.mode.skip(f"the backward pass of {ctx.call.name}", reason)
        with torch.enable_grad():
            tensors = [x.view_as(x) if own else x for x, own in zip(saved, needed, strict=False)]  # one may come twice
            out = ctx.call.unfused(*tensors)
        wanted = [x for x, own in zip(tensors, needed, strict=True) if own]
        found = iter(torch.autograd.grad(out, wanted, gradient, create_graph=keeps_graph))
        return None, None, *(next(found) if own else None for own in needed)
