"""The random operators that CUDA builds from an in-place fill."""

from typing import Any

import torch

_CALL_A_FILL = frozenset(
    {"rand", "randn", "randint", "rand_like", "randn_like", "randint_like"}
    | {"uniform", "normal", "normal_functional", "log_normal", "exponential", "random", "bernoulli"}
)


def is_normal_of_tensors(func: Any) -> bool:
    """Whether this is `torch.normal` with a tensor as its mean or its deviation."""
    return bool(func.overloadpacket.__name__ == "normal" and "Tensor" in func._overloadname)


def calls_a_fill(func: Any) -> bool:
    """Whether the CPU's kernel makes a tensor and fills it through the dispatcher, just as CUDA's does."""
    return func.overloadpacket.__name__ in _CALL_A_FILL and not is_normal_of_tensors(func)


def normal_of_tensors(mean: Any, std: Any = 1.0, *, generator: Any = None, out: Any = None) -> Any:
    tensors = [x for x in (mean, std) if torch.is_tensor(x)]
    shape = torch.broadcast_shapes(*(x.shape for x in tensors))  # type: ignore[no-untyped-call]
    out = tensors[0].new_empty(shape) if out is None else out.resize_(shape)
    if not torch.is_tensor(std):
        return out.normal_(0, std, generator=generator).add_(mean)
    if not (std >= 0).all():
        raise RuntimeError("normal expects all elements of std >= 0.0")
    return out.normal_(generator=generator).mul_(std).add_(mean if torch.is_tensor(mean) else out.new_full(shape, mean))
