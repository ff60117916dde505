"""Make optimisers choose their kernels for CPU tensors as they would for a GPU's."""

import contextlib
import sys
from unittest import mock

from samebits.torch.mode import open_mode
from samebits.torch.patches import Patches


def _patch(undo: contextlib.ExitStack) -> None:
    """An optimiser takes the foreach kernels by default only on some devices. Under `reproduce`, the CPU is one."""
    module, name = sys.modules["torch.optim.optimizer"], "_get_foreach_kernels_supported_devices"
    usual = getattr(module, name)

    def devices() -> list[str]:
        mode = open_mode()
        return [*usual(), "cpu"] if mode and mode.takes_all else list(usual())

    undo.enter_context(mock.patch.object(module, name, devices))


as_on_a_gpu = Patches(_patch).applied
