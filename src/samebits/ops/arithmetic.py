"""Elementwise arithmetic. Where a formula takes `format`, the kernel rounds to it between steps."""

import math
import operator
from collections.abc import Callable

import numpy as np

from samebits.formats.format import Format
from samebits.formats.tensors import TensorLayout
from samebits.ops.base.call import Malformed, OpCall
from samebits.ops.base.elementwise import Elementwise
from samebits.ops.base.operator import Recipe, Target
from samebits.ops.base.pieces import Arrays
from samebits.scalar.formulas import Bits, Real, fma, fmod, sqrt, where
from samebits.scalar.functions import copysign, exp, floor, fmax, fmin, log, log1p, power, rsqrt, trunc


def _add(x: Real, y: Real, alpha: Real) -> Real:
    return fma(alpha, y, x)


class Add(Elementwise):
    names = ("add", "sub", "rsub")

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        operands = ("other", "self") if self.name == "rsub" else ("self", "other")
        self.promote(*operands)
        alpha = call.number("alpha", 1)
        if self.name != "add" and any(x.dtype == "bool" for x in call.tensors.values()):
            raise Malformed("it subtracts booleans")
        self.define(_add, *operands, alpha if self.name == "add" else -alpha)


class Multiply(Elementwise):
    names = ("mul",)

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        self.promote("self", "other")
        self.define(operator.mul, "self", "other")


def _truncated(x: Real, y: Real, format: Format, divide: Callable[[Real, Real], Real]) -> Real:
    return trunc(divide(x, y).to(format))


def _has_other_sign(rest: Real, y: Real) -> Bits:
    return ~rest.equals(0) & ((y < 0) ^ (rest < 0))


def _floored(x: Real, y: Real, divisor: Real, format: Format, divide: Callable[[Real, Real], Real]) -> Real:
    """Divide as Python does. `divide(x, divisor)` is x / y, or x times the reciprocal of a number."""
    rest = fmod(x, y)
    quotient, plain = divide(x - rest, divisor), divide(x, divisor)
    quotient = where(_has_other_sign(rest, y), quotient - 1, quotient)
    whole = floor(quotient).to(format)
    whole = where(quotient - whole > 0.5, whole + 1, whole)
    return where(y.equals(0), plain, where(quotient.equals(0), copysign(quotient, plain), whole))


class Divide(Elementwise):
    """Division by a Python number is multiplication by its reciprocal, which is taken in float64."""

    names = ("div", "floor_divide")

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        rounding = call.text("rounding_mode", "floor" if self.name == "floor_divide" else "")
        format = self.promote("self", "other", makes_floats=not rounding)
        inverse = None
        if "other" not in call.tensors:
            number = call.number("other")
            inverse = 1 / number if number else math.copysign(math.inf, number)
        divide = operator.truediv if inverse is None else operator.mul
        divisor = "other" if inverse is None else inverse
        if rounding == "floor":
            self.define(_floored, "self", "other", divisor, format=format, divide=divide)
        elif rounding == "trunc":
            self.define(_truncated, "self", divisor, format=format, divide=divide)
        elif not rounding:
            self.define(divide, "self", divisor)
        else:
            raise Malformed(f"expected rounding_mode to be floor or trunc, found {rounding!r:.40}")


def _remainder(x: Real, y: Real, format: Format, follows_divisor: bool) -> Real:
    x, y = x.to(format), y.to(format)
    rest = fmod(x, y)
    return where(_has_other_sign(rest, y), rest + y, rest) if follows_divisor else rest


class Remainder(Elementwise):
    names = ("remainder", "fmod")

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        format = self.promote("self", "other")
        self.define(_remainder, "self", "other", format=format, follows_divisor=self.name == "remainder")


def _addcmul(x: Real, y: Real, z: Real, value: Real) -> Real:
    return fma(value, y * z, x)


def _addcdiv(x: Real, y: Real, z: Real, value: Real) -> Real:
    return fma(value, y / z, x)


class AddScaled(Elementwise):
    names = ("addcmul", "addcdiv")

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        self.promote("self", "tensor1", "tensor2")
        value = call.number("value", 1)
        if self.name == "addcmul" and value == 1:
            self.define(fma, "tensor1", "tensor2", "self")
        else:
            self.define(_addcmul if self.name == "addcmul" else _addcdiv, "self", "tensor1", "tensor2", value)


def _lerp(x: Real, y: Real, weight: Real) -> Real:
    return where(abs(weight) < 0.5, fma(weight, y - x, x), fma(-(y - x), 1 - weight, y))


class Lerp(Elementwise):
    names = ("lerp",)

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        if len({x.dtype for x in call.tensors.values() if x.shape}) > 1:
            raise Malformed("its operands have different types")
        self.promote(*call.tensors)
        self.define(_lerp, "self", "end", "weight")


def _power(x: Real, y: Real, format: Format) -> Real:
    return power(x.to(format), y.to(format))


def _special_power(x: Real, exponent: float, format: Format) -> Real:
    square = (x * x).to(format)
    powers = {
        0: Real.constant(1),
        1: x,
        2: square,
        3: square * x,
        0.5: sqrt(x),
        -0.5: rsqrt(x),
        -1: 1 / x,
        -2: 1 / square,
    }
    return powers[exponent]


class Power(Elementwise):
    names = ("pow",)

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        format = self.promote("self", "exponent")
        if "self" not in call.tensors:  # a number's powers are contiguous, however the exponents lie
            self.results = {"out": TensorLayout.dense(self.results["out"].dtype, self.results["out"].shape)}
        if "exponent" not in call.tensors and call.number("exponent") in (0, 1, 2, 3, 0.5, -0.5, -1, -2):
            self.define(_special_power, "self", exponent=call.number("exponent"), format=format)
        else:
            self.define(_power, "self", "exponent", format=format)


def _maximum(x: Real, y: Real) -> Real:
    return where(x.is_nan, x, where(y.is_nan, y, fmax(x, y)))


def _minimum(x: Real, y: Real) -> Real:
    return where(x.is_nan, x, where(y.is_nan, y, fmin(x, y)))


def log_add_exp(x: Real, y: Real) -> Real:
    return where(abs(x).equals(math.inf) & x.equals(y), x, fmax(x, y) + log1p(exp(-abs(x - y))))


def _times_logarithm(x: Real, y: Real) -> Real:
    return where(x.equals(0) & ~y.is_nan, 0, x * log(y))


_PAIRWISE = {
    "xlogy": _times_logarithm,
    "maximum": _maximum,
    "minimum": _minimum,
    "fmax": fmax,
    "fmin": fmin,
    "logaddexp": log_add_exp,
}


class Pairwise(Elementwise):
    names = tuple(_PAIRWISE)

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        self.promote("self", "other", makes_floats=self.name == "xlogy")
        self.define(_PAIRWISE[self.name], "self", "other")


def _clamp(x: Real, least: Real, most: Real) -> Real:
    return _minimum(_maximum(x, least), most)


class Clamp(Elementwise):
    names = ("clamp", "clamp_min", "clamp_max", "relu", "hardtanh")

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        least: str | float = "min" if call.has("min") else -math.inf
        most: str | float = "max" if call.has("max") else math.inf
        if self.name.startswith("clamp") and not (call.has("min") or call.has("max")):
            raise Malformed("it has no limits")
        self.promote("self", *filter(call.has, ("min", "max")))
        if self.name == "relu":
            least = 0
        elif self.name == "hardtanh":
            least, most = call.number("min_val", -1), call.number("max_val", 1)
        self.define(_clamp, "self", least, most)

    def compute(self, inputs: Arrays, recipe: Recipe, target: Target) -> Arrays:
        """A NaN passes through with all its bits."""
        x, out = inputs["self"], super().compute(inputs, recipe, target)["out"]
        if x.dtype == out.dtype:
            with np.errstate(invalid="ignore"):
                np.copyto(out, x, where=np.isnan(x))
        return {"out": out}
