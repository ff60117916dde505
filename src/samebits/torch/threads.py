"""Notice when another thread computes with PyTorch, since `reproduce` applies only to the thread that opened it.

A thread can only be watched from within, so it is made to include a dispatch key of ours when it starts, when it takes
a task from a `ThreadPoolExecutor`, and when it calls a module. It drops the key at its first operator that computes, or
at its first of any kind after the last context has ended. Its results are plain PyTorch's throughout.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import torch

from samebits.base.once import once
from samebits.torch import moving
from samebits.torch.building import is_building_a_model
from samebits.torch.keys import SpareKey
from samebits.torch.mode import Mode

_REASON = "reproduce applies only to the thread that opens it (open it in that thread too)"
# Loaders cast weights in their threads. A subclass such as Parameter is made of a tensor that Python has not yet seen.
_UNWATCHED = ("to", "_to_copy", "copy_", "detach", "alias", "empty", "lift_fresh", "set_")

_lock = threading.Lock()
_undo = contextlib.ExitStack()
_noticed: dict[Mode, set[str]] = {}  # for each open context, the names of the other threads that have computed


class _ThisThread(threading.local):
    reproduces = False


_this_thread = _ThisThread()


@contextlib.contextmanager
def others_watched(mode: Mode) -> Iterator[None]:
    """When this context ends, tell the mode of each thread that has computed meanwhile with no `reproduce` of its own.

    A strict mode raises then, and not in that thread, whose results the program may be waiting for.
    """
    with _lock:
        if not _noticed:
            _follow_threads()
        _key().set_included(False)
        names = _noticed.setdefault(mode, set())
    before, _this_thread.reproduces = _this_thread.reproduces, True
    try:
        yield
    finally:
        _this_thread.reproduces = before
        with _lock:
            _noticed.pop(mode, None)
            if not _noticed:
                _undo.close()
    for name in sorted(names):
        mode.skip(f"the work of the thread {name!r}", _REASON)


def _follow_threads() -> None:
    start, submit, call = threading.Thread.start, ThreadPoolExecutor.submit, torch.nn.Module._call_impl

    def started(thread: Any) -> None:
        thread.run = functools.partial(_run_watched, thread.run)
        start(thread)

    def submitted(pool: ThreadPoolExecutor, task: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return submit(pool, _run_watched, task, *args, **kwargs)

    def called(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling() and not _this_thread.reproduces:
            _key().set_included(True)
        return call(module, *args, **kwargs)  # type: ignore[no-untyped-call]

    _undo.enter_context(mock.patch.object(threading.Thread, "start", started))
    _undo.enter_context(mock.patch.object(ThreadPoolExecutor, "submit", submitted))
    _undo.enter_context(mock.patch.object(torch.nn.Module, "_call_impl", called))


def _run_watched(task: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _key().set_included(True)
    return task(*args, **kwargs)


@once
def _key() -> SpareKey:
    """Each operator gets a kernel of its own, since PyTorch cannot call a Python fallback under a dispatch mode."""
    key = SpareKey("DeferredInit")
    for full_name in torch._C._dispatch_get_all_op_names():
        space, _, own = full_name.partition("::")
        name, _, overload = own.partition(".")
        if space == "aten" and name not in _UNWATCHED:
            key.aten.impl(own, functools.partial(_kernel, name, overload or "default"))
    return key


def _kernel(packet: str, overload: str, /, *args: Any, **kwargs: Any) -> Any:
    operator = getattr(getattr(torch.ops.aten, packet), overload)
    with _key().excluded():
        result = operator(*args, **kwargs)
        has_computed = moving.computes(operator, args, kwargs, result) and not is_building_a_model()
    if has_computed:
        for names in list(_noticed.values()):
            names.add(threading.current_thread().name)
    if has_computed or not _noticed:
        _key().set_included(False)
    return result
