"""PyTorch's memory-efficient attention, from xFormers. It is the only fused kernel that takes float32."""

import math
import operator

import numpy as np

from samebits.formats.arrays import Array
from samebits.formats.casting import round_to
from samebits.formats.format import FP32, TF32
from samebits.formats.tensors import TensorLayout
from samebits.ops.attention.base import (
    Attended,
    Attention,
    AttentionRecipe,
    Queries,
    each_lane,
    lane_sums,
    matrix_unit,
    or_zero,
    product,
    raised,
)
from samebits.ops.base.call import Unsupported
from samebits.ops.base.numbers import cast
from samebits.ops.base.operator import CHECKED_ON, Target
from samebits.scalar.formulas import Real, evaluate, fma, where
from samebits.scalar.functions import LOG2_E, exp2, log
from samebits.units import catalog
from samebits.units.unit import Unit

_INSTRUCTION_K, _TILE_K = 8, 32
_WARP_KEYS = 32
_LARGEST_IN_REGISTERS = 128  # a larger head keeps its running output in memory


def _exponent(score: Real, scale: Real, bias: Real) -> Real:
    return (score * scale + bias) * LOG2_E


def _power(score: Real, largest: Real) -> Real:
    return exp2(score - or_zero(largest))


def _power_twice(score: Real, largest: Real) -> tuple[Real, Real]:
    return _power(score, largest), _power(score, largest)


def _with_lanes(total: Real, a: Real, b: Real, c: Real, d: Real) -> Real:
    return total + ((a + b) + (c + d))


def _inverse(total: Real) -> Real:
    return 1 / where(total.equals(0), 1, total)


def _normalised(out: Real, total: Real) -> Real:
    return out * _inverse(total)


def _normalised_sum(last: Real, earlier: Real, rescale: Real, total: Real) -> Real:
    return fma(_inverse(total), last, _inverse(total) * rescale * earlier)


def _log_sum(largest: Real, total: Real) -> Real:
    return or_zero(largest) / LOG2_E + log(where(total.equals(0), 1, total))


class EfficientAttention(Attention):
    names = ("_scaled_dot_product_efficient_attention",)
    other_results = (None, None)

    def log_sums_shape(self) -> tuple[int, ...] | None:
        padded = self.queries + -self.queries % _WARP_KEYS
        return (self.batch, self.heads, padded) if self.call.flag("compute_log_sumexp") else None

    def output_layout(self, q: TensorLayout, shape: tuple[int, ...]) -> TensorLayout:
        return TensorLayout.in_order(q.dtype, shape, (0, 2, 1, 3))

    def choose(self, target: Target) -> AttentionRecipe:
        target.check_cuda()
        if not any(unit.a == TF32 for unit in catalog.units_of(target.gpu)):
            raise Unsupported("its kernels for GPUs before Ampere are not modelled")
        return AttentionRecipe(block=64 if self.value_size <= 64 else 128, evidence=target.evidence(CHECKED_ON))

    def unit(self, recipe: AttentionRecipe, gpu: catalog.Gpu) -> Unit:
        return matrix_unit(gpu, TF32 if self.format == FP32 else self.format, _INSTRUCTION_K)

    def attend(self, queries: Queries, recipe: AttentionRecipe, target: Target) -> Attended:
        unit, blocks = self.unit(recipe, target.gpu), queries.blocks(recipe.block)
        multiply = three_products if self.format == FP32 else product
        largest, total, out = queries.by_row(-math.inf), queries.by_row(0), None
        q, k = (remainder_first(x) if self.format == FP32 else x for x in (queries.q, queries.k))
        for keys in blocks:
            scores = multiply(unit, q, k[:, :, keys].mT)
            bias = 0.0 if queries.bias is None else queries.bias[..., keys]
            queries.hide_later_keys(evaluate(_exponent, scores, self.scale, bias, into=scores), keys)
            before, largest = largest, raised(largest, scores)
            rescale = evaluate(_power, before, largest)
            powers, weights = evaluate(_power_twice, scores, largest, into=(scores, self.format))
            total = evaluate(operator.mul, total, rescale)
            for first in range(0, powers.shape[-1], _WARP_KEYS):
                total = evaluate(_with_lanes, total, *each_lane(lane_sums(powers[..., first : first + _WARP_KEYS])))

            values = queries.v[:, :, keys]
            if out is None:
                out = multiply(unit, weights, values)
            elif self.value_size <= _LARGEST_IN_REGISTERS:
                out = multiply(unit, weights, values, evaluate(operator.mul, out, rescale))
            elif keys is not blocks[-1]:
                out = evaluate(fma, rescale, out, multiply(unit, weights, values))
            else:
                out = evaluate(_normalised_sum, multiply(unit, weights, values), out, rescale, total)
                break
        else:
            assert out is not None
            out = evaluate(_normalised, out, total)
        return Attended(cast(out, self.format), lambda: evaluate(_log_sum, largest, total))


def remainder_first(x: Array) -> Array:
    """The features go in tiles, of which the first is the one that is not full. Fill it out with zeros."""
    remainder = x.shape[-1] % _TILE_K
    return np.insert(x, [remainder] * (-remainder % _TILE_K), 0, -1) if remainder else x


def three_products(unit: Unit, a: Array, b: Array, c: Array | None = None) -> Array:
    """Return c + a @ b in nearly float32's precision, by three tf32 instructions for every 8 terms, as CUTLASS does.

    They run in an accumulator of their own. That is added to c and cleared after the first 8 terms of each 32, and at
    the end.
    """
    (a_high, a_low), (b_high, b_low) = _in_two_parts(a), _in_two_parts(b.mT)
    left = np.concatenate([a_low, a_high, a_high], -1).reshape(*a.shape[:-1], -1)
    right = np.concatenate([b_high, b_low, b_high], -1).reshape(*b.mT.shape[:-1], -1).mT
    ends = [*range(3 * _INSTRUCTION_K, left.shape[-1], 3 * _TILE_K), left.shape[-1]]
    for start, end in zip([0, *ends], ends, strict=False):
        part = product(unit, left[..., start:end], right[..., start:end, :])
        c = evaluate(operator.add, part, 0.0 if c is None else c)
    assert c is not None
    return c


def _in_two_parts(x: Array) -> tuple[Array, Array]:
    """Return x cut to tf32, and the remainder rounded to tf32. The last axis becomes groups of 8, padded with zeros."""
    x = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % _INSTRUCTION_K)])
    x = x.reshape(*x.shape[:-1], -1, _INSTRUCTION_K)
    high = round_to(x, TF32, "toward_zero")
    return high, round_to(evaluate(operator.sub, x, high), TF32, "nearest_away")
