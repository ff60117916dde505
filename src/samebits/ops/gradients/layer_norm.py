"""The gradients of layer norm and RMS norm."""

import math

import numpy as np

from samebits.formats.arrays import Array
from samebits.formats.tensors import TensorLayout
from samebits.ops.base.call import Malformed, OpCall, SameEverywhere, Unsupported
from samebits.ops.base.gradients import Gradients
from samebits.ops.base.numbers import cast, float_format
from samebits.ops.base.operator import CHECKED_ON, Recipe, Target
from samebits.ops.base.pieces import Arrays
from samebits.reductions.products import fused_sums
from samebits.reductions.tree import Fold, block_tree, halving_tree
from samebits.scalar.formulas import Real, evaluate, fma

_THREADS, _VECTOR = 128, 4
_ROWS_AT_ONCE, _MOST_ROWS = 8, 1 << 16
_THREADS_DOWN = ((64, 1), (128, 8), (256, 16), (_MOST_ROWS + 1, 32))  # for fewer rows than each limit


def _terms(g: Real, x: Real, mean: Real, weight: Real) -> tuple[Real, Real]:
    return g * weight, g * weight * (x - mean)


def _of_input(g: Real, x: Real, mean: Real, factor: Real, weight: Real, first: Real, second: Real, count: Real) -> Real:
    return (fma(count * weight, g, -((x - mean) * factor * second)) - first) * (1 / count * factor)


def _times_deviation(g: Real, x: Real, mean: Real) -> Real:
    return g * (x - mean)


class LayerNormGradient(Gradients[Recipe]):
    """One block takes each row for the input's gradient. For the parameters', some threads share each column."""

    names = ("native_layer_norm_backward", "_fused_rms_norm_backward")
    is_stored = False

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        x, row_shape = call.tensor("input"), tuple(call.integers("normalized_shape"))
        self.format, self.is_centred = float_format(x.dtype), self.name == "native_layer_norm_backward"
        if not row_shape or x.shape[-len(row_shape) :] != row_shape:
            raise Malformed(f"expected an input that ends in {row_shape}, found {x.shape}")
        if 0 in x.shape:
            raise SameEverywhere("its input is empty")
        self.rows, self.length = math.prod(x.shape[: -len(row_shape)]), math.prod(row_shape)
        expected = {"grad_out": (x.dtype, self.rows * self.length), "rstd": ("float32", self.rows)}
        expected |= {"mean": expected["rstd"]} if self.is_centred else {}
        expected |= {name: (x.dtype, self.length) for name in ("weight", "bias") if name in call.tensors}
        for name, (dtype, size) in expected.items():
            if (call.tensor(name).dtype, math.prod(call.tensor(name).shape)) != (dtype, size):
                raise Malformed(f"on CUDA its {name} must be {size} values of {dtype}")
        self.unread = ("bias",)
        parameters = ("weight", "bias") if self.is_centred else ("weight",)
        by_column = {
            f"of_{name}": TensorLayout.dense(x.dtype, row_shape) if call.has(name) else None for name in parameters
        }
        self.offer({"of_input": TensorLayout.dense(x.dtype, x.shape), **by_column})
        if self.rows > _MOST_ROWS and self.results.keys() != {"of_input"}:
            raise Unsupported(f"its parameters' gradients are summed over more than {_MOST_ROWS:,} rows")

    def choose(self, target: Target) -> Recipe:
        target.check_cuda()
        return Recipe(evidence=target.evidence(CHECKED_ON))

    def compute(self, inputs: Arrays, recipe: Recipe, target: Target) -> Arrays:
        g, x = (inputs[name].reshape(self.rows, self.length) for name in ("grad_out", "input"))
        mean, factor = inputs["mean"].reshape(-1, 1) if self.is_centred else 0.0, inputs["rstd"].reshape(-1, 1)
        found, threads = {}, next(count for limit, count in _THREADS_DOWN if self.rows < limit)
        if "of_input" in self.results:
            found["of_input"] = self._of_input(g, x, mean, factor, inputs.get("weight"))
        if "of_weight" in self.results:
            sums = fused_sums(evaluate(_times_deviation, g, x, mean).T, factor.T, threads, _ROWS_AT_ONCE)
            found["of_weight"] = halving_tree(threads, threads).fold(Fold.SUM, sums)
        if "of_bias" in self.results:
            found["of_bias"] = block_tree(self.rows, threads, _ROWS_AT_ONCE).fold(Fold.SUM, g.T)
        return {name: cast(each, self.format).reshape(self.results[name].shape) for name, each in found.items()}

    def _of_input(self, g: Array, x: Array, mean: Array | float, factor: Array, weight: Array | None) -> Array:
        scales = 1.0 if weight is None else weight.reshape(-1)
        firsts, seconds = evaluate(_terms, g, x, mean, scales, into=tuple(np.empty((2, *x.shape), np.float32)))
        first = block_tree(self.length, _THREADS, _VECTOR).fold(Fold.SUM, firsts) if self.is_centred else 0.0
        second = block_tree(_THREADS, _THREADS).fold(Fold.SUM, fused_sums(seconds, factor, _THREADS, _VECTOR))
        return evaluate(_of_input, g, x, mean, factor, scales, first, second, self.length, into=self.format)
