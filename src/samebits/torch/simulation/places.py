"""Which tensors are on the simulated GPU. The mark is on the storage, so views and parameters follow by themselves."""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch

GPU = torch.device("cuda", 0)
_MARK = "_is_on_the_simulated_gpu"


class _ThisThread(threading.local):
    """Where the tensors go that the running function makes.

    Attributes:
        asked: Whether the program named the GPU or the host as their device. None if it named neither.
        implied: Whether the function was given a tensor that is on the GPU.
    """

    asked: bool | None = None
    implied = False


this_thread = _ThisThread()


def _storage(x: Any) -> Any:
    if x.layout == torch.sparse_coo:
        x = x._values()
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


class _Moved(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any, to_gpu: bool, memory_format: Any) -> Any:
        ctx.to_gpu = to_gpu
        with asking_for(to_gpu):
            return x.clone(memory_format=memory_format)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, None, None]:
        return moved(gradient, not ctx.to_gpu), None, None


def moved(x: Any, to_gpu: bool, memory_format: Any = torch.preserve_format) -> Any:
    """Return a copy on the GPU or on the host, whose gradient goes back the other way."""
    return _Moved.apply(x, to_gpu, memory_format)  # type: ignore[no-untyped-call]
