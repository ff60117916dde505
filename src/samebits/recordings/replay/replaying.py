"""`replay`: compute a recording's calls again, and compare bits."""

import contextlib
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

from samebits.base import parallel
from samebits.base.checks import check_range, plain
from samebits.base.errors import BadValue
from samebits.base.wording import listed
from samebits.engines.choose import thread_count
from samebits.ops.base.live import LiveCall
from samebits.recordings.flow.values import BackEnd, Values, own_back_end
from samebits.recordings.flow.weights import HOW_TO_GIVE, Weights, WeightSource
from samebits.recordings.format.entries import Setup
from samebits.recordings.format.recording import Recording
from samebits.recordings.models import DescribedCall, Emulator, checked_setups, emulator_for
from samebits.recordings.replay.relaunch import relaunched
from samebits.recordings.replay.result import Mismatch, Replay
from samebits.recordings.replay.spots import Spots
from samebits.recordings.replay.work import Checked, Work
from samebits.units import catalog
from samebits.units.catalog import Gpu


def replay(
    path: str | os.PathLike[str],
    *,
    gpu: Gpu | None = None,
    device: str | None = None,
    samples: int | None = None,
    seed: int | None = None,
    executor: Executor | None = None,
    run_code: bool = False,
    pages: bool = False,
    weights: WeightSource = None,
) -> Replay:
    """Compute each call of a recording again, compare every bit, and check that each operand follows from earlier ones.

    By default this emulates the GPU that ran the calls, with the recorded recipes. What ran on a CPU runs on this CPU.

    Args:
        path: A recording.
        gpu: Emulate this GPU instead, named as for `sb.matmul`. On another architecture, recipes are chosen anew.
        device: Run the calls with PyTorch on this device instead, such as `cuda`.
        samples: Check only this many outputs, shared evenly among the calls.
        seed: Chooses those outputs. By default it is drawn at random, and reported.
        executor: Where the emulator runs. By default, on a thread for each CPU.
        run_code: Run the kernels that `sb.launch` recorded. They can do whatever code on your GPU can do.
        pages: Also find which pages of input each of those kernels' results depend on.
        weights: For a recording that only names its weights: a safetensors file, a model's folder or its name on the
            Hugging Face hub, a module, or a mapping from names to arrays.

    Returns:
        A `Replay`, which is true if nothing differs. Print it to read it.

    Example:
        >>> import torch
        >>> with sb.torch.reproduce("h100"), sb.record("run.safetensors"):
        ...     y = torch.ones(4, 300).sum(-1)
        >>> print(sb.replay("run.safetensors"))
        same: every bit of 4 outputs, in 1 call
        Replayed on the emulator of h100, with predicted recipes.
        Every operand is a weight, an input or an earlier result.
    """
    samples, seed = plain(samples), plain(seed)
    _check_arguments(gpu, device, samples, seed, executor, run_code, pages)
    threads = thread_count(None)
    with Recording(path) as recording, ThreadPoolExecutor(threads) as local, parallel.chosen(executor, local) as pool:
        values = Values(recording, None if weights is None else Weights(weights))
        work = Work(values, _back_ends(recording.head.setups, gpu, device))
        launches = work.launches
        if values.lacks_weights:
            raise BadValue(f"{recording.path} cannot be replayed alone: {HOW_TO_GIVE}")
        if not work.sizes and not (launches and run_code):
            reason = "it holds no product, nor any other call that samebits can compute"
            if launches:
                reason = "its kernels are code, which runs only with run_code=True"
            raise BadValue(f"nothing in {recording.path} can be replayed: {next(iter(work.skipped), reason)}")
        if launches and not run_code:
            work.skipped["launches hold code, which runs only with run_code=True"] = launches

        spots = Spots(work.sizes, samples, seed) if samples and work.sizes else None
        operators: Counter[str] = Counter()
        outputs, used, wrong = 0, {}, []
        with contextlib.closing(work.checked(spots, local, pool, threads)) as results:
            for each in results:
                operators[each.job.entry.name] += 1
                outputs += each.gap.compared
                if each.job.back_end:
                    used[each.job.entry.setup or 0] = each.job.back_end
                if each.gap.differing:
                    wrong.append(each)
        used = dict(sorted(used.items()))

        # An altered output is reported with its call, and not as damage to the file.
        blamed = {stored.sha256 for each in wrong for stored in each.job.entry.outputs.values()}
        recording.verify(everything=not spots, excused=blamed)
        if not (operators or (launches and run_code)):
            raise BadValue(f"nothing in {recording.path} can be replayed: {next(iter(work.skipped))}")
        return Replay(
            path=str(recording.path),
            sha256=recording.file.sha256,
            provenance=recording.head.provenance,
            replayed_on=_described(used.values()),
            calls=operators.total(),
            operators=dict(sorted(operators.items())),
            outputs=outputs,
            stored_outputs=sum(work.sizes),
            mismatches=tuple(_mismatch(each, recording) for each in sorted(wrong, key=lambda each: each.job.position)),
            skipped=dict(work.skipped),
            spot_check=spots.check if spots else None,
            launches=tuple(relaunched(recording.path, launches, device, pages)) if run_code else (),
            notes=(
                *recording.head.notes,
                *dict.fromkeys(note for each in used.values() for note in each.operator.notes),
            ),
            origins=work.tracer.origins(),
        )


def _check_arguments(
    gpu: Gpu | None, device: object, samples: object, seed: object, executor: object, run_code: bool, pages: bool
) -> None:
    for name, value, least in (("samples", samples, 1), ("seed", seed, 0)):
        if value is not None:
            check_range(name, value, least, 1 << 256)
    if seed is not None and samples is None:
        raise BadValue("a seed chooses the outputs of a spot check, so it needs samples too")
    if device is not None and (gpu is not None or executor is not None):
        raise BadValue("a live device takes the place of the emulator, so it goes with no other GPU and no cluster")
    if pages and not run_code:
        raise BadValue("finding pages runs the recorded kernels, so it needs run_code=True")
    if gpu is not None:
        catalog.units_of(gpu)


def _back_ends(setups: Sequence[Setup], gpu: Gpu | None, device: str | None) -> list[BackEnd | str | None]:
    pairs = zip(setups, checked_setups(setups), strict=True)
    return [_back_end(setup, gpu, device) if is_checked else None for setup, is_checked in pairs]


def _back_end(setup: Setup, gpu: Gpu | None, device: str | None) -> BackEnd | str:
    """Return what computes a setup's calls, or the reason that nothing can."""
    if device and setup.operator:
        return LiveCall(setup.operator, device)  # a device that was asked for and is missing is an error
    try:
        return own_back_end(setup) if gpu is None else emulator_for(setup, gpu)
    except BadValue as error:
        return str(error)


def _mismatch(checked: Checked, recording: Recording) -> Mismatch:
    entry, back_end = checked.job.entry, checked.job.back_end
    setup = recording.setup(entry)
    described: dict[str, Any] = {"description": "it rounds nothing", "recipe": None, "call": None, "plan": None}
    if back_end:
        described = DescribedCall.fields_for(
            back_end.operator, back_end.recipe if isinstance(back_end, Emulator) else None
        )
    return Mismatch(
        number=entry.number,
        module=entry.module,
        title=str(entry),
        gap=checked.gap,
        altered=any(stored.sha256 in recording.altered for stored in entry.outputs.values()),
        remark=setup.remark if setup else "",
        by_hash=checked.by_hash,
        **described,
    )


def _described(used: Iterable[BackEnd]) -> tuple[str, ...]:
    """Name each live device, and each emulated GPU with the evidence for the units and recipes that were used."""
    lines = []
    evidence: defaultdict[str, defaultdict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for each in used:
        if isinstance(each, LiveCall):
            lines.append(f"the live {each.name}, with {each.library}")
            continue
        if unit := each.unit:
            evidence[each.name]["unit"].append(unit.evidence)
        evidence[each.name][each.operator.recipe_noun].append(each.recipe.evidence)
    for name, by_noun in evidence.items():
        known = (f"{listed(kinds, 'and')} {noun}s" for noun, kinds in by_noun.items())
        lines.append(f"the emulator of {name}, with {listed(known, 'and')}")
    return tuple(dict.fromkeys(lines))
