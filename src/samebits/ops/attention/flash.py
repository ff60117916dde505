"""FlashAttention-2, as PyTorch builds it. Its order follows the source that Tri Dao published."""

import math
import operator
from collections.abc import Sequence

import numpy as np

from samebits.formats.arrays import Array
from samebits.formats.format import FP32
from samebits.ops.attention.base import (
    LANES,
    Attended,
    Attention,
    AttentionRecipe,
    Queries,
    each_lane,
    fast_log2,
    lane_sums,
    matrix_unit,
    or_zero,
    product,
    raised,
)
from samebits.ops.base.call import Unsupported
from samebits.ops.base.numbers import cast
from samebits.ops.base.operator import CHECKED_ON, Target
from samebits.reductions.tree import Fold, block_tree
from samebits.scalar.formulas import Real, evaluate, fma, where
from samebits.scalar.functions import LN_2, exp, exp2, log
from samebits.units import catalog
from samebits.units.unit import Unit

_HEAD_SIZES = (32, 64, 96, 128, 192, 256)  # a kernel is built for each, and a head takes the next that holds it
_SPLIT_QUERIES, _MOST_SPLITS, _COMBINING_THREADS = 64, 128, 128


def _power_twice(score: Real, largest: Real, scale: Real) -> tuple[Real, Real]:
    power = exp2(score * scale - or_zero(largest) * scale)
    return power, power


def _rescale(before: Real, largest: Real, scale: Real) -> Real:
    return exp2((before - or_zero(largest)) * scale)


def _sum_of_lanes(a: Real, b: Real, c: Real, d: Real) -> Real:
    return (a + c) + (b + d)


def _normalised(out: Real, total: Real) -> Real:
    return out * where(total > 0, 1 / total, 1)


def _log_sum(largest: Real, scale: Real, total: Real, log2_of_total: Real) -> Real:
    return where(total > 0, fma(largest, scale, log2_of_total * LN_2), -math.inf)


def _exp_of_difference(x: Real, y: Real) -> Real:
    return exp(x - y)


def _joint_log_sum(total: Real, largest: Real) -> Real:
    return log(total) + largest


class FlashAttention(Attention):
    names = ("_scaled_dot_product_flash_attention",)
    other_results = (None, None, 0, 0, None, None, None)

    def log_sums_shape(self) -> tuple[int, ...]:
        return self.batch, self.heads, self.queries

    def choose(self, target: Target) -> AttentionRecipe:
        target.check_cuda()
        if self.format == FP32 or self.size > _HEAD_SIZES[-1] or (self.is_causal and self.queries != self.keys):
            raise Unsupported("flash attention takes no such call")
        block = 256 if self.size <= 64 else 128 if self.size <= 128 else 64
        splits, evidence = self._splits(math.ceil(self.keys / block), target), target.evidence(CHECKED_ON)
        if splits == 1:
            block = 128 if self.size <= 64 else 64
        return AttentionRecipe(block=block, splits=splits, evidence=evidence)

    def _splits(self, blocks: int, target: Target) -> int:
        """Return the fewest splits that fill the GPU's waves of thread blocks nearly as well as any number does."""
        if blocks == 1:
            return 1
        heads, queries = self.heads, self.queries
        if queries == 1:  # the heads that share a key head then become its queries
            heads, queries = self.key_heads, self.heads // self.key_heads
        work, wave = self.batch * heads * math.ceil(queries / _SPLIT_QUERIES), 2 * target.multiprocessors
        if work >= np.float32(0.8) * np.float32(wave):
            return 1
        fullness = {}
        for splits in range(1, min(_MOST_SPLITS, wave, blocks) + 1):
            if splits == 1 or math.ceil(blocks / splits) != math.ceil(blocks / (splits - 1)):
                waves = np.float32(work * splits) / np.float32(wave)
                fullness[splits] = float(waves / np.ceil(waves))
        return next(splits for splits, share in fullness.items() if share >= 0.85 * max(fullness.values()))

    def unit(self, recipe: AttentionRecipe, gpu: catalog.Gpu) -> Unit:
        return matrix_unit(gpu, self.format, 16)

    def attend(self, queries: Queries, recipe: AttentionRecipe, target: Target) -> Attended:
        unit, blocks = self.unit(recipe, target.gpu), queries.blocks(recipe.block)
        if recipe.splits == 1:
            out, largest, total = self._part(unit, queries, blocks)
            return Attended(cast(out, self.format), lambda: self._log_sums(largest, total))
        each = math.ceil(math.ceil(self.keys / recipe.block) / recipe.splits)
        parts = [self._part(unit, queries, blocks[first : first + each]) for first in range(0, len(blocks), each)]
        log_sums = [self._log_sums(largest, total) for _, largest, total in parts]
        return self._combined([out for out, _, _ in parts], np.concatenate(log_sums, -1), recipe.splits)

    def _log_sums(self, largest: Array, total: Array) -> Array:
        return evaluate(_log_sum, largest, self.scale, total, fast_log2(total))

    def _part(self, unit: Unit, queries: Queries, blocks: Sequence[slice]) -> tuple[Array, Array, Array]:
        """Return the normalised float32 output for some blocks, which go last first, and each row's maximum and sum."""
        scale = float(np.float32(self.scale)) * math.log2(math.e)
        largest, sums, out = queries.by_row(-math.inf), queries.by_row(0), None
        for keys in reversed(blocks):
            scores = queries.hide_later_keys(product(unit, queries.q, queries.k[:, :, keys].mT), keys)
            before, largest = largest, raised(largest, scores)
            powers, weights = evaluate(_power_twice, scores, largest, scale, into=(scores, self.format))
            if out is not None:  # each lane's sum goes on, so it is rescaled into that lane's first power
                rescale, firsts = evaluate(_rescale, before, largest, scale), powers[..., : 2 * LANES : 2]
                evaluate(fma, sums, rescale, firsts, into=firsts)
                evaluate(operator.mul, out, rescale, into=out)
            sums, out = lane_sums(powers), product(unit, weights, queries.v[:, :, keys], out)
        assert out is not None
        total = evaluate(_sum_of_lanes, *each_lane(sums))
        return evaluate(_normalised, out, total), largest, total

    def _combined(self, outs: Sequence[Array], log_sums: Array, splits: int) -> Attended:
        """Weigh each split's output by its share of the softmax's whole sum."""
        size = next(each for each in _HEAD_SIZES if each >= self.size)
        rows_at_once = 4 if size % 128 == 0 else 8 if size % 64 == 0 else 16
        tree = block_tree(len(outs), min(_COMBINING_THREADS // rows_at_once, 1 << (splits - 1).bit_length()))
        largest = np.fmax.reduce(log_sums, -1, keepdims=True)
        whole = evaluate(_joint_log_sum, tree.fold(Fold.SUM, evaluate(_exp_of_difference, log_sums, largest)), largest)
        shares, combined = evaluate(_exp_of_difference, log_sums, whole), np.zeros_like(outs[0])
        for split, out in enumerate(outs):
            evaluate(fma, shares[..., split : split + 1], out, combined, into=combined)
        if len(outs) < splits:  # a split with no keys in sight still adds a 0, which turns -0 into +0
            evaluate(operator.add, combined, 0.0, into=combined)
        return Attended(cast(combined, self.format), lambda: whole)
