"""The kernels that take whole lists of tensors, as optimisers, gradient clipping and loss scaling do."""

from samebits.ops.optimisers.foreach import Foreach, ForeachNorm
from samebits.ops.optimisers.fused import FusedAdam, FusedSgd, Unscale

__all__ = ["Foreach", "ForeachNorm", "FusedAdam", "FusedSgd", "Unscale"]
