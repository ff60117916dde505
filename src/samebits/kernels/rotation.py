"""Rotary position embedding (Su and others), in which feature i pairs with feature i + D / 2, as in Llama."""

from samebits import tile
from samebits.tile import Global


@tile.kernel
def rotary(x: Global, cos: Global, sin: Global, out: Global, is_backward: bool) -> None:
    """Turn each pair by its angle, or for the gradient turn it back.

    Args:
        x: A view whose axes are the batch, the heads, the two halves, the tokens and a half's features, like `out`.
        cos: Its axes are the batch, which may have length 1, the tokens and a half's features, as are those of `sin`.
    """
    batch, head, rows, columns = tile.grid(*x.shape[:2], rows=x.shape[3], columns=x.shape[4])
    first, second = (tile.load(x[batch, head, half, rows, columns]) for half in (0, 1))
    cosine, sine = (tile.load(each[tile.minimum(batch, cos.shape[0] - 1), rows, columns]) for each in (cos, sin))
    forth, back = (-sine, sine) if is_backward else (sine, -sine)
    tile.store(out[batch, head, 0, rows, columns], tile.fma(first, cosine, second * back).to(out.dtype))
    tile.store(out[batch, head, 1, rows, columns], tile.fma(second, cosine, first * forth).to(out.dtype))
