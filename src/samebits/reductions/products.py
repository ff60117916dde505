"""Sums of products, in which each thread fuses a product into its running sum."""

import numpy as np

from samebits.formats.arrays import Array
from samebits.scalar.formulas import evaluate, fma


def fused_sums(x: Array, y: Array, threads: int, group: int = 1) -> Array:
    """Return each thread's float32 sum of x * y along the last axis, which becomes an axis of the threads.

    Each thread takes `group` neighbouring terms in turn. y broadcasts to x, whose values may be fp32, fp16 or bf16.
    """
    y, length, at_once = np.broadcast_to(y, x.shape), x.shape[-1], threads * group
    sums = np.zeros_like(x, np.float32, shape=(*x.shape[:-1], threads))
    for start in range(0, length, at_once):
        for first in range(start, min(start + group, length)):
            terms = (..., slice(first, start + at_once, group))
            busy = sums[..., : x[terms].shape[-1]]
            evaluate(fma, x[terms], y[terms], busy, into=busy)
    return sums
