"""The backward kernels of the operators other than attention and convolution."""

from samebits.ops.gradients.activations import ActivationGradient, DropoutGradient, GluGradient, PreluGradient
from samebits.ops.gradients.batch_norm import BatchNormGradient
from samebits.ops.gradients.embedding import EmbeddingGradient
from samebits.ops.gradients.group_norm import GroupNormGradient
from samebits.ops.gradients.layer_norm import LayerNormGradient
from samebits.ops.gradients.pooling import AveragePoolGradient, MaxPoolGradient
from samebits.ops.gradients.resizing import NearestGradient, RacingGradient
from samebits.ops.gradients.softmax import SoftmaxGradient

__all__ = [
    "ActivationGradient",
    "AveragePoolGradient",
    "BatchNormGradient",
    "DropoutGradient",
    "EmbeddingGradient",
    "GluGradient",
    "GroupNormGradient",
    "LayerNormGradient",
    "MaxPoolGradient",
    "NearestGradient",
    "PreluGradient",
    "RacingGradient",
    "SoftmaxGradient",
]
