"""A fused matrix product and attention, whose bits on a GPU are known in advance."""

from samebits.kernels.functions import attention, gemm

__all__ = ["attention", "gemm"]
