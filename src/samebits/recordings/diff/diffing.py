"""`diff`: where two runs part, and why."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from samebits.base.documents import spelled
from samebits.base.errors import BadValue
from samebits.formats.arrays import differing
from samebits.formats.compare import joined
from samebits.ops.base.pieces import Grid, Piece
from samebits.recordings.diff import causes
from samebits.recordings.diff.pairing import UNLIKE_INPUTS, depends_on_the_device, pair, shared
from samebits.recordings.diff.result import Difference, Divergence, Run
from samebits.recordings.diff.rows import Match
from samebits.recordings.flow.values import Missing, Pieces
from samebits.recordings.flow.weights import Weights, WeightSource
from samebits.recordings.format.entries import Entry, Setup
from samebits.recordings.format.recording import Recording
from samebits.recordings.models import DescribedCall, emulator_for, operator_of, own_gpu

_EXAMINED = 32  # rows and columns
_ONE_PLAN = "sb.kernels.gemm keeps one plan for every shape, as does sb.torch.emulate with batch_invariant=True"


def diff(first: str | os.PathLike[str], second: str | os.PathLike[str], *, weights: WeightSource = None) -> Difference:
    """Compare two recordings of one program, and find the first operator whose results differ.

    If one run has the larger batch, the other's rows are looked for among its own.

    Args:
        first: The path of a recording.
        second: The path of another.
        weights: For recordings that only name their weights, as for `replay`. Without them, less is said of the cause.

    Returns:
        A `Difference`, which says whether the weights and inputs are the same, which operator is the first to give
        other bits, by how much, and why. It is true if nothing differs. Print it to read it.

    Example:
        >>> import torch
        >>> x = torch.linspace(-1, 2, 4096).reshape(4, 1024)
        >>> for gpu in ("a100", "h100"):
        ...     with sb.torch.emulate(gpu), sb.record(f"{gpu}.safetensors"):
        ...         y = torch.mm(x.half(), x.half().T, out_dtype=torch.float32)
        >>> sb.diff("a100.safetensors", "h100.safetensors").divergence.title
        'call 0 (mm)'
    """
    given = None if weights is None else Weights(weights)
    with Recording(first) as one, Recording(second) as two:
        runs = Pieces(one, given), Pieces(two, given)
        pairing = pair(*runs)
        divergence = _divergence(runs[0], runs[1], *pairing.diverging) if pairing.diverging else None
    notes = [f"{run.path}: {note}" for run in (one, two) for note in run.head.notes]
    if pairing.early:
        notes.append(f"before the first module, {pairing.early[0]} differs, but the weights and inputs do not")
    if unchecked := [x for x in pairing.incomparable if depends_on_the_device(x) and not divergence]:
        notes.append(f"the runs are not shown to be the same, since {unchecked[0]} is among those not compared")
    if pairing.inputs.unknown:
        notes.append(UNLIKE_INPUTS)
    if divergence and divergence.runs:
        ours, theirs = divergence.runs
        if ours.plan and theirs.plan and ours.plan != theirs.plan and ours.call != theirs.call:
            notes.append(_ONE_PLAN)
    environment = _unequal(one.head.provenance, two.head.provenance)
    environment.pop("made", None)
    return Difference(
        paths=(str(one.path), str(two.path)),
        environment=environment,
        weights=pairing.weights,
        inputs=pairing.inputs,
        agreeing=pairing.agreeing,
        incomparable=len(pairing.incomparable),
        unpaired=pairing.unpaired,
        divergence=divergence,
        same=pairing.same,
        notes=tuple(notes),
    )


def _unequal(x: Mapping[str, Any], y: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    pairs = {key: (x.get(key, "none"), y.get(key, "none")) for key in {**x, **y}}
    return {key: (spelled(ours), spelled(theirs)) for key, (ours, theirs) in pairs.items() if ours != theirs}


def _divergence(one: Pieces, two: Pieces, x: Entry, y: Entry, match: Match) -> Divergence:
    found = Divergence(str(x), x.name, x.module, x.number, match.rows, match.missing, cause="")
    if x.launch and y.launch:
        return dataclasses.replace(found, cause=causes.of_launches(x.launch, y.launch))
    files = one.recording, two.recording
    recorded = files[0].setup(x), files[1].setup(y)
    is_unsteady = x.name in files[0].head.unsteady or y.name in files[1].head.unsteady
    setups = [setup for setup in recorded if setup and setup.operator]
    if len(setups) < 2:
        return dataclasses.replace(found, cause=causes.of_hashes(x, y, recorded, is_unsteady))

    operators = [operator_of(setup) for setup in setups]
    settings = _unequal(*(each.call.settings if each.reads_settings else {} for each in operators))
    settings |= _unequal(*(each.parameters for each in operators))
    try:
        whole = one.piece(x), two.piece(y)
    except Missing as reason:
        runs = tuple(_run(setup, None) for setup in setups)
        cause = causes.of_names(x, y, setups, runs, is_unsteady, str(reason))
        return dataclasses.replace(found, cause=cause, runs=runs, settings=settings)

    gaps = []
    examined: Sequence[Piece | None] = (None, None)
    for ours, theirs in shared(one, x, two, y):
        gaps.append(ours.compare(theirs.outputs))
        if gaps[-1].differing and not any(examined):
            examined = _most_differing(operators[0].grid, ours, theirs) if operators[0].grid else whole
    runs = tuple(map(_run, setups, examined))
    if any(examined):
        cause = causes.of_rounding(setups, runs, is_unsteady)
    else:
        cause = causes.of_inputs(x, y, setups, bool(gaps))
        if not gaps and x.inputs == y.inputs and operators[0].output_types() == operators[1].output_types():
            gaps.append(whole[0].compare(whole[1].outputs))
    return dataclasses.replace(found, cause=cause, gap=joined(gaps) if gaps else None, runs=runs, settings=settings)


def _most_differing(grid: Grid, ours: Piece, theirs: Piece) -> tuple[Piece, Piece]:
    """Cut two matrices down to the rows that differ most, and to the columns in which those differ most."""
    wrong = np.any([differing(x[0], theirs.outputs[name][0]) for name, x in ours.outputs.items()], 0)
    rows = np.sort(np.argsort(-wrong.sum(1), kind="stable")[:_EXAMINED])
    columns = np.sort(np.argsort(-wrong[rows].sum(0), kind="stable")[:_EXAMINED])
    return grid.cut(ours, [slice(None), rows, columns]), grid.cut(theirs, [slice(None), rows, columns])


def _run(setup: Setup, piece: Piece | None) -> Run:
    """Describe one run's call. Given a piece of it, also check the recipe on that and search for an explanation."""
    operator = operator_of(setup)
    gpu, holds, explanation = None, None, None
    if piece:
        with contextlib.suppress(BadValue):
            gpu = own_gpu(setup)
            if setup.recipe:
                holds = not piece.differs_from(emulator_for(setup).compute(piece.inputs))
        with contextlib.suppress(BadValue):
            explanation = operator.explain(piece, gpu)
    return Run(
        device=f"{setup.device}, emulated" if setup.emulated else setup.device,
        operator=operator.name,
        kernels=setup.kernels,
        plan_holds=holds,
        explanation=explanation,
        **DescribedCall.fields_for(operator, setup.recipe),
    )
