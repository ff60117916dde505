"""Kernels for a transformer's layers and their gradients, whose bits on a GPU can be predicted on a CPU."""

from samebits.kernels.functions import attention, dropout_add_layer_norm, gemm, rotary

__all__ = ["attention", "dropout_add_layer_norm", "gemm", "rotary"]
