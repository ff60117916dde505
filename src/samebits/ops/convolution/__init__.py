"""Convolution and its gradients, as cuDNN and PyTorch's own depthwise kernels compute them.

Each output is a dot product of a window with a filter, which nearly every kernel sums as a matrix product would. They
differ in the arithmetic, in the order of the channels and the window's places, and in whether the sum is split.
"""

from samebits.ops.convolution.backward import ConvolutionGradient
from samebits.ops.convolution.forward import Convolution

__all__ = ["Convolution", "ConvolutionGradient"]
