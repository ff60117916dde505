"""Sums, norms and softmax along the rows of a matrix.

A row is taken in blocks of 1,024 from its start, whatever its length, and the blocks' sums are added in order. So
neither the other rows nor zero terms at its end can change a bit.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

from samebits import tile
from samebits.tile import Global, Span, Tile

BLOCK = 1024
_HELD_BYTES = 8192
_MOST_UNROLLED = 8
_LOG2_E = math.log2(math.e)


def held_blocks(width: int, itemsize: int) -> int:
    """Return the `blocks` for an RMS norm: how many a row has if a warp's registers can hold it, and otherwise 0."""
    return -(-width // BLOCK) if width * itemsize <= _HELD_BYTES else 0


def unrolled_blocks(width: int) -> int:
    """Return the `blocks` for a sum, which holds no block but is quicker if it can ask for several at once."""
    return -(-width // BLOCK) if width <= _MOST_UNROLLED * BLOCK else 0


class _Rows:
    """A tile's rows of x. If they are known to have a few `blocks`, they are read once, and else in every pass."""

    def __init__(self, x: Global, blocks: int = 0) -> None:
        (self.span,) = tile.grid(rows=x.shape[0])
        self._x, self._blocks, self._held = x, blocks, dict[int, Tile]()

    def _steps(self) -> Iterable[Any]:
        return range(self._blocks) if self._blocks else tile.range(tile.cdiv(self._x.shape[1], BLOCK))

    def _block(self, step: Any) -> tuple[Tile, Span]:
        span = tile.block(step, BLOCK)
        if not self._blocks:
            return tile.load(self._x[self.span, span]), span
        if step not in self._held:
            self._held[step] = tile.load(self._x[self.span, span])
        return self._held[step], span

    def inside(self, values: Tile, span: Span, beyond: float) -> Tile:
        """Replace the values that lie past the row's end."""
        return tile.where(tile.arange(span) < self._x.shape[1], values, beyond)

    def total(self, term: Callable[[Tile, Span], Tile]) -> Tile:
        total = tile.zeros(self.span)
        for step in self._steps():
            total = total + term(*self._block(step)).sum()
        return total

    def largest(self) -> Tile:
        top = tile.full(self.span, value=-math.inf)
        for step in self._steps():
            top = tile.maximum(top, self.inside(*self._block(step), -math.inf).amax())
        return top

    def store(self, out: Global, function: Callable[[Tile, Span], Tile]) -> None:
        for step in self._steps():
            tile.store(out[self.span, tile.block(step, BLOCK)], function(*self._block(step)).to(out.dtype))


@tile.kernel
def row_sums(x: Global, out: Global, is_mean: bool, blocks: int = 0) -> None:
    rows = _Rows(x, blocks)
    total = rows.total(lambda values, _: values)
    tile.store(out[rows.span], (total / x.shape[1] if is_mean else total).to(out.dtype))


@tile.kernel
def layer_sums(x: Global, out: Global, is_mean: bool) -> None:
    """Add the matrices of x, first to last."""
    rows, columns = tile.grid(rows=x.shape[1], columns=x.shape[2])
    total = tile.zeros(rows, columns)
    for layer in tile.range(x.shape[0]):
        total = total + tile.load(x[layer, rows, columns])
    tile.store(out[rows, columns], (total / x.shape[0] if is_mean else total).to(out.dtype))


@tile.kernel
def norm(
    x: Global, out: Global, weight: Global | None, bias: Global | None, eps: float, is_centred: bool, blocks: int = 0
) -> None:
    """Layer norm if it `is_centred`, and otherwise RMS norm. The result is rounded once."""
    rows = _Rows(x, blocks)
    mean = rows.total(lambda values, _: values) / x.shape[1] if is_centred else None

    def square(values: Tile, span: Span) -> Tile:
        deviations = values if mean is None else rows.inside(values - mean, span, 0)
        return deviations * deviations

    factor = 1 / tile.sqrt(rows.total(square) / x.shape[1] + eps)

    def normed(values: Tile, span: Span) -> Tile:
        values = (values if mean is None else values - mean) * factor
        if weight is not None:
            values = values * tile.load(weight[span])
        return values if bias is None else values + tile.load(bias[span])

    rows.store(out, normed)


@tile.kernel
def softmax(x: Global, out: Global, is_log: bool) -> None:
    rows = _Rows(x)
    top = rows.largest()

    def power(values: Tile) -> Tile:
        return tile.exp2((values - top) * _LOG2_E)

    total = rows.total(lambda values, span: rows.inside(power(values), span, 0))
    if is_log:
        logarithm = _log(total)
        rows.store(out, lambda values, _: (values - top) - logarithm)
    else:
        factor = 1 / total
        rows.store(out, lambda values, _: power(values) * factor)


def _log(x: Tile) -> Tile:
    """Return the natural logarithm of a number from 1 to 2^31, within 3 ulps.

    The number is halved until it is near 1, where the series for 2 atanh((x - 1) / (x + 1)) needs five terms.
    """
    halvings: Tile | float = 0.0
    for count in (16, 8, 4, 2, 1):
        is_large = x > 2.0**count / math.sqrt(2)
        x, halvings = tile.where(is_large, x * 2.0**-count, x), tile.where(is_large, halvings + count, halvings)
    ratio = (x - 1) / (x + 1)
    square = ratio * ratio
    series = tile.fma(square, 2 / 9, 2 / 7)
    for coefficient in (2 / 5, 2 / 3):
        series = tile.fma(series, square, coefficient)
    return tile.fma(halvings, math.log(2), tile.fma(series * square, ratio, 2 * ratio))
