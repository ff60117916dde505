"""The elementwise functions of the language. Each has one row, with its value on the CPU beside its source for a GPU.

Each float32 result is the exact one rounded once to nearest even, with subnormals, except for `exp2`. No function can
tell one NaN from another, and a store writes them all alike. Apple's GPUs flush subnormals, which is not modelled.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from samebits.formats.format import FP32
from samebits.scalar.maths import exp2, fma, maximum, uniform
from samebits.tile.language.ir import Element


class ElementwiseFunction(NamedTuple):
    """How one function is computed and typed.

    Attributes:
        compute: The function on NumPy arrays.
        source: A C++ expression, with `{}` for each operand.
        takes: The types that the operands may have. They must all have the same one.
        gives: The result's type, if it is not the operands'.
    """

    compute: Callable[..., Any]
    source: str
    takes: tuple[Element, ...] = (FP32, "int32")
    gives: Element | None = None


FUNCTIONS = {
    "add": ElementwiseFunction(np.add, "{} + {}"),
    "sub": ElementwiseFunction(np.subtract, "{} - {}"),
    "mul": ElementwiseFunction(np.multiply, "{} * {}"),
    "div": ElementwiseFunction(np.divide, "{} / {}", (FP32,)),
    "fma": ElementwiseFunction(fma, "fused({}, {}, {})", (FP32,)),
    "sqrt": ElementwiseFunction(np.sqrt, "root({})", (FP32,)),
    "exp2": ElementwiseFunction(exp2, "power_of_two({})", (FP32,)),
    "random": ElementwiseFunction(uniform, "random_number({}, {}, {})", ("int32",), FP32),
    "neg": ElementwiseFunction(np.negative, "-{}"),
    "abs": ElementwiseFunction(np.abs, "magnitude({})"),
    "maximum": ElementwiseFunction(maximum, "maximum({}, {})"),
    "minimum": ElementwiseFunction(lambda x, y: -maximum(-x, -y), "minimum({}, {})"),
    "where": ElementwiseFunction(np.where, "{} ? {} : {}"),
    "lt": ElementwiseFunction(np.less, "{} < {}", gives="bool"),
    "le": ElementwiseFunction(np.less_equal, "{} <= {}", gives="bool"),
    "eq": ElementwiseFunction(np.equal, "{} == {}", gives="bool"),
    "ne": ElementwiseFunction(np.not_equal, "{} != {}", gives="bool"),
    "and": ElementwiseFunction(np.logical_and, "{} && {}", ("bool",)),
    "or": ElementwiseFunction(np.logical_or, "{} || {}", ("bool",)),
    "not": ElementwiseFunction(np.logical_not, "!{}", ("bool",)),
}
