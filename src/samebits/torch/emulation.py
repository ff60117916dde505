"""`emulate`: PyTorch's dispatcher hands us each operator, and we compute the matrix products."""

import contextlib
import dataclasses
import functools
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from samebits.checks import check_choice, plain
from samebits.errors import BadValue
from samebits.formats.format import BF16, FP16, FP32, FP64, TF32
from samebits.gemm import blas
from samebits.gemm.products import matmul
from samebits.plans.call import Call
from samebits.plans.library import PlanSource, adapted, assumed_plan, claimed_for, library_plan
from samebits.plans.plan import Plan
from samebits.plans.store import as_plans
from samebits.torch import operators
from samebits.torch.attention import unfused_attention
from samebits.torch.operators import Malformed, Product, Unsupported
from samebits.torch.report import Emulation, NotEmulatedWarning
from samebits.units import catalog
from samebits.units.catalog import Gpu
from samebits.units.unit import Unit

_ONLY_MOVES = re.compile(
    "empty|zero|ones|full|new_|fill|clone|copy|cat|stack|index|gather|embedding|where|masked_fill|scalar_tensor|lift_"
    "|_unsafe_view|_to_copy|tri[lu]|select|slice|constant_pad|repeat"
)


@contextlib.contextmanager
def emulate(gpu: Gpu, plans: PlanSource | Plan = None, *, batch_invariant: bool = False) -> Iterator[Emulation]:
    """While this is open, PyTorch's matrix products have a GPU's bits: forward and backward, on CPU or CUDA.

    Attention runs as PyTorch's math back end, with its two products in the operands' format. No other operator
    is emulated; what this yields lists them.

    Args:
        gpu: As for `matmul`.
        plans: Captured plans or the path of their file, which come before `plan_for`'s. One Plan is used for all.
        batch_invariant: Use one chain for every shape, so that a row's products do not depend on the other rows.
    """
    check_choice("batch_invariant", plain(batch_invariant), (False, True))
    if batch_invariant and plans is not None and not isinstance(plans, Plan):
        raise BadValue("batch_invariant pins one plan for all shapes, so plans can only be that one Plan")
    mode = Mode(gpu, plans if isinstance(plans, Plan) else as_plans(plans), batch_invariant)
    with _uncompiled(), unfused_attention(), mode:
        yield mode.report
    if mode.report.skipped:
        message = f"not emulated: {'; '.join(mode.report.skipped)}"
        warnings.warn(message, NotEmulatedWarning, stacklevel=3)


def _uncompiled() -> contextlib.AbstractContextManager[Any]:
    """Compiled code would hide its products, and would remember having met the mode."""
    stance = getattr(torch.compiler, "set_stance", None)
    return stance("force_eager") if stance else contextlib.nullcontext()


class Mode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, gpu: Gpu, plans: Mapping[Call, Plan] | Plan, batch_invariant: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.gpu, self.plans, self.batch_invariant = gpu, plans, batch_invariant
        self.formats = {unit.a for unit in catalog.units_of(gpu)}
        self.report = Emulation(gpu.name if isinstance(gpu, Unit) else str(gpu))
        self.last_plan: tuple[Call, Plan] | None = None

    def __torch_dispatch__(self, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(func, torch._ops.HigherOrderOperator):
            self.report.skipped[f"{func.__name__}, since it runs functions of its own"] += 1
            return func(*args, **kwargs)
        name = func.overloadpacket.__name__
        if any(each.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for each in types):  # type: ignore[attr-defined]
            return NotImplemented  # a subclass first turns it into operators on plain tensors
        if _is_composite(func) and not any(torch.is_tensor(x) and x.is_nested for x in args):
            return self.decomposed(func, args, kwargs)
        if operators.holds_products(name):
            try:
                if func.namespace != "aten":
                    raise Unsupported("it is not PyTorch's own")
                given = {key: value for key, value in kwargs.items() if key != "out"}
                d = self.compute(operators.read(name, args, given))
                return _delivered(d, args[0] if name.endswith("_") else kwargs.get("out"), "out" in kwargs)
            except Unsupported as reason:
                self.report.skipped[f"{name}, since {reason}"] += 1
            except Malformed:
                pass
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        first = result[0] if isinstance(result, tuple | list) and result else result
        if torch.is_tensor(first) and first.is_floating_point() and not func.is_view and not _ONLY_MOVES.match(name):
            self.report.others[name] += 1
        return result

    def decomposed(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Under inference_mode, linear, matmul and the like arrive whole. They must come apart as they would have,
        which depends on the caller's state. Autocast has already done its work on those that it knows."""
        with self, torch.overrides.enable_reentrant_dispatch(), contextlib.ExitStack() as state:
            for device in ("cpu", "cuda"):
                if torch.is_autocast_enabled(device) and _has_kernel(func, f"Autocast{device.upper()}"):
                    state.enter_context(torch.autocast(device, enabled=False))
            return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)

    def compute(self, product: Product) -> Any:
        try:
            call = product.call(TF32 in self.formats and allows_tf32())
        except BadValue:
            raise Malformed from None
        if call.dtype == FP64 and (FP64 not in self.formats or product.alpha != 1):
            raise Unsupported("this GPU's fp64 products are not modelled")
        plan = self.plan(call, product)
        c = product.c if call.bias else None
        how = blas.arguments(call, c, product.alpha, product.beta, *(product.scales or (None, None)))
        d = matmul(product.a, product.b, gpu=self.gpu, plan=plan, threads=torch.get_num_threads(), **how)
        self.report.products[call, plan] += 1
        self.last_plan = call, plan
        return d if product.shape is None else d.reshape(product.shape)

    def plan(self, call: Call, product: Product) -> Plan:
        usual = True
        if isinstance(self.plans, Plan):
            plan = dataclasses.replace(self.plans, evidence="assumed")
        elif self.batch_invariant:
            plan = assumed_plan(call, self.gpu)
        elif product.is_usual and (captured := self.captured(call)):
            return claimed_for(captured, self.gpu)
        else:
            usual = product.is_usual and not (call.bias and call.batch > 1)
            plan = _under_settings(
                library_plan(call if usual else dataclasses.replace(call, bias=False), self.gpu), call
            )
        return adapted(plan, usual=usual, scaled=product.alpha != 1 or bool(product.scales))

    def captured(self, call: Call) -> Plan | None:
        """A b of one row or column is both row-major and transposed."""
        assert not isinstance(self.plans, Plan)
        twin = dataclasses.replace(call, op="linear") if call.op == "mm" and 1 in (call.n, call.k) else call
        return self.plans.get(call) or self.plans.get(twin)


def open_mode() -> Mode | None:
    """The innermost `emulate` of this thread."""
    return next((mode for mode in reversed(_get_current_dispatch_mode_stack()) if isinstance(mode, Mode)), None)


def _has_kernel(func: Any, key: str) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), key))


@functools.cache
def _is_composite(func: Any) -> bool:
    known = func.namespace == "aten" and torch._C._dispatch_has_kernel(func.name())
    return bool(known) and _has_kernel(func, "CompositeImplicitAutograd") and not _has_kernel(func, "CPU")


def allows_tf32() -> bool:
    settings = torch.backends.cuda.matmul
    return bool(settings.fp32_precision == "tf32" if hasattr(settings, "fp32_precision") else settings.allow_tf32)


def _under_settings(plan: Plan, call: Call) -> Plan:
    """The library's plans are for the default settings. Under others, the least change that obeys them is assumed."""
    settings, changes = torch.backends.cuda.matmul, dict[str, Any]()
    if call.dtype in (FP16, BF16):
        name = f"allow_{call.dtype}_reduced_precision_reduction"
        if not getattr(settings, f"{name}_split_k", True):
            changes = {"splits": (), "bias": "sum"}
        elif not getattr(settings, name):
            changes = {"splits": tuple(dataclasses.replace(x, partial=FP32, running=FP32) for x in plan.splits)}
    if call.dtype == call.out_dtype == FP16 and getattr(settings, "allow_fp16_accumulation", False):
        changes = {"splits": (), "instruction": None, "k": None, "k_tile": None, "accumulator": FP16}
    changed = dataclasses.replace(plan, **changes, evidence="assumed") if changes else plan
    return plan if changed == plan else changed


def _delivered(d: Any, target: Any, resizes: bool) -> Any:
    if target is None:
        return d
    if target.dtype != d.dtype or target.device != d.device or (target.shape != d.shape and not resizes):
        raise Malformed
    return (target if target.shape == d.shape else target.resize_(d.shape)).copy_(d)
