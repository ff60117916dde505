"""Sums of rows that share a key, as when several tokens have the same embedding."""

import numpy as np

from samebits.formats.arrays import Array
from samebits.formats.format import FP32, Format
from samebits.scalar.formulas import evaluate, fma


def turns_of(keys: Array) -> Array:
    """Return for each key how many equal ones come before it."""
    order, turns = np.argsort(keys, kind="stable"), np.empty(len(keys), np.int64)
    turns[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return turns


def rounds_of(places: Array) -> list[Array]:
    """Return the positions of each place's first value, then of each one's second, and so on."""
    turns = turns_of(places)
    return np.split(np.argsort(turns, kind="stable"), np.bincount(turns).cumsum()[:-1])


def add_in_order(sums: Array, places: Array, rows: Array, format: Format = FP32, scales: Array | None = None) -> Array:
    """Add each row to its place along the first axis of `sums`, first to last, rounding each time. Return `sums`.

    Args:
        scales: A factor for each row, whose product is fused into the addition.
    """
    for taken in rounds_of(places):
        scale = 1.0 if scales is None else scales[taken]
        sums[places[taken]] = evaluate(fma, rows[taken], scale, sums[places[taken]], into=format)
    return sums


def sums_by_key(keys: Array, rows: Array, scales: Array | None = None) -> tuple[Array, Array]:
    """Return the distinct keys in ascending order, and the float32 sum of each one's rows, first to last."""
    distinct, places = np.unique(keys, return_inverse=True)
    return distinct, add_in_order(np.zeros((len(distinct), *rows.shape[1:]), np.float32), places, rows, FP32, scales)
