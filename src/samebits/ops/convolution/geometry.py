"""The sizes of a convolution. One along a single axis is taken as an image of one row."""

import math
from typing import NamedTuple

from samebits.ops.base.call import Malformed, OpCall, SameEverywhere, Unsupported


class Geometry(NamedTuple):
    """Every pair is for the height and then the width.

    Attributes:
        channels: Those of the input.
        filters: The channels of the output.
    """

    batch: int
    channels: int
    filters: int
    groups: int
    size: tuple[int, int]
    window: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]

    @staticmethod
    def of(call: OpCall) -> "Geometry":
        x, weight, groups = call.tensor("input").shape, call.tensor("weight").shape, call.integer("groups")
        if len(x) != len(weight) or len(x) < 3:
            raise Malformed(f"expected an input and a weight with as many axes, found {x} and {weight}")
        if call.flag("transposed") or len(x) > 4:
            raise Unsupported("it is transposed, or has more than two dimensions")
        if 0 in x + weight:
            raise SameEverywhere("it is empty, or an error")
        if groups < 1 or weight[0] % groups or weight[1] * groups != x[1]:
            raise Malformed(f"a weight of {weight} does not fit {x} in {groups} groups")

        def pair(values: tuple[int, ...] | list[int], least: int) -> tuple[int, int]:
            if len(values) not in (1, len(x) - 2) or min(values) < least:
                raise Malformed(f"expected a number from {least} up for each axis, found {values!r:.40}")
            return least if len(x) == 3 else values[0], values[-1]

        steps = (pair(call.integers(name), int(name != "padding")) for name in ("stride", "padding", "dilation"))
        found = Geometry(x[0], x[1], weight[0], groups, pair(x[2:], 1), pair(weight[2:], 1), *steps)
        if min(found.result_size) < 1:
            raise Malformed(f"a window of {weight[2:]} does not fit in {x[2:]}")
        return found

    @property
    def reach(self) -> tuple[int, int]:
        """The height and width that a window spans, gaps included."""
        height, width = ((size - 1) * gap + 1 for size, gap in zip(self.window, self.dilation, strict=True))
        return height, width

    @property
    def result_size(self) -> tuple[int, int]:
        axes = zip(self.size, self.padding, self.reach, self.stride, strict=True)
        height, width = ((size + 2 * padding - reach) // stride + 1 for size, padding, reach, stride in axes)
        return height, width

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.batch, self.channels, *self.size

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.filters, self.depth, *self.window

    @property
    def result_shape(self) -> tuple[int, ...]:
        return self.batch, self.filters, *self.result_size

    @property
    def taps(self) -> int:
        """The number of places in a window."""
        return math.prod(self.window)

    @property
    def depth(self) -> int:
        """The number of channels that one filter reads."""
        return self.channels // self.groups

    @property
    def is_depthwise(self) -> bool:
        return self.depth == 1 < self.groups
