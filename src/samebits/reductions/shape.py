"""Work out how PyTorch's reduction kernel walks a tensor.

The kernel sees every reduction as a matrix, with a row for each output and that output's inputs along the row. The
order within a row, and the launch shape, follow from the tensor's strides. The rules are those of PyTorch's
`TensorIterator`.
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from samebits.formats.arrays import Array
from samebits.formats.tensors import TensorLayout


class Run(NamedTuple):
    """One axis, or several neighbouring axes that step through memory as one would."""

    size: int
    stride: int


class ReductionShape:
    """A tensor's axes, sorted into those that are reduced and those that are kept.

    Attributes:
        reduced: The reduced axes as runs, the fastest in memory first. Axes of length 1 are left out.
        kept: The other axes as runs, the last one first.
        inputs: The number of inputs of each output.
        outputs: The number of outputs.
        start: The tensor's offset from an aligned address, in elements.
    """

    def __init__(self, layout: TensorLayout, axes: Collection[int], itemsize: int, keepdim: bool) -> None:
        runs = list(map(Run, layout.shape, layout.strides))
        last_first = range(len(runs))[::-1]
        of_length_one = [axis for axis in last_first if runs[axis].size == 1]
        # An axis of length 1 that the result drops is sorted too, and can move another axis past a broadcast one.
        to_sort = [axis for axis in last_first if axis in axes and not (keepdim and axis in of_length_one)]
        reduced = [axis for axis in _by_rising_stride(to_sort, runs) if axis not in of_length_one]
        kept = [axis for axis in last_first if axis not in axes and axis not in of_length_one]
        self._axis_order = [*of_length_one, *reversed(kept), *reversed(reduced)]
        self.reduced = _merged([runs[axis] for axis in reduced])
        self.kept = _merged([runs[axis] for axis in kept])
        self.inputs = math.prod(run.size for run in self.reduced)
        self.outputs = math.prod(run.size for run in self.kept)
        self.start = layout.offset // itemsize

    @property
    def is_inner(self) -> bool:
        """Whether an output's inputs lie closer together in memory than the inputs of neighbouring outputs do."""
        if not self.kept or not self.reduced:
            return True
        return self.reduced[0].stride < self.kept[0].stride

    def as_rows(self, x: Array) -> Array:
        """Return x as a matrix with a row for each output, in the order in which the kernel numbers its inputs."""
        return x.transpose(self._axis_order).reshape(self.outputs, self.inputs)

    def row_starts(self) -> Array:
        """Return each row's offset from an aligned address, in elements."""
        starts = np.array([self.start])
        for size, stride in self.kept:
            starts = np.add.outer(np.arange(size) * stride, starts).ravel()
        return starts


def _by_rising_stride(axes: Sequence[int], runs: Sequence[Run]) -> list[int]:
    """Sort axes by insertion, as PyTorch does. A broadcast axis has no order against any other, and is passed over."""
    order = list(axes)
    for first in range(1, len(order)):
        place = first
        for earlier in reversed(range(first)):
            before, moving = runs[order[earlier]], runs[order[place]]
            if before.stride == 0 or moving.stride == 0:
                continue
            if before.stride < moving.stride:
                break
            if before.stride > moving.stride or before.size > moving.size:
                order[earlier], order[place] = order[place], order[earlier]
                place = earlier
    return order


def _merged(runs: Sequence[Run]) -> list[Run]:
    merged: list[Run] = []
    for run in runs:
        if merged and merged[-1].size * merged[-1].stride == run.stride:
            merged[-1] = Run(merged[-1].size * run.size, merged[-1].stride)
        else:
            merged.append(run)
    return merged
