"""The backward kernels of the operators other than attention and convolution."""

from samebits.ops.gradients.activations import ActivationGradient, DropoutGradient, GluGradient, PreluGradient
from samebits.ops.gradients.embedding import EmbeddingGradient
from samebits.ops.gradients.layer_norm import LayerNormGradient
from samebits.ops.gradients.pooling import AveragePoolGradient, MaxPoolGradient
from samebits.ops.gradients.softmax import SoftmaxGradient

__all__ = [
    "ActivationGradient",
    "AveragePoolGradient",
    "DropoutGradient",
    "EmbeddingGradient",
    "GluGradient",
    "LayerNormGradient",
    "MaxPoolGradient",
    "PreluGradient",
    "SoftmaxGradient",
]
