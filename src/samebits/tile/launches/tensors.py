"""The handling of PyTorch tensors that CUDA and HIP launches share."""

import abc
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from samebits.tile.compiler.arrays import padded_shape
from samebits.tile.compiler.schedule import Schedule
from samebits.tile.language.program import ArrayType


class Launcher(abc.ABC):
    """A compiled kernel, which can be started on any tensors with the shapes and strides that it was made for."""

    schedule: Schedule

    @abc.abstractmethod
    def start(self, addresses: Sequence[int]) -> None:
        """Launch it on the arrays at these addresses, in PyTorch's current stream."""

    def __call__(self, tensors: Sequence[Any]) -> None:
        self.start([x.data_ptr() or x.untyped_storage().data_ptr() for x in tensors])  # an empty view's pointer is 0


@functools.cache
def stream_getter(index: int) -> Callable[[], int]:
    """Return a function that gives the handle of PyTorch's current stream on a device."""
    torch = sys.modules["torch"]
    if quick := getattr(torch._C, "_cuda_getCurrentRawStream", None):  # private, but Triton and Inductor use it too
        return functools.partial(quick, index)
    return lambda: int(torch.cuda.current_stream(index).cuda_stream)


def laid_out(tensors: Sequence[Any], copies: Mapping[int, ArrayType]) -> list[Any]:
    """Return the tensors, with those in `copies` replaced by copies in that layout, padded with zeros to be aligned."""
    result, torch = list(tensors), sys.modules["torch"]
    for number, type in copies.items():
        x = tensors[number].detach().view(getattr(torch, f"int{8 * tensors[number].itemsize}"))
        transposed = type.layout == "column_major"
        x = x.mT if transposed else x
        shape = padded_shape(x.shape, x.itemsize)
        room = (x.new_empty if shape == x.shape else x.new_zeros)(shape)
        copy = room[tuple(map(slice, x.shape))].copy_(x)
        result[number] = copy.mT if transposed else copy
    return result
