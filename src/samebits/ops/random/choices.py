"""`multinomial` and `randperm`."""

import math
import operator

import numpy as np

from samebits import ops
from samebits.formats.arrays import Array
from samebits.formats.format import FP32, format_of
from samebits.formats.tensors import TensorLayout
from samebits.ops.base.call import Malformed, OpCall, SameEverywhere, Unsupported
from samebits.ops.base.numbers import cast, float_format
from samebits.ops.base.operator import Recipe, Target
from samebits.ops.base.pieces import Arrays
from samebits.ops.random.base import WORDS, Draw, Launch, Stream, uniform, wide
from samebits.ops.random.fills import exponential
from samebits.reductions.tree import Fold, block_tree
from samebits.scalar.formulas import evaluate

_LARGEST_BLOCK, _SAMPLING_BLOCK, _MOST_ROWS = 1024, 128, 65535
_CHANCE_OF_NO_TIE = 0.9  # randperm's keys have enough bits for this


def _by_operator(name: str, x: Array, target: Target, **scalars: int) -> Arrays:
    """Compute another operator along the rows of a matrix."""
    other = ops.bind(OpCall(name, tensors={"self": TensorLayout.dense(x.dtype.name, x.shape)}, scalars=scalars))
    return other.compute({"self": x}, other.recipe_on(target), target)


class Multinomial(Draw):
    """Without replacement, the samples are the largest of the weights over exponential draws."""

    names = ("multinomial",)

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        x, self.count = call.tensor("self"), call.integer("num_samples")
        self.replaces = call.flag("replacement") and self.count > 1
        if len(x.shape) not in (1, 2) or not format_of(x.dtype) or 0 in x.shape or self.count < 1:
            raise Malformed("expected a vector or a matrix of weights, and at least one sample")
        if self.count > x.shape[-1] and not self.replaces:
            raise Malformed("it takes more samples than there are weights")
        self.format, self.rows, self.length = float_format(x.dtype), math.prod(x.shape[:-1]), x.shape[-1]
        if self.replaces and (self.rows > _MOST_ROWS or self.format != FP32):
            raise Unsupported(f"it replaces its samples, and has 16-bit weights or over {_MOST_ROWS:,} rows")
        self.results = {"out": TensorLayout.dense("int64", (*x.shape[:-1], self.count))}

    def offset_step(self, target: Target) -> int:
        return WORDS if self.replaces else Launch.of(self.rows * self.length, target).offset_step

    def compute(self, inputs: Arrays, recipe: Recipe, target: Target) -> Arrays:
        weights = cast(inputs["self"], FP32)
        if not ((weights >= 0).all() and (weights < np.inf).all() and weights.any(-1).all()):
            raise Malformed("its weights describe no distribution")
        if self.replaces:
            chosen = self._with_replacement(inputs["self"].reshape(self.rows, -1), inputs["generator"], target)
        else:
            chosen = self._without_replacement(weights, inputs["generator"], target)
        return {"out": chosen.reshape(self.results["out"].shape)}

    def _without_replacement(self, weights: Array, stream: Stream, target: Target) -> Array:
        launch, layout = Launch.of(weights.size, target), self.call.tensor("self")
        draws = cast(exponential(launch.in_order(launch.words(stream))), self.format)
        is_transposed = len(layout.shape) == 2 and layout.strides[0] < layout.strides[1] and min(layout.strides) > 0
        draws = draws.reshape(weights.shape, order="F" if is_transposed else "C")
        ratios = evaluate(operator.truediv, weights, draws, into=self.format).reshape(self.rows, -1)
        if self.count == 1:
            return np.asarray(cast(ratios, FP32).argmax(1), np.int64)
        return np.asarray(_by_operator("topk", ratios, target, k=self.count)["indices"])

    def _with_replacement(self, weights: Array, stream: Stream, target: Target) -> Array:
        """Each row is scaled to sum to 1, and a uniform draw is looked up in its running sums, by bisection."""
        totals = block_tree(self.length, _LARGEST_BLOCK).fold(Fold.SUM, weights)
        shares = evaluate(operator.truediv, weights, totals)
        sums = _by_operator("cumsum", shares, target, dim=1)["out"]
        per_row = self.count + -self.count % _SAMPLING_BLOCK
        u = uniform(stream.words(self.rows * per_row)[:, 0].reshape(self.rows, -1)[:, : self.count])
        low, high = np.zeros(u.shape, np.int64), np.full(u.shape, self.length)
        while (is_open := low < high).any():  # the rounded sums need not rise, so the path matters
            middle = np.minimum((low + high) // 2, self.length - 1)
            is_below = np.take_along_axis(sums, middle, 1) < u
            low, high = np.where(is_open & is_below, middle + 1, low), np.where(is_open & ~is_below, middle, high)
        last_possible = np.maximum.accumulate(np.where(shares > 0, np.arange(self.length), 0), 1)
        return np.take_along_axis(last_possible, np.minimum(low, self.length - 1), 1)


class Permutation(Draw):
    """The numbers are sorted by random keys, and each run of equal keys is then shuffled."""

    names = ("randperm",)

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        self.size = call.integer("n")
        dtype = call.outs["out"].dtype if "out" in call.outs else call.dtype("dtype") or "int64"
        if self.size < 1:
            raise SameEverywhere("it is empty, or an error")
        if dtype not in ("int32", "int64"):
            raise Unsupported(f"its result is {dtype}")
        keys = self.size - (6 * self.size**2 + 1) / (12 * math.log(_CHANCE_OF_NO_TIE))
        self.bits = min(math.ceil(math.log2(keys)), 64)
        self.results = {"out": TensorLayout.dense(dtype, (self.size,))}

    def offset_step(self, target: Target) -> int:
        return Launch.of(self.size, target, 2).offset_step + self.size + -self.size % WORDS

    def compute(self, inputs: Arrays, recipe: Recipe, target: Target) -> Arrays:
        launch, stream, width = Launch.of(self.size, target, 2), inputs["generator"], 32 if self.bits <= 32 else 64
        keys = launch.in_order(wide(launch.words(stream))) % np.uint64(2**width - 1) & np.uint64(2**self.bits - 1)
        order = np.argsort(keys, kind="stable")
        stream = Stream(stream.seed, stream.offset + launch.offset_step)
        _, firsts, counts = np.unique(keys[order], return_index=True, return_counts=True)
        for first, count in zip(firsts[counts > 1].tolist(), counts[counts > 1].tolist(), strict=True):
            words = np.concatenate([stream.words(1, call, first)[0] for call in range(math.ceil(count / WORDS))])
            for word, last in zip(words.tolist(), range(count - 1, 0, -1), strict=False):
                pair = [first + last, first + word % (last + 1)]
                order[pair] = order[pair[::-1]]
        return {"out": order.astype(self.results["out"].dtype)}
