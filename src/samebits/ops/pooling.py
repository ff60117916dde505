"""Average pooling. Each output is one thread's float32 sum over its window, row by row."""

import math

import numpy as np

from samebits.formats.arrays import Array
from samebits.formats.format import Format
from samebits.formats.tensors import Shape, TensorLayout
from samebits.ops.base.call import Malformed, OpCall, SameEverywhere, Unsupported
from samebits.ops.base.numbers import float_format
from samebits.ops.base.operator import FixedOperator, Recipe, Target
from samebits.ops.base.pieces import Arrays
from samebits.reductions.tree import Fold, block_tree
from samebits.scalar.formulas import Real, evaluate


def pair(call: OpCall, name: str, default: list[int]) -> list[int]:
    """Return an argument that has a value for the height and the width, or one for both."""
    values = call.integers(name) or default
    if len(values) not in (1, 2) or min(values) < 0:
        raise Malformed(f"expected {name} to be one or two counts, found {values!r:.40}")
    return [values[0], values[-1]]


def image_layout(x: TensorLayout, size: Shape) -> TensorLayout:
    """Return the layout of a resized batch of images, which keeps its channels last if the input has them so."""
    shape = (*x.shape[: -len(size)], *size)
    if 0 in shape or 0 in x.shape:
        raise SameEverywhere("it is empty, or an error")
    if math.prod(shape) >= 1 << 31:
        raise Unsupported("its result has 2^31 values or more")
    return TensorLayout.channels_last(x.dtype, shape) if x.is_channels_last else TensorLayout.dense(x.dtype, shape)


def _divided(total: Real, first: Real, second: Real) -> Real:
    return total / first / second


def _times_inverse(total: Real, height: Real, width: Real, format: Format) -> Real:
    return total * (1 / (height * width).to(format)).to(format)


class AveragePool(FixedOperator):
    """Along each axis, `windows` has every window's first and last place, which may lie in the padding."""

    names = ("avg_pool2d", "_adaptive_avg_pool2d")

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        self.layout = x = call.tensor("self")
        self.format = float_format(x.dtype)
        if len(x.shape) not in (3, 4):
            raise Malformed(f"expected three or four axes, found {x.shape}")
        if call.integer("divisor_override", 1) == 0:
            raise Malformed("its divisor is zero")
        if self.name == "avg_pool2d":
            kernel = pair(call, "kernel_size", [])
            self.steps = list(zip(kernel, pair(call, "stride", kernel), pair(call, "padding", [0]), strict=True))
            size = [self._count(length, *steps) for length, steps in zip(x.shape[-2:], self.steps, strict=True)]
        else:
            size = pair(call, "output_size", [])
            is_read_in_place = len(x.shape) == 4 and x.is_contiguous and not x.is_channels_last
            if is_read_in_place and x.shape[0] > 1 and x.strides[1] != math.prod(x.shape[2:]):
                raise Unsupported("CUDA's kernel steps between these images by the stride of their one channel")
        self.results = {"out": image_layout(x, tuple(size))}

    def _count(self, length: int, kernel: int, stride: int, padding: int) -> int:
        if not (kernel and stride and 2 * padding <= kernel <= length + 2 * padding):
            raise Malformed(f"a kernel of {kernel} with stride {stride} and padding {padding} does not fit {length}")
        if not self.call.flag("ceil_mode"):
            return (length + 2 * padding - kernel) // stride + 1
        return min(math.ceil((length + 2 * padding - kernel) / stride) + 1, math.ceil((length + padding) / stride))

    def _windows(self, axis: int) -> tuple[Array, Array]:
        """Return where each window starts and ends along the height or the width, padding included."""
        length, count = self.layout.shape[axis - 2], self.results["out"].shape[axis - 2]
        index = np.arange(count)
        if self.name != "avg_pool2d":
            return index * length // count, -(-(index + 1) * length // count)
        kernel, stride, padding = self.steps[axis]
        return index * stride - padding, np.minimum(index * stride - padding + kernel, length + padding)

    def places(self, axis: int) -> tuple[Array, Array]:
        """Return each window's places along the height or the width, and the size by which it is divided.

        A window that has fewer places than the others is filled out with the axis's length.
        """
        length, (starts, ends) = self.layout.shape[axis - 2], self._windows(axis)
        inside = np.maximum(starts, 0), np.minimum(ends, length)
        index = inside[0][:, None] + np.arange((inside[1] - inside[0]).max())
        size = ends - starts if self.call.flag("count_include_pad", True) else inside[1] - inside[0]
        return np.where(index < inside[1][:, None], index, length), size.astype(np.float32)

    def compute(self, inputs: Arrays, recipe: Recipe, target: Target) -> Arrays:
        x = np.pad(inputs["self"], [(0, 0)] * (inputs["self"].ndim - 2) + [(0, 1)] * 2)  # a zero for absent places
        places, sizes = zip(self.places(0), self.places(1), strict=True)
        windows = x[..., places[0][:, None, :, None], places[1][None, :, None, :]]
        windows = windows.reshape(*windows.shape[:-2], -1)
        totals = block_tree(windows.shape[-1], 1).fold(Fold.SUM, windows)[..., 0]

        height, width = sizes[0][:, None], sizes[1]
        if self.name == "avg_pool2d":
            divisor = self.call.integer("divisor_override", 0) or height * width
            return {"out": evaluate(_divided, totals, divisor, 1.0, into=self.format)}
        if self.layout.is_channels_last:
            return {"out": evaluate(_times_inverse, totals, height, width, into=self.format, format=self.format)}
        return {"out": evaluate(_divided, totals, height, width, into=self.format)}
