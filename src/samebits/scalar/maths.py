"""Fused multiply-add, maximum, exp2 and random numbers in float32, as the interpreter of tile programs needs them."""

import numpy as np

from samebits.formats.arrays import Array
from samebits.scalar import approximate, formulas

_EXP2 = (0.000153264715, 0.00133908074, 0.00961850584, 0.0555035993, 0.240226477, 0.693147182, 1.0)
"""The coefficients of a minimax polynomial for 2^x on [-0.5, 0.5], from the highest power down."""


def fma(x: Array, y: Array, z: Array) -> Array:
    """Return x * y + z, rounded once to nearest even."""
    return formulas.evaluate(formulas.fma, *map(np.asarray, (x, y, z)))


def maximum(x: Array, y: Array) -> Array:
    """Return IEEE 754's maximum: NaN if either operand is NaN, and +0 counts as larger than -0."""
    return np.where(x == y, np.where(np.signbit(x), y, x), np.maximum(x, y))


def exp2(x: Array) -> Array:
    """Return 2^x as NVIDIA's `ex2.approx.ftz.f32` does."""
    return formulas.evaluate(approximate.exp2, np.asarray(x))


def polynomial_exp2(x: Array) -> Array:
    """Return 2^x within 0.8 ulps, as 2^rint(x) times a polynomial.

    Tile kernels compute this on GPUs whose own exp2 instruction was never recorded.
    """
    near = np.where((x >= -126) & (x < 128), x, np.float32(0))
    whole, power = np.rint(near), np.full_like(near, _EXP2[0])
    for coefficient in _EXP2[1:]:
        power = fma(power, near - whole, np.full(1, coefficient, np.float32))
    value = (power.view(np.int32) + (whole.astype(np.int32) << 23)).view(np.float32)
    return np.where(near == x, value, np.where(x < 0, np.float32(0), x + np.float32(np.inf)))


def uniform(seed: Array, row: Array, column: Array) -> Array:
    """Return a number from [0, 1) for each three int32: the top 24 bits of a word of Philox4x32-10 (Salmon and others).

    The key is (seed, 0) and the counter (column // 4, 0, row, 0). The word is number column % 4 of the four.
    """
    key, row, column = (x.astype(np.uint32).astype(np.uint64) for x in np.broadcast_arrays(seed, row, column))
    words: list[Array] = [column // 4, np.zeros_like(row), row, np.zeros_like(row)]
    for count in range(10):
        a, b, c, d = words
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, c = (second >> 32) ^ b ^ (key + count * 0x9E3779B9), (first >> 32) ^ d ^ (count * 0xBB67AE85)
        words = [x & 0xFFFFFFFF for x in (a, second, c, first)]
    chosen: Array = np.choose((column % 4).astype(np.intp), words)
    return (chosen >> 8).astype(np.float32) * np.float32(2.0**-24)
