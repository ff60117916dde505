"""The gradients of `softmax` and `log_softmax`. PyTorch has four kernels for them."""

import functools
import math
import operator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from samebits.formats.arrays import Array
from samebits.formats.format import FP16, FP32
from samebits.formats.tensors import TensorLayout
from samebits.ops.base.call import Malformed, OpCall, SameEverywhere
from samebits.ops.base.numbers import float_format
from samebits.ops.base.operator import CHECKED_ON, Operator, Recipe, Target
from samebits.ops.base.pieces import Arrays
from samebits.ops.softmax import ragged_deals, spatial_tree
from samebits.reductions.tree import WARP, Fold, Merges, Tree, block_tree, fold_by_alignment
from samebits.scalar.formulas import Real, evaluate, fma
from samebits.scalar.functions import exp

_MOST_THREADS, _LONGEST_IN_A_WARP, _SHARED_BYTES, _VECTOR_BYTES = 1024, 1024, 49152, 16


@dataclass(frozen=True, kw_only=True)
class SoftmaxGradientRecipe(Recipe):
    """As for the forward pass, but no kernel keeps a row in a block's registers."""

    kernel: Literal["warp", "shared", "global", "spatial"]


def _of_softmax(term: Real, y: Real, total: Real) -> Real:
    return fma(-y, total, term)


def _of_log_softmax(term: Real, y: Real, total: Real) -> Real:
    return fma(-exp(y), total, term)


class SoftmaxGradient(Operator[SoftmaxGradientRecipe]):
    """A softmax's gradient is first multiplied by its output, and rounded, in a kernel of its own."""

    names = ("_softmax_backward_data", "_log_softmax_backward_data")
    recipe_type = SoftmaxGradientRecipe
    is_stored = False
    axis: int

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        gradient, y = call.tensor("grad_output"), call.tensor("output")
        self.read_format, self.format = float_format(y.dtype), float_format(call.dtype("input_dtype") or y.dtype)
        if (gradient.dtype, gradient.shape) != (y.dtype, y.shape):
            raise Malformed(f"expected a gradient of {y.dtype} {y.shape}, found {gradient.dtype} {gradient.shape}")
        if self.format != self.read_format and (self.format, self.read_format) != (FP16, FP32):
            raise Malformed(f"a result of {y.dtype} cannot come from {self.format}")
        if 0 in y.shape:
            raise SameEverywhere("its input is empty")
        self.axis, self.is_log = call.axis("dim", len(y.shape)), "log" in self.name
        self.results = {"out": TensorLayout.dense(self.format.type_name, y.shape)}
        self.length, self.inner = math.prod(y.shape[self.axis : self.axis + 1]), math.prod(y.shape[self.axis + 1 :])
        self.vector = _VECTOR_BYTES // self.read_format.itemsize
        is_read_in_place = self.is_log and gradient.is_contiguous
        self.start = gradient.offset // self.read_format.itemsize if is_read_in_place else 0
        enough = max(min(self.length // self.vector, _MOST_THREADS) // 2, WARP)
        self.threads = 1 << (enough - 1).bit_length()

    def choose(self, target: Target) -> SoftmaxGradientRecipe:
        target.check_cuda()
        is_aligned = self.start % self.vector == 0 and self.length % self.vector == 0
        kernel: Literal["warp", "shared", "global", "spatial"] = "global"
        if self.inner > 1:
            kernel = "spatial"
        elif self.length <= _LONGEST_IN_A_WARP:
            kernel = "warp"
        elif is_aligned and self.length * self.read_format.itemsize < _SHARED_BYTES - self.threads // 8:
            kernel = "shared"
        return SoftmaxGradientRecipe(kernel=kernel, evidence=target.evidence(CHECKED_ON))

    def compute(self, inputs: Arrays, recipe: SoftmaxGradientRecipe, target: Target) -> Arrays:
        terms, y = (inputs[name].reshape(-1, self.length, self.inner).mT for name in ("grad_output", "output"))
        if not self.is_log:
            terms = evaluate(operator.mul, terms, y, into=self.read_format)
        totals = self._sums(terms.reshape(-1, self.length), recipe).reshape(*terms.shape[:-1], 1)
        out = evaluate(_of_log_softmax if self.is_log else _of_softmax, terms, y, totals, into=self.format)
        return {"out": out.mT.reshape(self.results["out"].shape)}

    def _sums(self, rows: Array, recipe: SoftmaxGradientRecipe) -> Array:
        if recipe.kernel == "global":
            misalignments = (self.start + np.arange(len(rows)) * self.length) % self.vector
            tree_for = functools.partial(_ragged, self.length, self.threads, self.vector)
            return fold_by_alignment(Fold.SUM, rows, misalignments, tree_for)
        if recipe.kernel == "spatial":
            tree = spatial_tree(self.length, self.inner)
        elif recipe.kernel == "warp":
            tree = block_tree(self.length, WARP)
        else:
            tree = block_tree(self.length, self.threads, self.vector)
        return tree.fold(Fold.SUM, rows)


@functools.lru_cache(maxsize=256)
def _ragged(length: int, threads: int, vector: int, misalignment: int) -> Tree:
    """Each warp's sums are added in order, and then the warps' are."""
    merges = Merges()
    merges.in_order(merges.in_order(np.arange(threads).reshape(-1, WARP)))
    return Tree(threads, ragged_deals(length, threads, vector, misalignment), merges)
