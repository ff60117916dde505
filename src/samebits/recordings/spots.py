"""A spot check: which outputs it takes, and what it can miss."""

import math
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from samebits.formats.arrays import Array

_FRACTION = 0.01


@dataclass(frozen=True)
class SpotCheck:
    """Each chance is over the choice of seed, and holds only if the recording was made before the seed was known.

    Attributes:
        misses_one_call: The chance of missing one call whose outputs are all wrong.
        misses_one_percent: The most chance of missing a fault in 1% of every call's outputs.
        misses_one_output: The most chance of missing one wrong output.
    """

    seed: int
    misses_one_call: float
    misses_one_percent: float
    misses_one_output: float

    def __str__(self) -> str:
        return (
            f"This is a spot check with seed {self.seed}. Among the calls that it can check, its chance of missing one "
            "that is all wrong is "
            f"{self.misses_one_call:.3g}; a fault in 1% of every call's outputs, at most "
            f"{self.misses_one_percent:.3g}; a single wrong output, at most {self.misses_one_output:.8g}."
        )


class Spots:
    """Every call has an equal share of the outputs, or all of its own if those are fewer, so that small ones count."""

    def __init__(self, sizes: Sequence[int], count: int, seed: int | None) -> None:
        self._sizes, self._seed = sizes, secrets.randbits(63) if seed is None else seed
        counts, left = np.array(sizes, np.int64), min(count, sum(sizes))
        order = np.argsort(counts, kind="stable")
        filled = 0
        while filled < len(order) and counts[order[filled]] <= left // (len(order) - filled):
            left, filled = left - int(counts[order[filled]]), filled + 1
        rest = order[filled:]
        share, spare = divmod(left, max(len(rest), 1))
        counts[rest] = share
        counts[np.random.default_rng(self._seed).permutation(rest)[:spare]] += 1
        self.counts: list[int] = counts.tolist()
        mean = share + spare / max(len(rest), 1)
        chances = max(1 - mean, 0.0), math.pow(1 - _FRACTION, sum(self.counts)), 1 - mean / max(sizes)
        self.check = SpotCheck(self._seed, *chances) if len(rest) else SpotCheck(self._seed, 0.0, 0.0, 0.0)

    def outputs(self, index: int) -> Array:
        """Their row-major numbers in one call."""
        rng = np.random.default_rng([self._seed, index])
        return np.sort(rng.choice(self._sizes[index], self.counts[index], replace=False, shuffle=False))
