"""Attention's forward pass, by the online softmax of FlashAttention (Dao and others).

Keys are taken in blocks of 128, starting from the last block, so only the first one taken needs a mask. Each step
starts two products: its own scores, and the previous step's weights times values. It computes its softmax while the
second runs (FlashAttention-3, Shah and others).
"""

import math

from samebits import tile
from samebits.kernels.logarithm import LOG2_E, log_sum
from samebits.tile import Global, Index, Tile

KEYS = 128


@tile.kernel
def attention(
    q: Global, k: Global, v: Global, out: Global, size: int, causal: bool, log_sums: Global | None = None
) -> None:
    """`log_sums` gets what the backward pass needs: log2 of each query's denominator."""
    batch, head, rows = tile.grid(q.shape[0], q.shape[1], rows=q.shape[2])
    shared_head, features = head // (q.shape[1] // k.shape[1]), tile.block(0, size)
    scale = LOG2_E / math.sqrt(size)
    last = (k.shape[2] - 1) // KEYS
    if causal:
        last = tile.minimum(last, rows // KEYS)
    queries = tile.stage(q[batch, head, rows, features])

    def scores_of(block: Index) -> Tile:
        return tile.mma(queries, tile.stage(k[batch, shared_head, tile.block(block, KEYS), features]).T)

    def add_values(block: Index | int, weights: Tile, result: Tile) -> Tile:
        return tile.mma(weights, tile.stage(v[batch, shared_head, tile.block(block, KEYS), features]), result)

    keys = tile.arange(tile.block(last, KEYS))
    seen = keys <= (tile.minimum(tile.arange(rows), k.shape[2] - 1) if causal else k.shape[2] - 1)
    scores = tile.where(seen, scores_of(last), -math.inf)
    top = tile.maximum(scores.amax() * scale, -3e38)  # finite, or a block of -inf would give NaN
    powers = tile.exp2(tile.fma(scores, scale, -top))
    total, weights, result = powers.sum(), powers.to(v.dtype), tile.zeros(rows, features)
    for step in tile.range(last):
        scores = scores_of(last - step - 1)
        result = add_values(last - step, weights, result)
        higher = tile.maximum(top, scores.amax() * scale)
        shrink, top = tile.exp2(top - higher), higher
        powers = tile.exp2(tile.fma(scores, scale, -top))
        total = tile.fma(total, shrink, powers.sum())
        result, weights = result * shrink, powers.to(v.dtype)
    result = add_values(0, weights, result) * (1 / total)
    tile.store(out[batch, head, rows, features], result.to(out.dtype))
    if log_sums is not None:
        tile.store(log_sums[batch, head, rows], log_sum(top, total))
