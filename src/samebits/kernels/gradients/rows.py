"""The gradients of the norms, and the sums over rows that give the gradients of weights, biases and embeddings."""

from samebits import tile
from samebits.kernels.dropout import kept_shares
from samebits.kernels.invariant.rows import Rows, statistics
from samebits.tile import Global, Span, Tile

CHUNK = 512
"""The rows that one part of a column's sum has."""
_STEP = 64


@tile.kernel
def norm_gradient(
    x: Global,
    weight: Global | None,
    d_out: Global,
    d_direct: Global | None,
    seed: Global | None,
    d_x: Global,
    d_dropped: Global | None,
    means: Global | None,
    factors: Global,
    eps: float,
    p: float,
) -> None:
    """Give the gradient of a norm's input, and store each row's statistics. With no `means`, it is an RMS norm.

    Args:
        d_direct: A gradient that reaches x by another way, as it does along a residual stream.
        d_dropped: Gets the gradient from before the dropout that `seed` and `p` describe.
    """
    rows = Rows(x)
    mean, factor = statistics(rows, eps, means is not None)

    def normed(values: Tile) -> Tile:
        return (values if mean is None else values - mean) * factor

    def d_normed(span: Span) -> Tile:
        upstream = tile.load(d_out[rows.span, span])
        return upstream if weight is None else upstream * tile.load(weight[span])

    along, level = tile.zeros(rows.span), tile.zeros(rows.span)
    for step in rows.steps():
        values, span = rows.block(step)
        own = d_normed(span)
        along, level = along + rows.inside(own * normed(values), span, 0).sum(), level + own.sum()
    along, level = along / rows.width, level / rows.width

    for step in rows.steps():
        values, span = rows.block(step)
        found = tile.fma(normed(values), -along, d_normed(span) if mean is None else d_normed(span) - level) * factor
        if d_direct is not None:
            found = found + tile.load(d_direct[rows.span, span])
        tile.store(d_x[rows.span, span], found.to(d_x.dtype))
        if d_dropped is not None:
            found = found if seed is None else found * kept_shares(seed[0], rows.span, span, p)
            tile.store(d_dropped[rows.span, span], found.to(d_dropped.dtype))
    tile.store(factors[rows.span], factor)
    if means is not None and mean is not None:
        tile.store(means[rows.span], mean)


@tile.kernel
def column_parts(terms: Global, x: Global | None, means: Global | None, factors: Global | None, parts: Global) -> None:
    """Sum each column of a matrix over each chunk of its rows. With x, each term is first multiplied by x's norm.

    The matrices come transposed. A chunk's rows are dealt in turn to 64 sums, which are then added as `Tile.sum` does.
    """
    chunk, rows = tile.grid(parts.shape[0], rows=parts.shape[1])
    total = tile.zeros(rows, tile.block(0, _STEP))
    for step in tile.range(CHUNK // _STEP):
        span = tile.block(chunk * (CHUNK // _STEP) + step, _STEP)
        own = tile.load(terms[rows, span])
        if x is None or factors is None:
            total = total + own
        else:
            values = tile.load(x[rows, span])
            deviations = values if means is None else values - tile.load(means[span])
            total = tile.fma(own, deviations * tile.load(factors[span]), total)
    tile.store(parts[chunk, rows], total.sum())


@tile.kernel
def segment_sums(x: Global, order: Global | None, bounds: Global, out: Global) -> None:
    """Add up the matrices of x from `bounds[i]` up to `bounds[i + 1]` into `out[i]`, taking them in `order`."""
    segment, rows, columns = tile.grid(out.shape[0], rows=out.shape[1], columns=out.shape[2])
    first, end = (tile.read(bounds[segment + which], 0, x.shape[0]) for which in (0, 1))
    total = tile.zeros(rows, columns)
    for step in tile.range(end - first):
        place = first + step if order is None else tile.read(order[first + step], 0, x.shape[0])
        total = total + tile.load(x[place, rows, columns])
    tile.store(out[segment, rows, columns], total.to(out.dtype))
