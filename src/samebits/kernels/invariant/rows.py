"""Sums, norms and softmax along the rows of a matrix.

A row is taken in blocks of 1,024 from its start, whatever its length, and the blocks' sums are added in order. So
neither the other rows nor zero terms at its end can change a bit.
"""

import math
from collections.abc import Callable

from samebits import tile
from samebits.tile import Global, Span, Tile

BLOCK = 1024
_LOG2_E = math.log2(math.e)


def _total(x: Global, rows: Span, term: Callable[[Tile, Span], Tile]) -> Tile:
    total = tile.zeros(rows)
    for step in tile.range(tile.cdiv(x.shape[1], BLOCK)):
        span = tile.block(step, BLOCK)
        total = total + term(tile.load(x[rows, span]), span).sum()
    return total


def _store_each(x: Global, out: Global, rows: Span, function: Callable[[Tile, Span], Tile]) -> None:
    for step in tile.range(tile.cdiv(x.shape[1], BLOCK)):
        span = tile.block(step, BLOCK)
        tile.store(out[rows, span], function(tile.load(x[rows, span]), span).to(out.dtype))


def _inside(x: Global, span: Span, values: Tile, beyond: float) -> Tile:
    """Replace the values that lie past the row's end."""
    return tile.where(tile.arange(span) < x.shape[1], values, beyond)


@tile.kernel
def row_sums(x: Global, out: Global, is_mean: bool) -> None:
    (rows,) = tile.grid(rows=x.shape[0])
    total = _total(x, rows, lambda values, _: values)
    tile.store(out[rows], (total / x.shape[1] if is_mean else total).to(out.dtype))


@tile.kernel
def layer_sums(x: Global, out: Global, is_mean: bool) -> None:
    """Add the matrices of x, first to last."""
    rows, columns = tile.grid(rows=x.shape[1], columns=x.shape[2])
    total = tile.zeros(rows, columns)
    for layer in tile.range(x.shape[0]):
        total = total + tile.load(x[layer, rows, columns])
    tile.store(out[rows, columns], (total / x.shape[0] if is_mean else total).to(out.dtype))


@tile.kernel
def norm(x: Global, out: Global, weight: Global | None, bias: Global | None, eps: float, is_centred: bool) -> None:
    """Layer norm if it `is_centred`, and otherwise RMS norm. The result is rounded once."""
    (rows,) = tile.grid(rows=x.shape[0])
    mean = _total(x, rows, lambda values, _: values) / x.shape[1] if is_centred else None

    def square(values: Tile, span: Span) -> Tile:
        deviations = values if mean is None else _inside(x, span, values - mean, 0)
        return deviations * deviations

    factor = 1 / tile.sqrt(_total(x, rows, square) / x.shape[1] + eps)

    def normed(values: Tile, span: Span) -> Tile:
        values = (values if mean is None else values - mean) * factor
        if weight is not None:
            values = values * tile.load(weight[span])
        return values if bias is None else values + tile.load(bias[span])

    _store_each(x, out, rows, normed)


@tile.kernel
def softmax(x: Global, out: Global, is_log: bool) -> None:
    (rows,) = tile.grid(rows=x.shape[0])
    top = tile.full(rows, value=-math.inf)
    for step in tile.range(tile.cdiv(x.shape[1], BLOCK)):
        part = tile.block(step, BLOCK)
        top = tile.maximum(top, _inside(x, part, tile.load(x[rows, part]), -math.inf).amax())

    def power(values: Tile) -> Tile:
        return tile.exp2((values - top) * _LOG2_E)

    total = _total(x, rows, lambda values, span: _inside(x, span, power(values), 0))
    if is_log:
        logarithm = _log(total)
        _store_each(x, out, rows, lambda values, _: (values - top) - logarithm)
    else:
        factor = 1 / total
        _store_each(x, out, rows, lambda values, _: power(values) * factor)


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
