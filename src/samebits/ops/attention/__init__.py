"""The three fused attention kernels that PyTorch calls on CUDA, and their backward passes.

Each takes the keys a block at a time, and keeps a running maximum, a running sum of the softmax's powers, and a running
output. They differ in the blocks' size and direction, and in where they round.
"""

from samebits.ops.attention.cudnn import CudnnAttention
from samebits.ops.attention.cudnn_backward import CudnnGradient
from samebits.ops.attention.efficient import EfficientAttention
from samebits.ops.attention.efficient_backward import EfficientGradient
from samebits.ops.attention.flash import FlashAttention
from samebits.ops.attention.flash_backward import FlashGradient

__all__ = [
    "CudnnAttention",
    "CudnnGradient",
    "EfficientAttention",
    "EfficientGradient",
    "FlashAttention",
    "FlashGradient",
]
