"""Give an invariant kernel a backward pass of our own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from samebits.torch.invariance.run import Invariance, opened, ourselves, running
from samebits.torch.keys import is_invariant_here
from samebits.torch.simulation import places

_OUTSIDE = "backward was called outside the context, so the gradients may not repeat, and a checkpoint's are wrong"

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
    with torch._C._EnableTorchFunction():  # a checkpoint notes each saved tensor's device, which may be simulated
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
        with torch._C.DisableTorchFunction():
            result, saved = forward(*operands)
        ctx.save_for_backward(*saved)
        ctx.formula, ctx.run = backward, running()
        _place(ctx.run, saved)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Any, *_: Any) -> Any:
        if torch._C._functorch.is_legacy_batchedtensor(upstream) or torch._C._functorch.is_batchedtensor(upstream):
            raise NotImplementedError(
                "under invariant, a backward pass takes no batch of gradients; do not vectorize it"
            )
        if not is_invariant_here():
            ctx.run._warn(_OUTSIDE)
        saved = ctx.saved_tensors
        with opened(ctx.run):
            gradients = ctx.formula(ctx.needs_input_grad[2:], upstream, *saved)
        _place(ctx.run, gradients)
        return None, None, *gradients


def _place(run: Invariance, tensors: Sequence[Any]) -> None:
    for each in places.tensors_in(tensors) if run._is_simulated else ():
        places.put_on_gpu(each)
