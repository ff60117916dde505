"""The gradients of activations and of dropout. In each formula, g is the gradient of the result."""

import math
from collections.abc import Callable

import numpy as np

from samebits.formats.format import FP32, Format
from samebits.formats.tensors import TensorLayout
from samebits.ops.base.call import Malformed, OpCall
from samebits.ops.base.elementwise import Elementwise
from samebits.ops.base.numbers import float_format
from samebits.ops.base.operator import FixedOperator, Recipe, Target
from samebits.ops.base.pieces import Arrays
from samebits.ops.functions import sigmoid
from samebits.scalar.formulas import Real, evaluate, fma, where
from samebits.scalar.functions import erf, exp, log1p, tanh

_GELU_CUBE, _GELU_SCALE = 0.044715, math.sqrt(2 / math.pi)


def _tanh(g: Real, y: Real, format: Format) -> Real:
    return g * (fma(-y, y, 1) if format == FP32 else (1 - (y * y).to(format)).to(format))


def _sigmoid(g: Real, y: Real, format: Format) -> Real:
    return (g * (1 - y).to(format)).to(format) * y


def _silu(g: Real, x: Real) -> Real:
    return g * sigmoid(x) * fma(x, 1 - sigmoid(x), 1)


def _gelu(g: Real, x: Real) -> Real:
    density = exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
    return g * fma(0.5, 1 + erf(x * math.sqrt(0.5)), x * density)


def _gelu_by_tanh(g: Real, x: Real) -> Real:
    square = x * x
    t = tanh(_GELU_SCALE * fma(_GELU_CUBE, square * x, x))
    slope = _GELU_SCALE * fma(Real.constant(_GELU_CUBE) * 3, square, 1)
    return g * fma(0.5, 1 + t, 0.5 * x * fma(-t, t, 1) * slope)


def _mish(g: Real, x: Real) -> Real:
    t = tanh(log1p(exp(x)))
    return g * fma(x * sigmoid(x), fma(-t, t, 1), t)


def _hardsigmoid(g: Real, x: Real) -> Real:
    return where((x > -3) & (x < 3), g * (1 / 6), 0)


def _hardswish(g: Real, x: Real) -> Real:
    return where(x <= -3, 0, where(x < 3, g * (x / 3 + 0.5), g))


def _threshold(g: Real, x: Real, threshold: Real, format: Format) -> Real:
    return where(x <= threshold.to(format), 0, g)


def _leaky_relu(g: Real, x: Real, slope: Real) -> Real:
    return where(x > 0, g, g * slope)


def _hardtanh(g: Real, x: Real, least: Real, most: Real) -> Real:
    return where((x <= least) | (x >= most), 0, g)


def _softplus(g: Real, x: Real, beta: Real, threshold: Real) -> Real:
    power = exp(x * beta)
    return where(x * beta > threshold, g, g * power / (power + 1))


def _elu(g: Real, x: Real, alpha: Real, scale: Real, input_scale: Real, is_result: bool) -> Real:
    if is_result:
        return where(x <= 0, g * input_scale * (x + alpha * scale), g * scale)
    return where(x <= 0, g * input_scale * (alpha * scale) * exp(x * input_scale), g * scale)


_OF_THE_RESULT = {"tanh": _tanh, "sigmoid": _sigmoid}
_OF_THE_INPUT: dict[str, tuple[Callable[..., Real], tuple[str, ...]]] = {
    "silu": (_silu, ()),
    "mish": (_mish, ()),
    "hardsigmoid": (_hardsigmoid, ()),
    "hardswish": (_hardswish, ()),
    "leaky_relu": (_leaky_relu, ("negative_slope",)),
    "hardtanh": (_hardtanh, ("min_val", "max_val")),
    "softplus": (_softplus, ("beta", "threshold")),
}
"""Each formula, and the names of the numbers that it takes."""


class ActivationGradient(Elementwise):
    names = tuple(f"{name}_backward" for name in (*_OF_THE_RESULT, *_OF_THE_INPUT, "gelu", "elu", "threshold"))

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        kind = self.name.removesuffix("_backward")
        saved = "output" if kind in _OF_THE_RESULT else "self_or_result" if kind == "elu" else "self"
        operands = "grad_output", saved
        # The first operand decides how the result lies, and these two kernels take the saved tensor first.
        format = self.promote(*(operands[::-1] if kind in ("threshold", "leaky_relu") else operands))
        if kind in _OF_THE_RESULT:
            self.define(_OF_THE_RESULT[kind], *operands, format=format)
        elif kind == "threshold":
            self.define(_threshold, *operands, "threshold", format=format)
        elif kind == "elu":
            self.define(_elu, *operands, "alpha", "scale", "input_scale", is_result=call.flag("is_result"))
        elif kind != "gelu":
            formula, numbers = _OF_THE_INPUT[kind]
            self.define(formula, *operands, *numbers)
        elif (form := call.text("approximate", "none")) in ("none", "tanh"):
            self.define(_gelu if form == "none" else _gelu_by_tanh, *operands)
        else:
            raise Malformed(f"expected approximate to be none or tanh, found {form!r:.40}")


def _kept(g: Real, is_kept: Real, scale: Real) -> Real:
    return is_kept * g * scale


class DropoutGradient(Elementwise):
    names = ("native_dropout_backward",)

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        if call.tensor("mask").dtype != "bool":
            raise Malformed(f"expected a mask of booleans, found {call.tensor('mask').dtype}")
        self.promote("grad_output", "mask")
        self.define(_kept, "grad_output", "mask", "scale")


def _prelu(g: Real, x: Real, slope: Real) -> tuple[Real, Real]:
    return where(x > 0, g, slope * g), where(x > 0, 0, x * g)


class PreluGradient(Elementwise):
    """The slopes' gradient has the input's shape. Autograd sums it."""

    names = ("_prelu_kernel_backward",)

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        if len({x.dtype for x in call.tensors.values()}) > 1:
            raise Malformed("its operands have different types")
        self.promote("self", "weight", "grad_output")
        self.results["of_weight"] = self.results["out"]

    def compute(self, inputs: Arrays, recipe: Recipe, target: Target) -> Arrays:
        operands = inputs["grad_output"], inputs["self"], inputs["weight"]
        return dict(zip(self.results, evaluate(_prelu, *operands, into=(self.format, self.format)), strict=True))


def _glu(g: Real, x: Real, gate: Real) -> tuple[Real, Real]:
    return sigmoid(gate) * g, (1 - sigmoid(gate)) * sigmoid(gate) * g * x


class GluGradient(FixedOperator):
    names = ("glu_backward",)
    axis: int

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        x, gradient = call.tensor("self"), call.tensor("grad_output")
        self.format, self.axis = float_format(x.dtype), call.axis("dim", len(x.shape))
        doubled = tuple(2 * size if axis == self.axis else size for axis, size in enumerate(gradient.shape))
        if not x.shape or (gradient.dtype, doubled) != (x.dtype, x.shape):
            raise Malformed(f"expected a gradient of half of {x.dtype} {x.shape}, found {gradient.shape}")
        self.results = {"out": TensorLayout.dense(x.dtype, x.shape)}

    def compute(self, inputs: Arrays, recipe: Recipe, target: Target) -> Arrays:
        halves = np.split(inputs["self"], 2, self.axis)
        parts = evaluate(_glu, inputs["grad_output"], *halves, into=(self.format, self.format))
        return {"out": np.concatenate(parts, self.axis)}
