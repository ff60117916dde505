"""See each of PyTorch's operators without changing what it does.

A TorchDispatchMode would change bits: while one is open, PyTorch takes other paths, as in the gradient of `prod`, and
torch.compile stands aside. So a kernel for each operator is registered under a dispatch key that PyTorch itself leaves
free, and only a thread that is being watched has that key.
"""

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple, TypeAlias
from unittest import mock

import torch

from samebits import ops
from samebits.base.once import once
from samebits.kernels import operators
from samebits.recordings import kernels
from samebits.torch.keys import RECORDER_KEY, SpareKey, has_kernel, is_autocast_pending
from samebits.torch.mode import WHOLE_ON_CUDA, calls_our_operators


class Watched(NamedTuple):
    """A call of one of PyTorch's operators.

    Attributes:
        changed: The arguments that it writes to.
        is_opened: Whether the operators that it calls are watched too.
    """

    name: str
    overload: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    changed: list[Any]
    is_opened: bool = False


Watcher: TypeAlias = Callable[[Watched, Callable[[], Any]], Any]
"""Given a call and a function that runs it, a watcher returns the result."""

_C: Any = torch._C
_KEY = _C._parse_dispatch_key(RECORDER_KEY)
# These compute nothing, or are built of operators that are better seen one by one.
_UNWATCHED = re.compile(
    r"(^|_)(empty|copy|clone|view|detach|resize|set|lift|record_stream|pin_memory|local_scalar|assert|nested|sym)(_|$)"
    r"|^is_|^_transformer_encoder_layer_fwd|^_native_multi_head_attention"
)
COPIES = frozenset({"_to_copy", "copy_", "clone"})
_watchers: list[Watcher] = []


@contextlib.contextmanager
def watching(watcher: Watcher, missed: Callable[[str], None]) -> Iterator[None]:
    """Hand each operator to the watcher, in this thread and in those that compute its gradients.

    `missed` is told of each piece of work that runs unwatched.
    """
    key = _register()
    _register_our_kernels()
    _watchers.append(watcher)
    try:
        with key.included(), _func_gradients_unwatched(missed):
            yield
    finally:
        _watchers.remove(watcher)


def _func_gradients_unwatched(missed: Callable[[str], None]) -> Any:
    """`torch.func` wraps the 0.5 of `x * 0.5` so that its backward pass fails in any kernel written in Python."""
    transforms: Any = torch._functorch.eager_transforms
    original = transforms._autograd_grad

    def gradients(*args: Any, **kwargs: Any) -> Any:
        if _C._dispatch_tls_is_dispatch_key_included(_KEY):
            missed("a backward pass of torch.func")
        with _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_KEY)):
            return original(*args, **kwargs)

    return mock.patch.object(transforms, "_autograd_grad", gradients)


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """Hide the watcher's own work with tensors, both from itself and from the program's modes."""
    with _unwatched(), _C._DisableTorchDispatch(), _C._DisableFuncTorch(), torch.no_grad():
        yield


@contextlib.contextmanager
def _unwatched() -> Iterator[None]:
    with _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_KEY)), _C.DisableTorchFunction():
        yield


def converts(watched: Watched) -> bool:
    """Whether a copy changes the type."""
    first = getattr(watched.args[0], "dtype", None)
    if watched.name == "copy_":
        return getattr(watched.args[1], "dtype", first) != first
    return first is not None and watched.kwargs.get("dtype") not in (None, first)


def is_wrapped(x: Any) -> bool:
    """Whether a tensor is one of the stand-ins that `torch.func` makes."""
    by_functorch = _C._functorch.is_functorch_wrapped_tensor(x) or _C._functorch.is_legacy_batchedtensor(x)
    return bool(by_functorch or torch._is_functional_tensor(x))


def is_plain(x: object) -> bool:
    """Whether x is a dense tensor that holds its own numbers."""
    if type(x) not in (torch.Tensor, torch.nn.Parameter) or not isinstance(x, torch.Tensor):
        return False
    is_special = is_wrapped(x) or x.is_meta or x.is_nested or x.is_quantized or x._is_zerotensor()
    return x.layout == torch.strided and not is_special


@once
def _register() -> SpareKey:
    """Register our kernel for every operator that computes something and is not built of others."""
    key = SpareKey(RECORDER_KEY)
    for full_name in _C._dispatch_get_all_op_names():
        space, _, own = full_name.partition("::")
        name, _, overload = own.partition(".")
        if space == "aten" and _is_watched(name, full_name):
            schema = _C._get_schema(f"aten::{name}", overload)
            written = tuple(
                (place, each.name)
                for place, each in enumerate(schema.arguments)
                if (each.alias_info and each.alias_info.is_write) or each.name in ("running_mean", "running_var")
            )
            is_view = any(each.alias_info and not each.alias_info.is_write for each in schema.returns)
            if (schema.returns or written) and not is_view:
                key.aten.impl(own, functools.partial(_kernel, name, overload or "default", written), with_keyset=True)
    return key


def _is_watched(name: str, full_name: str) -> bool:
    if name in COPIES:
        return "." not in full_name
    is_composite = has_kernel(full_name, "CompositeImplicitAutograd") and not has_kernel(full_name, "CPU")
    is_wanted = name.removesuffix("_") in ("index_copy", "_foreach_copy") or not _UNWATCHED.search(name)
    return name in WHOLE_ON_CUDA or (is_wanted and not is_composite)


@functools.cache
def _register_our_kernels() -> Any:
    """Watch `sb.kernels` too. The cache keeps the library alive."""
    library = torch.library.Library("samebits", "IMPL", RECORDER_KEY)  # type: ignore[no-untyped-call]
    operators.register()
    for name in operators.SCHEMAS:
        library.impl(name, functools.partial(_our_kernel, name))  # type: ignore[no-untyped-call]
    return library


def _our_kernel(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return _watched(kernels.PREFIX + name, getattr(torch.ops.samebits, name).default, args, kwargs, [])


def _watched(name: str, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], changed: list[Any]) -> Any:
    def run() -> Any:
        with _unwatched():
            return operator(*args, **kwargs)

    if not _watchers or torch.compiler.is_compiling():
        return run()
    return _watchers[-1](Watched(name, operator, args, kwargs, changed), run)


def _kernel(
    name: str, overload: str, written: tuple[tuple[int, str], ...], keys: Any, /, *args: Any, **kwargs: Any
) -> Any:
    operator = getattr(getattr(torch.ops.aten, name), overload)
    known = ops.find(name)
    is_watched = _watchers and not torch.compiler.is_compiling()
    pass_on = functools.partial(operator.redispatch, keys.remove(_KEY), *args, **kwargs)
    if is_watched and known and _comes_again(operator, keys, args):
        return pass_on()
    changed = [args[place] if place < len(args) else kwargs.get(key) for place, key in written]
    if is_watched and calls_our_operators(operator):
        return _watchers[-1](Watched(name, operator, args, kwargs, changed, is_opened=True), pass_on)
    return _watched(name, operator, args, kwargs, changed)


def _comes_again(operator: Any, keys: Any, args: tuple[Any, ...]) -> bool:
    """Whether autocast or vmap will call the operator again, with the operands that it really computes on."""
    wrapped = (torch.is_tensor(x) and _C._functorch.is_functorch_wrapped_tensor(x) for x in args)
    if not (is_autocast_pending(operator.name(), keys) or any(wrapped)):
        return False
    # A call can be passed on only if no number stands for a tensor in it, as one does in `x + 1`.
    pairs = zip(args, operator._schema.arguments, strict=False)
    return all(torch.is_tensor(x) or str(each.type) != "Tensor" for x, each in pairs)


def is_moving_a_model() -> bool:
    """Whether this thread is converting a module's weights, as `to` does, or loading others into it."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_name not in ("forward", "_apply", "load_state_dict"):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_name != "forward" and "torch" in frame.f_globals.get("__name__", "")


def running_modules(in_backward: bool = False) -> tuple[list[Any], FrameType | None]:
    """Return the modules whose calls are on this thread's stack, outermost first, and the outermost's frame.

    In a backward pass, they are only those that it calls, as checkpointing does.
    Hooks would do the same, but modules that have them leave their fast paths, and compiled code breaks at them.
    """
    modules: list[Any] = []
    frame: FrameType | None = sys._getframe(1)
    outermost = None
    while frame and not (in_backward and frame.f_code.co_name == "_engine_run_backward"):
        owner = frame.f_locals.get("self") if frame.f_code.co_name in ("forward", "_call_impl") else None
        if isinstance(owner, torch.nn.Module):
            modules, outermost = [owner, *modules], frame
        frame = frame.f_back
    return modules, outermost
