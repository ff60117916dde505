"""Black boxes that share no code with samebits."""

import math
from fractions import Fraction

import numpy as np


def aligned(block, bits, rounding=np.trunc, floor=-1000, kept=23, carries=None):
    """Exact products and c on one grid, with NumPy. Float64 holds the sums if `bits` is 40 or less."""

    def exponent(x, least):
        return np.where(x == 0, -10000, np.maximum(np.frexp(x)[1] - 1, least))

    def box(a, b, c):
        least = -14 if a.dtype == np.float16 else -126
        pad = -a.shape[1] % block
        a, b = np.pad(a.astype(float), ((0, 0), (0, pad))), np.pad(b.astype(float), ((0, pad), (0, 0)))
        for k in range(0, a.shape[1], block):
            x, y, c = a[:, k : k + block, None], b[None, k : k + block], c.astype(float)
            top = np.maximum((exponent(x, least) + exponent(y, least)).max(1), exponent(c, -126))
            step = np.ldexp(1.0, np.maximum(top, max(floor, -900)) - bits)
            total = (np.trunc(x * y / step[:, None]).sum(1) + np.trunc(c / step)) * step
            total = (
                np.where(np.isfinite(total), np.fmod(total, step * 2.0 ** (bits + carries)), total)
                if carries
                else total
            )
            last = np.ldexp(1.0, np.maximum(exponent(total, -126), -126) - kept)
            c = (rounding(total / last) * last).astype(np.float32) + np.float32(0)
        return np.where(np.isnan(c), np.float32(np.nan), c)

    return box


def exact_blocks(block):
    """Each block is summed in fractions and rounded to nearest, one output at a time."""

    def rounded(terms):
        if not all(map(math.isfinite, terms)):
            return sum(terms)
        total = sum(map(Fraction, filter(None, terms)))
        step = Fraction(2) ** (max(math.frexp(total)[1] - 1, -126) - 23)
        return float(np.float32(round(total / step) * step))

    def box(a, b, c):
        d = np.empty(c.shape, np.float32)
        for i, j in np.ndindex(d.shape):
            products, total = (a[i].astype(float) * b[:, j].astype(float)).tolist(), float(c[i, j])
            for k in range(0, len(products), block):
                total = rounded([total, *products[k : k + block]])
            d[i, j] = math.nan if math.isnan(total) else total + 0.0
        return d

    return box


def float32_loop(a, b):
    d = np.zeros((len(a), b.shape[1]), np.float32)
    for k in range(len(b)):
        d += a[:, k, None].astype(np.float32) * b[k].astype(np.float32)
    return d


def four_running_sums(a, b):
    """As a CPU's vector loop has. No unit computes that."""
    sums = [float32_loop(a[:, lane::4], b[lane::4]) for lane in range(4)]
    return (sums[0] + sums[1]) + (sums[2] + sums[3])
