"""Is an instruction native, or emulated? The signals are Rigel's, with AGXForge's test of contention."""

import statistics
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from samebits.devices.forms import Form
from samebits.devices.machine import Machine
from samebits.formats.format import FP16, FP32
from samebits.units.arithmetic import Widened
from samebits.units.unit import Unit

_KERNEL_SECONDS = 0.004
_POWER_SECONDS = 0.2
_ROUNDS = 3


class Timing(NamedTuple):
    """Rates are in TFLOP/s.

    Attributes:
        overlap: How much of the shorter of two loops, this one and one of FMAs, costs no time beside the other.
    """

    rate: float
    fma_rate: float
    overlap: float
    watts: float | None


@dataclass(frozen=True)
class Datapath:
    """Attributes:
    verdict: `emulated` is built from other instructions; `ordinary` is itself one of the ordinary cores'.
    rate: In TFLOP/s, with operands that are already on the chip.
    of_fp16: The rate over this instruction's best with fp16.
    of_alu: The rate over the best that a loop of fp32 FMAs reached.
    overlap: Near 1 if it runs beside an FMA loop at no cost, and near 0 if the two take turns.
    """

    verdict: Literal["native", "emulated", "ordinary", "undetermined"]
    reason: str
    opcodes: dict[str, int] | None
    rate: float | None = None
    of_fp16: float | None = None
    of_alu: float | None = None
    overlap: float | None = None
    watts: float | None = None


def timing(machine: Machine, form: Form) -> Timing | None:
    def run(turns: int, fma_turns: int) -> tuple[float, int, int]:
        return machine.loop(form, turns, fma_turns) or (0.0, 0, 0)

    if not run(8, 8)[0]:  # which also loads the code
        return None
    turns = fma_turns = 32
    for _ in range(2):
        turns = max(1, round(turns * _KERNEL_SECONDS / run(turns, 0)[0]))
        fma_turns = max(1, round(fma_turns * _KERNEL_SECONDS / run(0, fma_turns)[0]))
    rounds = [[run(*each) for each in ((turns, 0), (0, fma_turns), (turns, fma_turns))] for _ in range(_ROUNDS)]
    alone, fmas, both = (statistics.median(each[0] for each in column) for column in zip(*rounds, strict=True))
    _, work, fma_work = rounds[0][2]
    overlap = (alone + fmas - both) / min(alone, fmas)
    return Timing(2e-12 * work / alone, 2e-12 * fma_work / fmas, overlap, _watts(machine, form, 4 * turns))


def _watts(machine: Machine, form: Form, turns: int) -> float | None:
    """Between two steps of the energy counter, which moves about ten times a second."""
    last, give_up = machine.joules(), time.perf_counter() + 2
    steps: list[tuple[float, float]] = []
    while last is not None and time.perf_counter() < give_up:
        machine.loop(form, turns, 0)
        if (now := machine.joules()) is not None and now != last:
            steps.append((time.perf_counter(), last := now))
            if (seconds := steps[-1][0] - steps[0][0]) > _POWER_SECONDS:
                return (now - steps[0][1]) / seconds
    return None


def datapaths(
    timings: Mapping[Form, Timing | None],
    opcodes: Mapping[Form, Sequence[str] | None],
    units: Mapping[Form, Unit | None],
) -> Iterator[tuple[Form, Datapath]]:
    timed = {form: each for form, each in timings.items() if each}
    ceiling = max((each.fma_rate for each in timed.values()), default=0)
    for form, codes in opcodes.items():
        counts, own = None if codes is None else dict(Counter(codes)), timed.get(form)
        verdict = _verdict(form, counts, units[form], own and own.rate / ceiling)
        if own is None:
            yield form, Datapath(*verdict, counts)
            continue
        halves = (
            t.rate for f, t in timed.items() if (f.instruction, *f.formats) == (form.instruction, FP16, FP16, FP32)
        )
        half = max(halves, default=None)
        yield form, Datapath(*verdict, counts, own.rate, half and own.rate / half, own.rate / ceiling, *own[2:])


def _verdict(
    form: Form, opcodes: dict[str, int] | None, unit: Unit | None, of_alu: float | None
) -> tuple[Literal["native", "emulated", "ordinary", "undetermined"], str]:
    """Machine code decides where there is any. An opcode of its own does not prove separate hardware: rates do."""
    matrix = [name for name in opcodes or () if "mma" in name.lower().partition(".")[0] or "mfma" in name]
    if form.instruction == "fma":
        return "ordinary", "the ordinary cores"
    if opcodes and not matrix:
        return "emulated", "on the ordinary cores"
    if matrix and form.formats.a.word.itemsize == 1 and all(name.startswith("HMMA") for name in matrix):
        return "emulated", f"through {'bf16' if 'BF16' in matrix[0] else 'fp16'} matrix instructions"
    if matrix:
        return "native", "matrix instructions alone" if len(matrix) == len(opcodes or ()) else "matrix instructions"
    if unit and isinstance(unit.arithmetic, Widened):
        return "emulated", f"its arithmetic is that of {unit.arithmetic.format} instructions and an addition"
    if of_alu and of_alu > 2.5:  # packed 16-bit FMAs reach twice the fp32 rate
        return "native", "faster than the ordinary cores can be"
    return "undetermined", "there is no machine code to read, and its rate proves nothing"
