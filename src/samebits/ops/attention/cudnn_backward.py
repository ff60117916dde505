"""The backward pass of cuDNN's attention on Hopper, as found from its inputs, outputs and launch grids."""

import functools

import numpy as np

from samebits.formats.arrays import Array
from samebits.formats.format import FP32
from samebits.ops.attention.backward import AttentionGradient, BackwardRecipe, Rows, by_query_head
from samebits.ops.attention.base import matrix_unit, product
from samebits.ops.base.call import OpCall, Unsupported
from samebits.ops.base.elementwise import result_layout
from samebits.ops.base.numbers import cast
from samebits.ops.base.operator import CHECKED_ON, Target
from samebits.scalar import approximate
from samebits.scalar.approximate import flushed, flushed_product, flushed_sum
from samebits.scalar.formulas import Real, evaluate, fma
from samebits.scalar.functions import LOG2_E
from samebits.units.catalog import Gpu
from samebits.units.unit import Unit

_KEYS, _QUERIES, _PAIRS_A_THREAD = 128, 64, 4


def _pair(x: Real, y: Real, next_x: Real, next_y: Real) -> Real:
    return flushed(fma(flushed(x), flushed(y), flushed_product(next_x, next_y)))


def _in_order(*terms: Real) -> Real:
    return functools.reduce(flushed_sum, terms, Real.constant(0))


def _of_scores(score: Real, scale: Real, log_sum: Real, of_weight: Real, dot: Real, *bias: Real) -> tuple[Real, Real]:
    exponent = fma(score, scale, bias[0]) - log_sum if bias else fma(score, scale, -log_sum)
    weight = approximate.exp2(exponent * LOG2_E)
    return weight, flushed_product(weight * flushed_sum(of_weight, -dot), scale)


class CudnnGradient(AttentionGradient):
    """It walks over the queries from first to last."""

    names = ("_scaled_dot_product_cudnn_attention_backward",)
    should_be_finite = (*AttentionGradient.should_be_finite, "grad_out")

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        if self.format == FP32 or self.sizes.value_size % 8:
            raise Unsupported("cuDNN's attention takes no such call")
        if self.sizes.queries == 1:
            raise Unsupported("it has one query, for which cuDNN's kernels were not studied")
        self.offer({name: result_layout([x], x.dtype) for name, x in self.operands().items()})
        self.repeats = self.sizes.keys <= 2 * _KEYS

    def choose(self, target: Target) -> BackwardRecipe:
        target.check_cuda()
        return BackwardRecipe(keys=_KEYS, queries=_QUERIES, evidence=target.evidence(CHECKED_ON))

    def unit(self, recipe: BackwardRecipe, gpu: Gpu) -> Unit:
        return matrix_unit(gpu, self.format)

    def dots(self, gradient: Array, out: Array, target: Target) -> Array:
        """Each thread adds four pairs of products in order, and the threads are then merged by halves."""
        pairs = evaluate(_pair, gradient[..., ::2], out[..., ::2], gradient[..., 1::2], out[..., 1::2])
        threads = 1 << (pairs.shape[-1] // _PAIRS_A_THREAD - 1).bit_length()
        by_thread = pairs.reshape(*pairs.shape[:-1], -1, _PAIRS_A_THREAD)
        sums = np.zeros((*pairs.shape[:-1], threads), np.float32)
        sums[..., : by_thread.shape[-2]] = evaluate(_in_order, *np.moveaxis(by_thread, -1, 0))
        while half := sums.shape[-1] // 2:
            sums = evaluate(flushed_sum, sums[..., :half], sums[..., half:])
        return sums

    def of_scores(self, unit: Unit, rows: Rows, keys: slice) -> tuple[Array, Array]:
        queries = rows.queries
        scores = queries.hide_later_keys(product(unit, queries.q, queries.k[:, :, keys].mT), keys)
        of_weights = product(unit, rows.gradient, queries.v[:, :, keys].mT)
        bias = [] if queries.bias is None else [queries.bias[..., keys]]
        operands = scores, self.scale, rows.log_sums, of_weights, rows.dots
        weights, slopes = evaluate(_of_scores, *operands, *bias, into=(self.format, self.format))
        return weights, slopes

    def over_queries(self, unit: Unit, x: Array, y: Array, recipe: BackwardRecipe, block: int) -> Array:
        return by_query_head(unit, x, y)

    def finished(self, name: str, sums: Array) -> Array:
        return cast(sums, self.format)

    def joined_heads(self, x: Array, target: Target) -> Array:
        total = np.zeros(x[:, :, 0].shape, np.float32)
        for head in np.moveaxis(x, 2, 0):
            evaluate(flushed_sum, total, head, into=total)
        return cast(total, self.format)
