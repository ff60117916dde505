"""Triton kernels on a CPU, with a GPU's bits."""

from samebits.testing.triton.context import triton_interpreter

__all__ = ["triton_interpreter"]
