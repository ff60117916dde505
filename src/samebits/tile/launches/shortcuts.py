"""Repeating a call that only allocates tensors and launches kernels, without running its Python again.

Checks and views cost the host several times as much as a launch. But a call's launches depend only on its tensors'
layouts and its other arguments. So the first call is watched, and later ones like it do only what it did in the end.
"""

import sys
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from samebits.tile.compiler.arrays import ALIGNMENT, Memory
from samebits.tile.launches import tuner
from samebits.tile.launches.tensors import Launcher

_MAX_SHORTCUTS = 4096


class _Launched(NamedTuple):
    launcher: Launcher
    tensors: Sequence[Any]
    outputs: frozenset[int]


class _Shortcut(NamedTuple):
    """What a call does.

    Attributes:
        buffers: The shape, strides and type of each tensor that it allocates. The first is its result.
        launches: Each launch, with the place of each of its arrays among the call's tensors and then the buffers.
    """

    device: Any
    buffers: list[tuple[Any, Any, Any]]
    launches: list[tuple[Launcher, list[int]]]


class _Watched(threading.local):
    launches: list[_Launched] | None = None


_known: dict[Hashable, _Shortcut] = {}
_watched = _Watched()


def note(launcher: Launcher, tensors: Sequence[Any], outputs: frozenset[int]) -> None:
    """Tell the call that is being watched in this thread, if there is one, of a launch."""
    if _watched.launches is not None:
        _watched.launches.append(_Launched(launcher, tensors, outputs))


def forget() -> None:
    """Drop every shortcut, since some may have launches whose schedules have now been tuned."""
    _known.clear()


class Call:
    """One call of a function of PyTorch tensors.

    Args:
        context: Stands for the function, and for all that it depends on besides its arguments.
    """

    __slots__ = ("_addresses", "_key")

    def __init__(self, context: Hashable, arguments: Sequence[Any]) -> None:
        torch, key, addresses = sys.modules["torch"], [context], []
        self._key: Hashable = None
        for x in arguments:
            if not isinstance(x, torch.Tensor):
                key.append(tuple(x) if type(x) is list else x)
                continue
            if type(x) is not torch.Tensor and type(x) is not torch.nn.Parameter:
                return
            try:
                addresses.append(address := x.data_ptr())
                key.append((x.shape, x.stride(), x.dtype, x.device, x.requires_grad, x.is_neg(), address % ALIGNMENT))
            except RuntimeError:  # it is sparse, nested or wrapped
                return
        self._key, self._addresses = tuple(key), addresses

    def repeated(self) -> Any:
        """Return the call's result if one like it has been watched, and otherwise None."""
        if not (shortcut := _known.get(self._key)) or tuner.tries.get():
            return None
        allocate, (device, buffers, launches) = sys.modules["torch"].empty_strided, shortcut
        made = [allocate(shape, strides, dtype=dtype, device=device) for shape, strides, dtype in buffers]
        addresses = self._addresses + [x.data_ptr() for x in made]
        for launcher, places in launches:
            launcher.start([addresses[place] for place in places])
        return made[0]

    def watched(self, compute: Callable[[], Any]) -> Any:
        """Return `compute()`, and keep a shortcut if all its work was in launches.

        It must not look at a tensor's values, or change in place a tensor that a kernel writes.
        """
        outer, launches = _watched.launches, list[_Launched]()
        _watched.launches = launches
        try:
            result = compute()
        finally:
            _watched.launches = outer
        if self._key and launches and (shortcut := _shortcut(self._addresses, launches, result)):
            if len(_known) >= _MAX_SHORTCUTS:
                _known.clear()
            _known[self._key] = shortcut
        return result

    def result(self, compute: Callable[[], Any]) -> Any:
        """Return `compute()`, by a shortcut if there is one."""
        result = self.repeated()
        return self.watched(compute) if result is None else result


def called(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `function(*arguments)`, by a shortcut if there is one."""
    return Call(function, arguments).result(lambda: function(*arguments))


def _shortcut(given: list[int], launches: list[_Launched], result: Any) -> _Shortcut | None:
    """Return None unless each array that was read starts where one argument does, or was written by a launch."""
    torch = sys.modules["torch"]
    places = {address: place for place, address in enumerate(given)}
    if len(places) < len(given) or 0 in places or not isinstance(result, torch.Tensor):
        return None
    written = {each.tensors[number].data_ptr(): each.tensors[number] for each in launches for number in each.outputs}
    is_new = all(x.numel() and not x.storage_offset() and address not in places for address, x in written.items())
    fills_its_memory = len(Memory.of(result).reach()) == result.untyped_storage().nbytes()
    if not (is_new and fills_its_memory and result.data_ptr() in written):
        return None

    del written[result.data_ptr()]
    scratch = [((x.untyped_storage().nbytes(),), (1,), torch.uint8) for x in written.values()]
    places |= {address: place for place, address in enumerate([result.data_ptr(), *written], len(given))}
    if any(x.data_ptr() not in places for each in launches for x in each.tensors):
        return None
    steps = [(each.launcher, [places[x.data_ptr()] for x in each.tensors]) for each in launches]
    return _Shortcut(result.device, [(result.shape, result.stride(), result.dtype), *scratch], steps)
