"""The backward pass of FlashAttention-2, as PyTorch builds it. Its order follows the source that Tri Dao published."""

import math
import operator

import numpy as np

from samebits.formats.arrays import Array
from samebits.formats.format import FP32
from samebits.formats.tensors import TensorLayout
from samebits.ops.attention.backward import AttentionGradient, BackwardRecipe, Rows, by_query_head
from samebits.ops.attention.base import matrix_unit, product
from samebits.ops.base.call import OpCall, Unsupported
from samebits.ops.base.elementwise import result_layout
from samebits.ops.base.operator import CHECKED_ON, Target
from samebits.ops.sum import Sum
from samebits.reductions.products import fused_sums
from samebits.reductions.tree import Fold, halving_tree
from samebits.scalar.approximate import flushed_sum
from samebits.scalar.formulas import Real, evaluate
from samebits.scalar.functions import LOG2_E, exp2
from samebits.units.catalog import Gpu
from samebits.units.unit import Unit

_BLOCKS = {32: (128, 128), 64: (128, 128), 96: (128, 64), 128: (128, 64), 192: (64, 64), 256: (64, 64)}
"""For each head size that a kernel is built for, its keys and queries at once, with a Hopper's shared memory."""
_VECTOR = 8


def _of_scores(score: Real, log_sum: Real, scale: Real, of_weight: Real, dot: Real) -> tuple[Real, Real]:
    weight = exp2(score * scale - log_sum * LOG2_E)
    return weight, weight * (of_weight - dot)


def _last_block_first(x: Array, size: int) -> Array:
    """Reverse the order of the blocks of queries, after filling the last one out with zeros."""
    padded = np.zeros((*x.shape[:-2], x.shape[-2] + -x.shape[-2] % size, x.shape[-1]), x.dtype)
    padded[..., : x.shape[-2], :] = x
    return np.flip(padded.reshape(*x.shape[:-2], -1, size, x.shape[-1]), -3).reshape(padded.shape)


class FlashGradient(AttentionGradient):
    """It walks over the queries from the last block to the first, and applies the scale at the very end."""

    names = ("_scaled_dot_product_flash_attention_backward",)

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        sizes = self.sizes
        is_square = sizes.queries == sizes.keys
        if self.format == FP32 or not sizes.value_size == sizes.size <= 256 or (self.is_causal and not is_square):
            raise Unsupported("flash attention takes no such call")
        self.built_size = next(size for size in _BLOCKS if size >= sizes.size)
        self.offer({name: result_layout([x], x.dtype) for name, x in self.operands().items()})
        self.repeats = self.is_deterministic or sizes.keys <= 2 * _BLOCKS[self.built_size][0]

    def choose(self, target: Target) -> BackwardRecipe:
        target.check_cuda()
        keys, queries = _BLOCKS[self.built_size]
        splits = (
            math.ceil(target.multiprocessors / (self.sizes.batch * self.sizes.heads)) if self.is_deterministic else 0
        )
        return BackwardRecipe(keys=keys, queries=queries, splits=splits, evidence=target.evidence(CHECKED_ON))

    def unit(self, recipe: BackwardRecipe, gpu: Gpu) -> Unit:
        return matrix_unit(gpu, self.format, 16)

    def dots(self, gradient: Array, out: Array, target: Target) -> Array:
        threads = 4 if self.built_size % 64 else 8
        return halving_tree(threads, threads).fold(Fold.SUM, fused_sums(gradient, out, threads, _VECTOR))

    def of_scores(self, unit: Unit, rows: Rows, keys: slice) -> tuple[Array, Array]:
        queries, scale = rows.queries, float(np.float32(self.scale)) * math.log2(math.e)
        scores = queries.hide_later_keys(product(unit, queries.q, queries.k[:, :, keys].mT), keys)
        operands = scores, rows.log_sums, scale, product(unit, rows.gradient, queries.v[:, :, keys].mT), rows.dots
        weights, slopes = evaluate(_of_scores, *operands, into=(self.format, self.format))
        return weights, slopes

    def over_queries(self, unit: Unit, x: Array, y: Array, recipe: BackwardRecipe, block: int) -> Array:
        return by_query_head(unit, _last_block_first(x, recipe.queries), _last_block_first(y, recipe.queries))

    def added_to_queries(self, unit: Unit, slopes: Array, keys: Array, sums: Array) -> Array:
        return evaluate(flushed_sum, sums, product(unit, slopes, keys))  # by atomics, which flush subnormals

    def finished(self, name: str, sums: Array) -> Array:
        return evaluate(operator.mul, sums, 1.0 if name == "of_value" else self.scale, into=self.format)

    def joined_heads(self, x: Array, target: Target) -> Array:
        """PyTorch's `sum` adds them, from an array whose keys come before its heads."""
        x = np.ascontiguousarray(np.moveaxis(x, 3, 1))
        layout = TensorLayout.dense(self.format.type_name, x.shape)
        total = Sum(OpCall("sum", tensors={"self": layout}, scalars={"dim": [3]}))
        sums: Array = total.compute({"self": x}, total.choose(target), target)["out"]
        return np.moveaxis(sums, 1, 2)
