"""Where, and by how much, two results differ."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from samebits.compiled import in_default_fp_state
from samebits.formats.arrays import Array, differing
from samebits.formats.casting import round_to
from samebits.formats.format import FP64, as_format
from samebits.gemm.comparing import ulps


@dataclass(frozen=True)
class Gap:
    """Sizes are taken over the pairs of outputs that are both finite.

    Attributes:
        first: The matrix, row and column of the first output that differs.
        values: What each side has there, in decimal and as bits.
    """

    compared: int = 0
    differing: int = 0
    max_ulps: int = 0
    max_difference: float = 0.0
    first: tuple[int, ...] = ()
    values: tuple[str, ...] = ()

    def __str__(self) -> str:
        count = f"{self.differing:,} of {self.compared:,} outputs differ{'s' * (self.differing == 1)}"
        size = f", by at most {self.max_ulps:,} ulp and {self.max_difference:.3g}" * bool(self.max_ulps)
        return count + size + (f"; at {list(self.first)}, {' against '.join(self.values)}" if self.differing else "")


def shown(x: Array) -> str:
    """Of an array that holds one number."""
    format = as_format(x.dtype)
    return f"{round_to(x, FP64).item():.{17 if format == FP64 else 9}g} ({format.hex(x.view(format.word).item())})"


@in_default_fp_state
def gap(x: Array, y: Array, places: Sequence[Any]) -> Gap:
    """`places` gives, for each axis of the whole result, an array of the outputs' indices that broadcasts to x."""
    if not (wrong := differing(x, y)).any():
        return Gap(x.size)
    x, y = x[wrong], y[wrong]
    indices = [np.broadcast_to(each, wrong.shape)[wrong] for each in places]
    at = np.arange(len(x))
    for each in indices:
        at = at[each[at] == each[at].min()]
    with np.errstate(all="ignore"):
        distance = np.abs(round_to(x, FP64) - round_to(y, FP64))
    finite = np.isfinite(distance)
    sizes = int(ulps(x[finite], y[finite], as_format(x.dtype)).max(initial=0)), float(distance[finite].max(initial=0))
    first = tuple(int(each[at[0]]) for each in indices)
    return Gap(wrong.size, len(x), *sizes, first, (shown(x[at[:1]]), shown(y[at[:1]])))


def joined(gaps: Iterable[Gap]) -> Gap:
    """The same however a result was cut up."""
    total = Gap()
    for each in gaps:
        total = dataclasses.replace(
            min(total, each, key=lambda x: (not x.differing, x.first)),
            compared=total.compared + each.compared,
            differing=total.differing + each.differing,
            max_ulps=max(total.max_ulps, each.max_ulps),
            max_difference=max(total.max_difference, each.max_difference),
        )
    return total
