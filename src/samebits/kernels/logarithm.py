"""The logarithm, which the tile language lacks, written in its operations."""

import math

from samebits import tile
from samebits.tile import Tile

LOG2_E = math.log2(math.e)


def log(x: Tile) -> Tile:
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


def log_sum(top: Tile, total: Tile) -> Tile:
    """Return log2 of a softmax's denominator, which is total * 2^top. With no terms it is +inf, so weights are 0."""
    return tile.where(total == 0, math.inf, tile.fma(log(total), LOG2_E, top))
