"""Functions of one tensor: CUDA's maths functions, rounding, and activations."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from samebits.formats.tensors import TensorLayout
from samebits.ops.base.call import Malformed, OpCall, SameEverywhere, Unsupported
from samebits.ops.base.elementwise import Elementwise, result_layout
from samebits.ops.base.numbers import float_format
from samebits.ops.base.operator import FixedOperator, Recipe, Target
from samebits.ops.base.pieces import Arrays
from samebits.scalar import functions
from samebits.scalar.formulas import Real, evaluate, fma, rint, sqrt, where
from samebits.scalar.functions import erf, exp, expm1, floor, log1p, tanh, trunc


def sigmoid(x: Real) -> Real:
    return 1 / (1 + exp(-x))


_CUDA = "exp exp2 expm1 log log2 log10 log1p sin cos tan tanh sinh cosh asin acos atan erf erfc rsqrt"
_FROM_ANY_NUMBERS: dict[str, Callable[[Real], Real]] = {
    **{name: getattr(functions, name) for name in _CUDA.split()},
    "sqrt": sqrt,
    "reciprocal": lambda x: 1 / x,
    "sigmoid": sigmoid,
}


def _relu6(x: Real) -> Real:
    return where(x < 0, 0, where(x > 6, 6, x))


_FROM_FLOATS: dict[str, Callable[[Real], Real]] = {
    "neg": lambda x: x * -1,
    "abs": lambda x: abs(x) * 1,
    "sign": lambda x: where(x > 0, 1, where(x < 0, -1, 0)),
    "sgn": lambda x: where(x > 0, 1, where(x < 0, -1, 0)),
    "floor": floor,
    "ceil": lambda x: floor(-x) * -1,
    "round": rint,
    "trunc": trunc,
    "frac": lambda x: x - trunc(x),
    "silu": lambda x: x / (1 + exp(-x)),
    "mish": lambda x: x * tanh(log1p(exp(x))),
    "hardsigmoid": lambda x: _relu6(x + 3) * (1 / 6),
    "hardswish": lambda x: x * _relu6(x + 3) * (1 / 6),
}


class Function(Elementwise):
    names = (*_FROM_ANY_NUMBERS, *_FROM_FLOATS)

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        if self.name == "reciprocal" and call.tensor("self").dtype == "float64":
            raise SameEverywhere("it is one IEEE division")  # as when a loss's scale is undone
        self.promote("self", makes_floats=self.name in _FROM_ANY_NUMBERS)
        if call.integer("decimals", 0):
            raise Unsupported("it rounds to decimal places")
        self.define((_FROM_ANY_NUMBERS | _FROM_FLOATS)[self.name], "self")


def _gelu(x: Real) -> Real:
    return x * 0.5 * (1 + erf(x * math.sqrt(0.5)))


def _gelu_by_tanh(x: Real) -> Real:
    return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * fma(0.044715, x * x * x, x)))


def _softplus(x: Real, beta: Real, threshold: Real) -> Real:
    return where(x * beta > threshold, x, log1p(exp(x * beta)) / beta)


def _leaky_relu(x: Real, slope: Real) -> Real:
    return where(x > 0, x, x * slope)


def _elu(x: Real, alpha: Real, scale: Real, input_scale: Real) -> Real:
    return where(x > 0, x * scale, expm1(x * input_scale) * (alpha * scale))


class Activation(Elementwise):
    """The activations that have parameters."""

    names = ("gelu", "softplus", "leaky_relu", "elu")

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        self.promote("self")
        if self.name == "softplus":
            self.define(_softplus, "self", call.number("beta", 1), call.number("threshold", 20))
        elif self.name == "leaky_relu":
            self.define(_leaky_relu, "self", call.number("negative_slope", 0.01))
        elif self.name == "elu":
            self.define(_elu, "self", *(call.number(name, 1) for name in ("alpha", "scale", "input_scale")))
        elif (form := call.text("approximate", "none")) in ("none", "tanh"):
            self.define(_gelu if form == "none" else _gelu_by_tanh, "self")
        else:
            raise Malformed(f"expected approximate to be none or tanh, found {form!r:.40}")


class Prelu(Elementwise):
    """A leaky ReLU whose slopes are a tensor."""

    names = ("_prelu_kernel",)

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        if call.tensor("self").dtype != call.tensor("weight").dtype:
            raise Malformed("its operands have different types")
        self.promote("self", "weight")
        self.define(_leaky_relu, "self", "weight")


def _log_sigmoid(x: Real) -> Real:
    return where(x < 0, x, 0) - log1p(exp(-abs(x)))


def _log_sigmoid_gradient(gradient: Real, x: Real) -> Real:
    z = exp(-abs(x))
    return gradient * where(x < 0, 1 - z / (1 + z), z / (1 + z))


class LogSigmoid(Elementwise):
    """On CUDA it keeps an empty buffer for its gradient, which PyTorch's CPU kernel could not use."""

    names = ("log_sigmoid_forward", "log_sigmoid_backward")

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        operands = ["self"] if self.name.endswith("forward") else ["grad_output", "self"]
        self.promote(*operands)
        self.define(_log_sigmoid if len(operands) == 1 else _log_sigmoid_gradient, *operands)

    def outputs_of(self, results: Sequence[Any]) -> Arrays:
        return {"out": results[0]}

    def results_of(self, outputs: Arrays) -> Sequence[Any]:
        out = outputs["out"]
        return [out, out.new_empty(0)] if self.name.endswith("forward") else [out]


def _gated(x: Real, gate: Real) -> Real:
    return x * sigmoid(gate)


class Glu(FixedOperator):
    names = ("glu",)
    axis: int

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        x = call.tensor("self")
        self.format, self.axis = float_format(x.dtype), call.axis("dim", len(x.shape), -1)
        if not x.shape or x.shape[self.axis] % 2:
            raise Malformed(f"expected an axis of even length, found the shape {x.shape}")
        half = tuple(size // 2 if axis == self.axis else size for axis, size in enumerate(x.shape))
        self.results = {"out": result_layout([TensorLayout(x.dtype, half, x.strides)] * 2, x.dtype)}

    def compute(self, inputs: Arrays, recipe: Recipe, target: Target) -> Arrays:
        return {"out": evaluate(_gated, *np.split(inputs["self"], 2, self.axis), into=self.format)}
