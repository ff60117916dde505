"""Sums, norms and softmax along the rows of a matrix.

A row is taken in blocks of 1,024 from its start, whatever its length, and the blocks' sums are added in order. So
neither the other rows nor zero terms at its end can change a bit.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

from samebits import tile
from samebits.kernels.logarithm import LOG2_E, log
from samebits.tile import Global, Span, Tile

BLOCK = 1024
_HELD_BYTES = 8192
_MOST_UNROLLED = 8


def held_blocks(width: int, itemsize: int) -> int:
    """Return the `blocks` for an RMS norm: how many a row has if a warp's registers can hold it, and otherwise 0."""
    return -(-width // BLOCK) if width * itemsize <= _HELD_BYTES else 0


def unrolled_blocks(width: int) -> int:
    """Return the `blocks` for a sum, which holds no block but is quicker if it can ask for several at once."""
    return -(-width // BLOCK) if width <= _MOST_UNROLLED * BLOCK else 0


class Rows:
    """A tile's rows of x. If they are known to have a few `blocks`, they are read once, and else in every pass.

    Args:
        changed: Gives the values to work on, from those of x, the rows and the columns.
    """

    def __init__(self, x: Global, blocks: int = 0, changed: Callable[[Tile, Span, Span], Tile] | None = None) -> None:
        (self.span,) = tile.grid(rows=x.shape[0])
        self.width, self._x, self._blocks, self._changed, self._held = x.shape[1], x, blocks, changed, dict[int, Tile]()
        self._whole = [tile.block(step, BLOCK) for step in range(blocks - 1)]  # these end before the row does

    def steps(self) -> Iterable[Any]:
        return range(self._blocks) if self._blocks else tile.range(tile.cdiv(self.width, BLOCK))

    def block(self, step: Any) -> tuple[Tile, Span]:
        span = self._whole[step] if self._blocks and step < len(self._whole) else tile.block(step, BLOCK)
        if self._blocks and step in self._held:
            return self._held[step], span
        values = tile.load(self._x[self.span, span])
        values = self._changed(values, self.span, span) if self._changed else values
        if self._blocks:
            self._held[step] = values
        return values, span

    def inside(self, values: Tile, span: Span, beyond: float) -> Tile:
        """Replace the values that lie past the row's end."""
        if span in self._whole:
            return values
        return tile.where(tile.arange(span) < self.width, values, beyond)

    def total(self, term: Callable[[Tile, Span], Tile]) -> Tile:
        total = tile.zeros(self.span)
        for step in self.steps():
            total = total + term(*self.block(step)).sum()
        return total

    def largest(self) -> Tile:
        top = tile.full(self.span, value=-math.inf)
        for step in self.steps():
            top = tile.maximum(top, self.inside(*self.block(step), -math.inf).amax())
        return top

    def store(self, out: Global, function: Callable[[Tile, Span], Tile]) -> None:
        for step in self.steps():
            tile.store(out[self.span, tile.block(step, BLOCK)], function(*self.block(step)).to(out.dtype))


@tile.kernel
def row_sums(x: Global, out: Global, is_mean: bool, blocks: int = 0) -> None:
    rows = Rows(x, blocks)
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
    normalise(Rows(x, blocks), out, weight, bias, eps, is_centred)


def statistics(rows: Rows, eps: float, is_centred: bool) -> tuple[Tile | None, Tile]:
    """Return each row's mean if the norm `is_centred`, and the factor that gives its deviations a mean square of 1."""
    mean = rows.total(lambda values, _: values) / rows.width if is_centred else None

    def square(values: Tile, span: Span) -> Tile:
        deviations = values if mean is None else rows.inside(values - mean, span, 0)
        return deviations * deviations

    return mean, 1 / tile.sqrt(rows.total(square) / rows.width + eps)


def normalise(
    rows: Rows, out: Global, weight: Global | None, bias: Global | None, eps: float, is_centred: bool
) -> None:
    mean, factor = statistics(rows, eps, is_centred)

    def normed(values: Tile, span: Span) -> Tile:
        values = (values if mean is None else values - mean) * factor
        if weight is not None:
            values = values * tile.load(weight[span])
        return values if bias is None else values + tile.load(bias[span])

    rows.store(out, normed)


@tile.kernel
def softmax(x: Global, out: Global, is_log: bool) -> None:
    rows = Rows(x)
    top = rows.largest()

    def power(values: Tile) -> Tile:
        return tile.exp2((values - top) * LOG2_E)

    total = rows.total(lambda values, span: rows.inside(power(values), span, 0))
    if is_log:
        logarithm = log(total)
        rows.store(out, lambda values, _: (values - top) - logarithm)
    else:
        factor = 1 / total
        rows.store(out, lambda values, _: power(values) * factor)
