"""Dropout, a residual and a layer norm in one pass over memory, as in FlashAttention's and HipKittens' kernels."""

from samebits import tile
from samebits.kernels.dropout import kept_shares
from samebits.kernels.invariant.rows import Rows, normalise
from samebits.tile import Global, Span, Tile


@tile.kernel
def dropout_add_layer_norm(
    x: Global,
    residual: Global,
    seed: Global | None,
    weight: Global | None,
    bias: Global | None,
    sums: Global,
    out: Global | None,
    p: float,
    eps: float,
    blocks: int,
) -> None:
    """Store residual + dropout(x) in `sums`, and in `out` the layer norm of those rounded sums."""

    def added(values: Tile, rows: Span, columns: Span) -> Tile:
        if seed is not None:
            values = values * kept_shares(seed[0], rows, columns, p)
        return (values + tile.load(residual[rows, columns])).to(sums.dtype)

    rows = Rows(x, blocks, added)
    rows.store(sums, lambda values, _: values)
    if out is not None:
        normalise(rows, out, weight, bias, eps, is_centred=True)
