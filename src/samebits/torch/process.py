"""Switch `torch.compile` off, and follow autocast blocks and seeds. These can only be done for the whole process."""

import contextlib
import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from samebits.torch import generators
from samebits.torch.patches import Patches

# With no GPU, PyTorch switches a CUDA autocast block off as it is made, and forgets whether it was asked for.
_asked_for: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


class _OpenBlocks(threading.local):
    """For each CUDA autocast block that this thread is in, whether it was asked for. None if that is unknown."""

    def __init__(self) -> None:
        self.asked: list[bool | None] = []
        self.casts: dict[int, tuple[Any, Any]] = {}  # by each weight's id, the weight and its 16-bit copy
        self.on_autocast: Callable[[], None] | None = None  # set while CUDA's blocks apply to CPU tensors
        self.makes_twins = False
        self.twins: dict[int, list[Any]] = {}  # the CPU blocks that stand in for them
        self.is_outer_assumed = False


_blocks = _OpenBlocks()


def _patch(undo: contextlib.ExitStack) -> None:
    # Compiled code would hide its products, and would remember having met the emulator.
    undo.enter_context(torch.compiler.set_stance("force_eager"))
    _follow_autocast(undo)
    undo.enter_context(generators.seeds_watched())
    undo.enter_context(generators.states_watched())


_patches = Patches(_patch)


@contextlib.contextmanager
def prepared() -> Iterator[None]:
    """Keep these changes in force while any thread is inside this context."""
    with _patches.applied():
        before = list(_blocks.asked)
        if not before and _is_in_autocast() and not torch.is_autocast_enabled("cpu"):
            # Without a GPU, a block that is open already and does nothing must be meant for one.
            _blocks.asked.append(torch.is_autocast_enabled("cuda") or not torch.cuda.is_available())
        try:
            yield
        finally:
            _blocks.asked = before


@contextlib.contextmanager
def watching_autocast(on_autocast: Callable[[], None], makes_twins: bool = False) -> Iterator[None]:
    """In this thread, call `on_autocast` before any autocast block applies."""
    before = _blocks.on_autocast, _blocks.makes_twins
    _blocks.on_autocast, _blocks.makes_twins = on_autocast, makes_twins
    try:
        yield
    finally:
        _blocks.on_autocast, _blocks.makes_twins = before
        _blocks.casts.clear()


def cast_once(weight: Any, dtype: Any) -> Any:
    """Return the copy of a weight that all its uses share until the outermost autocast block ends."""
    if id(weight) not in _blocks.casts or _blocks.casts[id(weight)][1].dtype != dtype:
        _blocks.casts[id(weight)] = weight, weight.to(dtype)
    return _blocks.casts[id(weight)][1]


@contextlib.contextmanager
def cuda_autocast_on_cpu(on_autocast: Callable[[], None]) -> Iterator[None]:
    """In this thread, make each CUDA autocast block open a CPU one too. `on_autocast` is called before any applies."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(watching_autocast(on_autocast, makes_twins=True))
        if is_cuda_autocast_ignored():
            undo.callback(setattr, _blocks, "is_outer_assumed", _blocks.is_outer_assumed)
            _blocks.is_outer_assumed = not torch.is_autocast_enabled("cuda")
            undo.enter_context(_twin(torch.get_autocast_dtype("cuda"), enabled=True))
        if torch.is_autocast_enabled("cpu"):
            on_autocast()
        yield


def is_cuda_autocast_ignored() -> bool | None:
    """Whether this thread has asked for CUDA's autocast, which does nothing to CPU tensors. None if it may have."""
    if torch.is_autocast_enabled("cpu"):
        return False
    if torch.is_autocast_enabled("cuda"):
        return True
    return _blocks.asked[-1] if _blocks.asked else False  # inside a dispatch mode, PyTorch says that autocast is off


def is_outer_block_assumed() -> bool:
    """Whether a block that was open already, and did nothing, was taken for an enabled CUDA one."""
    return _blocks.is_outer_assumed


def is_block_unknown() -> bool:
    """Whether nothing tells if the innermost CUDA block was asked for, as for a decorator that was made earlier."""
    return _blocks.asked[-1:] == [None]


def _twin(dtype: Any, enabled: bool) -> Any:
    """Return a CPU block that stands in for a CUDA one. PyTorch would switch off one that was made with float32."""
    block: Any = torch.autocast("cpu", dtype, enabled=False)
    block._enabled = enabled
    return block


def _is_in_autocast() -> bool:
    torch.autocast_increment_nesting()
    return bool(torch.autocast_decrement_nesting())


def _follow_autocast(undo: contextlib.ExitStack) -> None:
    """Watch `torch.autocast` blocks being made, entered and left."""
    autocast: Any = torch.autocast
    make, enter, leave = autocast.__init__, autocast.__enter__, autocast.__exit__

    @functools.wraps(make)
    def made(block: Any, *args: Any, **kwargs: Any) -> None:
        arguments = inspect.signature(make).bind(block, *args, **kwargs).arguments
        _asked_for[block] = bool(arguments.get("enabled", True))
        if _blocks.on_autocast and arguments["device_type"] == "cuda" and not torch.cuda.is_available():
            arguments["enabled"] = False  # or PyTorch would warn that it does nothing, though its twin applies
        make(**arguments)

    def entered(block: Any) -> Any:
        if block.device == "cuda":
            _blocks.asked.append(_asked_for.get(block, block._enabled if torch.cuda.is_available() else None))
        if _blocks.on_autocast:
            _blocks.on_autocast()
            if block.device == "cuda" and _blocks.makes_twins:
                asked = _blocks.asked[-1]  # if it is unknown, only a block that is meant to apply names another type
                twin = _twin(block.fast_dtype, block.fast_dtype != torch.float16 if asked is None else asked)
                _blocks.twins.setdefault(id(block), []).append(enter(twin))
        return enter(block)

    def left(block: Any, *error: Any) -> Any:
        if block.device == "cuda":
            del _blocks.asked[-1:]
        if _blocks.twins.get(id(block)):
            leave(_blocks.twins[id(block)].pop(), *error)
        return leave(block, *error)

    undo.enter_context(mock.patch.multiple(autocast, __init__=made, __enter__=entered, __exit__=left))

    def cleared(clear: Callable[[], None] = torch.clear_autocast_cache) -> None:  # the outermost block's end calls it
        _blocks.casts.clear()
        clear()

    undo.enter_context(mock.patch.object(torch, "clear_autocast_cache", cleared))
