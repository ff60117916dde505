"""Which kernel cuDNN takes for a call, from calls that were recorded on an H100.

Its choice is not published. A call that was not recorded gets what most of the nearest ones would give it.
"""

import csv
import functools
import math
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from samebits.base import packaged
from samebits.formats.arrays import Array
from samebits.formats.format import Format, as_format
from samebits.ops.convolution.geometry import Geometry
from samebits.ops.convolution.kernels import ConvolutionRecipe, Kernel

DATA = "ops/convolution/data/h100.csv"
COLUMNS = (
    *("format", "channels last", "batch", "channels", "filters", "groups"),
    *(f"{name} {axis}" for name in Geometry._fields[4:] for axis in ("down", "across")),
    *(f"kernel's {name}" for name in Kernel._fields),
)
_NEIGHBOURS = 7


class Problem(NamedTuple):
    """All that cuDNN's choice depends on, with its default settings. `format` is tf32 where that is allowed."""

    format: Format
    is_channels_last: bool
    sizes: Geometry

    def as_row(self) -> list[object]:
        pairs = (number for pair in self.sizes[4:] for number in pair)
        return [self.format.name, int(self.is_channels_last), *self.sizes[:4], *pairs]

    @property
    def kind(self) -> tuple[object, ...]:
        """What calls must share to be compared at all."""
        format = "fp16" if self.format.itemsize == 2 else self.format.name
        return format, self.is_channels_last, self.sizes.is_depthwise, self.sizes.taps == 1

    @property
    def place(self) -> list[float]:
        """Coordinates in which calls that are close mostly get the same kernel."""
        sizes = self.sizes
        outputs = sizes.batch * math.prod(sizes.result_size)
        scales = [
            (sizes.depth, 1.5),
            (sizes.filters / sizes.groups, 1),
            (outputs, 0.8),
            (sizes.taps, 0.7),
            (sizes.batch, 0.2),
        ]
        scales += [(sizes.groups, 0.5), (sizes.stride[1], 0.5), (sizes.dilation[1], 0.5)]
        flags = [
            (sizes.size[0] == 1, 1),
            (self.format.name == "bf16", 0.5),
            (sizes.depth % 8 == 0, 1),
            (sizes.groups > 1, 1),
        ]
        return [*(math.log2(x) * weight for x, weight in scales), *(x * weight for x, weight in flags)]


@functools.cache
def recorded() -> dict[Problem, Kernel]:
    found = {}
    for format, *numbers, arithmetic, channels, woven, slices, slicing in csv.reader(
        packaged.text(DATA).splitlines()[1:]
    ):
        is_last, *sizes = map(int, numbers)
        geometry = Geometry(*sizes[:4], *zip(sizes[4::2], sizes[5::2], strict=True))  # type: ignore[arg-type]
        kernel = Kernel(arithmetic, int(channels), int(woven), int(slices), slicing)  # type: ignore[arg-type]
        found[Problem(as_format(format), bool(is_last), geometry)] = kernel
    return found


@functools.cache
def _by_kind() -> dict[tuple[object, ...], tuple[Array, list[Kernel]]]:
    grouped = defaultdict[tuple[object, ...], list[Problem]](list)
    for problem in recorded():
        grouped[problem.kind].append(problem)
    return {kind: (np.array([x.place for x in own]), [recorded()[x] for x in own]) for kind, own in grouped.items()}


def predicted(problem: Problem, format: Format, skipped: int = 0) -> ConvolutionRecipe | None:
    """Return the recipe that the nearest recorded calls vote for, or None if none is of its kind.

    A split is never predicted, since its number of parts changes from one size to the next.

    Args:
        format: That of the operands.
        skipped: How many of the nearest to leave out, which lets a recorded call test the prediction.
    """
    if problem.kind not in _by_kind():
        return None
    places, kernels = _by_kind()[problem.kind]
    distances, votes = np.abs(places - problem.place).sum(1), Counter[ConvolutionRecipe]()
    for index in np.argsort(distances, kind="stable")[skipped : skipped + _NEIGHBOURS]:
        recipe = Kernel(*kernels[index][:3]).recipe(problem.sizes, format)
        votes[recipe] += 1 / (0.5 + distances[index]) ** 2
    return max(votes, key=votes.__getitem__, default=None)
