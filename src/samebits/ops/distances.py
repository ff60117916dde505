"""The losses that compare each value with its own target, and their gradients. Most steps round to their format."""

import math

import numpy as np

from samebits.formats.format import FP32, Format
from samebits.formats.tensors import TensorLayout
from samebits.ops.base.call import Malformed, OpCall, Unsupported
from samebits.ops.base.elementwise import Elementwise
from samebits.ops.base.operator import Recipe, Repeatable, Target
from samebits.ops.base.pieces import Arrays
from samebits.ops.losses import MEAN, NONE
from samebits.ops.sum import Sum
from samebits.scalar.formulas import Real, fma, where
from samebits.scalar.functions import fmax, log, log1p

_LEAST_LOGARITHM, _LEAST_DIVISOR = -100, 1e-12


def _squared(x: Real, y: Real, _: Real, format: Format) -> Real:
    difference = (x - y).to(format)
    return difference * difference


def _smooth_l1(x: Real, y: Real, beta: Real, format: Format) -> Real:
    size, beta = abs((x - y).to(format)), beta.to(format)
    return where(size < beta, 0.5 * size * size / beta, size - (0.5 * beta).to(format))


def _huber(x: Real, y: Real, delta: Real, format: Format) -> Real:
    size, delta = abs((x - y).to(format)), delta.to(format)
    return where(size < delta, 0.5 * size * size, delta * (size - (0.5 * delta).to(format)))


def _cross_entropy(x: Real, y: Real, _: Real, format: Format) -> Real:
    of_yes, of_no = (fmax(each.to(format), Real.constant(_LEAST_LOGARITHM)) for each in (log(x), log1p(-x)))
    if format == FP32:
        return fma(y - 1, of_no, -(y * of_yes))
    return ((y - 1).to(format) * of_no).to(format) - (y * of_yes).to(format)


def _of_squared(g: Real, x: Real, y: Real, _: Real, share: Real, format: Format) -> Real:
    return ((2 * share).to(format) * (x - y).to(format)).to(format) * g


def _of_smooth_l1(g: Real, x: Real, y: Real, beta: Real, share: Real, format: Format) -> Real:
    difference, beta, share = (x - y).to(format), beta.to(format), share.to(format)
    inside = ((share * difference).to(format) * g).to(format) / beta
    return where(difference < -beta, -share * g, where(difference > beta, share * g, inside))


def _of_huber(g: Real, x: Real, y: Real, delta: Real, share: Real, format: Format) -> Real:
    difference, delta, share = (x - y).to(format), delta.to(format), share.to(format)
    outside, inside = (share * g).to(format) * delta, (share * difference).to(format) * g
    return where(difference < -delta, -outside, where(difference > delta, outside, inside))


def _of_cross_entropy(g: Real, x: Real, y: Real, _: Real, share: Real, format: Format) -> Real:
    divisor = fmax(((1 - x).to(format) * x).to(format), Real.constant(_LEAST_DIVISOR).to(format))
    return ((g * (x - y).to(format)).to(format) / divisor).to(format) * share


_LOSSES = {
    "mse_loss": (_squared, _of_squared, None),
    "smooth_l1_loss": (_smooth_l1, _of_smooth_l1, "beta"),
    "huber_loss": (_huber, _of_huber, "delta"),
    "binary_cross_entropy": (_cross_entropy, _of_cross_entropy, None),
}
"""Each loss's formula, that of its gradient, and the name of its parameter."""


def _check(call: OpCall) -> None:
    if call.has("weight"):
        raise Unsupported("it has weights")
    if call.outs or call.tensor("self").shape != call.tensor("target").shape:
        raise Unsupported("it has an out, or its operands broadcast")
    if call.name.startswith("binary") and len({x.dtype for x in call.tensors.values()}) > 1:
        raise Malformed("its operands have different types")


class Distance(Elementwise):
    """One kernel writes each value's loss, and `mean` or `sum` then reads them."""

    names = tuple(_LOSSES)
    suits_trials = False  # a cross entropy takes only probabilities, and CUDA stops the process for any other value

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        _check(call)
        formula, _, parameter = _LOSSES[self.name]
        format = self.promote("self", "target")
        self.define(formula, "self", "target", call.number(parameter, 1) if parameter else 0.0, format=format)
        self.losses, self.reduction = self.results["out"], None
        if (kind := call.integer("reduction", MEAN)) != NONE:
            self.reduction = Sum(OpCall("mean" if kind == MEAN else "sum", tensors={"self": self.losses}))
            self.results = {"out": TensorLayout.dense(self.losses.dtype, ())}

    def compute(self, inputs: Arrays, recipe: Recipe, target: Target) -> Arrays:
        if self.name == "binary_cross_entropy" and not all(np.all((x >= 0) & (x <= 1)) for x in inputs.values()):
            raise Unsupported("an operand is not a probability")
        losses = self.evaluated(inputs, self.losses)
        if not self.reduction:
            return {"out": losses}
        return self.reduction.compute({"self": losses}, self.reduction.choose(target), target)

    def prepare(self, inputs: Arrays, recipe: Recipe, target: Target) -> Repeatable | None:
        return None


class DistanceGradient(Elementwise):
    names = tuple(f"{name}_backward" for name in _LOSSES)

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        _check(call)
        _, formula, parameter = _LOSSES[self.name.removesuffix("_backward")]
        format = self.promote("self", "target", "grad_output")
        share = 1 / math.prod(call.tensor("self").shape) if call.integer("reduction", MEAN) == MEAN else 1.0
        self.define(formula, "grad_output", "self", "target", parameter or 0.0, share, format=format)
