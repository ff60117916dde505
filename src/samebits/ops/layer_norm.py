"""Layer norm and RMS norm."""

import math
from dataclasses import dataclass

import numpy as np

from samebits.formats.arrays import Array
from samebits.formats.tensors import TensorLayout
from samebits.ops.base.call import Malformed, OpCall, SameEverywhere
from samebits.ops.base.numbers import float_format
from samebits.ops.base.operator import CHECKED_ON, Operator, Recipe, Target
from samebits.ops.base.pieces import Arrays
from samebits.reductions.tree import Fold, block_tree
from samebits.scalar.formulas import Real, evaluate, fma
from samebits.scalar.functions import rsqrt

_VECTOR, _VECTORISED_THREADS, _THREADS = 4, 128, 512
_LONGEST_VECTORISED = 1 << 24


@dataclass(frozen=True, kw_only=True)
class LayerNormRecipe(Recipe):
    """The vectorised kernel needs rows whose length and addresses are multiples of four elements."""

    vectorised: bool


def inverse_deviation(squares: Real, count: Real, eps: Real) -> Real:
    return rsqrt(squares / count + eps)


def _inverse_root_mean_square(mean: Real, squares: Real, count: Real, eps: Real) -> Real:
    return rsqrt(fma(mean, mean, squares / count) + eps)


def _normalised(x: Real, mean: Real, factor: Real, weight: Real, bias: Real) -> Real:
    return fma((x - mean) * factor, weight, bias)


def _unweighted(x: Real, mean: Real, factor: Real, bias: Real) -> Real:
    return fma(x - mean, factor, bias)


def _unfused(x: Real, mean: Real, factor: Real, bias: Real) -> Real:
    return (x - mean) * factor + bias


class LayerNorm(Operator[LayerNormRecipe]):
    """Besides its output it returns each row's mean, if it subtracts one, and the factor that it scales the row by."""

    names = ("native_layer_norm", "_fused_rms_norm")
    recipe_type = LayerNormRecipe
    is_stored = False
    takes_padding = True

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        x, row_shape = call.tensor("input"), tuple(call.integers("normalized_shape"))
        self.format, self.is_centred = float_format(x.dtype), self.name == "native_layer_norm"
        parameters = [layout for name, layout in call.tensors.items() if name != "input"]
        if not row_shape or any(
            shape != row_shape for shape in (x.shape[-len(row_shape) :], *(p.shape for p in parameters))
        ):
            raise Malformed(f"expected an input and parameters that end in {row_shape}")
        if any(each.dtype != x.dtype for each in parameters):
            raise Malformed(f"on CUDA its parameters must be {x.dtype}, as its input is")
        if 0 in x.shape:
            raise SameEverywhere("its input is empty")
        self.length, self.eps = math.prod(row_shape), call.number("eps", float(np.finfo(np.float32).eps))
        by_row = TensorLayout.dense("float32", x.shape[: -len(row_shape)] + (1,) * len(row_shape))
        self.results = {"out": TensorLayout.dense(x.dtype, x.shape), "mean": by_row, "factor": by_row}
        if not self.is_centred:
            del self.results["mean"]

    def choose(self, target: Target) -> LayerNormRecipe:
        target.check_cuda()
        in_place = (x for x in self.call.tensors.values() if x.is_contiguous)  # any other is copied, and so aligned
        is_aligned = all(x.offset % (_VECTOR * self.format.itemsize) == 0 for x in in_place)
        vectorised = is_aligned and self.length % _VECTOR == 0 and self.length <= _LONGEST_VECTORISED
        return LayerNormRecipe(vectorised=vectorised, evidence=target.evidence(CHECKED_ON))

    def compute(self, inputs: Arrays, recipe: LayerNormRecipe, target: Target) -> Arrays:
        x = inputs["input"]
        mean, factor = self._moments(x.reshape(*self.results["factor"].shape, self.length), recipe)
        centre = mean if self.is_centred else 0.0
        bias = inputs.get("bias", 0.0 if self.is_centred and not recipe.vectorised else -0.0)  # adding -0 does nothing
        if "weight" in inputs:
            out = evaluate(_normalised, x, centre, factor, inputs["weight"], bias, into=self.format)
        else:
            out = evaluate(_unweighted, x, centre, factor, bias, into=self.format)
        if recipe.vectorised and "bias" in inputs and "weight" not in inputs:
            firsts = np.arange(self.length).reshape(bias.shape) % _VECTOR == 0  # of each vector; these are not fused
            np.copyto(out, evaluate(_unfused, x, mean, factor, bias, into=self.format), where=firsts)
        return {"out": out, "mean": mean, "factor": factor}

    def _moments(self, rows: Array, recipe: LayerNormRecipe) -> tuple[Array, Array]:
        if recipe.vectorised:
            tree = block_tree(self.length, _VECTORISED_THREADS, _VECTOR)
            state = tree.fold(Fold.WELFORD_BY_RECIPROCAL if self.is_centred else Fold.SQUARES, rows)
        else:
            state = block_tree(self.length, _THREADS).fold(Fold.WELFORD, rows)
        mean, squares = state[..., 0], state[..., 1 if state.shape[-1] > 1 else 0]
        if self.is_centred or recipe.vectorised:
            return mean, evaluate(inverse_deviation, squares, self.length, self.eps)
        return mean, evaluate(_inverse_root_mean_square, mean, squares, self.length, self.eps)
