"""Which tensors are on the simulated GPU. The mark is on the storage, so views and parameters follow by themselves."""

import contextlib
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

GPU = torch.device("cuda", 0)
_MARK = "_is_on_the_simulated_gpu"


class _ThisThread(threading.local):
    """Where the tensors go that the running function makes.

    Attributes:
        asked: Whether the program named the GPU or the host as their device. None if it named neither.
        implied: Whether the function was given a tensor that is on the GPU. None if PyTorch's own C++ is running.
        given: The tensors that the function was given.
    """

    asked: bool | None = None
    implied: bool | None = None
    given: Sequence[Any] = ()


this_thread = _ThisThread()


def _storage(x: Any) -> Any:
    """Return what holds a tensor's values, and so its mark."""
    while torch._C._functorch.is_functorch_wrapped_tensor(x):
        x = torch._C._functorch.get_unwrapped(x)
    if x.layout != torch.strided and not x.is_mkldnn:
        with torch._C._DisableTorchDispatch():
            x = x._values if x.is_nested else x._values() if x.is_sparse else x.values()
    return x.untyped_storage() if torch._C._has_storage(x) else x


def is_marked(storage: Any) -> bool:
    return hasattr(storage, _MARK)


def mark(storage: Any) -> None:
    setattr(storage, _MARK, True)


def is_on_gpu(x: Any) -> bool:
    with torch._C.DisableTorchFunction():
        return is_marked(_storage(x))


def put_on_gpu(x: Any) -> None:
    with torch._C.DisableTorchFunction():
        if not x.is_meta:
            mark(_storage(x))


def tensors_in(values: Iterable[Any]) -> Iterator[Any]:
    for each in values:
        if isinstance(each, torch.Tensor):
            yield each
        elif isinstance(each, list | tuple) and each and not isinstance(each[-1], float):
            yield from tensors_in(each)


@contextlib.contextmanager
def calling(given: Sequence[Any], implied: bool | None) -> Iterator[None]:
    before = this_thread.given, this_thread.implied
    this_thread.given, this_thread.implied = given, implied
    try:
        yield
    finally:
        this_thread.given, this_thread.implied = before


@contextlib.contextmanager
def asking_for(gpu: bool | None) -> Iterator[None]:
    before, this_thread.asked = this_thread.asked, gpu
    try:
        yield
    finally:
        this_thread.asked = before


def names_the_gpu(device: Any) -> bool:
    """Whether a `device` argument means the GPU. It raises CUDA's error for any GPU but the first."""
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cuda" and device.index:
        raise RuntimeError(f"CUDA error: invalid device ordinal {device.index}; samebits simulates one GPU")
    return bool(device.type == "cuda")


class ToCopy(torch.autograd.Function):
    """It has the name of PyTorch's own node, which printing a tensor shows."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Any, to_gpu: bool) -> Any:
        with asking_for(to_gpu):
            return x.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, bool], output: Any) -> None:
        ctx.to_gpu = inputs[1]

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, None]:
        return moved(gradient, not ctx.to_gpu), None


ToCopy._backward_cls.__name__ = "ToCopyBackward0"


def moved(x: Any, to_gpu: bool) -> Any:
    """Return a copy on the GPU or on the host, whose gradient goes back the other way."""
    return ToCopy.apply(x.data if torch.nn.parameter.is_lazy(x) else x, to_gpu)  # type: ignore[no-untyped-call]
