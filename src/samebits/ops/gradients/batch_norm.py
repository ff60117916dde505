"""The gradients of batch norm with running statistics, which PyTorch's own kernels compute even after cuDNN's."""

import math

import numpy as np

from samebits.formats.arrays import Array
from samebits.formats.format import FP32, Format
from samebits.formats.tensors import TensorLayout
from samebits.ops.base.call import Malformed, OpCall, SameEverywhere, Unsupported
from samebits.ops.base.gradients import Gradients
from samebits.ops.base.numbers import cast, float_format
from samebits.ops.base.operator import CHECKED_ON, Recipe, Target
from samebits.ops.base.pieces import Arrays
from samebits.reductions.launch import power_of_two_in
from samebits.reductions.products import fused_sums
from samebits.reductions.tree import WARP, Fold, block_tree, halving_tree
from samebits.scalar.formulas import Real, evaluate, sqrt
from samebits.scalar.functions import rsqrt

_THREADS = 512
_ACCUMULATORS, _ROWS_PER_THREAD, _LEAST_BLOCKS, _MOST_BLOCKS = 4, 16, 8, 128  # of the kernel for channels last


def _factor(variance: Real, eps: Real, is_fused: bool) -> Real:
    return 1 / sqrt(variance + eps) if is_fused else rsqrt(variance + eps)


def _of_input(g: Real, weight: Real, factor: Real, is_fused: bool) -> Real:
    return g * (factor * weight) if is_fused else g * weight * factor


def _difference(x: Real, mean: Real) -> Real:
    return x - mean


def _product(x: Real, y: Real) -> Real:
    return x * y


def _has_channels_innermost(x: TensorLayout) -> bool:
    """Say whether the values are dense with the channels innermost, however the axes of length 1 are strided."""
    order = [0, *range(2, len(x.shape)), 1]
    is_dense = all(
        x.shape[axis] == 1 or x.strides[axis] == math.prod(x.shape[each] for each in order[place + 1 :])
        for place, axis in enumerate(order)
    )
    return is_dense and (len(x.shape) in (4, 5) or (x.strides[1] == 1 and 1 in (x.shape[1], math.prod(x.shape[2:]))))


def _plus_rounded(total: Real, other: Real, format: Format) -> Real:
    return total + other.to(format)


def _by_halves(sums: Array, format: Format) -> Array:
    """Merge the last axis. The kernel rounds a sum to the input's format whenever one thread passes it to another."""
    while half := sums.shape[-1] // 2:
        sums = evaluate(_plus_rounded, sums[..., :half], sums[..., half:], format=format)
    return sums


def _dot_by_planes(x: Array, y: Array, is_fused: bool, format: Format) -> Array:
    """Sum the products for each channel of (channels, batch, pixels). One block's rows of threads share the batch."""
    channels, batch, pixels = x.shape
    across = min(max(1 << (pixels - 1).bit_length(), WARP), _THREADS)
    down = _THREADS // across if is_fused else min(power_of_two_in(batch), _THREADS // WARP)
    across = min(across, _THREADS // down)

    def dealt(values: Array) -> Array:
        values = np.pad(values, [(0, 0), (0, -batch % down), (0, -pixels % across)])
        values = values.reshape(channels, -1, down, values.shape[-1] // across, across)
        return values.transpose(0, 1, 3, 2, 4).reshape(channels, -1)

    if format != FP32:
        x, y = evaluate(_product, x, y, into=format), np.ones(x.shape, np.float32)
    by_warp = _by_halves(fused_sums(dealt(x), dealt(y), down * across).reshape(channels, -1, WARP), format)[..., 0]
    return _by_halves(np.pad(by_warp, [(0, 0), (0, WARP - by_warp.shape[1])]), format)


def _dot_by_rows(x: Array, y: Array) -> Array:
    """Sum as the kernel for channels last does, where the last block to finish adds up all the blocks' sums."""
    channels, rows = len(x), x[0].size
    down = min(power_of_two_in(-(-rows // _ROWS_PER_THREAD)), _THREADS // min(power_of_two_in(channels), WARP))
    blocks = min(-(-rows // (down * _ROWS_PER_THREAD)), _MOST_BLOCKS)
    blocks = blocks if blocks >= _LEAST_BLOCKS else 1
    sums = fused_sums(x.reshape(channels, rows), y.reshape(channels, rows), _ACCUMULATORS * blocks * down)
    by_thread = block_tree(_ACCUMULATORS, 1).fold(Fold.SUM, sums.reshape(channels, _ACCUMULATORS, -1).swapaxes(1, 2))
    by_block = halving_tree(down, down).fold(Fold.SUM, by_thread.reshape(channels, blocks, down))
    return halving_tree(blocks, down).fold(Fold.SUM, by_block[..., 0])


class BatchNormGradient(Gradients[Recipe]):
    """One fused kernel gives all three gradients, unless the channels are innermost or only some are wanted."""

    names = ("native_batch_norm_backward",)
    unread = ("save_mean", "save_invstd")
    is_stored = False

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        x, g = call.tensor("input"), call.tensor("grad_out")
        if call.flag("train") or not (call.has("running_mean") and call.has("running_var")):
            raise Unsupported("it takes its statistics from the batch")
        if 0 in x.shape:
            raise SameEverywhere("its input is empty")
        shapes = {call.tensor(name).shape for name in ("weight", "running_mean", "running_var") if call.has(name)}
        if len(x.shape) < 2 or (g.dtype, g.shape) != (x.dtype, x.shape) or shapes != {x.shape[1:2]}:
            raise Malformed(f"expected a gradient of {x.dtype} {x.shape}, and parameters for each channel")
        by_channel = TensorLayout.dense(call.tensor("weight").dtype, x.shape[1:2]) if call.has("weight") else None
        self.offer({"of_input": TensorLayout.dense(x.dtype, x.shape), "of_weight": by_channel, "of_bias": by_channel})
        self.format = float_format(x.dtype)
        self.formats = {name: float_format(layout.dtype) for name, layout in self.results.items()}
        self.is_fused = "of_input" in self.results and len(self.results) > 1 and not _has_channels_innermost(x)
        self.is_by_rows = _has_channels_innermost(x) and _has_channels_innermost(g)

    def choose(self, target: Target) -> Recipe:
        target.check_cuda()
        return Recipe(evidence=target.evidence(CHECKED_ON))

    def compute(self, inputs: Arrays, recipe: Recipe, target: Target) -> Arrays:
        g, x = (inputs[name].reshape(*inputs[name].shape[:2], -1) for name in ("grad_out", "input"))
        factor = evaluate(_factor, inputs["running_var"][:, None], self.call.number("eps"), is_fused=self.is_fused)
        found = {}
        if "of_input" in self.results:
            weight = inputs["weight"][:, None] if "weight" in inputs else 1.0
            found["of_input"] = evaluate(_of_input, g, weight, factor, is_fused=self.is_fused)
        if "of_weight" in self.results:
            deviations = evaluate(_difference, x, inputs["running_mean"][:, None])
            found["of_weight"] = evaluate(_product, self._dot(g, deviations), factor)
        if "of_bias" in self.results:
            found["of_bias"] = self._dot(g, np.ones(g.shape, np.float32))
        return {name: cast(x, self.formats[name]).reshape(self.results[name].shape) for name, x in found.items()}

    def _dot(self, x: Array, y: Array) -> Array:
        x, y = x.swapaxes(0, 1), y.swapaxes(0, 1)
        return _dot_by_rows(x, y) if self.is_by_rows else _dot_by_planes(x, y, self.is_fused, self.format)
