"""Attention's backward pass, as one kernel for the queries' gradient and one for the keys' and the values'.

FlashAttention (Dao and others) has one kernel, whose thread blocks own keys and add into the queries' gradient with
atomics. Here each kernel computes the weights again for its own rows. That takes seven products in place of five, but
each gradient is then a single chain of the matrix unit.
"""

import math
from collections.abc import Iterator
from typing import Any

from samebits import tile
from samebits.kernels.dropout import kept_shares
from samebits.kernels.invariant.attention import BAND, Form, capped, seen_keys, shared_index
from samebits.kernels.logarithm import LOG2_E
from samebits.tile import Global, Index, Span, Tile


def query_block(form: Form) -> int:
    """Return how many queries a step of `key_gradients` takes. With grouped heads, it is part of the order."""
    return 64 if max(form.size, form.value_size) <= 128 and not form.dropout else 32


def key_block(form: Form) -> int:
    """Return how many keys a step of `query_gradient` takes."""
    return query_block(form) * (1 if form.cap else 2)


@tile.kernel
def mean_gradients(out: Global, d_out: Global, means: Global) -> None:
    """For each query, average its weights' gradients by the weights. That equals the sum of `out * d_out`."""
    batch, head, rows = tile.grid(*out.shape[:2], rows=out.shape[2])
    own = batch, head, rows, tile.block(0, 512)  # a long block is read faster, even if it is mostly empty
    tile.store(means[batch, head, rows], (tile.load(out[own]) * tile.load(d_out[own])).sum())


@tile.kernel
def query_gradient(
    q: Global,
    k: Global,
    v: Global,
    bias: Global | None,
    ranges: Global | None,
    seeds: Global | None,
    d_out: Global,
    log_sums: Global,
    means: Global,
    d_q: Global,
    form: Form,
) -> None:
    """Sum each query's gradient over its keys, in ascending order.

    Args:
        q: It, k, v, the bias, the ranges and the seeds are as in `invariant.attention`.
        d_out: The gradient of attention's result.
        log_sums: For each query, log2 of its softmax's denominator, from the forward pass.
        means: From `mean_gradients`.
    """
    batch, head, rows = tile.grid(*q.shape[:2], rows=q.shape[2])
    key_head, size = head // (q.shape[1] // k.shape[1]), key_block(form)
    features, value_features = tile.block(0, form.size), tile.block(0, form.value_size)
    queries, upstream = tile.stage(q[batch, head, rows, features]), tile.stage(d_out[batch, head, rows, value_features])
    log_sum, mean = tile.load(log_sums[batch, head, rows]), tile.load(means[batch, head, rows])

    seen, total = seen_keys(ranges, batch, rows, k.shape[2], form.is_causal), tile.zeros(rows, features)
    for first, end, is_masked in _stretches(seen, size, masks_first=bias is not None, masks_last=True):
        for step in tile.range(end - first):
            span = tile.block(first + step, size)
            keys = tile.stage(k[batch, key_head, span, features])
            scores = tile.mma(queries, keys.T)
            d_weights = tile.mma(upstream, tile.stage(v[batch, key_head, span, value_features]).T)
            if seeds is not None:
                d_weights = d_weights * kept_shares(seeds[batch, head], rows, span, form.dropout)
            addend = is_seen = None
            if is_masked:
                limit = tile.minimum(tile.arange(rows) + 1, seen[3]) if form.is_causal else seen[3]
                addend, is_seen = _part_of(bias, batch, head, rows, span), tile.arange(span) < limit
            d_scores = _weights(scores, addend, is_seen, log_sum, form)[1] * (d_weights - mean)
            total = tile.mma(d_scores.to(k.dtype), keys, total)
    tile.store(d_q[batch, head, rows, features], (total * form.scale).to(d_q.dtype))


@tile.kernel
def key_gradients(
    q: Global,
    k: Global,
    v: Global,
    bias: Global | None,
    ranges: Global | None,
    seeds: Global | None,
    d_out: Global,
    log_sums: Global,
    means: Global,
    d_k: Global | None,
    d_v: Global | None,
    sharing: int,
    form: Form,
) -> None:
    """Sum each key's and value's gradient over the blocks of queries in ascending order, and in each over the heads.

    Queries past the end need no mask, since they and their gradients read as zeros.

    Args:
        bias: Transposed, so that its rows are the keys.
        ranges: Likewise four queries for each band of keys.
        sharing: How many query heads a key head serves.
    """
    batch, key_head, rows = tile.grid(*k.shape[:2], rows=k.shape[2])
    features, value_features, size = tile.block(0, form.size), tile.block(0, form.value_size), query_block(form)
    keys, values = tile.stage(k[batch, key_head, rows, features]), tile.stage(v[batch, key_head, rows, value_features])
    seen = seen_keys(ranges, batch, rows, q.shape[2], False)
    if form.is_causal:
        seen[:2] = rows // BAND * BAND, rows // BAND * BAND + BAND

    of_keys, of_values = tile.zeros(rows, features), tile.zeros(rows, value_features)
    for first, end, is_masked in _stretches(seen, size, bias is not None or form.is_causal, bias is not None):
        for step in tile.range((end - first) * sharing):
            head, span = key_head * sharing + step % sharing, tile.block(first + step // sharing, size)
            queries = tile.stage(q[batch, head, span, features])
            upstream = tile.stage(d_out[batch, head, span, value_features])
            scores, d_weights = tile.mma(keys, queries.T), tile.mma(values, upstream.T)
            addend = _part_of(bias, batch, head, rows, span) if is_masked else None
            is_seen = tile.arange(rows) <= tile.arange(span) if is_masked and form.is_causal else None
            weights, slopes = _weights(scores, addend, is_seen, tile.load(log_sums[batch, head, span]), form)
            if seeds is not None:
                shares = kept_shares(seeds[batch, head], span, rows, form.dropout)
                weights, d_weights = weights * shares, d_weights * shares
            d_scores = (slopes * (d_weights - tile.load(means[batch, head, span]))).to(q.dtype)
            of_values = tile.mma(weights.to(q.dtype), upstream, of_values)
            of_keys = tile.mma(d_scores, queries, of_keys)
    if d_k is not None:
        tile.store(d_k[batch, key_head, rows, features], (of_keys * form.scale).to(d_k.dtype))
    if d_v is not None:
        tile.store(d_v[batch, key_head, rows, value_features], of_values.to(d_v.dtype))


@tile.kernel
def bias_gradient(
    q: Global,
    k: Global,
    v: Global,
    bias: Global,
    seeds: Global | None,
    d_out: Global,
    log_sums: Global,
    means: Global,
    d_bias: Global,
    form: Form,
) -> None:
    """Give the gradient of the bias for every sequence and head. The caller sums it where the bias is shared."""
    batch, head, rows, columns = tile.grid(*q.shape[:2], rows=q.shape[2], columns=k.shape[2])
    key_head = head // (q.shape[1] // k.shape[1])

    def products(x: Global, y: Global, size: int) -> Tile:
        features = tile.block(0, size)
        return tile.mma(tile.stage(x[batch, head, rows, features]), tile.stage(y[batch, key_head, columns, features]).T)

    addend, log_sum = _part_of(bias, batch, head, rows, columns), tile.load(log_sums[batch, head, rows])
    weights, _ = _weights(products(q, k, form.size), addend, None, log_sum, form)
    d_weights = products(d_out, v, form.value_size)
    if seeds is not None:
        d_weights = d_weights * kept_shares(seeds[batch, head], rows, columns, form.dropout)
    found = weights * (d_weights - tile.load(means[batch, head, rows]))
    tile.store(d_bias[batch, head, rows, columns], found.to(d_bias.dtype))


def _stretches(seen: list[Any], size: int, masks_first: bool, masks_last: bool) -> Iterator[tuple[Any, Any, bool]]:
    """Turn the four bounds of `ranges` into up to three runs of blocks, each with whether it needs a mask."""
    first, end = seen[0] // size, tile.cdiv(seen[3], size)
    plain = tile.minimum(tile.maximum(tile.cdiv(seen[1], size), first), end) if masks_first else first
    plain_end = tile.minimum(tile.maximum(seen[2] // size, plain), end) if masks_last else end
    if masks_first:
        yield first, plain, True
    yield plain, plain_end, False
    if masks_last:
        yield plain_end, end, True


def _part_of(bias: Global | None, batch: Index, head: Index, rows: Span, span: Span) -> Tile | None:
    return (
        None if bias is None else tile.load(bias[shared_index(batch, bias, 0), shared_index(head, bias, 1), rows, span])
    )


def _weights(scores: Tile, addend: Tile | None, is_seen: Tile | None, log_sum: Tile, form: Form) -> tuple[Tile, Tile]:
    """Return the softmax's weights, and the same times the slope of the soft cap, if there is one."""
    natural = 1.0 if form.cap else form.scale
    shown = scores = capped(scores, form)
    if addend is not None:
        shown = tile.fma(addend, 1 / natural, shown)
    if is_seen is not None:
        shown = tile.where(is_seen, shown, -math.inf)
    weights = tile.exp2(-tile.fma(shown, -natural * LOG2_E, log_sum))  # which leaves `log_sum` as it was loaded
    return weights, weights * tile.fma(scores * scores, -(form.cap**-2), 1) if form.cap else weights
