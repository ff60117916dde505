"""Give Triton's own interpreter a GPU's products and casts, and make it name whatever else would round otherwise."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from samebits.base.errors import BadValue, SamebitsError, optional
from samebits.formats.arrays import Array
from samebits.formats.casting import round_to
from samebits.formats.format import BF16, FP32, TF32, Format, Rounding, as_format
from samebits.gemm.products import mma
from samebits.plans.scheduling import ordinary_cores
from samebits.units import catalog
from samebits.units.arithmetic import Widened
from samebits.units.catalog import Gpu
from samebits.units.unit import Unit

_FP8_NAMES = {"fp8e4nv": "e4m3", "fp8e5": "e5m2", "fp8e4b8": "e4m3fnuz", "fp8e5b16": "e5m2fnuz"}
_FORMATS = {name: as_format(name) for name in ("fp64", "fp32", "fp16", "bf16")}
_FORMATS |= {theirs: as_format(ours) for theirs, ours in _FP8_NAMES.items()}
_NEVER = 1 << 30  # Triton's default for max_num_imprecise_acc on Hopper
_WGMMA_ROWS = 64
_UNKNOWN = {name: f"tl.{name}" for name in "exp exp2 log log2 sin cos sqrt rsqrt erf fma dot_scaled".split()}  # noqa: SIM905
_UNKNOWN |= {"fdiv": "division", "approx_divf": "division", "frem": "a remainder"}
_RESHAPING = ("splat", "broadcast", "expand_dims", "reshape", "trans", "fneg")
_ORDERLESS = ("_elementwise_m", "_argm")  # how the names of Triton's own minima and maxima start


class _Dot(NamedTuple):
    a: Array
    b: Array
    unit: Unit
    restart: int
    is_given_a_start: bool = False


def check_interpreting() -> None:
    if isinstance(optional("triton.language", "triton").zeros, optional("triton", "triton").JITFunction):
        raise BadValue("this needs Triton's own interpreter; set TRITON_INTERPRET=1 before Triton is imported")


@contextlib.contextmanager
def patched(gpu: Gpu, instruction: str | None, may_fuse: bool, leave: Callable[[str], None]) -> Iterator[None]:
    """Patch the interpreter. `leave` is told of each thing that is not reproduced, and may raise an error."""
    interpreter = optional("triton.runtime.interpreter", "triton")
    builder, patches = interpreter.InterpreterBuilder, _Patches(interpreter, gpu, instruction, may_fuse, leave)
    own = ("create_dot", "create_fadd", "create_fsub", "cast_impl", "create_fp_to_fp", "binary_op")
    first = [(builder, name, getattr(patches, name)) for name in own]
    first += [(builder, f"create_{name}", functools.partial(patches.leave, what)) for name, what in _UNKNOWN.items()]
    first += [(kind, "apply_impl", patches.check_order) for kind in (interpreter.ReduceOps, interpreter.ScanOps)]
    first += [(interpreter.TritonSemantic, "dot", patches.note_start)]
    first += [(interpreter.InterpreterBuilder, "create_atomic_rmw", patches.check_atomic)]
    has_wgmma = any(unit.instruction == "wgmma" for unit in catalog.units_of(gpu))
    options, setting = interpreter.interpreter_builder.options, "max_num_imprecise_acc_default"
    with contextlib.ExitStack() as undo:
        for owner, name, patch in first:
            if hasattr(owner, name):
                undo.enter_context(mock.patch.object(owner, name, _method(patch, getattr(owner, name))))
        for name in ("fmul", *_RESHAPING):
            if original := getattr(builder, f"create_{name}", None):
                undo.enter_context(mock.patch.object(builder, f"create_{name}", _marking(original, name == "fmul")))
        undo.enter_context(mock.patch.dict(vars(options), {setting: _NEVER if has_wgmma else 0}))
        try:
            yield
        except interpreter.InterpreterError as error:  # which wraps whatever a kernel raises
            cause: BaseException | None = error
            while cause and not isinstance(cause, SamebitsError):
                cause = cause.__cause__
            if cause:
                raise cause from None
            raise


def _method(patch: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method so that the patch runs first. If the patch returns None, the original runs."""

    def method(*arguments: Any, **keywords: Any) -> Any:
        result = patch(*arguments, **keywords)
        return original(*arguments, **keywords) if result is None else result

    return method


def _marking(original: Callable[..., Any], is_product: bool) -> Callable[..., Any]:
    """Wrap a method so that its result is marked if it holds products, which a compiler may fuse into a sum."""

    def method(*arguments: Any) -> Any:
        result = original(*arguments)
        if is_product or any(map(_holds_products, arguments)):
            result.attr["samebits product"] = True
        return result

    return method


def _holds_products(handle: Any) -> bool:
    return "samebits product" in getattr(handle, "attr", ())


def _format(type: Any) -> Format | None:
    return _FORMATS.get(getattr(type.scalar, "name", ""))


def _values(handle: Any) -> Array:
    """View an interpreter's tensor as numbers. It stores the formats that NumPy lacks as unsigned integers."""
    return np.asarray(handle.data).view(_FORMATS[handle.dtype.scalar.name].dtype)


class _Patches:
    """Each method takes the arguments of the interpreter's own, and its first is the object that it was called on."""

    def __init__(
        self, interpreter: Any, gpu: Gpu, instruction: str | None, may_fuse: bool, leave: Callable[[str], None]
    ) -> None:
        self._interpreter, self._gpu, self._instruction = interpreter, gpu, instruction
        self._may_fuse, self._leave, self._is_given_a_start = may_fuse, leave, False

    def leave(self, what: str, *_: object) -> None:
        self._leave(f"{what} is reproduced only where a kernel's PTX can be run")

    def check_order(self, scan: Any, inputs: Any) -> None:
        has_floats = any(_format(each.dtype) for each in (inputs if isinstance(inputs, tuple) else [inputs]))
        function = scan.combine_fn.fn
        is_orderless = function.__module__.startswith("triton.") and function.__name__.startswith(_ORDERLESS)
        if has_floats and not is_orderless:
            self.leave("the order of a reduction or a scan")

    def check_atomic(self, _: Any, operation: Any, pointer: Any, values: Any, *rest: Any) -> None:
        if operation.name == "FADD":
            self.leave("an atomic addition")

    def note_start(self, _: Any, lhs: Any, rhs: Any, acc: Any, *rest: Any, **options: Any) -> None:
        self._is_given_a_start = acc is not None

    def binary_op(self, builder: Any, x: Any, y: Any, operation: Any) -> Any:
        """The interpreter would take bf16's bit patterns for integers. float32 has room to round them only once."""
        if _format(x.dtype) != BF16:
            return None
        with np.errstate(all="ignore"):
            result = np.asarray(operation(round_to(_values(x), FP32), round_to(_values(y), FP32)))
        if result.dtype == bool:
            return self._interpreter.TensorHandle(result, optional("triton.language", "triton").int1)
        return self._handle(round_to(result, BF16), x.dtype)

    def _handle(self, x: Array, type: Any) -> Any:
        return self._interpreter.TensorHandle(x.view(self._interpreter._get_np_dtype(type.scalar)), type.scalar)

    def create_dot(self, _: Any, a: Any, b: Any, c: Any, precision: Any, imprecise: int) -> Any:
        formats = [format for each in (a, b, c) if (format := _format(each.dtype))]
        if len(formats) < 3:
            return None
        unit = self._unit(formats[0], formats[1], formats[2], precision.name, a.data.shape[-2])
        short = unit.a.itemsize == 1 and unit.accumulator == FP32 and unit.instruction == "wgmma"
        x, y = _values(a), _values(b)
        if isinstance(unit.arithmetic, Widened):  # Triton widens fp8 itself: in the same order, but with c first
            unit = unit.replace(arithmetic=unit.sum, dtype=unit.arithmetic.format)
            x, y = round_to(x, unit.a), round_to(y, unit.b)
        dot = _Dot(x, y, unit, imprecise if short else 0)
        result = self._handle(_accumulated(dot, _values(c)), c.dtype)
        result.attr["samebits dot"] = None
        if not (c.data.any() or imprecise or "samebits dot" in c.attr):
            result.attr["samebits dot"] = dot._replace(is_given_a_start=self._is_given_a_start)
        return result

    def create_fadd(self, builder: Any, x: Any, y: Any) -> Any:
        """The compiler makes an addend the start of a product that starts from a constant zero."""
        for product, other in ((x, y), (y, x)):
            if (dot := product.attr.pop("samebits dot", None)) and product.data.shape == other.data.shape:
                if dot.is_given_a_start:  # whether that zero is a constant depends on the loops around it
                    self.leave("a sum with a single step of tl.dot")
                    return None
                return self._handle(_accumulated(dot, _values(other)), product.dtype)
        return self.create_fsub(builder, x, y)

    def create_fsub(self, _: Any, x: Any, y: Any) -> Any:
        if self._may_fuse and (_holds_products(x) or _holds_products(y)):
            self.leave("x * y + z, unless enable_fp_fusion is off,")

    def cast_impl(self, builder: Any, x: Any, type: Any) -> Any:
        return self.create_fp_to_fp(builder, x, type, None)

    def create_fp_to_fp(self, _: Any, x: Any, type: Any, mode: Any) -> Any:
        """Round as the GPU does, where the interpreter would truncate. Casts to fp8 saturate."""
        if not _format(x.dtype) or not (target := _format(type)):
            return None
        rounding: Rounding = "toward_zero" if getattr(mode, "name", "") == "RTZ" else "nearest_even"
        return self._handle(round_to(_values(x), target, rounding, target.itemsize == 1), type)

    def _unit(self, a: Format, b: Format, total: Format, precision: str, rows: int) -> Unit:
        units = catalog.units_of(self._gpu)
        if a == FP32 and precision not in ("TF32", "IEEE"):
            self.leave(f"input_precision={precision.lower()!r}")
        if a == FP32 and precision == "TF32" and any(unit.a == TF32 for unit in units):
            a = b = TF32
        elif a == FP32 and not any(unit.a == FP32 for unit in units):
            return ordinary_cores(a, b, units[0])
        small = rows < _WGMMA_ROWS and any((u.instruction, u.a, u.b) == ("mma", a, b) for u in units)
        instruction = self._instruction or ("mma" if small else None)
        return catalog.choose(self._gpu, units, a, b, accumulator=total, instruction=instruction)


def _accumulated(dot: _Dot, c: Array) -> Array:
    """Compute c + a @ b. With `max_num_imprecise_acc`, each run of that many terms is added to c in fp32."""
    k = dot.a.shape[-1]
    if not 0 < dot.restart <= k:
        return np.asarray(mma(dot.a, dot.b, c, unit=dot.unit))
    step = max(dot.restart + -dot.restart % dot.unit.k, dot.unit.k)
    with np.errstate(all="ignore"):
        for first in range(0, k, step):
            c = c + mma(dot.a[..., first : first + step], dot.b[..., first : first + step, :], unit=dot.unit)
    return c
