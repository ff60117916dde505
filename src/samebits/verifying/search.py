"""Look for a way in which the GPU could have given a transcript, where its attention does not repeat.

A path is a set of forks. It is followed until it departs from the transcript, and each later fork that it met on the
way then makes a new path. Those of the path that got furthest are tried first, starting with the nearest.
"""

import heapq
import itertools
from dataclasses import dataclass
from typing import Any, Protocol

from samebits.verifying.attention import Fork
from samebits.verifying.result import Departure

_LONGEST_PASS, _GROWTH = 1024, 8


class Follower(Protocol):
    def __call__(self, first: int, end: int, taken: tuple[Fork, ...], /) -> tuple[Departure | None, list[Fork]]:
        """Run some steps on from the last run of those before them. Return their first departure and their forks."""


@dataclass(frozen=True)
class Outcome:
    """The path that got furthest.

    Attributes:
        tried: The number of paths that were followed.
        is_exhaustive: Whether no other path is left.
    """

    path: tuple[Fork, ...]
    departure: Departure | None
    tried: int
    is_exhaustive: bool


class Search:
    """Searches steps 1 to `end`. It gives up after `most_tries` paths in a row that get no further."""

    def __init__(self, follow: Follower, end: int, most_tries: int) -> None:
        self._follow, self._end, self._most_tries = follow, end, most_tries
        self._path: tuple[Fork, ...] = ()
        self._reached = 1  # the cache is that of `_path` for the steps before this one

    def run(self) -> Outcome:
        waiting: list[Any] = [((0,), 0, ())]
        order, best, tried, fruitless = itertools.count(1), None, 0, 0
        while waiting and fruitless <= self._most_tries:
            path = heapq.heappop(waiting)[-1]
            departure, forks = self.followed(path)
            tried, fruitless = tried + 1, fruitless + 1
            if not departure:
                return Outcome(path, None, tried, True)
            if not best or departure.step > best[1].step:
                best, fruitless = (path, departure), 1
            for fork in forks:
                if fork.step <= departure.step and (not path or fork[:4] > path[-1][:4]):
                    at_this_step = sum(each.step == fork.step for each in path)
                    rank = -departure.step, departure.step - fork.step + at_this_step
                    heapq.heappush(waiting, (rank, next(order), (*path, fork)))
        assert best
        return Outcome(*best, tried, not waiting)

    def followed(self, path: tuple[Fork, ...]) -> tuple[Departure | None, list[Fork]]:
        """Follow a path until it departs. A path with a new fork will likely fail, so its first passes are short."""
        newest = path[-1].step if path else 1
        first = min(self._reached, newest, *(fork.step for fork in {*path} ^ {*self._path}))
        self._path, forks, count = path, [], newest - first + 1 if path else _LONGEST_PASS
        while first < self._end:
            self._reached = min(first + min(count, _LONGEST_PASS), self._end)
            departure, met = self._follow(first, self._reached, path)
            forks += met
            if departure:
                return departure, forks
            first, count = self._reached, count * _GROWTH
        return None, forks
