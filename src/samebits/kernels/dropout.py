"""Dropout whose draws depend only on a seed and an element's place, so that a backward pass can repeat them."""

from samebits import tile
from samebits.tile import GlobalTile, Span, Tile
from samebits.tile.language.expressions import MAX_INDEX


def kept_shares(seed: GlobalTile, rows: Span, columns: Span, p: float) -> Tile:
    """Return 0 for a share p of the places, and 1 / (1 - p) for the others."""
    draws = tile.random(tile.read(seed, -MAX_INDEX, MAX_INDEX), tile.arange(rows), tile.arange(columns))
    return tile.where(draws < p, 0, 1 / (1 - p))
