"""cuDNN's attention, which PyTorch prefers on Hopper for 16-bit inputs.

Its order was found from its inputs, outputs, kernel names and launch grids. Outside the matrix unit, it flushes
subnormals to zero.
"""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from samebits.formats.arrays import Array, differing
from samebits.formats.format import FP32
from samebits.ops.attention.base import (
    LANES,
    Attended,
    Attention,
    AttentionRecipe,
    OtherResult,
    Queries,
    each_lane,
    fast_log2,
    lane_sums,
    matrix_unit,
    or_zero,
    product,
    raised,
)
from samebits.ops.base.call import OpCall, Unsupported
from samebits.ops.base.operator import CHECKED_ON, Target
from samebits.scalar import approximate
from samebits.scalar.approximate import flushed, flushed_product, flushed_sum
from samebits.scalar.formulas import Real, evaluate, fma, where
from samebits.scalar.functions import LN_2, LOG2_E, fmax, fmin
from samebits.units import catalog
from samebits.units.unit import Unit

_BLOCK, _WARPS, _WARP_KEYS = 128, 4, 32
_SHORTEST_DECODING, _SHORT_DECODING, _UNSPLIT_DECODING = 32, 256, 512  # the most keys for each kernel of one query
_MOST_SPLITS, _HEADS_IN_A_TILE = 64, 16
_FEATURES = 128  # a larger head is cut into parts, and each has a timing of its own
_ORDERS = [order for order in itertools.permutations(range(_WARPS)) if order[0] < order[1]]  # the first two commute
_USUAL_ORDER = (2, 3, 0, 1)
TIMING = (
    "cuDNN's attention for one query and over 256 keys adds the softmax's sum in an order that depends on timing; "
    "for a run that repeats, use sdpa_kernel(SDPBackend.FLASH_ATTENTION) both here and on the GPU"
)


def _scaled(score: Real, scale: Real) -> Real:
    return score * (scale * LOG2_E)


def _scaled_and_biased(score: Real, scale: Real, bias: Real) -> Real:
    return fma(score, scale, bias) * LOG2_E


def _power(score: Real, largest: Real) -> Real:
    return approximate.exp2(score - or_zero(largest))


def _power_twice(score: Real, largest: Real) -> tuple[Real, Real]:
    return _power(score, largest), _power(score, largest)


def _sum_of_lanes(a: Real, b: Real, c: Real, d: Real) -> Real:
    return (a + b) + (c + d)


def _normalised(out: Real, total: Real) -> Real:
    return flushed_product(out, where(total.equals(0), 0, approximate.reciprocal(total)))


def _log_sum(largest: Real, total: Real, log2_of_total: Real) -> Real:
    return fma(largest, LN_2, log2_of_total * LN_2)


def _sum_of_warps(a: Real, b: Real, c: Real, d: Real) -> Real:
    return flushed_sum(flushed_sum(a, c), flushed_sum(b, d))


def _sums_across_warps(*warps: Real) -> tuple[Real, ...]:
    """Return a lane's sum for one block: the least that any order of the warps gives, the usual, and the greatest."""
    sums = {order: warps[order[0]] + warps[order[1]] + warps[order[2]] + warps[order[3]] for order in _ORDERS}
    return functools.reduce(fmin, sums.values()), sums[_USUAL_ORDER], functools.reduce(fmax, sums.values())


def _joined(largest: Real, other_largest: Real, value: Real, other_value: Real) -> Real:
    """Add two splits' sums or outputs. Their maxima are exponents of e."""
    top = or_zero(fmax(largest, other_largest))
    weight, other_weight = (approximate.exp2((each - top) * LOG2_E) for each in (largest, other_largest))
    return flushed(fma(weight, value, flushed(other_weight * other_value)))


class CudnnAttention(Attention):
    names = ("_scaled_dot_product_cudnn_attention",)
    other_results = (None, None, 0, 0, None, None, None)

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        self.repeats = not self._is_long_decoding

    def log_sums_shape(self) -> tuple[int, ...] | None:
        """That of long decoding is not modelled."""
        is_kept = self.call.flag("compute_log_sumexp") and not self._is_long_decoding
        return (self.batch, self.heads, self.queries, 1) if is_kept else None

    def choose(self, target: Target) -> AttentionRecipe:
        target.check_cuda()
        if self.format == FP32:
            raise Unsupported("cuDNN's attention takes no float32")
        evidence = target.evidence(CHECKED_ON)
        if self.queries > 1:
            return AttentionRecipe(block=_BLOCK, evidence=evidence)
        if self.keys <= _SHORT_DECODING:
            return AttentionRecipe(block=32 if self.keys <= _SHORTEST_DECODING else 64, evidence=evidence)
        if self.keys <= _UNSPLIT_DECODING:
            return AttentionRecipe(block=_BLOCK, evidence=evidence)
        return AttentionRecipe(block=_BLOCK, splits=self._splits(target.multiprocessors), evidence=evidence)

    def _splits(self, multiprocessors: int) -> int:
        """Return a power of two: enough to fill the GPU, but with about a whole block of keys in each split."""
        tiles = self.batch * self.key_heads * math.ceil(self.heads // self.key_heads / _HEADS_IN_A_TILE)
        if 2 * tiles > multiprocessors:
            return 1
        filling = 1 << (math.ceil(multiprocessors / tiles) - 1).bit_length()
        by_keys = 1 << ((self.keys - 1) // (_BLOCK - 1)).bit_length() - 1
        return min(filling, by_keys, _MOST_SPLITS)

    def unit(self, recipe: AttentionRecipe, gpu: catalog.Gpu) -> Unit:
        return matrix_unit(gpu, self.format)

    def scores(self, unit: Unit, queries: Queries, keys: slice) -> Array:
        """Return a block's scores, as exponents of 2."""
        scores = product(unit, queries.q, queries.k[:, :, keys].mT)
        if queries.bias is None and self.queries > 1:
            evaluate(_scaled, scores, self.scale, into=scores)
        else:
            evaluate(
                _scaled_and_biased,
                scores,
                self.scale,
                0.0 if queries.bias is None else queries.bias[..., keys],
                into=scores,
            )
        return queries.hide_later_keys(scores, keys)

    @property
    def _is_long_decoding(self) -> bool:
        return self.queries == 1 and self.keys > _SHORT_DECODING

    def attend(self, queries: Queries, recipe: AttentionRecipe, target: Target) -> Attended:
        if self._is_long_decoding:
            usual, others = self.possible(queries, recipe, target)
            in_doubt = np.zeros(usual.shape, bool)
            for place, values in others:
                in_doubt[place] |= differing(values, usual[place])
            if others:
                target.doubts[TIMING] += int(in_doubt.sum())
            return Attended(usual, lambda: queries.by_row(math.nan))
        unit = self.unit(recipe, target.gpu)
        largest, sums, out = queries.by_row(-math.inf), queries.by_row(0), None
        for keys in queries.blocks(recipe.block):
            scores = self.scores(unit, queries, keys)
            before, largest = largest, raised(largest, scores)
            powers, weights = evaluate(_power_twice, scores, largest, into=(scores, self.format))
            if out is None:
                sums = lane_sums(powers)
            else:
                rescale = evaluate(_power, before, largest)
                sums = evaluate(fma, sums, rescale, lane_sums(powers))
                evaluate(flushed_product, out, rescale, into=out)
            out = product(unit, weights, queries.v[:, :, keys], out)
        assert out is not None
        total = evaluate(_sum_of_lanes, *each_lane(sums))
        out = evaluate(_normalised, out, total, into=self.format)
        return Attended(out, lambda: evaluate(_log_sum, largest, total, fast_log2(total)))

    def possible(self, queries: Queries, recipe: AttentionRecipe, target: Target) -> tuple[Array, list[OtherResult]]:
        """In long decoding, split i takes blocks i, i + splits, and so on. A second kernel joins the splits in order.

        Only the sum of the powers depends on timing. Each step of it is monotonic, so it lies between two bounds.
        """
        if not self._is_long_decoding:
            return super().possible(queries, recipe, target)
        unit, blocks = self.unit(recipe, target.gpu), queries.blocks(recipe.block)
        largest, totals, out = self._split(unit, queries, blocks[:: recipe.splits])
        for split in range(1, min(recipe.splits, len(blocks))):
            other_largest, other_totals, other_out = self._split(unit, queries, blocks[split :: recipe.splits])
            totals = evaluate(_joined, largest, other_largest, totals, other_totals)
            out = evaluate(_joined, largest, other_largest, out, other_out)
            largest = np.fmax(largest, other_largest)
        results = evaluate(_normalised, out, totals, into=self.format)
        others = []
        rows: list[Any] = np.argwhere(differing(results[0], results[2]).any(-1)).tolist()
        for row in rows:
            least, _, greatest = totals[(slice(None), *row, 0)].view(np.int32)
            each_total = np.arange(least, greatest + 1, dtype=np.int32).view(np.float32)[:, None]
            versions = evaluate(_normalised, out[tuple(row)], each_total, into=self.format)
            for first in range(0, self.value_size, _FEATURES):
                features = slice(first, first + _FEATURES)
                place = (*row, features)
                distinct = {version.tobytes(): version for version in versions[:, features]}
                distinct.pop(results[1][place].tobytes(), None)
                others += [OtherResult(place, values) for values in distinct.values()]
        return results[1], others

    def _split(self, unit: Unit, queries: Queries, blocks: Sequence[slice]) -> tuple[Array, Array, Array]:
        """Return a split's maximum, its least, usual and greatest sum, and its output.

        Each of four warps takes 32 keys of a block into an output of its own. They add their lanes' sums for the block
        in the order in which they arrive.
        """
        largest = queries.by_row(-math.inf)
        rows = largest.shape[:-1]
        sums, outs = np.zeros((3, *rows, LANES), np.float32), np.zeros((_WARPS, *rows, self.value_size), np.float32)
        for keys in blocks:
            scores, values = self.scores(unit, queries, keys), queries.v[:, :, keys]
            before, largest = largest, raised(largest, scores)
            rescale = evaluate(_power, before, largest)
            powers, weights = evaluate(_power_twice, scores, largest, into=(scores, self.format))
            evaluate(flushed_product, outs, rescale, into=outs)
            by_warp, new_sums = np.zeros((_WARPS, *rows, LANES), np.float32), np.empty_like(sums)
            for warp, first in enumerate(range(0, powers.shape[-1], _WARP_KEYS)):
                own = slice(first, first + _WARP_KEYS)
                by_warp[warp] = lane_sums(powers[..., own])
                outs[warp] = product(unit, weights[..., own], values[:, :, own], outs[warp])
            idle = outs[math.ceil(powers.shape[-1] / _WARP_KEYS) :]
            idle[idle == 0] = 0  # a warp with no keys still multiplies, and the matrix unit never gives -0
            evaluate(_sums_across_warps, *by_warp, into=tuple(new_sums))
            evaluate(fma, sums, rescale, new_sums, into=sums)
        totals = evaluate(_sum_of_lanes, *each_lane(sums))
        return evaluate(operator.mul, largest, LN_2), totals, evaluate(_sum_of_warps, *outs)
