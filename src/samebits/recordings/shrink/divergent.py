"""Find one output on which two sides differ, in two matrices or in one or two recordings."""

import dataclasses
import os
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from samebits.base.errors import BadValue
from samebits.base.wording import amount
from samebits.formats.arrays import differing, to_numpy
from samebits.formats.casting import cast
from samebits.formats.compare import Gap
from samebits.formats.format import FP32, TF32, Format, as_format, format_of
from samebits.formats.tensors import TensorLayout
from samebits.gemm.products import planned_unit
from samebits.gemm.shapes import result_shape
from samebits.ops.base.live import LiveCall
from samebits.ops.base.pieces import Arrays, Piece
from samebits.ops.matmul import Matmul
from samebits.plans.call import Call, natural_output, operation
from samebits.plans.choosing import Issued
from samebits.plans.library import assumed_plan
from samebits.plans.plan import Plan
from samebits.recordings.diff.pairing import UNLIKE_INPUTS, pair, shared
from samebits.recordings.flow.values import BackEnd, Missing, Pieces, own_back_end
from samebits.recordings.flow.weights import Weights
from samebits.recordings.format.entries import Entry, Setup
from samebits.recordings.format.recording import Recording
from samebits.recordings.models import checked_setups, emulator_for, operator_of
from samebits.recordings.shrink.operators import CallSide, FoundCall, difference
from samebits.recordings.shrink.sides import Side, product_of
from samebits.runtime.settings import Setting
from samebits.units.catalog import Gpu

PathLike: TypeAlias = str | os.PathLike[str]


class Found(NamedTuple):
    """The row and the column of one output on which the sides differ, and where they came from in words."""

    sides: tuple[Side, ...]
    inputs: Arrays
    origin: str


class Choice(NamedTuple):
    """The GPUs, plans and device that the user named."""

    gpus: Sequence[Gpu]
    plans: Sequence[Plan]
    device: str | None

    @property
    def emulated(self) -> int:
        """The number of emulated sides. One GPU goes with each of two plans, and one plan with each of two GPUs."""
        return max(len(self.gpus), len(self.plans))

    @property
    def named(self) -> int:
        return self.emulated + 1 if self.device else self.emulated

    def sides(self, setup: Setup, chained: bool = False) -> list[Side]:
        """Return the two sides. Unless two were named, the first is the device that ran the call.

        With `chained`, a GPU with no plan sums in one chain, and not as PyTorch would.
        """
        issued = product_of(setup).issued
        sides = [own_side(setup)] if self.named < 2 else []
        for index in range(self.emulated):
            gpu = self.gpus[index % len(self.gpus)] if self.gpus else None
            plan = self.plans[index % len(self.plans)] if self.plans else None
            if chained and gpu and not plan:
                plan = assumed_plan(issued.call, gpu) if issued.call.dtype == FP32 else Plan()
            sides.append(Side.emulated(setup, gpu, plan))
        if self.device:
            sides.append(Side(issued, device=self.device))
        return sides

    def back_ends(self, setup: Setup) -> list[BackEnd]:
        """As `sides`, for a call that is not a product."""
        found = [own_back_end(setup)] if self.named < 2 else []
        found += [emulator_for(setup, gpu) for gpu in self.gpus]
        return [*found, LiveCall(operator_of(setup), self.device)] if self.device else found


def own_side(setup: Setup) -> Side:
    return Side(product_of(setup).issued, device="cpu") if setup.device == "cpu" else Side.emulated(setup)


def in_recording(
    path: PathLike, choice: Choice, number: int | None, weights: Weights | None
) -> Found | FoundCall | None:
    """Look through a recording's products in order, and then its other calls. A `number` picks one product."""
    if not 1 <= choice.named <= 2:
        raise BadValue("name one or two sides: a GPU or a plan for each model, or a live device")
    with Recording(path) as recording:
        recording.verify()
        run = Pieces(recording, weights)
        is_checked = checked_setups(recording.head.setups)
        calls = [
            (x, recording.head.setups[x.setup]) for x in run.entries if x.setup is not None and is_checked[x.setup]
        ]
        tried, skipped = 0, []
        for entry, setup in calls:
            if entry.kind != "product" or number not in (None, entry.number):
                continue
            try:
                sides, piece = choice.sides(setup), run.piece(entry)
            except (BadValue, Missing) as error:
                skipped.append(f"{entry}: {error}")
                continue
            tried += 1
            if found := _one_output(sides, [piece, piece], str(entry)):
                return found

        others = [call for call in calls if call[0].kind != "product" and number is None and not choice.plans]
        others_skipped = []
        for entry, setup in others:
            try:
                inputs = run.piece(entry).inputs
                call_sides = [CallSide(back_end, inputs) for back_end in choice.back_ends(setup)]
                if gap := difference(call_sides):
                    return FoundCall(call_sides, _origin(entry, gap))
            except (BadValue, Missing) as error:
                others_skipped.append(f"{entry}: {error}")
    if not tried and len(others_skipped) == len(others):
        missing = "it holds no call that samebits can compute" if number is None else f"it has no call {number}"
        raise BadValue(f"nothing in {recording.path} can be compared: {[missing, *others_skipped, *skipped][-1]}")
    if skipped:
        agreed = f"the sides agree on {amount(tried, 'product')} of {recording.path}"
        raise BadValue(f"{agreed}, but {len(skipped):,} cannot be compared, such as {skipped[0]}")
    if others_skipped:
        text = (
            f"{amount(len(others_skipped), 'call')} of other operators cannot be compared, such as {others_skipped[0]}"
        )
        warnings.warn(text, stacklevel=3)
    return None


def between_recordings(first: PathLike, second: PathLike, weights: Weights | None) -> Found | FoundCall | None:
    """Look at the call at which two runs first diverge."""
    with Recording(first) as one, Recording(second) as two:
        runs = Pieces(one, weights), Pieces(two, weights)
        pairing = pair(*runs)
        if pairing.same:
            return None
        if not pairing.diverging and pairing.inputs.unknown:
            raise BadValue(f"no operator is known to differ, and {UNLIKE_INPUTS}")
        if not pairing.diverging:
            raise BadValue("the runs differ, but not in the results of any operator; `samebits diff` says more")
        x, y, _ = pairing.diverging
        setups = [setup for setup in (one.setup(x), two.setup(y)) if setup and setup.operator]
        try:
            if len(setups) < 2:
                raise Missing("it is not a call that samebits has a model of")
            if operator_of(setups[0]).parameters != operator_of(setups[1]).parameters and x.inputs == y.inputs:
                raise Missing("the runs give it other arguments")
            inputs = runs[0].piece(x).inputs, runs[1].piece(y).inputs
            if x.kind == "product":
                sides = list(map(own_side, setups))
                for pieces in shared(runs[0], x, runs[1], y):
                    if found := _one_output(sides, pieces, str(x)):
                        return found
            elif operator_of(setups[0]).is_like(operator_of(setups[1])):
                call_sides = [CallSide(own_back_end(setup), own) for setup, own in zip(setups, inputs, strict=True)]
                if gap := difference(call_sides):
                    return FoundCall(call_sides, _origin(x, gap))
            why = "their models agree on whatever operands it has in both"
        except Missing as reason:
            why = str(reason)
        raise BadValue(f"the runs first diverge at {x}, but {why}; `samebits diff` says more")


def _origin(entry: Entry, gap: Gap) -> str:
    return f"{entry}, where {gap.differing:,} of {gap.compared:,} differ"


def in_matrices(a: Any, b: Any, choice: Choice, dtype: Any, out_dtype: Any) -> Found | None:
    """Look at a @ b."""
    if choice.named != 2 or not choice.gpus:
        raise BadValue("name two sides: two GPUs, a GPU and two plans, or a GPU and a live device")
    x, y = to_numpy(a, "a"), to_numpy(b, "b")
    result_shape(x.shape, y.shape)
    if not (x.size and y.size):
        return None
    first = choice.plans[0] if choice.plans else Plan()
    format = planned_unit(x, y, choice.gpus[0], None, first).a if dtype is None else as_format(dtype)
    if out_dtype is None and choice.plans:
        out_dtype, *others = dict.fromkeys(plan.out_dtype or natural_output(format) for plan in choice.plans)
        if others:
            raise BadValue(f"one plan gives {out_dtype} and the other {others[0]}; choose one with out_dtype")
    if dtype is not None:
        x, y = (cast(each, FP32 if format == TF32 else format) for each in (x, y))

    x = x[None] if x.ndim == 1 else x
    y = y[:, None] if y.ndim == 1 else y
    batch = np.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    x, y = (np.broadcast_to(each, (*batch, *each.shape[-2:])).reshape(-1, *each.shape[-2:]) for each in (x, y))
    product = Matmul.of(_as_issued({"a": x, "b": y}, format, out_dtype))
    scales = {role: np.ones((1, 1, 1), np.float32) for role in product.issued.layouts if role.startswith("scale")}
    piece = Piece({"a": x, "b": y} | scales, {}, product.grid.places())
    return _one_output(choice.sides(Setup(product.call, ""), chained=not choice.device), [piece, piece], "a @ b")


def _as_issued(inputs: Arrays, format: Format, out_dtype: Any) -> Issued:
    """Return the product that PyTorch would be given for these batches of matrices, under its default settings."""
    (batch, m, k), n = inputs["a"].shape, inputs["b"].shape[2]
    by_columns = {role: min(x.shape[1:]) > 1 and x.strides[1] < x.strides[2] for role, x in inputs.items()}
    operator, layouts = "bmm" if batch > 1 else "mm", {}
    if format.word.itemsize == 1:
        operator, by_columns = "_scaled_mm", {"a": False, "b": True}
        layouts["scale_a"] = layouts["scale_b"] = TensorLayout.dense("float32", ())
    for role, x in inputs.items():
        layouts[role] = TensorLayout.dense(x.dtype.name, x.shape if batch > 1 else x.shape[1:], by_columns[role])
    op = operation(format, by_columns["b"])
    call = Call(op, m, n, k, format, out_dtype=out_dtype, batch=batch, transposed_a=by_columns["a"])
    settings: dict[str, Setting] = {}
    if format_of(inputs["a"].dtype) == FP32:
        settings["cuda.matmul.fp32_precision"] = "tf32" if format == TF32 else "ieee"
    return Issued(operator, call, layouts, settings)


def _one_output(sides: Sequence[Side], pieces: Sequence[Piece], title: str) -> Found | None:
    """Pick an output on which the sides differ. One that is finite on both is preferred."""
    places = [[x.ravel().tolist() for x in piece.places or ()] for piece in pieces]
    x, y = (
        np.broadcast_to(side.compute(piece.inputs, tuple(map(tuple, own))), tuple(map(len, own)))
        for side, piece, own in zip(sides, pieces, places, strict=True)
    )
    wrong = differing(x, y)
    if not wrong.any():
        return None
    with np.errstate(all="ignore"):
        finite = wrong & np.isfinite(x) & np.isfinite(y)
    at = np.unravel_index((finite if finite.any() else wrong).argmax(), wrong.shape)
    placed = tuple(
        dataclasses.replace(side, place=tuple(indices[index] for indices, index in zip(own, at, strict=True)))
        for side, own in zip(sides, places, strict=True)
    )
    among = f"{wrong.sum():,} of {wrong.size:,}"
    origin = f"output {list(placed[0].place)} of {title}, {sides[0].issued.call}, where {among} differ"
    return Found(placed, sides[0].operator.grid.part(pieces[0].inputs, [[index] for index in at]), origin)
