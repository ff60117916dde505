"""Keep PyTorch's own transformer layers off their fused operators, inside which no mode can see."""

import contextlib
import sys
import threading
from collections.abc import Iterator

import torch

from samebits.torch.keys import is_invariant_here
from samebits.torch.mode import open_mode

FUSED_ON_GPU = (
    "PyTorch's transformer layers ran unfused, and a GPU may fuse them in eval mode; "
    "call torch.backends.mha.set_fastpath_enabled(False) there"
)
_lock = threading.Lock()
_users = 0
_is_enabled = torch.backends.mha.get_fastpath_enabled


@contextlib.contextmanager
def unfused_layers() -> Iterator[None]:
    """Answer for `get_fastpath_enabled` while any thread is in this context. Other threads get the usual answer."""
    global _users
    with _lock:
        _users += 1
        torch.backends.mha.get_fastpath_enabled = _is_enabled_here
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                torch.backends.mha.get_fastpath_enabled = _is_enabled


def _is_enabled_here() -> bool:
    if is_invariant_here():
        return False
    if not (mode := open_mode()) or not _is_enabled():
        return _is_enabled()
    layer = sys._getframe(1).f_locals.get("self")
    could_fuse = isinstance(layer, torch.nn.Module) and not layer.training and not torch.is_grad_enabled()
    if mode.takes_all and could_fuse:
        mode.doubt(FUSED_ON_GPU)
    return False
