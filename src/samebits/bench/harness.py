"""Check each contender's output, and then time them all in turn on inputs that rotate.

This is the method of Rigel (arXiv 2606.12765), with a check that is exact.
"""

import contextlib
import functools
import math
import platform
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from samebits.base.errors import BadValue, Unavailable, optional
from samebits.base.wording import amount
from samebits.bench import suites
from samebits.bench.problems import Expected
from samebits.bench.results import Measurement, Timing
from samebits.bench.suites import Problem
from samebits.capture.live import Live
from samebits.formats.arrays import differing, is_tensor
from samebits.formats.casting import round_to
from samebits.formats.format import FP64, format_of, type_name
from samebits.perf.throughput import Design
from samebits.runtime import cuda, nvrtc, provenance, timing
from samebits.runtime.timing import Job
from samebits.tile import tuning
from samebits.tile.launches.cuda import card_of

_TURN_SECONDS = 4e-3
_WARM_SECONDS = 1.2  # a GPU under load lowers its clocks in about this time
_MAX_CALLS = 2048
_NO_GRAPH = "a CUDA graph cannot hold it ({}); try --no-graphs"
_NVML_SM, _NVML_MEMORY = 1, 2


class BenchGpu:
    """PyTorch's current GPU, with the operations that a benchmark needs from it."""

    def __init__(self) -> None:
        self.torch = torch = optional("torch", "torch")
        if not torch.cuda.is_available() or torch.version.hip:
            raise Unavailable("this needs an NVIDIA GPU that PyTorch can use; --read prints a saved result without one")
        self._live, self.driver = Live(), cuda.device(torch.cuda.current_device())
        self.device, self.gpu = torch.device("cuda", self.driver.index), self.driver.architecture
        self.copies, self.graphed, self.interleaved = timing.copies_past_cache, timing.graphed, timing.interleaved
        self.wait, self.card = torch.cuda.synchronize, card_of(self.driver)

    def kernels(self, jobs: Sequence[Job]) -> list[tuple[str, ...]]:
        """Return the names of the kernels that each job launches."""

        def marked(job: Job) -> None:
            self._live.mark()
            job()

        launches = self._live.profiled([functools.partial(marked, job) for job in jobs])
        return [tuple(launch.name[:200] for launch in each) for each in launches]

    def clocks(self) -> dict[str, float]:
        found = {
            "multiprocessor MHz": self.driver.reading("ClockInfo", _NVML_SM),
            "memory MHz": self.driver.reading("ClockInfo", _NVML_MEMORY),
            "milliwatts": self.driver.reading("PowerUsage"),
            "milliwatts allowed": self.driver.reading("EnforcedPowerLimit"),
        }
        return {name: value for name, value in found.items() if value is not None}

    def provenance(self) -> dict[str, str]:
        found = provenance.nvidia_gpu(self.driver) | {"library": self._live.library, "NVRTC": nvrtc.release()}
        if cudnn := provenance.nvidia_library("cudnn", self.torch):
            found["cuDNN"] = cudnn
        return found | {"Python": platform.python_version(), "time": provenance.timestamp()}


class _Entry:
    """One contender, with its last output for each set of inputs. Once it has failed a check, it stays failed."""

    def __init__(self, name: str, function: Callable[..., Any], sets: Sequence[Sequence[Any]]) -> None:
        self.name, self._function, self._sets = name, function, sets
        self.outputs: list[Any] = [None] * len(sets)
        self.check: Any = "bits"
        self.detail = ""

    @property
    def passing(self) -> bool:
        return bool(self.check != "failed")

    def run(self, calls: int = 1) -> None:
        for call in range(calls):
            which = call % len(self._sets)
            self.outputs[which] = self._function(*self._sets[which])

    def attempt(self, job: Job, failure: str = "it raised {}") -> Any:
        """Run a job unless this contender has failed. If the job raises, the contender fails."""
        try:
            return job() if self.passing else None
        except Exception as error:
            line = f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0][:200]
            self.check, self.detail = "failed", failure.format(line)
            return None

    def judge(self, problem: Problem, expected: dict[int, Expected]) -> None:
        """Check the outputs for the sets of inputs that `expected` has, and keep the worst verdict."""
        if not self.passing:
            return
        wanted, is_ours = list(expected.items()), self.name.startswith(suites.OURS)
        firsts = [_each(output)[0] for output in self.outputs]
        if all(is_tensor(x) and x.data_ptr() == firsts[-1].data_ptr() for x in reversed(firsts)):
            wanted = wanted[-1:]  # it writes every result to the same buffer, so only the last is left
        verdicts = [_verdict(problem, self.outputs[n], each, is_ours) for n, each in wanted]
        self.check, self.detail = max(verdicts, key=lambda verdict: ("bits", "bound", "failed").index(verdict[0]))

    def judge_sharply(self, problem: Problem, inputs: Sequence[Any], expected: Expected) -> None:
        """Check the output once more, on inputs for which the rounding bound is narrow."""
        output = self.attempt(lambda: self._function(*(x.clone() for x in inputs)))
        if self.passing and (verdict := _verdict(problem, output, expected, False))[0] == "failed":
            self.check, self.detail = "failed", f"on inputs that leave little to rounding, {verdict[1]}"


def _each(output: Any) -> Sequence[Any]:
    """Return a contender's results, of which it may have one or several."""
    return output if isinstance(output, tuple | list) and output else [output]


def _verdict(problem: Problem, output: Any, expected: Expected, must_match_first: bool) -> tuple[str, str]:
    """Return `bits`, `bound` or `failed`, and why. samebits's own kernels must match the first known result."""
    outputs = _each(output) if len(problem.results) > 1 else [output]
    if len(outputs) != len(problem.results):
        return "failed", f"it gave {amount(len(outputs), 'result')}, not {len(problem.results)}"
    for x, (shape, format) in zip(outputs, problem.results, strict=True):
        if not is_tensor(x) or tuple(x.shape) != shape or format_of(x.dtype) != format:
            given = f"{tuple(x.shape)} of {type_name(x.dtype)}" if is_tensor(x) else type(x).__name__
            return "failed", f"it gave {given}, not {shape} of {format.type_name}"
    sample = expected.pick(output)
    for name, known in expected.known.items():
        count = np.count_nonzero(differing(sample, known))
        if not count:
            return "bits", name
        if must_match_first:
            return "failed", f"{count:,} of {sample.size:,} sampled outputs differ from {name}"
    if wrong := np.count_nonzero(~(np.abs(round_to(sample, FP64) - expected.exact) <= expected.bound)):
        return "failed", f"{wrong:,} of {sample.size:,} sampled outputs are outside the rounding bound"
    return "bound", "no known plan gives its bits"


@np.errstate(all="ignore")
def measure(
    machine: BenchGpu,
    suite: str,
    problem: Problem,
    contenders: Mapping[str, Callable[..., Any]],
    *,
    designs: Mapping[str, Design] | None = None,
    rounds: int,
    seed: int,
    tune: bool = False,
    graphs: bool = True,
) -> Measurement:
    """Check and time all the contenders on one problem.

    The outputs are filled with NaN before the timed calls and checked after them, so a contender cannot skip its work.
    With `designs`, the clock rate is also measured in each round, for the performance models.
    """
    torch, rng = machine.torch, np.random.default_rng(seed)
    generator = torch.Generator(machine.device).manual_seed(seed)

    def new_inputs() -> tuple[Any, ...]:
        try:
            return problem.inputs(lambda *shape: torch.randn(shape, generator=generator, device=machine.device), torch)
        except torch.OutOfMemoryError:
            raise BadValue(f"{problem} does not fit in the GPU's memory") from None

    sets = [new_inputs()]
    size = sum(x.nbytes for x in sets[0]) + sum(math.prod(shape) * each.itemsize for shape, each in problem.results)
    sets += [new_inputs() for _ in range(machine.copies(size) - 1)]
    expected = {n: problem.expected(sets[n], machine.gpu, rng) for n in (0, len(sets) - 1)}
    own = [[x.clone() for x in each] for each in sets] if suites.YOURS in contenders else sets  # it may change them
    entries = [_Entry(name, each, own if name == suites.YOURS else sets) for name, each in contenders.items()]
    for entry in entries:
        with tuning() if tune else contextlib.nullcontext():
            entry.attempt(functools.partial(entry.run, len(sets)))
        entry.judge(problem, expected)
    if bounded := [each for each in entries if each.check == "bound"]:
        sharp = problem.sharpened(sets[0])
        wanted = problem.expected(sharp, machine.gpu, rng)
        for entry in bounded:
            entry.judge_sharply(problem, sharp, wanted)
    names = dict(zip(entries, machine.kernels([functools.partial(x.attempt, x.run) for x in entries]), strict=True))
    seconds, clocks, megahertz = _timed(machine, entries, len(sets), rounds, rng, graphs, bool(designs))
    for entry in entries:
        entry.judge(problem, expected)
    seconds = {entry: taken for entry, taken in seconds.items() if entry.passing}
    timings = tuple(
        Timing(x.name, x.check, x.detail, seconds.get(x, ()), names[x], (designs or {}).get(x.name)) for x in entries
    )
    return Measurement(
        suite, str(problem), problem.shape, problem.dtype.name, problem.operations, size, timings, clocks, megahertz
    )


def _timed(
    machine: BenchGpu,
    entries: Sequence[_Entry],
    sets: int,
    rounds: int,
    rng: np.random.Generator,
    graphs: bool,
    clocked: bool,
) -> tuple[dict[_Entry, tuple[float, ...]], dict[str, float], tuple[float, ...]]:
    """Return each passing entry's seconds for one call in each round, NVML's readings, and each round's MHz.

    The MHz are measured only if `clocked`.
    """

    def waited(entry: _Entry, job: Job) -> None:
        """Wait for the GPU, or else the next contender's time on the host would overlap this one's kernels."""
        entry.attempt(job)
        machine.wait()

    def jobs(calls: int) -> dict[_Entry, Job]:
        made: dict[_Entry, Job] = {}
        for entry in entries:
            job = functools.partial(entry.run, calls)
            held = functools.partial(machine.graphed, job)
            made[entry] = entry.attempt(held, _NO_GRAPH) if graphs else functools.partial(waited, entry, job)
        return {entry: job for entry, job in made.items() if entry.passing}

    if not (trial := jobs(sets)):
        return {}, {}, ()
    once = np.median(machine.interleaved(list(trial.values()), 1, rng))
    calls = sets * max(1, min(math.ceil(_TURN_SECONDS / once), _MAX_CALLS // sets))
    trial = jobs(calls) if calls > sets else trial
    turns, clocks = list(trial.values()), dict[str, float]()
    machine.interleaved(turns, min(200, int(_WARM_SECONDS / (once * calls / sets * len(turns)))), rng)
    for output in (output for entry in trial if entry.passing for each in entry.outputs for output in _each(each)):
        output.detach().fill_(math.nan)
    if clocked:
        turns.append(timing.spin)
    taken = machine.interleaved(turns, rounds, rng, lambda: clocks.update(machine.clocks())).T
    seconds = {entry: tuple(float(f"{x:.5g}") for x in each / calls) for entry, each in zip(trial, taken, strict=False)}
    return seconds, clocks, tuple((timing.SPIN_CYCLES / 1e6 / taken[-1]).round().tolist()) if clocked else ()
