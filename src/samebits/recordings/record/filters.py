"""What a recording keeps of a run."""

import fnmatch
import math
import sys
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from samebits.base.checks import check_choice, check_range, plain
from samebits.base.errors import BadType, BadValue
from samebits.base.wording import listed
from samebits.formats.tensors import Shape
from samebits.ops.base.pieces import Grid, Selection

_BUDGET, _BUDGET_WITHOUT_WEIGHTS = 24, 2  # megabytes


@dataclass(frozen=True)
class Filters:
    """The keyword arguments of `record`."""

    modules: tuple[str, ...] = ()
    calls: range | None = None
    lines: int | None = None
    weights: bool = True
    budget: float | None = None

    @staticmethod
    def of(modules: Any, calls: Any, lines: Any, weights: Any = True, budget: Any = None) -> "Filters":
        """Check a user's arguments."""
        if modules is None:
            modules = ()
        patterns = tuple(modules) if isinstance(modules, Iterable) and not isinstance(modules, str) else (modules,)
        for each in patterns:
            if not isinstance(each, str):
                raise BadType(f"modules must be names or patterns, such as '*.mlp', not {type(each).__name__}")
        if calls is not None and not isinstance(calls, range):
            raise BadType(f"calls must be a range, such as range(10, 20), not {type(calls).__name__}")
        if calls is not None and (not calls or calls.step != 1 or calls.start < 0):
            raise BadValue(f"calls count from 0 in steps of 1, so {calls} keeps nothing or skips some")
        if lines is not None:
            check_range("lines", plain(lines), 1, 1 << 20)
        check_choice("weights", plain(weights), (False, True))
        if budget is not None and not (type(plain(budget)) in (int, float) and budget >= 0):
            raise BadValue(f"budget must be a number of megabytes, from 0 to infinity, not {budget!r:.40}")
        if lines is not None and (budget is not None or not weights):
            raise BadValue(
                "lines stores samples, which nothing can compute again, so it takes no budget and keeps weights"
            )
        return Filters(patterns, calls, plain(lines), plain(weights), plain(budget))

    @property
    def budget_bytes(self) -> float:
        if self.lines:
            return math.inf
        default = _BUDGET if self.weights else _BUDGET_WITHOUT_WEIGHTS
        return (default if self.budget is None else min(self.budget, sys.maxsize)) * 1e6

    def keeps(self, module: str) -> bool:
        """Whether a module matches a pattern, or is inside one that does."""
        patterns = (pattern + ending for pattern in self.modules for ending in ("", ".*"))
        return not self.modules or any(fnmatch.fnmatchcase(module, pattern) for pattern in patterns)

    def unmatched(self, modules: Collection[str]) -> tuple[str, ...]:
        """Return the patterns that keep none of these modules."""
        return tuple(pattern for pattern in self.modules if not any(map(Filters((pattern,)).keeps, modules)))

    def selection(self, grid: Grid | None) -> Selection:
        """Return the matrices, rows and columns to keep of a call."""
        if not (grid and self.lines) or max(grid.shape) <= self.lines:
            return ()
        return tuple(_sample(size, self.lines) for size in grid.shape)

    def __str__(self) -> str:
        parts = []
        if self.modules:
            parts.append(f"the modules {listed(self.modules, 'and')}")
        if calls := self.calls:
            parts.append(f"calls {calls.start} " + ("and later" if calls.stop == sys.maxsize else f"to {calls[-1]}"))
        if self.lines:
            parts.append(f"{self.lines} rows and columns of each product")
        return "; ".join(parts)


def _sample(size: int, count: int) -> Shape:
    """Take half the indices from the start, which runs at other batch sizes share, and space the rest evenly."""
    if size <= count:
        return tuple(range(size))
    spaced = count // 2
    first = count - spaced
    return (*range(first), *(first - 1 + (size - first) * step // spaced for step in range(1, spaced + 1)))
