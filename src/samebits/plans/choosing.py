"""Choose the plan for a product as a program really issued it.

Plans are known for plain calls: `mm`, `addmm` with a vector, `bmm` and `_scaled_mm`, on dense, aligned tensors, with
PyTorch's default settings. Any other call gets the plan of the nearest plain one, with weaker evidence.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from samebits.formats.format import BF16, FP16, FP32, FP64, TF32, as_format
from samebits.formats.tensors import Shape, TensorLayout
from samebits.plans.call import Call
from samebits.plans.library import adapted, claimed_for, has_data, library_plan
from samebits.plans.plan import Plan
from samebits.runtime.settings import Setting
from samebits.units import catalog
from samebits.units.catalog import Gpu

VECTOR_OPERATORS = ("mv", "addmv", "dot", "vdot")
"""These go to cuBLAS's routines for vectors, which never round float32 to tf32."""

_ALIGNMENT = 16  # bytes; cuBLAS has other kernels for operands that are aligned less


@dataclass(frozen=True)
class Issued:
    """A product as a program issued it: everything that PyTorch's choice of kernel depends on.

    Attributes:
        operator: PyTorch's name for it, such as `addmm`.
        layouts: Those of the matrices `a` and `b`, and of the addend `c` and the scales if there are any.
        settings: PyTorch's settings, as `settings_now` gives them. Those that are absent have their defaults.
        out: How the result lay, if the program gave a tensor for it.
    """

    operator: str
    call: Call
    layouts: Mapping[str, TensorLayout]
    settings: Mapping[str, Setting] = field(default_factory=dict)
    alpha: float = 1.0
    beta: float = 1.0
    out: TensorLayout | None = None

    @property
    def is_scaled(self) -> bool:
        return self.alpha != 1 or self.call.op == "scaled_mm"

    @property
    def is_plain(self) -> bool:
        """Whether it is the very operator that plans are captured for, with at most a vector added."""
        if self.alpha != 1 or self.operator in VECTOR_OPERATORS or _is_column_major(self.out):
            return False
        if not self.call.bias:
            return True
        c = self.layouts["c"]
        if self.operator == "_scaled_mm":
            return c.shape in ((self.call.n,), (1, self.call.n))
        is_vector = self.beta == 1 and c.shape == (self.call.n,) and _is_dense(c)
        if self.operator == "baddbmm":  # a batch of one is captured as addmm, which adds its bias another way
            return is_vector and self.call.batch > 1
        return is_vector and (self.out is None or self.out.is_contiguous)


def choose_plan(
    issued: Issued,
    gpu: Gpu,
    captured: Mapping[Call, Plan] | None = None,
    usual_plan: Callable[[Call], Plan] | None = None,
) -> Plan:
    """Return the plan that PyTorch follows on this GPU.

    Captured plans come first. Otherwise `usual_plan`, or else the shipped data, gives the plan for default settings.
    """
    call, plain = nearest_call(issued), issued.is_plain
    if plan := _captured_plan(captured or {}, call):
        plan = claimed_for(plan, gpu)
    else:
        if call.bias and call.batch > 1:  # the shipped plans have no batch with a bias
            call, plain = dataclasses.replace(call, bias=False), False
        plan = usual_plan(call) if usual_plan else library_plan(call, gpu)
        if _is_on_ordinary_cores(issued) and plan.instruction != "fma":
            plan = Plan(instruction="fma")
        plan = _under_settings(plan, issued)
    evidence = _not_recorded(plan).evidence
    plan = adapted(plan, usual=plain, scaled=issued.is_scaled)
    if not plain and _is_a_checked_variant(issued, plan, gpu):
        plan = dataclasses.replace(plan, evidence=evidence)
    if not plain and call.bias and plan.kernel == "sgemm" and plan.splits and not issued.is_scaled:
        plan = dataclasses.replace(plan, bias="first")  # its slices are added into the result, which starts as c
    if not plain and _adds_c_to_the_stored_result(issued, plan):
        plan = dataclasses.replace(plan, bias="rounded")
    return _for_layouts(plan, issued)


def nearest_call(issued: Issued) -> Call:
    """Return the plain call that launches the same kernels."""
    if issued.is_plain:
        return issued.call
    if issued.operator == "_scaled_mm":
        return dataclasses.replace(issued.call, bias=False)
    call = dataclasses.replace(issued.call, bias=_is_biased_by_a_row(issued))
    if issued.operator in VECTOR_OPERATORS and call.dtype == TF32:
        call = dataclasses.replace(call, dtype=FP32)
    if _is_column_major(issued.out) or issued.operator in ("mv", "addmv"):  # that is b.T @ a.T, row-major
        op: Any = "mm" if call.transposed_a else "linear"
        return dataclasses.replace(call, op=op, m=call.n, n=call.m, transposed_a=not call.transposed_b)
    return call


def _is_a_checked_variant(issued: Issued, plan: Plan, gpu: Gpu) -> bool:
    """Whether the rules for a call that is not plain were seen to hold for such calls on such a GPU."""
    call = issued.call
    if call.dtype != call.out_dtype or not has_data(catalog.units_of(gpu)[0].architecture):
        return False
    factors_round = any(abs(math.frexp(factor)[0]) not in (0, 0.5) for factor in (issued.alpha, issued.beta))
    if factors_round and (len(plan.splits) > 1 or plan.kernel in ("cutlass", "sgemm")):
        return False  # CUTLASS's kernels fuse either factor, and others apply alpha to each chain
    return call.dtype in (FP16, BF16) or (call.dtype == FP32 and "dot" not in issued.operator)


def _is_biased_by_a_row(issued: Issued) -> bool:
    """For a 1 x N bias, PyTorch asks for the kernels that a vector would get, but hands them a matrix."""
    if issued.operator != "addmm" or issued.beta != 1 or not (issued.out is None or issued.out.is_contiguous):
        return False
    return issued.layouts["c"].shape == (1, issued.call.n) and _is_dense(issued.layouts["c"])


def _adds_c_to_the_stored_result(issued: Issued, plan: Plan) -> bool:
    """With beta = 1, an nvjet kernel that does not split K rounds its sum to 16 bits before it adds a matrix."""
    call = issued.call
    is_whole_nvjet = plan.kernel == "nvjet" and not plan.splits and issued.operator != "_scaled_mm"
    return is_whole_nvjet and call.bias and issued.beta == 1 and call.out_dtype.word.itemsize == 2


def _captured_plan(captured: Mapping[Call, Plan], call: Call) -> Plan | None:
    """Look a call up. A matrix b of one row or column is both row-major and transposed, so both are tried."""
    twin = dataclasses.replace(call, op="linear") if call.op == "mm" and 1 in (call.n, call.k) else call
    return captured.get(call) or captured.get(twin)


def _is_on_ordinary_cores(issued: Issued) -> bool:
    """Whether it avoids the matrix units, as vector operators do, except for a 16-bit matrix times a vector."""
    if issued.operator not in VECTOR_OPERATORS or issued.call.dtype == FP64:
        return False
    return "dot" in issued.operator or issued.call.dtype in (FP32, TF32)


def _under_settings(plan: Plan, issued: Issued) -> Plan:
    """Make the least change to a shipped plan, which is for the default settings, that obeys the call's settings."""
    call, settings, changes = issued.call, issued.settings, dict[str, Any]()
    if call.dtype in (FP16, BF16) and "dot" not in issued.operator:
        reduction = f"cuda.matmul.allow_{call.dtype}_reduced_precision_reduction"
        if not settings.get(f"{reduction}_split_k", True):
            changes = {"splits": (), "bias": "sum"}
        elif not settings.get(reduction, True):
            changes = {"splits": tuple(dataclasses.replace(x, partial=FP32, running=FP32) for x in plan.splits)}
        if call.dtype == call.out_dtype == FP16 and settings.get("cuda.matmul.allow_fp16_accumulation"):
            changes = {"splits": (), "instruction": None, "k": None, "k_tile": None, "accumulator": FP16}
    changed = dataclasses.replace(plan, **changes, evidence="assumed")
    if changed != plan:
        return changed
    return _not_recorded(plan) if changes or settings.get("blas") == "cublaslt" else plan


def _for_layouts(plan: Plan, issued: Issued) -> Plan:
    """Weaken the plan's evidence if the operands have gaps or are less aligned than dense ones."""
    layouts = [issued.layouts[role] for role in ("a", "b", "c") if role in issued.layouts]
    layouts += [issued.out] if issued.out else []
    if not all(map(_is_aligned_as_if_dense, layouts)):
        return dataclasses.replace(plan, evidence="assumed")
    is_batch_of_one = issued.call.batch == 1 and "bmm" in issued.operator
    return _not_recorded(plan) if is_batch_of_one or not all(map(_is_dense, layouts)) else plan


def _not_recorded(plan: Plan) -> Plan:
    return dataclasses.replace(plan, evidence="predicted") if plan.evidence == "recorded" else plan


def _dense_strides(x: TensorLayout) -> Shape:
    """Return the strides that x would have with no gaps, keeping its matrices row-major or column-major."""
    return TensorLayout.dense(x.dtype, x.shape, _is_column_major(x)).strides


def _is_column_major(x: TensorLayout | None) -> bool:
    return x is not None and len(x.shape) > 1 and min(x.shape[-2:]) > 1 and x.strides[-2] == 1 != x.strides[-1]


def _is_dense(x: TensorLayout) -> bool:
    return x.has_strides(_dense_strides(x))


def _is_aligned_as_if_dense(x: TensorLayout) -> bool:
    width = as_format(x.dtype).word.itemsize
    steps = zip(x.shape, x.strides, _dense_strides(x), strict=True)
    return x.offset % _ALIGNMENT == 0 and all(
        size == 1 or own == 0 or math.gcd(own * width, _ALIGNMENT) == math.gcd(dense * width, _ALIGNMENT)
        for size, own, dense in steps
    )
