"""Run an unmodified PyTorch model with a GPU's bits. docs/reproduce.md is the guide."""

from samebits.base.errors import optional

optional("torch", "torch")

from samebits.ops.base.captured import Capture  # noqa: E402
from samebits.torch.capturing import capture  # noqa: E402
from samebits.torch.emulation import emulate, reproduce  # noqa: E402
from samebits.torch.report import Emulation, NotEmulatedWarning  # noqa: E402
from samebits.torch.simulation import simulate  # noqa: E402

__all__ = ["Capture", "Emulation", "NotEmulatedWarning", "capture", "emulate", "reproduce", "simulate"]
