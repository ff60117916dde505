"""Which kernel cuDNN takes for a call, from calls that were recorded on an H100.

Its choice is not published. A call that was not recorded gets what most of the nearest ones would give it.
"""

import csv
import functools
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from samebits.base import packaged
from samebits.base.schema import from_data
from samebits.formats.format import Format, as_format
from samebits.ops.convolution.geometry import Geometry
from samebits.ops.convolution.input_gradient import InputRecipe
from samebits.ops.convolution.kernels import ConvolutionRecipe, Kernel
from samebits.ops.convolution.weight_gradient import WeightRecipe

DATA = "ops/convolution/data/h100.csv"
GRADIENTS = "ops/convolution/data/h100-gradients.json"
COLUMNS = (
    *("format", "channels last", "batch", "channels", "filters", "groups"),
    *(f"{name} {axis}" for name in Geometry._fields[4:] for axis in ("down", "across")),
    *(f"kernel's {name}" for name in Kernel._fields),
)
_NEIGHBOURS = 7
T = TypeVar("T")


class Problem(NamedTuple):
    """All that cuDNN's choice depends on, with its default settings. `format` is tf32 where that is allowed."""

    format: Format
    is_channels_last: bool
    sizes: Geometry

    @staticmethod
    def of(row: Sequence[Any]) -> "Problem":
        is_last, *sizes = map(int, row[1:])
        geometry = Geometry(*sizes[:4], *zip(sizes[4::2], sizes[5::2], strict=True))  # type: ignore[arg-type]
        return Problem(as_format(row[0]), bool(is_last), geometry)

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
    for *row, arithmetic, channels, woven, slices, slicing in csv.reader(packaged.text(DATA).splitlines()[1:]):
        found[Problem.of(row)] = Kernel(arithmetic, int(channels), int(woven), int(slices), slicing)  # type: ignore[arg-type]
    return found


class _Neighbours:
    """Finds the recorded calls that are most like another."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self._by_kind = defaultdict[tuple[object, ...], list[Problem]](list)
        for problem in problems:
            self._by_kind[problem.kind].append(problem)
        self._places = {kind: np.array([x.place for x in own]) for kind, own in self._by_kind.items()}

    def vote(self, problem: Problem, recipe_of: Callable[[Problem], T | None], skipped: int = 0) -> T | None:
        """Return the recipe that the nearest calls give the most weight, leaving out the `skipped` nearest of all."""
        if problem.kind not in self._places:
            return None
        distances, votes = np.abs(self._places[problem.kind] - problem.place).sum(1), defaultdict[T, float](float)
        for index in np.argsort(distances, kind="stable")[skipped : skipped + _NEIGHBOURS]:
            if recipe := recipe_of(self._by_kind[problem.kind][index]):
                votes[recipe] += 1 / (0.5 + distances[index]) ** 2
        return max(votes, key=votes.__getitem__, default=None)


@functools.cache
def _neighbours() -> _Neighbours:
    return _Neighbours(recorded())


def predicted(problem: Problem, format: Format, skipped: int = 0) -> ConvolutionRecipe | None:
    """Return the recipe that the nearest recorded calls vote for, or None if none is of its kind.

    A split is never predicted, since its number of parts changes from one size to the next.

    Args:
        format: That of the operands.
        skipped: How many of the nearest to leave out, which lets a recorded call test the prediction.
    """
    return _neighbours().vote(
        problem, lambda each: Kernel(*recorded()[each][:3]).recipe(problem.sizes, format), skipped
    )


class GradientTable:
    """The recipes of the gradients of recorded calls.

    Its file lists the distinct `recipes` of each gradient. Each of its `calls` is a problem's row, and then the numbers
    of the recipes in the order of `ENTRIES`, or -1 where none was found.
    """

    ENTRIES = (("of_input", False), ("of_input", True), ("of_weight", False), ("of_weight", True))
    """Each gradient, and whether deterministic algorithms were on."""

    def __init__(self, document: Any) -> None:
        self._recipes, count = document["recipes"], len(self.ENTRIES)
        self._calls = {Problem.of(row[:-count]): row[-count:] for row in document["calls"]}
        self._neighbours = _Neighbours(self._calls)

    def _recorded(self, name: str, problem: Problem, is_deterministic: bool) -> Any:
        if (
            problem not in self._calls
            or (number := self._calls[problem][self.ENTRIES.index((name, is_deterministic))]) < 0
        ):
            return None
        return from_data(InputRecipe if name == "of_input" else WeightRecipe, self._recipes[name][number], GRADIENTS)

    def has(self, name: str, problem: Problem, is_deterministic: bool) -> bool:
        return self._recorded(name, problem, is_deterministic) is not None

    def recipe(self, name: str, problem: Problem, is_deterministic: bool) -> Any:
        """Return a gradient's recorded recipe, or else the one that the nearest calls vote for, or else None."""

        def offered(each: Problem) -> Any:
            found = self._recorded(name, each, is_deterministic)
            return found and found.for_other_sizes()

        return self._recorded(name, problem, is_deterministic) or self._neighbours.vote(problem, offered)


@functools.cache
def gradients() -> GradientTable:
    return GradientTable(json.loads(packaged.text(GRADIENTS)))
