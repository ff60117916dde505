"""Keep PyTorch's own transformer layers off their fused operators, inside which no mode can see."""

import contextlib
import sys
from unittest import mock

import torch

from samebits.torch.keys import is_invariant_here
from samebits.torch.mode import open_mode
from samebits.torch.patches import Patches

FUSED_ON_GPU = (
    "PyTorch's transformer layers ran unfused, and a GPU may fuse them in eval mode; "
    "call torch.backends.mha.set_fastpath_enabled(False) there"
)
_is_enabled = torch.backends.mha.get_fastpath_enabled


def _patch(undo: contextlib.ExitStack) -> None:
    """Answer for `get_fastpath_enabled`. Threads that are in none of our contexts get the usual answer."""
    undo.enter_context(mock.patch.object(torch.backends.mha, "get_fastpath_enabled", _is_enabled_here))


unfused_layers = Patches(_patch).applied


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
