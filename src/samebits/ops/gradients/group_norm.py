"""The gradients of group norm."""

import math

import numpy as np

from samebits.formats.arrays import Array
from samebits.formats.format import FP32
from samebits.formats.tensors import TensorLayout
from samebits.ops.base.call import Malformed, OpCall, SameEverywhere, Unsupported
from samebits.ops.base.gradients import Gradients
from samebits.ops.base.numbers import cast, float_format
from samebits.ops.base.operator import CHECKED_ON, Recipe, Target
from samebits.ops.base.pieces import Arrays
from samebits.reductions.products import fused_sums
from samebits.reductions.tree import WARP, Fold, block_tree
from samebits.scalar.formulas import Real, evaluate, fma

_THREADS, _LARGEST_BATCH = 512, 128


def _block_dot(x: Array, y: Array) -> Array:
    """Sum the products along the last axis as one block does, and keep that axis."""
    x, y = np.broadcast_arrays(x, y)
    threads = WARP if x.shape[-1] < _THREADS else _THREADS
    sums = fused_sums(x.reshape(-1, x.shape[-1]), y.reshape(-1, x.shape[-1]), threads)
    return block_tree(threads, threads).fold(Fold.SUM, sums).reshape(*x.shape[:-1], 1)


def _slope_and_shift(moment: Real, total: Real, mean: Real, factor: Real, count: Real) -> tuple[Real, Real]:
    share = 1 / count
    slope = fma(total, mean, -moment) * factor * factor * factor * share
    return slope, fma(-slope, mean, -(total * factor * share))


def _of_input(g: Real, x: Real, factor: Real, weight: Real, slope: Real, shift: Real) -> Real:
    return fma(factor * weight, g, slope * x) + shift


def _centred(moment: Real, total: Real, mean: Real) -> Real:
    return fma(-total, mean, moment)


def _centred_pixel(g: Real, x: Real, mean: Real) -> Real:
    return fma(g, x, -(g * mean))


def _product(g: Real, x: Real) -> Real:
    return g * x


class GroupNormGradient(Gradients[Recipe]):
    """It sums over each channel's pixels first, and then over a group's channels or over the batch."""

    names = ("native_group_norm_backward",)
    is_stored = False

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        x, self.groups = call.tensor("input"), call.integer("group")
        self.format = float_format(x.dtype)
        if len(x.shape) < 2 or self.groups < 1 or x.shape[1] % self.groups:
            raise Malformed(f"expected {self.groups} groups to divide the channels of {x.shape}")
        if 0 in x.shape:
            raise SameEverywhere("its input is empty")
        batch, channels = x.shape[:2]
        sizes = {"mean": batch * self.groups, "rstd": batch * self.groups, "weight": channels}
        for name, layout in call.tensors.items():
            size = sizes.get(name, math.prod(x.shape))
            if (layout.dtype, math.prod(layout.shape)) != (x.dtype, size):
                raise Malformed(f"on CUDA its {name} must be {size} values of {x.dtype}")
        by_channel = TensorLayout.dense(x.dtype, (channels,))
        self.offer({"of_input": TensorLayout.dense(x.dtype, x.shape), "of_weight": by_channel, "of_bias": by_channel})
        if batch > _LARGEST_BATCH and self.results.keys() != {"of_input"}:
            raise Unsupported(f"its parameters' gradients are summed over a batch of more than {_LARGEST_BATCH}")

    def choose(self, target: Target) -> Recipe:
        target.check_cuda()
        return Recipe(evidence=target.evidence(CHECKED_ON))

    def compute(self, inputs: Arrays, recipe: Recipe, target: Target) -> Arrays:
        batch, channels = inputs["input"].shape[:2]
        shape, one = (batch, self.groups, channels // self.groups), np.ones(1, np.float32)
        g, x = (inputs[name].reshape(*shape, -1) for name in ("grad_out", "input"))
        mean, factor = (inputs[name].reshape(batch, self.groups, 1) for name in ("mean", "rstd"))
        weight = inputs["weight"].reshape(shape[1:]) if "weight" in inputs else one
        if x.shape[-1] == 1:  # an input with one pixel has kernels of its own
            moments, totals = evaluate(_product, g[..., 0], x[..., 0], into=self.format), g[..., 0]
            centred = evaluate(_centred_pixel, totals, x[..., 0], mean)
        else:
            moments, totals = _block_dot(g, x)[..., 0], _block_dot(g, one)[..., 0]
            centred = evaluate(_centred, moments, totals, mean)

        found = {}
        if "of_input" in self.results:
            # With one pixel, no weight and no rounding to 16 bits, each product is fused into the sum.
            is_fused = x.shape[-1] == 1 and "weight" not in inputs and self.format == FP32
            moment = _block_dot(g[..., 0], x[..., 0]) if is_fused else _block_dot(moments, weight)
            sums = moment, _block_dot(totals, weight)
            into = np.empty((2, *mean.shape), np.float32)
            line = evaluate(_slope_and_shift, *sums, mean, factor, math.prod(x.shape[2:]), into=tuple(into))
            by_channel = (each[..., None] for each in (factor, weight, *line))
            found["of_input"] = evaluate(_of_input, g, x, *by_channel, into=self.format)
        for name, *operands in (("of_weight", centred, factor), ("of_bias", totals, one)):
            if name in self.results:
                terms, scales = (np.broadcast_to(each, shape).reshape(batch, channels).T for each in operands)
                found[name] = cast(fused_sums(terms, scales, 1), self.format)
        return {name: each.reshape(self.results[name].shape) for name, each in found.items()}
