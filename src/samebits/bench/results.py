"""Hold what a benchmark measured, compute its statistics, and read and write its file."""

import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from samebits.base.atomic import write_file
from samebits.base.documents import RESULT_VERSION, body, reading, result
from samebits.base.errors import BadValue
from samebits.base.schema import from_data, to_data
from samebits.formats.arrays import Array
from samebits.perf.chips import Card
from samebits.perf.throughput import Design

MAX_ROUNDS = 1000
MAX_BYTES = 1 << 22
_RESAMPLES = 1000


class Median(NamedTuple):
    """A median, and its 95% bootstrap interval."""

    median: float
    low: float
    high: float

    @staticmethod
    def of(samples: Array) -> "Median":
        medians = np.median(np.random.default_rng(0).choice(samples, (_RESAMPLES, len(samples))), 1)
        return Median(*map(float, (np.median(samples), *np.quantile(medians, (0.025, 0.975)))))


@dataclass(frozen=True)
class Timing:
    """The result of one contender on one problem.

    Attributes:
        check: `bits` if the sampled outputs equal the emulator's, `bound` if they are within a derived rounding bound,
            and otherwise `failed`, in which case there are no seconds.
        detail: Which plan gave the bits, or what went wrong.
        seconds: The time of one call, in each round.
        kernels: The names of the kernels that one call launches.
    """

    contender: str
    check: Literal["bits", "bound", "failed"]
    detail: str
    seconds: tuple[float, ...]
    kernels: tuple[str, ...]
    design: Design | None = None


@dataclass(frozen=True)
class Measurement:
    """The results of all the contenders on one problem, timed in the same rounds.

    Attributes:
        clocks: NVML's readings while they ran.
        megahertz: The clock rate as timed in each round. Only a study has it.
    """

    suite: str
    problem: str
    shape: tuple[int, ...]
    dtype: str
    operations: int
    bytes: int
    timings: tuple[Timing, ...]
    clocks: dict[str, float]
    megahertz: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        name = f"{self.problem!r:.40}"
        rounds = {len(each.seconds) for each in self.timings if each.check != "failed"}
        rounds |= {len(self.megahertz)} - {0}
        if len(rounds) > 1 or not all(0 < count <= MAX_ROUNDS for count in rounds):
            found = f"{sorted(rounds)!r:.40}"
            raise BadValue(f"the contenders on {name} must have the same 1 to {MAX_ROUNDS} rounds, not {found}")
        if any(each.seconds for each in self.timings if each.check == "failed"):
            raise BadValue(f"a contender that failed on {name} cannot have seconds")
        if wrong := [x for each in self.timings for x in each.seconds if not 1e-12 < x < 1e6]:
            raise BadValue(f"the seconds of a call on {name} must be between 1e-12 and 1e6, not {wrong[0]}")
        if not (self.timings and self.operations and self.bytes and all(self.shape)):
            raise BadValue(f"{name} has no contenders or no work: timings, operations, bytes or a size is empty or 0")
        if not all(map(math.isfinite, self.clocks.values())) or not all(1 <= x < 1e6 for x in self.megahertz):
            raise BadValue(f"the clocks on {name} must be finite, and each round's MHz between 1 and 1e6")

    def rate(self, timing: Timing) -> Median | None:
        """Return a contender's TFLOP/s, or None if it failed."""
        return Median.of(self.operations / np.array(timing.seconds) / 1e12) if timing.check != "failed" else None

    def bandwidth(self, timing: Timing) -> Median | None:
        """Return the GB/s at which a contender reads the inputs and writes the results, or None if it failed."""
        return Median.of(self.bytes / np.array(timing.seconds) / 1e9) if timing.check != "failed" else None

    def microseconds(self, timing: Timing) -> Median | None:
        """Return the time of a contender's call, or None if it failed."""
        return Median.of(np.array(timing.seconds) * 1e6) if timing.check != "failed" else None

    def ratio(self, timing: Timing) -> Median | None:
        """Return the first contender's speed over this one's, paired round by round."""
        if timing is (first := self.timings[0]) or "failed" in (first.check, timing.check):
            return None
        return Median.of(np.divide(timing.seconds, first.seconds))


@dataclass(frozen=True)
class BankRow:
    """What the bank solver found for one instruction.

    Attributes:
        banks: How many there are, or 0 if that is undetermined.
        expected: The conflicts that the answer predicts for some further access patterns.
        counted: The conflicts that the profiler counted for those patterns.
    """

    access: str
    bytes: int
    banks: int
    phases: tuple[str, ...]
    expected: tuple[int, ...]
    counted: tuple[int, ...]

    @property
    def confirmation(self) -> str:
        agreeing = sum(x == y for x, y in zip(self.expected, self.counted, strict=False))
        return f"agrees on {agreeing} of {len(self.counted)}" if self.counted else "not asked"


@dataclass(frozen=True)
class Benchmark:
    """The result of `bench`, or of a study of speed."""

    provenance: dict[str, str]
    seed: int
    measurements: tuple[Measurement, ...]
    card: Card | None = None
    banks: tuple[BankRow, ...] = ()

    @property
    def passed(self) -> bool:
        solved = all(row.banks and row.expected == row.counted for row in self.banks)
        return solved and all(timing.check != "failed" for each in self.measurements for timing in each.timings)

    def document(self) -> dict[str, object]:
        return result("benchmark", to_data(self))

    def save(self, path: Path) -> None:
        write_file(path, json.dumps(self.document(), allow_nan=False).encode() + b"\n")

    @staticmethod
    def of(document: object) -> "Benchmark":
        rest = body(document, RESULT_VERSION)
        if rest.pop("kind", None) != "benchmark":
            raise BadValue("it is not a result of `samebits bench` or of a study of speed")
        return from_data(Benchmark, rest, "the result")  # type: ignore[no-any-return]

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Benchmark":
        with reading(path, "a result", MAX_BYTES) as document:
            return Benchmark.of(document)
