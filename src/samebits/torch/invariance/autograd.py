"""Give an invariant kernel a backward pass of our own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from samebits.torch.invariance.run import opened, ourselves, running
from samebits.torch.simulation import places

Forward = Callable[..., tuple[Any, Sequence[Any]]]
"""Takes the operands, and returns the result with the tensors that the backward pass needs."""
Backward = Callable[..., Sequence[Any]]
"""Takes a flag for each operand whose gradient is wanted, the result's gradient, and those tensors. It runs among
PyTorch's own backward formulas, so it must enter `ourselves` to launch a kernel."""


def needs_gradient(tensors: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def differentiated(forward: Forward, backward: Backward, *operands: Any) -> Any:
    """Return the result of `forward`, which autograd differentiates by `backward`. Operands may be None."""
    if not needs_gradient(operands):
        return forward(*operands)[0]
    return _Invariant.apply(forward, backward, *operands)  # type: ignore[no-untyped-call]


def last_derivative(name: str, compute: Callable[[], Sequence[Any]], *operands: Any) -> Any:
    """Return the gradients that `compute` makes of these operands. Differentiating them again is an error."""

    def refuse(*_: Any) -> Sequence[Any]:
        raise NotImplementedError(f"under invariant, {name} has no second derivative")

    with ourselves():
        return differentiated(lambda *_: (tuple(compute()), ()), refuse, *operands)


class _Invariant(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Forward, backward: Backward, *operands: Any) -> Any:
        result, saved = forward(*operands)
        ctx.save_for_backward(*saved)
        ctx.formula, ctx.run = backward, running()
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Any, *_: Any) -> Any:
        saved = ctx.saved_tensors
        with opened(ctx.run):  # the context may have closed by now
            gradients = ctx.formula(ctx.needs_input_grad[2:], upstream, *saved)
        if places.is_on_gpu(upstream):  # on a simulated one
            for each in places.tensors_in(gradients):
                places.put_on_gpu(each)
        return None, None, *gradients
