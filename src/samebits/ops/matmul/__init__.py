"""PyTorch's matrix products. They are one operator, since each is alpha * (a @ b) + beta * c for a batch of matrices.

The arrays `a`, `b`, `c`, the scales and the output `d` all have three axes, of which the first is the batch.
"""

import dataclasses
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from samebits.capture.kernels import ProfiledKernel
from samebits.compiled import BUILDS, in_default_fp_state
from samebits.engines import cpu
from samebits.engines.choose import thread_count
from samebits.engines.product import EngineProduct
from samebits.engines.schedule import TermSchedule
from samebits.explaining.explain import explain
from samebits.explaining.report import Explanation
from samebits.formats.arrays import distinct, like, to_numpy
from samebits.formats.casting import round_to
from samebits.formats.format import BF16, FP16, FP32, FP64, TF32, as_format
from samebits.formats.tensors import TensorLayout
from samebits.gemm import blas
from samebits.gemm.prepared import computed, unchecked_product
from samebits.gemm.products import matmul, planned_unit
from samebits.ops.base.call import OpCall, Unsupported
from samebits.ops.base.live import LiveCall
from samebits.ops.base.operator import Operator, Repeatable, Target
from samebits.ops.base.pieces import Arrays, ArrayType, Grid, Piece
from samebits.ops.matmul import calls, epilogue
from samebits.ops.matmul.aligning import shared_outputs
from samebits.ops.quantised import BlockScaledProduct
from samebits.plans.call import Call
from samebits.plans.choosing import Issued, choose_plan
from samebits.plans.library import adapted, assumed_plan, claimed_for, library_plan
from samebits.plans.plan import Plan
from samebits.plans.scheduling import schedule_of
from samebits.runtime.settings import unusual
from samebits.scalar.formulas import evaluate
from samebits.units import catalog
from samebits.units.catalog import Gpu
from samebits.units.unit import Unit

AXES: dict[str, tuple[int | None, ...]] = {
    "a": (0, 1, None),
    "b": (0, None, 2),
    "c": (0, 1, 2),
    "scale_a": (0, 1, None),
    "scale_b": (0, None, 2),
    "scale_result": (None, None, None),
    "d": (0, 1, 2),
}
"""For each array, the axis of the result that each of its own axes runs along."""

_HOLDS_PRODUCTS = re.compile(
    r"(mm|mm_v2|mv|dot)_?$|addmm|_mm_|matmul|conv(?!ert)|attention|transformer|rnn|lstm|gru|(^|_|_tri)linear(_|$)"
    r"|euclidean_dist|matrix_exp|pinv|affine_grid"
)
_SCALE_RESULT = "scale_result multiplied an fp8 result, as in cuBLAS; some releases of PyTorch from 2.10 on ignore it"


def _usual_plan(target: Target, call: Call) -> Plan:
    """Return the plan of a plain call under PyTorch's default settings."""
    if target.capture and (plan := target.capture.layer_plans.get(call)):
        return plan
    plan = library_plan(call, target.gpu)
    return dataclasses.replace(plan, evidence="assumed") if target.has_other_libraries else plan


class Matmul(Operator[Plan]):
    """A matrix product. Its recipe is a plan.

    Attributes:
        issued: The call as a product of matrices.
    """

    names = tuple(calls.OPERANDS)
    recipe_type = Plan
    reads_settings = True
    is_chosen_by_a_library = True
    kind = "product"
    recipe_noun = "plan"
    takes_tensors = True
    replays_unconfirmed = True
    grid: Grid

    def __init__(self, call: OpCall, issued: Issued | None = None) -> None:
        super().__init__(call)
        self.issued = issued or calls.read(call)
        product = self.issued.call
        self.grid = Grid((product.batch, product.m, product.n), AXES, product.k)
        self.results = {"d": TensorLayout.dense(product.out_dtype.type_name, self.grid.shape)}
        self._latest: tuple[object, tuple[Unit, TermSchedule | None] | None] = None, None
        if "scale_result" in self.issued.layouts:
            self.notes = (_SCALE_RESULT,)

    @classmethod
    def for_call(cls, call: OpCall) -> Operator[Any]:
        return BlockScaledProduct(call) if BlockScaledProduct.takes(call) else cls(call)

    @classmethod
    def of(cls, issued: Issued) -> Self:
        """Return the operator for a product that no program has called."""
        return cls(calls.write(issued), issued)

    def choose(self, target: Target) -> Plan:
        self._check_fp64(target.gpu)
        if isinstance(target.plans, Plan):
            pinned = dataclasses.replace(target.plans, evidence="assumed")
        elif target.batch_invariant:
            pinned = assumed_plan(self.issued.call, target.gpu)
        else:
            return choose_plan(self.issued, target.gpu, target.plans, functools.partial(_usual_plan, target))
        return adapted(pinned, usual=True, scaled=self.issued.is_scaled)

    def is_guess(self, recipe: Plan) -> bool:
        """cuBLAS's choice can only be predicted, but a sum of one term, as in a rotary embedding, has no order."""
        call = self.issued.call
        has_one_order = call.k == 1 and not call.bias and call.dtype != TF32
        return recipe.evidence == "assumed" or (recipe.evidence == "predicted" and not has_one_order)

    def _check_fp64(self, gpu: Gpu) -> None:
        if self.issued.call.dtype != FP64:
            return
        if not any(unit.a == FP64 for unit in catalog.units_of(gpu)):
            raise Unsupported("this GPU's fp64 products are not modelled")
        if self.issued.alpha != 1:
            raise Unsupported("fp64 products with an alpha are not modelled")

    def _unit_and_schedule(self, plan: Plan, gpu: Gpu) -> tuple[Unit, TermSchedule | None] | None:
        """Return the unit and the schedule, if the operands go to the engine with no conversion or scaling."""
        issued = self.issued
        unit = self.unit(plan, gpu)
        formats = issued.call.dtype, unit.a, unit.b
        if issued.is_scaled or issued.beta != 1 or len(set(formats)) > 1 or unit.a not in (FP16, BF16, FP32):
            return None
        return unit, schedule_of(plan, unit, issued.call.k, issued.call.out_dtype, issued.call.bias, None)

    def _as_it_lies(self, inputs: Arrays, recipe: Plan, gpu: Gpu) -> EngineProduct | None:
        """Return the product for the CPU engine, if the inputs are arrays that it can take as they are."""
        a, b, c = inputs["a"], inputs["b"], inputs.get("c")
        if self._latest[0] != (recipe, gpu):
            self._latest = (recipe, gpu), self._unit_and_schedule(recipe, gpu)
        if not (self._latest[1] and isinstance(a, np.ndarray) and len(a) == len(b) >= (1 if c is None else len(c))):
            return None
        unit, schedule = self._latest[1]
        return unchecked_product(unit, a, b, self.issued.call.out_dtype, bias=c, schedule=schedule)

    def prepare(self, inputs: Arrays, recipe: Plan, target: Target) -> Repeatable | None:
        product = self._as_it_lies(inputs, recipe, target.gpu)
        if not product or target.engine or product.d.words.shape != self.grid.shape:
            return None
        prepared = cpu.prepare(BUILDS[0], product, thread_count(target.threads))
        names = calls.OPERANDS[self.call.name.removesuffix("_")]
        return Repeatable(prepared, [names[role] for role in ("a", "b", "c") if role in inputs]) if prepared else None

    @in_default_fp_state
    def compute(self, inputs: Arrays, recipe: Plan, target: Target) -> Arrays:
        if not target.engine and (product := self._as_it_lies(inputs, recipe, target.gpu)):
            return {"d": computed(product, thread_count(target.threads))}

        a, b = inputs["a"], inputs["b"]
        how = self.keywords(inputs)
        if "c" in inputs and len(inputs["c"]) > max(len(a), len(b)):  # only c differs across the batch
            a = a[[0] * len(inputs["c"])]
        how |= {"gpu": target.gpu, "plan": self.with_scaling(recipe), "threads": target.threads}
        if target.engine:
            how["engine"] = target.engine
        if "c" in inputs and epilogue.is_fused(self.issued, recipe):
            how |= {"bias": None, "scale_a": None, "out_dtype": FP32}
            sums = matmul(a, b, **how)
            operands = to_numpy(sums, "the sums"), self.issued.alpha, to_numpy(inputs["c"], "c"), self.issued.beta
            return {"d": like(evaluate(epilogue.fused, *operands, into=self.issued.call.out_dtype), sums)}
        if "scale_result" not in inputs:
            return {"d": matmul(a, b, **how)}
        how["out_dtype"] = FP32
        scaled = matmul(a, b, **how) * inputs["scale_result"]
        return {"d": like(round_to(to_numpy(scaled, "the result"), self.issued.call.out_dtype, saturate=True), scaled)}

    @in_default_fp_state
    def keywords(self, inputs: Arrays) -> dict[str, Any]:
        """Return the arguments that `sb.matmul` and `sb.explain` need beside a and b."""
        issued = self.issued
        c, scale_a, scale_b = inputs.get("c"), inputs.get("scale_a"), inputs.get("scale_b")
        return blas.arguments(issued.call, c, issued.alpha, issued.beta, scale_a, scale_b)

    def with_scaling(self, plan: Plan) -> Plan:
        """Make the plan say how scales apply, or else the shape of the part that is computed would decide it."""
        if plan.scaling or not self.issued.is_scaled:
            return plan
        return dataclasses.replace(plan, scaling="b_first" if self.issued.call.row_scales else "joint")

    @property
    def name(self) -> str:
        return self.issued.operator

    @property
    def noun(self) -> str:
        return "product"

    @property
    def parameters(self) -> Mapping[str, Any]:
        return {"alpha": self.issued.alpha, "beta": self.issued.beta}

    def __str__(self) -> str:
        return str(self.issued.call)

    def form(self, target: Target) -> str:
        """Any detail of a product may change its kernel, so a trial stands only for the very same call."""
        issued = self.issued
        layouts = [*issued.layouts.values(), *([issued.out] if issued.out else [])]
        details = [issued.alpha, issued.beta, *((x.strides, x.offset) for x in layouts), unusual(issued.settings)]
        return f"{issued.operator} as {issued.call} {details}"

    @classmethod
    def is_inside(cls, name: str) -> bool:
        return bool(_HOLDS_PRODUCTS.search(name)) and not name.startswith("_thnn_fused")  # those only apply the gates

    def input_types(self) -> dict[str, ArrayType]:
        types = {}
        for role in self._roles():
            x = self.issued.layouts[role]
            sizes = [1] * (3 - len(x.shape))
            for axis, (size, stride) in enumerate(zip(x.shape, x.strides, strict=True), len(sizes)):
                is_stored_once = stride == 0 and (axis == 0 or role not in ("a", "b"))
                sizes.append(1 if is_stored_once else size)
            types[role] = ArrayType(x.dtype, tuple(sizes))
        return types

    def _roles(self) -> list[str]:
        """Return the operands that matter. With beta = 0, c does not."""
        return [role for role in self.issued.layouts if role != "c" or self.issued.call.bias]

    def inputs_of(self, tensors: Arrays) -> Arrays:
        """A matrix that a batch repeats is there once, and so is whatever a bias or a scale repeats."""
        inputs, matrices = {}, calls.as_matrices(self.call, tensors)
        for role in self._roles():
            x = matrices[role] if self.issued.layouts[role].shape else matrices[role].reshape(())
            x = x[(None,) * (3 - x.ndim)]
            if 0 in x.stride():
                x = x[: len(distinct(x))] if role in ("a", "b") else distinct(x)
            inputs[role] = x
        return inputs

    def outputs_of(self, results: Sequence[Any]) -> Arrays:
        return {"d": results[0].reshape(self.grid.shape)}

    def results_of(self, outputs: Arrays) -> Sequence[Any]:
        d = outputs["d"]
        if d.shape != self.grid.shape:  # the batch repeats both a and b
            d = d.expand(self.grid.shape).contiguous()
        return [d.reshape(calls.result_shape(self.issued))]

    def unit(self, recipe: Plan, gpu: Gpu) -> Unit:
        self._check_fp64(gpu)
        a, b = (np.empty((1, 1), as_format(self.issued.layouts[role].dtype).dtype) for role in ("a", "b"))
        return planned_unit(a, b, gpu, blas.named_dtype(self.issued.call.dtype), recipe)

    def on_another_card(self, recipe: Plan, gpu: Gpu) -> Plan:
        return claimed_for(recipe, gpu)

    def identify(self, live: LiveCall, kernels: Sequence[ProfiledKernel], target: Target) -> Plan:
        from samebits.ops.matmul.identifying import identify_plan

        return identify_plan(self, live, kernels, target.gpu)

    def shared(self, ours: Piece, other: Self, theirs: Piece) -> Iterator[tuple[Piece, Piece]]:
        return shared_outputs(self.grid, ours, theirs)

    def explain(self, piece: Piece, gpu: Gpu | None) -> Explanation | None:
        if "scale_result" in piece.inputs:
            return None
        inputs = piece.inputs
        return explain(inputs["a"], inputs["b"], piece.outputs["d"], gpu=gpu, **self.keywords(inputs))
