"""Look up or predict the plan that PyTorch follows for a call. No GPU is needed."""

import dataclasses
import functools
import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from samebits.base import packaged
from samebits.base.errors import BadValue
from samebits.formats.format import FP32, TF32, Rounding
from samebits.plans.batched import KernelTree
from samebits.plans.call import Call, Operation, natural_output
from samebits.plans.grid import KernelGrid
from samebits.plans.kernels import PROMOTION, plan_of
from samebits.plans.model import KernelPredictor
from samebits.plans.plan import Plan, PlanEvidence, Split
from samebits.plans.store import as_plans
from samebits.plans.table import KernelTable
from samebits.units import catalog
from samebits.units.catalog import Gpu
from samebits.units.unit import Unit

PlanSource: TypeAlias = Mapping[Call, Plan] | str | os.PathLike[str] | None

_DATA = packaged.ROOT / "plans/data"
_table, _grid = functools.cache(KernelTable), functools.cache(KernelGrid)
_tree, _model = functools.cache(KernelTree), functools.cache(KernelPredictor)


def plan_for(
    op: Operation,
    m: int,
    n: int,
    k: int,
    dtype: Any,
    *,
    gpu: Gpu,
    bias: bool = False,
    out_dtype: Any = None,
    fast_accum: bool = False,
    row_scales: bool = False,
    batch: int = 1,
    transposed_a: bool = False,
    plans: PlanSource = None,
) -> Plan:
    """Return the plan that PyTorch follows for an (m, k) by (k, n) product on a GPU, with its default settings.

    The plan's `evidence` is `recorded` if this exact call was captured on the GPU, `predicted` if it comes from a model
    of other calls on that GPU, and `assumed` if there is no data for the GPU.

    Args:
        op: `mm` is `a @ b` with a row-major b. `linear` and `scaled_mm` have b stored as (n, k).
        m: The number of rows of the result. For `linear`, it is the product of all leading dimensions.
        n: The number of columns of the result.
        k: The number of terms in each sum.
        dtype: The operands' format. For float32, pass `tf32` if `allow_tf32` is on and `fp32` if it is off.
        gpu: See `sb.matmul`.
        bias: Whether the call adds a vector of length n, as `addmm` and `linear` can.
        out_dtype: See `sb.matmul`.
        fast_accum: The `use_fast_accum` argument of `scaled_mm`.
        row_scales: Whether `scaled_mm` has a scale for each row and each column.
        batch: The number of matrices. Above 1, the call is a `bmm`.
        transposed_a: Whether a is stored as (k, m), as it is for a weight's gradient.
        plans: Captured plans, or the path of their file. They take priority over the built-in data.

    Example:
        >>> sb.plan_for("linear", 4096, 4096, 4096, "bf16", gpu="h100")
        <Plan one chain (recorded, PyTorch ...)>
    """
    switches = {"bias": bias, "fast_accum": fast_accum, "row_scales": row_scales, "transposed_a": transposed_a}
    call = Call(op, m, n, k, dtype, out_dtype=out_dtype, batch=batch, **switches)
    captured = as_plans(plans).get(call)
    return claimed_for(captured, gpu) if captured else library_plan(call, gpu)


def claimed_for(plan: Plan, gpu: Gpu) -> Plan:
    """Lower a plan's evidence to `assumed` if it was found on a different card."""
    ours = catalog.units_of(gpu)[0].architecture
    try:
        theirs = catalog.architecture(plan.gpu)
    except BadValue:  # it does not say, or is from a device that has no model here
        return plan
    named = isinstance(gpu, str) and not catalog.is_path(gpu)
    holds = catalog.names_device(str(gpu), plan.gpu) if named else ours in (theirs.name, *theirs.aliases)
    return plan if holds else dataclasses.replace(plan, evidence="assumed")


def library_plan(call: Call, gpu: Gpu) -> Plan:
    units = catalog.units_of(gpu)
    if not isinstance(gpu, str) or catalog.is_path(gpu):
        return assumed_plan(call, gpu)
    return _known(call, gpu, units[0].architecture)


@functools.lru_cache(maxsize=4096)
def _known(call: Call, gpu: str, architecture: str) -> Plan:
    assumed = assumed_plan(call, gpu)  # which also checks that the GPU has the format
    folders = _catalogue().get(architecture)
    if folders is None or call.dtype.scale or not FP32.holds(call.dtype):
        return assumed
    own = [folder for folder in folders if catalog.names_device(gpu, _grid_or_table(folder).gpu)]
    for folder in [*own[:1], folders[0]]:
        if plan := _plan_in(folder, call):
            return claimed_for(plan, gpu)
    return assumed


def _grid_or_table(folder: Path) -> KernelGrid | KernelTable:
    return _table(folder / "table.npz") if (folder / "table.npz").exists() else _grid(folder / "grid.npz")


def _plan_in(folder: Path, call: Call) -> Plan | None:
    """Ask a card's recorded calls, its grid of layers, its tree for batches, and its network. It may lack any."""
    table, grid, tree, model = (folder / f"{name}.npz" for name in ("table", "grid", "batched", "model"))
    evidence: PlanEvidence = "predicted"
    if table.exists() and (kernel := _table(table).get(call)):
        plan, evidence = plan_of(kernel, call), "recorded"
    elif (grid.exists() and (kernel := _grid(grid).get(call))) or (tree.exists() and (kernel := _tree(tree).get(call))):
        assert kernel
        plan = plan_of(kernel, call)
    elif model.exists():
        plan = _model(model, folder.name).predict(call)
    else:
        return None
    source = _grid_or_table(folder)
    return dataclasses.replace(plan, evidence=evidence, gpu=source.gpu, library=source.library)


def assumed_plan(call: Call, gpu: Gpu) -> Plan:
    """Return sequential accumulation, which is every library's commonest plan. It does not depend on the shape."""
    if call.dtype == FP32:
        units = catalog.units_of(gpu)
        return Plan(instruction=None if any(u.a == FP32 and u.instruction != "fma" for u in units) else "fma")
    unit: Unit = catalog.unit(gpu, call.dtype)
    short = call.op == "scaled_mm" and unit.result_bits < FP32.fraction_bits
    return Plan(
        (Split(PROMOTION),) if short and not call.fast_accum else (),
        conversion=_tf32_conversion(unit) if call.dtype == TF32 else None,
        scaling="b_first" if call.row_scales else None,
        out_dtype=None if call.out_dtype == natural_output(call.dtype) else call.out_dtype,
    )


def _tf32_conversion(unit: Unit) -> Rounding:
    """Return how the vendor's library rounds float32 to tf32. An unknown architecture gets cuBLAS's rounding."""
    own = (each for each in catalog.architectures() if each.name == unit.architecture)
    return next((each.tf32_conversion for each in own), "nearest_even")


def adapted(plan: Plan, *, usual: bool, scaled: bool) -> Plan:
    """Adapt the plan of a @ b to scales, or to a call that is not `usual`: one with alpha, beta or a matrix bias."""
    if not usual:
        serial = plan.bias == "first" or any(split.running != FP32 for split in plan.splits)
        plan = dataclasses.replace(plan, bias="first" if serial else "sum", evidence="assumed")
    return dataclasses.replace(plan, bias="sum") if scaled and plan.bias not in ("sum", "rounded") else plan


def is_settled(call: Call, gpu: str) -> bool:
    """Whether a predicted plan lies where this card's library makes no choice, so that it is as good as recorded."""
    folders = _catalogue().get(catalog.architecture(gpu).name, [])
    grids = (_grid(folder / "grid.npz") for folder in folders if (folder / "grid.npz").exists())
    own = next((grid for grid in grids if catalog.names_device(gpu, grid.gpu)), None)
    return bool(own and own.has_one_kernel(call))


def cards_with_data() -> list[str]:
    return [folder.name for folders in _catalogue().values() for folder in folders]


def has_data(architecture: str) -> bool:
    return architecture in _catalogue()


@functools.cache
def _catalogue() -> dict[str, list[Path]]:
    """Map each architecture to its folders of data. Each is named after a card, and the first stands for the others."""
    folders = defaultdict(list)
    for folder in sorted(each for each in _DATA.iterdir() if each.is_dir()):
        folders[catalog.architecture(folder.name).name].append(folder)
    return dict(folders)
