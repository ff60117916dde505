"""The backward pass of PyTorch's memory-efficient attention, from xFormers."""

import math
import operator

import numpy as np

from samebits.formats.arrays import Array
from samebits.formats.format import FP32, TF32, Format
from samebits.formats.tensors import TensorLayout
from samebits.ops.attention.backward import AttentionGradient, BackwardRecipe, Rows
from samebits.ops.attention.base import matrix_unit, product
from samebits.ops.attention.efficient import remainder_first, three_products
from samebits.ops.base.call import OpCall, Unsupported
from samebits.ops.base.numbers import cast
from samebits.ops.base.operator import CHECKED_ON, Target
from samebits.ops.sum import Sum
from samebits.reductions.products import fused_sums
from samebits.scalar.formulas import Real, evaluate
from samebits.scalar.functions import exp
from samebits.units.catalog import Gpu
from samebits.units.unit import Unit

_INSTRUCTION_K, _VECTOR = 8, 8
_ENOUGH_HEADS, _MOST_IN_MEMORY = 256, 200


def _of_scores(
    score: Real, scale: Real, bias: Real, log_sum: Real, of_weight: Real, dot: Real, format: Format
) -> tuple[Real, Real]:
    weight = exp(score * scale + bias - log_sum).to(format)
    return weight, (of_weight - dot) * weight * scale


class EfficientGradient(AttentionGradient):
    """Each block of keys goes on with the chain of the queries' gradient where the one before left it."""

    names = ("_scaled_dot_product_efficient_attention_backward",)
    gradient_name = "grad_out_"
    is_chained = True

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        layouts = {name: TensorLayout.in_order(x.dtype, x.shape, (0, 2, 1, 3)) for name, x in self.operands().items()}
        self.offer({**layouts, "of_bias": call.tensors.get("attn_bias")}, "grad_input_mask")
        if "of_bias" in self.results or self.sizes.heads != self.sizes.key_heads:
            raise Unsupported("its mask needs a gradient, or its heads are grouped")
        self._multiply = three_products if self.format == FP32 else product
        self._key_splits = self._splits()
        self.repeats = self._key_splits == 1

    def _splits(self) -> int:
        """Return how many thread blocks share a head's keys. They take turns at the queries' gradient as they come."""
        count, heads = math.ceil(self.sizes.keys / self._blocks()[0]), self.sizes.batch * self.sizes.heads
        if self.is_deterministic or (heads >= _ENOUGH_HEADS and count <= 2):
            return 1
        keeps_sums_in_memory = self.format != FP32 and max(self.sizes.size, self.sizes.value_size) > 128
        return max(1, min(count, _MOST_IN_MEMORY // heads)) if keeps_sums_in_memory else count

    def _blocks(self) -> tuple[int, int]:
        """Return the keys and the queries that the kernel takes at once."""
        size = max(self.sizes.size, self.sizes.value_size)
        if size <= 64:
            return 64, 64
        return 128 if size <= 128 and self.format != FP32 else 64, 128

    def choose(self, target: Target) -> BackwardRecipe:
        target.check_cuda()
        keys, queries = self._blocks()
        splits = 1 if self.repeats else 0
        return BackwardRecipe(keys=keys, queries=queries, splits=splits, evidence=target.evidence(CHECKED_ON))

    def unit(self, recipe: BackwardRecipe, gpu: Gpu) -> Unit:
        return matrix_unit(gpu, TF32 if self.format == FP32 else self.format, _INSTRUCTION_K)

    def dots(self, gradient: Array, out: Array, target: Target) -> Array:
        if self.format == FP32:  # PyTorch multiplies them, and calls `sum`
            terms = evaluate(operator.mul, gradient, out)
            total = Sum(
                OpCall("sum", tensors={"self": TensorLayout.dense("float32", terms.shape)}, scalars={"dim": [-1]})
            )
            return np.asarray(total.compute({"self": terms}, total.choose(target), target)["out"][..., None])
        sums = fused_sums(gradient, out, self._blocks()[0] // 32, _VECTOR)
        while sums.shape[-1] > 1:
            sums = evaluate(operator.add, sums[..., ::2], sums[..., 1::2])
        return sums

    def of_scores(self, unit: Unit, rows: Rows, keys: slice) -> tuple[Array, Array]:
        queries = rows.queries
        q, k, g, v = map(remainder_first, (queries.q, queries.k[:, :, keys], rows.gradient, queries.v[:, :, keys]))
        scores = self._multiply(unit, k[:, :, None], q[:, :, 0].mT).mT
        bias = 0.0 if queries.bias is None else queries.bias[..., keys]
        operands = queries.hide_later_keys(scores, keys), self.scale, bias, rows.log_sums
        into = self.format, self.format
        weights, slopes = evaluate(
            _of_scores, *operands, self._multiply(unit, g, v.mT), rows.dots, into=into, format=self.format
        )
        return weights, slopes

    def over_queries(self, unit: Unit, x: Array, y: Array, recipe: BackwardRecipe, block: int) -> Array:
        """With no causal mask, each thread block of a head starts at another block of queries, and wraps around."""
        starts, total = np.arange(0, x.shape[-2], recipe.queries), None
        for first in starts if self.is_causal else np.roll(starts, -(block % self._key_splits)):
            operands = x[..., first : first + recipe.queries, :].mT, y[:, :, 0, first : first + recipe.queries]
            if self.format == FP32 and total is not None:  # each block's result is added to the one in memory
                total = evaluate(operator.add, self._multiply(unit, *operands), total)
            else:
                total = self._multiply(unit, *operands, total)
        assert total is not None
        return total

    def added_to_queries(self, unit: Unit, slopes: Array, keys: Array, sums: Array) -> Array:
        return self._multiply(unit, slopes, keys, sums)

    def finished(self, name: str, sums: Array) -> Array:
        return cast(sums, self.format)
