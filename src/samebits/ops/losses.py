"""`nll_loss`, which follows `log_softmax` in a cross entropy, and its gradient."""

import math
import operator

import numpy as np

from samebits.formats.arrays import Array
from samebits.formats.format import Format
from samebits.formats.tensors import TensorLayout
from samebits.ops.base.call import Malformed, OpCall, SameEverywhere, Unsupported
from samebits.ops.base.numbers import cast, float_format
from samebits.ops.base.operator import FixedOperator, Recipe, Target
from samebits.ops.base.pieces import Arrays
from samebits.reductions.products import fused_sums
from samebits.reductions.tree import Fold, halving_tree
from samebits.scalar.formulas import Real, evaluate

NONE, MEAN = 0, 1  # PyTorch's numbers for reductions
_ROWS_PER_THREAD, _LEAST_THREADS, _MOST_THREADS = 16, 32, 1024


class _ByClass(FixedOperator):
    """Reads a matrix of log-probabilities with a class for each row, or one row and its class."""

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        self.layout, classes = call.tensor("self"), call.tensor("target")
        x, weight = self.layout, call.tensors.get("weight")
        self.format, self.reduction = float_format(x.dtype), call.integer("reduction")
        if len(x.shape) not in (1, 2) or classes.shape != x.shape[:-1] or classes.dtype not in ("int64", "uint8"):
            raise Malformed(f"expected a class for each row of {x.shape}, found {classes.dtype} {classes.shape}")
        if weight and (weight.dtype, weight.shape) != (x.dtype, x.shape[-1:]):
            raise Malformed(f"expected a weight of {x.dtype} for each class, found {weight.dtype} {weight.shape}")
        if 0 in x.shape:
            raise SameEverywhere("its input is empty")
        self.loss = TensorLayout.dense(x.dtype, classes.shape if self.reduction == NONE else ())

    def counted(self, inputs: Arrays) -> tuple[Array, Array, Array]:
        """Return the rows that are not ignored, with their classes and those classes' weights."""
        classes = inputs["target"].astype(np.int64).ravel()
        rows = np.flatnonzero(classes != self.call.integer("ignore_index"))
        classes = classes[rows]
        if ((classes < 0) | (classes >= self.layout.shape[-1])).any():
            raise Unsupported("a class is out of range")
        return rows, classes, inputs["weight"][classes] if "weight" in inputs else np.ones(len(rows), self.format.dtype)


def _negated_product(x: Real, y: Real) -> Real:
    return x * -y


class NegativeLogLikelihood(_ByClass):
    """One block sums the rows' losses in float32, each thread taking rows in turn."""

    names = ("nll_loss_forward",)

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        self.results = {"out": self.loss, "total_weight": TensorLayout.dense(self.loss.dtype, ())}

    def compute(self, inputs: Arrays, recipe: Recipe, target: Target) -> Arrays:
        x, (rows, classes, own_weights) = np.atleast_2d(inputs["self"]), self.counted(inputs)
        picked, weights, losses = np.zeros((3, len(x)), x.dtype)
        picked[rows], weights[rows] = x[rows, classes], own_weights
        losses[rows] = evaluate(_negated_product, picked[rows], own_weights, into=self.format)
        if len(self.layout.shape) == 1:
            if self.reduction == MEAN:
                losses = evaluate(
                    _negated_product, picked, evaluate(operator.truediv, weights, weights), into=self.format
                )
            return {"out": losses.reshape(()), "total_weight": weights.reshape(())}
        if self.reduction == NONE:
            return {"out": losses, "total_weight": np.zeros((), x.dtype)}

        threads = min(2 ** round(math.log2(max(len(x) // _ROWS_PER_THREAD, _LEAST_THREADS))), _MOST_THREADS)
        if x.dtype == np.float32:  # a 16-bit product is rounded, and this one is fused
            losses = fused_sums(-picked, weights, threads)
        total, weight = (halving_tree(len(y), threads).fold(Fold.SUM, y).reshape(()) for y in (losses, weights))
        out = evaluate(operator.truediv, total, weight if self.reduction == MEAN else 1, into=self.format)
        return {"out": out, "total_weight": cast(weight, self.format)}


def _gradient(g: Real, total_weight: Real, weight: Real, format: Format) -> Real:
    return weight * -(g / total_weight).to(format)


class NegativeLogLikelihoodGradient(_ByClass):
    names = ("nll_loss_backward",)
    unread = ("self",)

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        gradient, total = call.tensor("grad_output"), call.tensor("total_weight")
        sizes = math.prod(gradient.shape), math.prod(total.shape)
        if sizes != (math.prod(self.loss.shape), 1) or not gradient.dtype == total.dtype == self.loss.dtype:
            raise Malformed(f"expected a gradient of {self.loss.dtype} {self.loss.shape}, and one total weight")
        self.results = {"out": TensorLayout.dense(self.layout.dtype, self.layout.shape)}

    def compute(self, inputs: Arrays, recipe: Recipe, target: Target) -> Arrays:
        out, (rows, classes, weights) = np.zeros(self.layout.shape, self.format.dtype), self.counted(inputs)
        gradients = np.broadcast_to(inputs["grad_output"].ravel(), inputs["target"].size)[rows]
        divisor = inputs["total_weight"].ravel() if self.reduction == MEAN else 1.0
        values = evaluate(_gradient, gradients, divisor, weights, into=self.format, format=self.format)
        np.atleast_2d(out)[rows, classes] = values
        return {"out": out}
