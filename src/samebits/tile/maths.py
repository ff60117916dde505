"""The elementwise operations: what each takes, its value on the CPU, and its source on a GPU.

Each float32 result is the exact one rounded once to nearest even, with subnormals, except for `exp2`. No operation can
tell one NaN from another, and a store writes them all alike. Apple's GPUs flush subnormals, which is not modelled.
"""

import functools
import importlib.resources
import lzma
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from samebits.formats.arrays import Array
from samebits.formats.format import FP32
from samebits.tile.program import Element

EXP2_RECORDED_ON = "hopper"
_EXP2 = (0.000153264715, 0.00133908074, 0.00961850584, 0.0555035993, 0.240226477, 0.693147182, 1.0)


def fma(x: Array, y: Array, z: Array) -> Array:
    """The product is exact in float64. The sum is rounded to odd there, which float32 cannot tell from exact."""
    product, addend = x.astype(np.float64) * y, z.astype(np.float64)
    total = product + addend
    taken = total - product
    lost = (product - (total - taken)) + (addend - taken)
    inexact = np.abs(lost) > 0
    odd = (total.view(np.int64) - (inexact & (np.signbit(lost) != np.signbit(total)))) | inexact
    return np.asarray(odd.view(np.float64).astype(np.float32))


def maximum(x: Array, y: Array) -> Array:
    """IEEE 754's: NaN if either is, and +0 above -0."""
    return np.where(x == y, np.where(np.signbit(x), y, x), np.maximum(x, y))


@functools.cache
def exp2_table() -> Array:
    """The words that `ex2.approx.ftz.f32` gave on an H100 for the 2^23 points of [0, 1). The file has their steps."""
    packed = (importlib.resources.files("samebits.tile") / "data" / f"exp2-{EXP2_RECORDED_ON}.xz").read_bytes()
    return np.cumsum(np.frombuffer(lzma.decompress(packed), np.int8), dtype=np.int32) + np.int32(0x3F800000)


def exp2(x: Array) -> Array:
    """|x| is cut to 23 fraction bits. A negative x with a fraction is then complemented, not negated."""
    fixed = (np.fmin(np.abs(x), np.float32(200)) * np.float32(1 << 23)).astype(np.int32)
    fixed = np.where(x < 0, -fixed - (fixed & 0x7FFFFF != 0), fixed)
    whole = fixed >> 23
    value = (exp2_table()[fixed & 0x7FFFFF] + (whole.clip(-126, 127) << 23)).view(np.float32)
    return np.select([x != x, whole > 127, whole < -126], [x, np.float32(np.inf), np.float32(0)], value)


def polynomial_exp2(x: Array) -> Array:
    """For GPUs whose own exp2 was never recorded. It is 2^rint(x) times a minimax polynomial, within 0.8 ulps."""
    near = np.where((x >= -126) & (x < 128), x, np.float32(0))
    whole, power = np.rint(near), np.full_like(near, _EXP2[0])
    for coefficient in _EXP2[1:]:
        power = fma(power, near - whole, np.full(1, coefficient, np.float32))
    value = (power.view(np.int32) + (whole.astype(np.int32) << 23)).view(np.float32)
    return np.where(near == x, value, np.where(x < 0, np.float32(0), x + np.float32(np.inf)))


class Dialect(NamedTuple):
    """What differs between targets beside the matrix unit: exp2, and the neighbouring columns that one lane sums."""

    exp2: Callable[[Array], Array] = exp2
    run: int = 2


DIALECTS = {
    "wgmma": Dialect(),
    "mma": Dialect(),
    "mfma": Dialect(polynomial_exp2, 4),
    "simdgroup_matrix": Dialect(polynomial_exp2),
}
"""By the instruction that a target issues, in the order in which they are preferred."""


class Operation(NamedTuple):
    compute: Callable[..., Any]
    source: str
    takes: tuple[Element, ...] = (FP32,)
    gives: Element | None = None


_NUMBERS: tuple[Element, ...] = (FP32, "int32")
OPERATIONS = {
    "add": Operation(np.add, "{} + {}", _NUMBERS),
    "sub": Operation(np.subtract, "{} - {}", _NUMBERS),
    "mul": Operation(np.multiply, "{} * {}", _NUMBERS),
    "div": Operation(np.divide, "{} / {}"),
    "fma": Operation(fma, "fused({}, {}, {})"),
    "sqrt": Operation(np.sqrt, "root({})"),
    "exp2": Operation(exp2, "power_of_two({})"),
    "neg": Operation(np.negative, "-{}", _NUMBERS),
    "abs": Operation(np.abs, "magnitude({})", _NUMBERS),
    "maximum": Operation(maximum, "maximum({}, {})", _NUMBERS),
    "minimum": Operation(lambda x, y: -maximum(-x, -y), "minimum({}, {})", _NUMBERS),
    "where": Operation(np.where, "{} ? {} : {}", _NUMBERS),
    "lt": Operation(np.less, "{} < {}", _NUMBERS, "bool"),
    "le": Operation(np.less_equal, "{} <= {}", _NUMBERS, "bool"),
    "eq": Operation(np.equal, "{} == {}", _NUMBERS, "bool"),
    "ne": Operation(np.not_equal, "{} != {}", _NUMBERS, "bool"),
    "and": Operation(np.logical_and, "{} && {}", ("bool",)),
    "or": Operation(np.logical_or, "{} || {}", ("bool",)),
    "not": Operation(np.logical_not, "!{}", ("bool",)),
}
