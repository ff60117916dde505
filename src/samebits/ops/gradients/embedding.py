"""The gradient of an embedding, which adds up the rows of all the tokens that have one index."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from samebits.formats.arrays import Array
from samebits.formats.tensors import TensorLayout
from samebits.ops.base.call import Malformed, OpCall, SameEverywhere, Unsupported
from samebits.ops.base.numbers import cast, float_format
from samebits.ops.base.operator import CHECKED_ON, Operator, Recipe, Target
from samebits.ops.base.pieces import Arrays
from samebits.ops.base.races import atomics
from samebits.reductions.segments import add_in_order, sums_by_key, turns_of

_MOST_UNSORTED, _CHUNK, _RUN = 3072, 32, 10
_MOST_RUNS_IN_ORDER = 4  # for each index, on average


@dataclass(frozen=True, kw_only=True)
class EmbeddingRecipe(Recipe):
    """Few tokens go in `chunks` of 32. More are `sorted` by index, and summed in runs of 10 and then run by run.

    If there are many runs for each index, they are added by `atomics`, unless deterministic algorithms are on.
    """

    kernel: Literal["chunks", "sorted", "atomics"]


class EmbeddingGradient(Operator[EmbeddingRecipe]):
    names = ("embedding_dense_backward",)
    recipe_type = EmbeddingRecipe
    is_stored = False
    reads_settings = True

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        gradient, indices = call.tensor("grad_output"), call.tensor("indices")
        self.format, self.words = float_format(gradient.dtype), call.integer("num_weights")
        if not gradient.shape or gradient.shape[:-1] != indices.shape or indices.dtype not in ("int32", "int64"):
            raise Malformed(
                f"expected an integer for each row of {gradient.shape}, found {indices.dtype} {indices.shape}"
            )
        if 0 in gradient.shape or self.words < 1:
            raise SameEverywhere("it adds nothing")
        self.tokens, self.is_scaled = math.prod(indices.shape), call.flag("scale_grad_by_freq")
        self.results = {"out": TensorLayout.dense(gradient.dtype, (self.words, gradient.shape[-1]))}
        self.is_sorted, most_used = self.tokens > _MOST_UNSORTED or self.is_scaled, min(self.tokens, self.words)
        has_many_runs = self.tokens // _RUN + most_used > _MOST_RUNS_IN_ORDER * most_used
        self.repeats = bool(call.settings.get("deterministic")) or not (self.is_sorted and has_many_runs)

    def choose(self, target: Target) -> EmbeddingRecipe:
        target.check_cuda()
        evidence = target.evidence(CHECKED_ON)
        if not self.is_sorted:
            return EmbeddingRecipe(kernel="chunks", evidence=evidence)
        return EmbeddingRecipe(kernel="sorted" if self.repeats else "atomics", evidence=evidence)

    def compute(self, inputs: Arrays, recipe: EmbeddingRecipe, target: Target) -> Arrays:
        indices, rows = inputs["indices"].astype(np.int64).ravel(), inputs["grad_output"].reshape(self.tokens, -1)
        if indices.min() < 0 or indices.max() >= self.words:
            raise Unsupported("an index is out of range")
        out = np.zeros(self.results["out"].shape, self.format.dtype)
        if recipe.kernel == "chunks":
            keys, sums = sums_by_key(np.arange(self.tokens) // _CHUNK * self.words + indices, rows)
            add_in_order(out, keys % self.words, cast(sums, self.format), self.format)
        else:
            used, sums = self._sorted(indices, rows)
            out[used] = cast(sums, self.format)
            if recipe.kernel == "atomics" and (racing := np.count_nonzero(np.bincount(indices) > 2 * _RUN)):
                target.doubts[atomics(self.name)] += int(racing) * out.shape[1]
        if 0 <= (padding := self.call.integer("padding_idx")) < self.words:
            out[padding] = 0
        return {"out": out}

    def _sorted(self, indices: Array, rows: Array) -> tuple[Array, Array]:
        runs = indices * self.tokens + turns_of(indices) // _RUN
        shares = (1 / np.bincount(indices)[indices, None]).astype(np.float32) if self.is_scaled else None
        keys, sums = sums_by_key(runs, rows, shares)
        return sums_by_key(keys // self.tokens, sums)
