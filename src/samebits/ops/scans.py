"""Cumulative sums and products. Unlike reductions, they round to the result's format at every step."""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from samebits.formats.arrays import Array
from samebits.formats.format import as_format, format_of
from samebits.formats.tensors import TensorLayout
from samebits.ops.base.call import OpCall, SameEverywhere, Unsupported
from samebits.ops.base.numbers import cast, float_format, truncated
from samebits.ops.base.operator import FixedOperator, Recipe, Target
from samebits.ops.base.pieces import Arrays
from samebits.reductions.tree import WARP
from samebits.scalar.formulas import Real, evaluate, where
from samebits.scalar.functions import exp, fmax, fmin, log1p

Step: TypeAlias = Callable[[Real, Real], Real]

_CUB_THREADS, _CUB_BYTES = 128, 60  # a tile's threads, and the bytes that each takes
_TIMING = "a scan of a whole tensor joins its tiles in an order that depends on timing"


def _log_add_exp(x: Real, y: Real) -> Real:
    least, most = fmin(x, y), fmax(x, y)
    value = where(least.equals(most) & abs(least).equals(math.inf), x, log1p(exp(least - most)) + most)
    return where(x.is_nan | y.is_nan, x + y, value)


_STEPS: dict[str, tuple[Step, float]] = {
    "cumsum": (operator.add, 0),
    "cumprod": (operator.mul, 1),
    "_logcumsumexp": (_log_add_exp, -math.inf),
    "logcumsumexp": (_log_add_exp, -math.inf),
}
"""Each operator's step, and the value that it starts from."""
_ON_INTEGERS: dict[str, Callable[..., Array]] = {"cumsum": np.cumsum, "cumprod": np.cumprod}


class Scan(FixedOperator):
    names = tuple(_STEPS)
    axis: int

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        x = call.tensor("self")
        self.dtype = call.dtype("dtype") or call.outs.get("out", x).dtype
        if "complex" in x.dtype:
            raise Unsupported("it is complex")
        truncates = format_of(x.dtype) and "int" in self.dtype and self.name in _ON_INTEGERS
        self.format = None if truncates else float_format(self.dtype)
        self.axis = call.axis("dim", len(x.shape))
        if 0 in x.shape or not (x.shape or truncates):
            raise SameEverywhere("it is empty, or has no axes")
        self.results = {"out": TensorLayout.dense(self.dtype, x.shape)}
        if x.shape and math.prod(x.shape) == x.shape[self.axis] > 3 * _CUB_THREADS * (
            _CUB_BYTES // 4
        ):  # past three tiles
            self.repeats = False

    def form(self, target: Target) -> str:
        shape = self.call.tensor("self").shape
        is_whole, is_last = math.prod(shape) in shape[self.axis : self.axis + 1], self.axis == len(shape) - 1
        return f"{super().form(target)}, whole: {is_whole}, along rows: {is_last}"

    def compute(self, inputs: Arrays, recipe: Recipe, target: Target) -> Arrays:
        if not self.format:  # only the cast to integers depends on the device
            whole = truncated(np.atleast_1d(inputs["self"]), self.dtype)
            return {"out": _ON_INTEGERS[self.name](whole, self.axis, whole.dtype).reshape(inputs["self"].shape)}
        out = cast(inputs["self"], self.format).copy()
        step, start = _STEPS[self.name]
        if out.size == out.shape[self.axis]:
            out = _whole(out.reshape(-1), step, start, target).reshape(out.shape)
        elif self.axis == out.ndim - 1:
            _along_rows(out.reshape(-1, out.shape[-1]), step, start)
        else:
            lines = np.moveaxis(out, self.axis, 0)
            for place, line in enumerate(lines):
                evaluate(step, lines[place - 1] if place else start, line, into=line)
        return {"out": out}


def _whole(x: Array, step: Step, start: float, target: Target) -> Array:
    """Scan a vector as CUB does: each thread takes a run of values, and a block of threads takes a tile."""
    each = _CUB_BYTES // x.itemsize
    tiles = math.ceil(len(x) / (_CUB_THREADS * each))
    runs = np.pad(x, (0, tiles * _CUB_THREADS * each - len(x))).reshape(tiles, -1, WARP, each)

    def joined(first: Array, second: Array) -> Array:
        return evaluate(step, first, second, into=as_format(x.dtype))

    # What comes before each thread: within its warp, then within its tile, and then in earlier tiles.
    within = functools.reduce(joined, np.moveaxis(runs, -1, 0))
    for distance in (1, 2, 4, 8, 16):
        within[..., distance:] = joined(within[..., :-distance], within[..., distance:])
    warps = list(itertools.accumulate(within[..., -1:].swapaxes(0, 1), joined))
    before = np.concatenate([np.full_like(within[..., :1], start), within[..., :-1]], -1)
    for warp, earlier in enumerate(warps[:-1], 1):
        before[:, warp] = joined(earlier, before[:, warp])
        before[:, warp, :1] = earlier
    totals = warps[-1].ravel()
    for tile in range(1, tiles):
        earlier = _looked_back(totals[:tile], joined)
        before[tile] = joined(earlier, before[tile])
        before[tile, 0, :1] = earlier
    if tiles > 3:
        target.doubts[_TIMING] += len(x) - 3 * _CUB_THREADS * each

    for place in range(each):
        before = joined(before, runs[..., place])
        if not place:
            before[0, 0, 0] = x[0]  # nothing comes before it, so even a -0 stays as it is
        runs[..., place] = before
    return runs.ravel()[: len(x)]


def _looked_back(totals: Array, joined: Callable[[Array, Array], Array]) -> Array:
    """Join earlier tiles' totals as a warp does that finds none of them finished: 32 at a time, neighbours first."""
    windows = []
    for first in range(0, len(totals), WARP):
        window = totals[::-1][first : first + WARP].copy()
        for distance in (1, 2, 4, 8, 16):
            window[:-distance] = joined(window[distance:], window[:-distance])
        windows.append(window[:1])
    return functools.reduce(lambda later, earlier: joined(earlier, later), windows)


def _along_rows(rows: Array, step: Step, start: float) -> None:
    """Scan in place, a chunk at a time. In ever larger groups, the first half's last value joins the second half."""
    count, length = rows.shape
    balance = 9 + (length - 1).bit_length() - (count - 1).bit_length()
    chunk = 2 << (min(max(balance // 2, 4), 9) if balance >= 0 else 9)
    chunk = min(chunk, 1 << (length - 1).bit_length())
    buffer = np.zeros((count, chunk), rows.dtype)
    for first in range(0, length, chunk):
        own = rows[:, first : first + chunk]
        buffer[:, : own.shape[1]] = own
        evaluate(step, buffer[:, 0], rows[:, first - 1] if first else start, into=buffer[:, 0])
        for half in (1 << power for power in range(chunk.bit_length() - 1)):
            groups = buffer.reshape(count, -1, 2, half)
            evaluate(step, groups[:, :, 1], groups[:, :, 0, -1:], into=groups[:, :, 1])
        own[:] = buffer[:, : own.shape[1]]
