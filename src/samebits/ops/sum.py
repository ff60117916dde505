"""`sum`, `mean`, `nansum` and `prod`."""

import operator

import numpy as np

from samebits.formats.format import format_of
from samebits.ops.base.call import Malformed, OpCall, Unsupported
from samebits.ops.base.numbers import cast
from samebits.ops.base.operator import Repeatable, Target
from samebits.ops.base.pieces import Arrays
from samebits.ops.base.reduction import TreeRecipe, TreeReduction
from samebits.reductions.launch import one_tree
from samebits.reductions.tree import Fold
from samebits.scalar.formulas import Real, evaluate, prepare, where

_VECTOR_BYTES = 16


class Sum(TreeReduction):
    """The mean is the sum times a rounded 1 / n."""

    names = ("sum", "mean")

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        self.vector = _VECTOR_BYTES // self.read_format.itemsize
        if self.name == "mean" and not (call.dtype("dtype") or format_of(self.layout.dtype)):
            raise Malformed(f"expected a floating-point input, found {self.layout.dtype}")

    def refuse_empty(self) -> None:
        if self.name == "mean" and 0 not in self.result_shape:
            raise Unsupported("it is the mean of no values")
        super().refuse_empty()

    def compute(self, inputs: Arrays, recipe: TreeRecipe, target: Target) -> Arrays:
        sums = self.reduce(Fold.SUM, self.read(inputs), recipe)[..., 0]
        if self.name == "sum":
            return {"out": cast(sums, self.format)}
        return {"out": evaluate(operator.mul, sums, self._factor(), into=self.format)}

    def _factor(self) -> float:
        return float(np.float32(self.shape.outputs) / np.float32(self.shape.outputs * self.shape.inputs))

    def prepare(self, inputs: Arrays, recipe: TreeRecipe, target: Target) -> Repeatable | None:
        x = inputs["self"]
        if self.name != "mean" or x.dtype != self.read_format.dtype or not self.layout.is_contiguous:
            return None
        rows, tree = self.shape.as_rows(x), one_tree(self.shape, recipe.tree)
        sums, out = np.empty(len(rows), np.float32), np.empty(len(rows), self.format.dtype)
        scaling = prepare(operator.mul, sums, self._factor(), into=out)
        prepared = tree.prepare(Fold.SUM, rows, scaling) if tree and scaling and np.may_share_memory(rows, x) else None
        return Repeatable(prepared, ["self"]) if prepared else None


def _zero_for_nan(x: Real) -> Real:
    return where(x.is_nan, 0, x)


class NanSum(TreeReduction):
    """Unlike `sum`, it loads four inputs at once whatever their size."""

    names = ("nansum",)

    def compute(self, inputs: Arrays, recipe: TreeRecipe, target: Target) -> Arrays:
        terms = evaluate(_zero_for_nan, self.read(inputs))
        return {"out": cast(self.reduce(Fold.SUM, terms, recipe)[..., 0], self.format)}


class Product(TreeReduction):
    names = ("prod",)

    def compute(self, inputs: Arrays, recipe: TreeRecipe, target: Target) -> Arrays:
        return {"out": cast(self.reduce(Fold.PRODUCT, self.read(inputs), recipe)[..., 0], self.format)}
