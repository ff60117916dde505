"""The gradients of batch norm by PyTorch's own kernels. With running statistics, they run even after cuDNN's."""

import numpy as np

from samebits.formats.arrays import Array
from samebits.formats.format import FP32, Format
from samebits.formats.tensors import TensorLayout
from samebits.ops.base.call import Malformed, OpCall, SameEverywhere, Unsupported
from samebits.ops.base.gradients import Gradients
from samebits.ops.base.numbers import cast, float_format
from samebits.ops.base.operator import CHECKED_ON, Recipe, Target
from samebits.ops.base.pieces import Arrays
from samebits.ops.channel_norms import has_channels_innermost
from samebits.reductions.channels import ACCUMULATORS, THREADS, threads_across, threads_by_rows
from samebits.reductions.launch import power_of_two_in
from samebits.reductions.products import fused_sums
from samebits.reductions.tree import WARP, Fold, block_tree, halving_tree
from samebits.scalar.formulas import Real, evaluate, fma, sqrt
from samebits.scalar.functions import rsqrt

_SMALLEST_SUBNORMAL = 2.0**-149
_UNDERFLOW = "every product in a gradient of batch norm underflows, and the sign of their sum is not modelled"


def _factor(variance: Real, eps: Real, is_fused: bool) -> Real:
    return 1 / sqrt(variance + eps) if is_fused else rsqrt(variance + eps)


def _of_input(g: Real, weight: Real, factor: Real, is_fused: bool) -> Real:
    return g * (factor * weight) if is_fused else g * weight * factor


def _of_input_in_training(
    g: Real, deviation: Real, total: Real, dot: Real, share: Real, weight: Real, factor: Real, is_fused: bool
) -> Real:
    if is_fused:
        return (fma(-deviation, dot * share * factor * factor, g) - total * share) * (factor * weight)
    return fma(-deviation, factor * factor * dot * share, fma(-total, share, g)) * (factor * weight)


def _difference(x: Real, mean: Real) -> Real:
    return x - mean


def _product(x: Real, y: Real) -> Real:
    return x * y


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
    across = threads_across(pixels)
    down = THREADS // across if is_fused else min(power_of_two_in(batch), THREADS // WARP)
    across = min(across, THREADS // down)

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
    blocks, down = threads_by_rows(channels, rows)
    sums = fused_sums(x.reshape(channels, rows), y.reshape(channels, rows), ACCUMULATORS * blocks * down)
    by_thread = block_tree(ACCUMULATORS, 1).fold(Fold.SUM, sums.reshape(channels, ACCUMULATORS, -1).swapaxes(1, 2))
    by_block = halving_tree(down, down).fold(Fold.SUM, by_thread.reshape(channels, blocks, down))
    return halving_tree(blocks, down).fold(Fold.SUM, by_block[..., 0])


class BatchNormGradient(Gradients[Recipe]):
    """One fused kernel gives all three gradients, unless the channels are innermost or only some are wanted."""

    names = ("native_batch_norm_backward",)
    is_stored = False

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        x, g = call.tensor("input"), call.tensor("grad_out")
        running, saved = ("running_mean", "running_var"), ("save_mean", "save_invstd")
        self.trains = call.flag("train")
        read, self.unread = (saved, running) if self.trains else (running, saved)
        if not all(map(call.has, read)):
            raise Unsupported("it has no statistics")
        if 0 in x.shape:
            raise SameEverywhere("its input is empty")
        shapes = {call.tensor(name).shape for name in ("weight", *read) if call.has(name)}
        if len(x.shape) < 2 or (g.dtype, g.shape) != (x.dtype, x.shape) or shapes != {x.shape[1:2]}:
            raise Malformed(f"expected a gradient of {x.dtype} {x.shape}, and parameters for each channel")
        by_channel = TensorLayout.dense(call.tensor("weight").dtype, x.shape[1:2]) if call.has("weight") else None
        keeps_order = self.trains and has_channels_innermost(x)
        of_input = (TensorLayout.channels_last if keeps_order else TensorLayout.dense)(x.dtype, x.shape)
        self.offer({"of_input": of_input, "of_weight": by_channel, "of_bias": by_channel})
        self.format = float_format(x.dtype)
        self.formats = {name: float_format(layout.dtype) for name, layout in self.results.items()}
        needs_sums = self.trains or len(self.results) > 1
        self.is_fused = "of_input" in self.results and needs_sums and not has_channels_innermost(x)
        self.is_by_rows = has_channels_innermost(x) and has_channels_innermost(g)

    def choose(self, target: Target) -> Recipe:
        target.check_cuda()
        return Recipe(evidence=target.evidence(CHECKED_ON))

    def compute(self, inputs: Arrays, recipe: Recipe, target: Target) -> Arrays:
        g, x = (inputs[name].reshape(*inputs[name].shape[:2], -1) for name in ("grad_out", "input"))
        if self.trains:
            mean, factor = inputs["save_mean"][:, None], inputs["save_invstd"][:, None]
        else:
            mean, eps = inputs["running_mean"][:, None], self.call.number("eps")
            factor = evaluate(_factor, inputs["running_var"][:, None], eps, is_fused=self.is_fused)
        weight, found = inputs["weight"][:, None] if "weight" in inputs else 1.0, {}
        if self.trains or list(self.results) != ["of_input"]:
            deviations = evaluate(_difference, x, mean)
            dot, total = self._dot(g, deviations), self._dot(g, np.ones(g.shape, np.float32))
            zeros = dot[:, 0] == 0
            sizes = np.abs(g[:, zeros].astype(np.float64) * deviations[:, zeros]).max((0, 2))
            if count := np.count_nonzero((sizes > 0) & (sizes < _SMALLEST_SUBNORMAL)):
                target.doubts[_UNDERFLOW] += int(count)
            found = {"of_weight": evaluate(_product, dot, factor), "of_bias": total}
        if "of_input" in self.results and self.trains:
            sums = total, dot, 1 / g[:, 0].size
            found["of_input"] = evaluate(
                _of_input_in_training, g, deviations, *sums, weight, factor, is_fused=self.is_fused
            )
        elif "of_input" in self.results:
            found["of_input"] = evaluate(_of_input, g, weight, factor, is_fused=self.is_fused)
        return {name: cast(found[name], self.formats[name]).reshape(each.shape) for name, each in self.results.items()}

    def _dot(self, x: Array, y: Array) -> Array:
        x, y = x.swapaxes(0, 1), y.swapaxes(0, 1)
        return _dot_by_rows(x, y) if self.is_by_rows else _dot_by_planes(x, y, self.is_fused, self.format)
