"""Attention in one order for prefill and decoding, after pi-attn (HaochengLu/pi-attn).

Keys are counted from the sequence's first token, which is its anchor, and form blocks and groups of fixed sizes. Each
group runs the online softmax from an empty state, from its last block to its first. The groups are then merged in
ascending order. A block or a group that a query cannot see changes none of its bits. So a query's result does not
depend on which other queries share its tile, or on what lies before or after its keys in the cache.
"""

import math
from typing import Any, NamedTuple

from samebits import tile
from samebits.kernels.dropout import kept_shares
from samebits.kernels.logarithm import LOG2_E, log_sum
from samebits.tile import Global, Index, Span, Tile

GROUP = 4096
BAND = 128
"""This many queries share one range of keys."""
_LOWEST = -3e38  # the maximum of no scores; it is finite, or a masked block would give NaN


def block_size(size: int, value_size: int) -> int:
    """Return the number of keys in a block. Large heads leave registers for only half as many."""
    return 128 if max(size, value_size) <= 128 else 64


class Form(NamedTuple):
    """What an attention kernel is compiled for.

    Attributes:
        size: The head size of the queries and keys, rounded up to a multiple of 16.
        value_size: That of the values.
        cap: If it is not 0, a scaled score x becomes cap * tanh(x / cap).
        is_causal: Whether query i sees only the keys up to i. This is for calls with no bias.
        dropout: The share of the weights to drop.
    """

    size: int
    value_size: int
    scale: float
    cap: float = 0.0
    is_causal: bool = False
    dropout: float = 0.0


class _State(NamedTuple):
    """The online softmax. The latest block's `weights` have yet to meet its values."""

    top: Tile
    total: Tile
    weights: Tile
    result: Tile


class _Blocks(NamedTuple):
    """The blocks of one group that a tile visits. Those from `plain` up to `plain_end` need no mask."""

    first: Any
    plain: Any
    plain_end: Any
    last: Any


@tile.kernel
def attention(
    q: Global,
    k: Global,
    v: Global,
    bias: Global | None,
    ranges: Global | None,
    anchors: Global | None,
    out: Global,
    tops: Global | None,
    totals: Global | None,
    form: Form,
    log_sums: Global | None = None,
    seeds: Global | None = None,
) -> None:
    """Attend to each group of keys. With one group, that is all; otherwise `merge` finishes the work.

    Args:
        q: Its axes are the batch, the heads, the queries and the features, as are those of k and v.
        bias: Is added to the scaled scores, and is -inf for a hidden key. Its first two axes may have length 1.
        ranges: With a bias, four keys for each sequence and band of queries: the first that any query sees, the first
            and the end of those whose bias is 0 for all, and the end of those that any sees.
        anchors: For each sequence, the index of its first token's key, which is negative if a cache has dropped it.
        out: Its axes are the batch, the heads, the groups, the queries and the features.
        tops: With several groups, each one's largest exponent.
        totals: With several groups, each one's sum of powers.
        log_sums: With one group, gets what the backward pass needs: log2 of each query's denominator.
        seeds: With dropout, one for each sequence and head.
    """
    # A causal tile's work differs from group to group, so the groups come first, and every thread block meets each.
    group, batch, head, rows = tile.grid(out.shape[2], *out.shape[:2], rows=q.shape[2])
    key_head, count, size = head // (q.shape[1] // k.shape[1]), k.shape[2], block_size(form.size, form.value_size)
    features, value_features = tile.block(0, form.size), tile.block(0, form.value_size)
    anchor = 0 if anchors is None else tile.read(anchors[shared_index(batch, anchors, 0)], -GROUP, count)
    seen = seen_keys(ranges, batch, rows, count, form.is_causal)
    blocks = _blocks_of([key - anchor for key in seen], group, size)
    limit = seen[3] * tile.minimum(tile.maximum(blocks.last - blocks.first + 1, 0), 1)  # 0 if the group has none
    natural = 1.0 if form.cap else form.scale  # what is left to multiply the scores by
    scale = natural * LOG2_E
    queries = tile.stage(q[batch, head, rows, features])

    def products(block: Index) -> Tile:
        return tile.mma(queries, tile.stage(k[batch, key_head, tile.block(block, size, anchor), features]).T)

    def finished(scores: Tile, block: Index, is_masked: bool) -> Tile:
        scores = capped(scores, form)
        if not is_masked:
            return scores
        span = tile.block(block, size, anchor)
        keys = tile.arange(span)
        is_seen = keys < (tile.minimum(tile.arange(rows) + 1, limit) if form.is_causal else limit)
        if bias is not None:
            own = tile.load(bias[shared_index(batch, bias, 0), shared_index(head, bias, 1), rows, span])
            scores = tile.fma(own, 1 / natural, scores)
        return tile.where(is_seen if anchors is None else is_seen & (keys >= 0), scores, -math.inf)

    def rounded(powers: Tile, block: Index) -> Tile:
        if seeds is not None:
            powers = powers * kept_shares(seeds[batch, head], rows, tile.block(block, size, anchor), form.dropout)
        return powers.to(v.dtype)

    def with_values(block: Index, weights: Tile, result: Tile) -> Tile:
        span = tile.block(block, size, anchor)
        return tile.mma(weights, tile.stage(v[batch, key_head, span, value_features]), result)

    def descend(state: _State, end: Index, first: Index, is_masked: bool) -> _State:
        """Take the blocks from end - 1 down to first. A softmax overlaps the last block's product with the values."""
        top, total, weights, result = state
        for step in tile.range(end - first):
            scores = products(end - step - 1)
            result = with_values(end - step, weights, result)
            scores = finished(scores, end - step - 1, is_masked)
            higher = tile.maximum(top, scores.amax() * scale)
            shrink, top = tile.exp2(top - higher), higher
            powers = tile.exp2(tile.fma(scores, scale, -top))
            total = tile.fma(total, shrink, powers.sum())
            result, weights = result * shrink, rounded(powers, end - step - 1)
        return _State(top, total, weights, result)

    scores = finished(products(blocks.last), blocks.last, True)
    top = tile.maximum(scores.amax() * scale, _LOWEST)
    powers = tile.exp2(tile.fma(scores, scale, -top))
    state = _State(top, powers.sum(), rounded(powers, blocks.last), tile.zeros(rows, value_features))
    if bias is not None or (form.is_causal and (anchors is not None or size < BAND)):
        state = descend(state, blocks.last, blocks.plain_end, True)
    state = descend(state, blocks.plain_end, blocks.plain, False)
    if bias is not None or anchors is not None:
        state = descend(state, blocks.plain, blocks.first, True)
    result = with_values(blocks.first, state.weights, state.result)

    if tops is None or totals is None:
        result = _normalised(result, state.total).to(out.dtype)
    else:
        tile.store(tops[batch, head, group, rows], state.top)
        tile.store(totals[batch, head, group, rows], state.total)
    if log_sums is not None:
        tile.store(log_sums[batch, head, group, rows], log_sum(state.top, state.total))
    tile.store(out[batch, head, group, rows, value_features], result)


@tile.kernel
def merge(results: Global, tops: Global, totals: Global, out: Global, is_causal: bool = False) -> None:
    """Scale each group's result and total to the largest exponent of all, and add them in ascending order."""
    batch, head, rows, columns = tile.grid(*out.shape[:2], rows=out.shape[2], columns=out.shape[3])
    groups, top = _largest_top(tops, batch, head, rows, is_causal)
    total, result = tile.zeros(rows), tile.zeros(rows, columns)
    for group in tile.range(groups):
        weight = tile.exp2(tile.load(tops[batch, head, group, rows]) - top)
        total = tile.fma(tile.load(totals[batch, head, group, rows]), weight, total)
        result = tile.fma(tile.load(results[batch, head, group, rows, columns]), weight, result)
    tile.store(out[batch, head, rows, columns], _normalised(result, total).to(out.dtype))


@tile.kernel
def merged_log_sums(tops: Global, totals: Global, log_sums: Global, is_causal: bool) -> None:
    """Give what `attention` does for one group. It is not part of `merge`, whose tiles share their rows."""
    batch, head, rows = tile.grid(*log_sums.shape[:2], rows=log_sums.shape[2])
    groups, top = _largest_top(tops, batch, head, rows, is_causal)
    total = tile.zeros(rows)
    for group in tile.range(groups):
        weight = tile.exp2(tile.load(tops[batch, head, group, rows]) - top)
        total = tile.fma(tile.load(totals[batch, head, group, rows]), weight, total)
    tile.store(log_sums[batch, head, rows], log_sum(top, total))


def _largest_top(tops: Global, batch: Index, head: Index, rows: Span, is_causal: bool) -> tuple[Index, Tile]:
    """Return the number of groups that these queries may see, and the largest exponent in them."""
    groups = tile.minimum(tops.shape[2], rows // GROUP + 1) if is_causal else tops.shape[2]
    top = tile.full(rows, value=_LOWEST)
    for group in tile.range(groups):
        top = tile.maximum(top, tile.load(tops[batch, head, group, rows]))
    return groups, top


def capped(scores: Tile, form: Form) -> Tile:
    """Return the scores as they are, or if the form has a cap, scaled and capped."""
    if not form.cap:
        return scores
    return form.cap - 2 * form.cap / (1 + tile.exp2(scores * (2 * LOG2_E * form.scale / form.cap)))


def _normalised(result: Tile, total: Tile) -> Tile:
    """A query that sees no key gets zeros. Adding 0 hides the sign of a zero, which a masked block can change."""
    return tile.fma(result, tile.where(total == 0, 0, 1 / total), 0)


def shared_index(index: Index, x: Global, axis: int) -> Any:
    """Return the index into an axis that may have length 1, and then serves all."""
    return tile.minimum(index, x.shape[axis] - 1)


def seen_keys(ranges: Global | None, batch: Index, rows: Span, count: Index, is_causal: bool) -> list[Any]:
    """Return the four keys that `ranges` has for this tile, or that it would have."""
    if ranges is not None:
        return [tile.read(ranges[shared_index(batch, ranges, 0), rows // BAND, which], 0, count) for which in range(4)]
    if is_causal:
        first_query = rows // BAND * BAND
        return [0, 0, tile.minimum(first_query + 1, count), tile.minimum(first_query + BAND, count)]
    return [0, 0, count, count]


def _blocks_of(seen: list[Any], group: Index, size: int) -> _Blocks:
    """Turn four keys, counted from the anchor, into blocks of a group. If it has none, `first` is past `last`."""
    each = GROUP // size
    first = tile.maximum(seen[0] // size, group * each)
    last = tile.minimum(tile.cdiv(seen[3], size), (group + 1) * each) - 1
    plain_end = tile.minimum(tile.maximum(seen[2] // size, first), last)
    plain = tile.minimum(tile.maximum(tile.cdiv(seen[1], size), first), plain_end)
    return _Blocks(first, plain, plain_end, last)
