"""Dispatch keys that PyTorch leaves free.

A kernel under such a key runs only in threads that have included the key, and in those that compute their gradients.
Every other operator passes straight through.
"""

from typing import Any

import torch

_C: Any = torch._C
RECORDER_KEY = "TESTING_ONLY_GenericMode"
INVARIANT_KEY = "AutocastIPU"  # it stands above autograd, and PyTorch has no kernels for it
_INVARIANT = _C._parse_dispatch_key(INVARIANT_KEY)
_AUTOCAST = _C.DispatchKeySet(_C.DispatchKey.AutocastCPU).add(_C.DispatchKey.AutocastCUDA)


class SpareKey:
    """One such key. Its kernels stay registered for as long as this object lives."""

    def __init__(self, name: str) -> None:
        self.key = _C._parse_dispatch_key(name)
        library: Any = torch.library.Library
        self._others, self.aten = library("_", "IMPL"), library("aten", "IMPL", name)
        self._others.fallback(torch.library.fallthrough_kernel, name)
        ops: Any = torch._ops  # operators such as flex_attention dispatch in Python, and must pass the key too
        ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(self.key)
        for each in ops._higher_order_ops.values():
            each.fallthrough(self.key)

    def included(self) -> Any:
        """Return a context in which this thread has the key."""
        return _C._IncludeDispatchKeyGuard(self.key)

    def excluded(self) -> Any:
        """Return a context in which this thread's calls pass the key by."""
        return _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(self.key))

    def allowed(self) -> Any:
        """Return a context in which the key is not excluded, as each of autocast's is at first."""
        return _C._SetExcludeDispatchKeyGuard(self.key, False)

    def set_included(self, included: bool) -> None:
        """Give this thread the key, or take it away, until further notice."""
        _C._dispatch_tls_set_dispatch_key_included(self.key, included)


def recorder_sees() -> Any:
    """Return a context in which a recorder, if there is one, sees the calls that a dispatch mode makes."""
    return _C._SetExcludeDispatchKeyGuard(_C._parse_dispatch_key(RECORDER_KEY), False)


def without_autocast() -> Any:
    """Return a context in which autocast changes no call. PyTorch's `_DisableAutocast` would exclude our key too."""
    return _C._ExcludeDispatchKeyGuard(_AUTOCAST)


def without_invariant() -> Any:
    """Return a context in which `invariant` replaces no call."""
    return _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_INVARIANT))


def is_invariant_here() -> bool:
    """Whether this thread is inside `invariant`, and not in that context's own work."""
    is_included = _C._dispatch_tls_is_dispatch_key_included(_INVARIANT)
    return bool(is_included and not _C._dispatch_tls_is_dispatch_key_excluded(_INVARIANT))


def has_kernel(operator: str, key: str) -> bool:
    return bool(_C._dispatch_has_kernel_for_dispatch_key(operator, key))


def is_autocast_pending(operator: str, keys: Any) -> bool:
    """Whether autocast has yet to see this call. It will then call the operator again, with the converted operands."""
    return any(
        keys.has(getattr(_C.DispatchKey, key)) and has_kernel(operator, key) for key in ("AutocastCPU", "AutocastCUDA")
    )
