"""Reduce a difference in any operator but a product, by setting values of its inputs to zero.

The shapes stay, since they choose the kernel.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from samebits.base.errors import BadValue
from samebits.formats.arrays import Array, differing, words_of
from samebits.formats.compare import Gap
from samebits.formats.format import format_of
from samebits.ops.base.numbers import MASKED
from samebits.ops.base.pieces import Arrays, Piece
from samebits.recordings.flow.values import BackEnd

_FEWEST_TRIALS, _MOST_TRIALS = 200, 4000
_MOST_WORK = 1 << 29  # input values, over all the trials


class CallSide(NamedTuple):
    """One side's call, with its own inputs. Those of a larger batch contain the other side's."""

    back_end: BackEnd
    inputs: Arrays

    def piece(self) -> Piece:
        outputs = self.back_end.compute(self.inputs)
        return Piece(self.inputs, {name: np.asarray(x) for name, x in outputs.items()})


class FoundCall(NamedTuple):
    sides: Sequence[CallSide]
    origin: str


def difference(sides: Sequence[CallSide], is_finite: bool = False) -> Gap | None:
    """Return how the outputs that have the same inputs on both sides differ, or None if none does.

    With `is_finite`, only a difference between finite numbers counts.
    """
    ours, theirs = (side.back_end.operator for side in sides)
    for one, two in ours.shared(sides[0].piece(), theirs, sides[1].piece()):
        for name, x in one.outputs.items():
            y = two.outputs[name]
            wrong = differing(x, y)
            if is_finite:
                wrong = wrong & np.isfinite(x) & np.isfinite(y)
            if wrong.any():
                return one._replace(outputs={name: x}).compare({name: np.where(wrong, y, x)})
    return None


def reduced(sides: Sequence[CallSide]) -> tuple[Sequence[CallSide], Gap, bool]:
    """Return the sides with as few values as still differ, their difference, and whether no other value can go."""
    search = _Search(sides)
    # The sides may hold a value at different places, so first each distinct value goes from both at once.
    values = {name: np.unique(np.concatenate(words)) for name, words in search.droppable_words().items()}
    search.drop(values, search.without_values)
    groups: list[tuple[int, ...]] = [(0, 1)]
    if sides[0].back_end.operator.input_types() != sides[1].back_end.operator.input_types():
        groups = [(0,), (1,)]
    for group in groups:
        places = {name: np.flatnonzero(_droppable(name, x)) for name, x in search.sides[group[0]].inputs.items()}
        search.drop(places, lambda name, some, group=group: search.without_places(group, name, some))  # type: ignore[misc]
    gap = difference(search.sides, search.is_finite)
    if gap is None:
        raise BadValue("the sides differed once and then agreed, so one of them does not repeat")
    return search.sides, gap, search.trials > 0


def _droppable(name: str, x: Array) -> Array:
    """Mark the values that may become zero. Indices and masks may not, since they say what is computed."""
    if not format_of(x.dtype) or name == "attn_bias":
        return np.zeros(x.shape, bool)
    with np.errstate(invalid="ignore"):
        return np.asarray((words_of(x) != 0) & ~(x.astype(np.float32) < MASKED))


class _Search:
    """The smallest case so far, and how many more trials it may make."""

    def __init__(self, sides: Sequence[CallSide]) -> None:
        self.sides = sides
        self.is_finite = difference(sides, is_finite=True) is not None
        size = sum(x.size for side in sides for x in side.inputs.values())
        self.trials = min(max(_MOST_WORK // max(size, 1), _FEWEST_TRIALS), _MOST_TRIALS)

    def droppable_words(self) -> dict[str, list[Array]]:
        found: dict[str, list[Array]] = {}
        for side in self.sides:
            for name, x in side.inputs.items():
                found.setdefault(name, []).append(words_of(x)[_droppable(name, x)])
        return found

    def without_values(self, name: str, words: Array) -> list[CallSide]:
        return [_zeroed(side, name, lambda x: np.isin(x, words)) for side in self.sides]

    def without_places(self, group: Sequence[int], name: str, places: Array) -> list[CallSide]:
        return [_zeroed(side, name, lambda _: places) if i in group else side for i, side in enumerate(self.sides)]

    def drop(self, items: dict[str, Array], without: Callable[[str, Array], Sequence[CallSide]]) -> None:
        """Drop ever smaller runs of each input's items, until no single one can go or the trials are spent."""
        parts = 1
        while self.trials > 0:
            before = sum(map(len, items.values()))
            for name, own in items.items():
                runs = np.array_split(own, min(parts, len(own))) if len(own) else []
                items[name] = np.concatenate([own[:0], *(run for run in runs if not self._holds(without, name, run))])
            left = max(map(len, items.values()), default=0)
            if sum(map(len, items.values())) < before:
                parts = max(2, math.ceil(parts * sum(map(len, items.values())) / before) * 2)
            elif parts >= left:
                return
            else:
                parts *= 2

    def _holds(self, without: Callable[[str, Array], Sequence[CallSide]], name: str, run: Array) -> bool:
        """Try the case without some items, and keep it if the sides still differ."""
        if self.trials <= 0:
            return False
        self.trials -= 1
        sides = without(name, run)
        try:
            if difference(sides, self.is_finite) is None:
                return False
        except BadValue:  # the operator declines these values
            return False
        self.sides = sides
        return True


def _zeroed(side: CallSide, name: str, chosen: Callable[[Array], Array]) -> CallSide:
    """`chosen` picks from an input's bit patterns, which are in one row."""
    if name not in side.inputs:
        return side
    x = side.inputs[name]
    words = words_of(x).flatten()
    words[chosen(words)] = 0
    return side._replace(inputs=side.inputs | {name: words.view(x.dtype).reshape(x.shape)})
