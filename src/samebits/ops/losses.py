"""`nll_loss`, which follows `log_softmax` in a cross entropy, and so gives a language model's perplexity."""

import math
import operator

import numpy as np

from samebits.formats.tensors import TensorLayout
from samebits.ops.base.call import Malformed, OpCall, SameEverywhere, Unsupported
from samebits.ops.base.numbers import cast, float_format
from samebits.ops.base.operator import CHECKED_ON, Operator, Recipe, Target
from samebits.ops.base.pieces import Arrays
from samebits.reductions.tree import Fold, halving_tree
from samebits.scalar.formulas import evaluate

_NONE, _MEAN = 0, 1  # PyTorch's numbers for reductions
_ROWS_PER_THREAD, _LEAST_THREADS, _MOST_THREADS = 16, 32, 1024


class NegativeLogLikelihood(Operator[Recipe]):
    """One block sums the rows' losses in float32, each thread taking rows in turn."""

    names = ("nll_loss_forward",)
    is_stored = False

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        x, classes = call.tensor("self"), call.tensor("target")
        self.format, self.reduction = float_format(x.dtype), call.integer("reduction")
        if call.has("weight") or len(x.shape) != 2:
            raise Unsupported("it has weights, or its input is not a matrix")
        if classes.shape != x.shape[:1] or classes.dtype not in ("int64", "uint8"):
            raise Malformed(f"expected a class for each row of {x.shape}, found {classes.dtype} {classes.shape}")
        if 0 in x.shape:
            raise SameEverywhere("its input is empty")
        out = TensorLayout.dense(x.dtype, classes.shape if self.reduction == _NONE else ())
        self.results = {"out": out, "total_weight": TensorLayout.dense(x.dtype, ())}

    def choose(self, target: Target) -> Recipe:
        target.check_cuda()
        return Recipe(evidence=target.evidence(CHECKED_ON))

    def compute(self, inputs: Arrays, recipe: Recipe, target: Target) -> Arrays:
        x, classes = inputs["self"], inputs["target"].astype(np.int64)
        counted = np.flatnonzero(classes != self.call.integer("ignore_index"))
        if ((classes[counted] < 0) | (classes[counted] >= x.shape[1])).any():
            raise Unsupported("a class is out of range")
        losses = np.zeros(len(x), x.dtype)
        losses[counted] = evaluate(operator.mul, x[counted, classes[counted]], -1, into=self.format)
        if self.reduction == _NONE:
            return {"out": losses, "total_weight": np.zeros((), x.dtype)}

        threads = 2 ** round(math.log2(max(len(x) // _ROWS_PER_THREAD, _LEAST_THREADS)))
        total = halving_tree(len(x), min(threads, _MOST_THREADS)).fold(Fold.SUM, losses).reshape(())
        count = np.array(len(counted), np.float32)
        out = evaluate(operator.truediv, total, count if self.reduction == _MEAN else 1, into=self.format)
        return {"out": out, "total_weight": cast(count, self.format)}
