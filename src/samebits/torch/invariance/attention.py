"""Attention, in one order for prefill and decoding and for any padding."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from samebits.kernels.gradients.calls import Mask, attention_gradients
from samebits.kernels.invariant import attention as kernels
from samebits.torch.invariance import masks
from samebits.torch.invariance.autograd import differentiated, last_derivative, needs_gradient
from samebits.torch.invariance.run import DROPOUT, Uncovered, gpu_for, launch, running

_LARGEST_HEAD = 256
_SEEDS = 1 << 30


def check(q: Any, k: Any, v: Any, mask: Any, dropout: float) -> None:
    """Raise `Uncovered` unless the kernel takes these operands, whose axes are batch, heads, tokens and features."""
    if not 0 <= dropout < 1:
        raise Uncovered("its dropout keeps nothing, or is no probability")
    if not q.dtype == k.dtype == v.dtype != torch.float32:
        raise Uncovered("only fp16 and bf16 attention is covered")
    if not q.ndim == k.ndim == v.ndim == 4 or k.shape[:3] != v.shape[:3] or len(q) != len(k):
        raise Uncovered("its operands must have the same batch, and as many heads of keys as of values")
    if q.shape[3] != k.shape[3] or q.shape[1] % k.shape[1]:
        raise Uncovered("its operands do not match")
    if max(q.shape[3], v.shape[3]) > _LARGEST_HEAD:
        raise Uncovered(f"heads of more than {_LARGEST_HEAD} features are not covered")
    if mask is not None:
        sizes = zip(reversed(mask.shape), reversed((*q.shape[:3], k.shape[2])), strict=False)
        is_typed = mask.dtype in (torch.bool, torch.float32, q.dtype)
        if not is_typed or mask.ndim > 4 or any(size not in (1, whole) for size, whole in sizes):
            raise Uncovered("its mask does not match")


def seeds_for(q: Any, dropout: float) -> Any:
    """Draw a seed for each head from the GPU's generator. Call it outside `ourselves`, where `reproduce` can do so."""
    return q.new_empty(q.shape[:-2], dtype=torch.int32).random_(_SEEDS) if dropout else None


def attend(
    q: Any,
    k: Any,
    v: Any,
    keys: masks.Keys,
    is_causal: bool,
    scale: float | None,
    cap: float = 0.0,
    dropout: float = 0.0,
    seeds: Any = None,
    mask: Any = None,
    tokens_first: bool = False,
) -> Any:
    """Return attention's result for operands that `check` has passed.

    Args:
        seeds: From `seeds_for`.
        mask: The mask that `keys` describes, in case it needs a gradient.
        tokens_first: Whether the result has its tokens before its heads, as a model's next layer wants them.
    """
    scale = 1 / math.sqrt(q.shape[3]) if scale is None else scale
    if not (0 < scale < math.inf and 0 <= cap < math.inf):
        raise Uncovered("its scale is not positive")
    if dropout:
        running()._warn(f"attention's dropout {DROPOUT}")
    size, value_size = (-(-x.shape[3] // 16) * 16 for x in (q, v))
    form = kernels.Form(size, value_size, float(scale), float(cap), is_causal, float(dropout))
    batch, heads, queries, _ = q.shape
    log_sums = q.new_empty(q.shape[:3], dtype=torch.float32) if needs_gradient((q, k, v, mask)) else None

    def heads_first(x: Any) -> Any:
        return x.transpose(1, 2) if tokens_first else x

    def forward(q: Any, k: Any, v: Any, _: Any) -> tuple[Any, list[Any]]:
        result = q.new_empty(batch, *((queries, heads) if tokens_first else (heads, queries)), v.shape[3])
        _forward(q, k, v, keys, seeds, heads_first(result), log_sums, form)
        return result, [q, k, v, result, log_sums, keys.bias, keys.ranges, seeds]

    def backward(wanted: Sequence[bool], upstream: Any, q: Any, k: Any, v: Any, result: Any, *others: Any) -> list[Any]:
        given: Any = (q, k, v), heads_first(result), heads_first(upstream), form, wanted[3], *others
        found = last_derivative("attention", functools.partial(_gradients, *given), upstream, q, k, v)
        return list(found) if wanted[3] else [*found, None]  # autograd sums the mask's wherever it was broadcast

    return differentiated(forward, backward, q, k, v, mask)


def _forward(q: Any, k: Any, v: Any, keys: masks.Keys, seeds: Any, out: Any, log_sums: Any, form: kernels.Form) -> None:
    bias, sharing = keys.bias, q.shape[1] // k.shape[1]
    is_alike = not (form.is_causal or form.dropout) and (bias is None or bias.shape[1] == 1)
    if q.shape[2] == 1 < sharing <= kernels.BAND and is_alike:
        # The heads that share their keys become the rows of one tile.
        q, out, log_sums = (x if x is None else x[:, :, 0].unflatten(1, (-1, sharing)) for x in (q, out, log_sums))
        bias = bias if bias is None else bias.expand(-1, -1, sharing, -1)

    groups = -(-k.shape[2] // kernels.GROUP) + keys.may_have_dropped
    operands = q, k, v, bias, keys.ranges, keys.anchors
    if groups == 1:
        out, log_sums = (x if x is None else x[:, :, None] for x in (out, log_sums))
        launch(kernels.attention, *operands, out, None, None, form, log_sums, seeds)
        return
    each = *q.shape[:2], groups, q.shape[2]
    parts = [q.new_empty(sizes, dtype=torch.float32) for sizes in ((*each, v.shape[3]), each, each)]
    launch(kernels.attention, *operands, *parts, form, None, seeds)
    launch(kernels.merge, *parts, out, form.is_causal)
    if log_sums is not None:
        launch(kernels.merged_log_sums, *parts[1:], log_sums, form.is_causal)


def _gradients(
    operands: Any, out: Any, upstream: Any, form: kernels.Form, of_mask: bool, *saved: Any
) -> tuple[Any, ...]:
    (q, k, _), (log_sums, bias, ranges, seeds) = operands, saved
    found = tuple(map(torch.empty_like, operands))
    if of_mask:
        found += (bias.new_empty((*q.shape[:3], k.shape[2])),)
    of_keys = None if ranges is None else masks.ranges_of_keys(ranges, q.shape[2], k.shape[2])
    attention_gradients(operands, out, log_sums, upstream, found, Mask(bias, ranges, of_keys, seeds), form, gpu_for(q))
    return found


def scaled_dot_product_attention(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    seeds: Any = None,
) -> Any:
    if q.ndim == k.ndim == v.ndim == 3:
        options: Any = {"scale": scale, "enable_gqa": enable_gqa, "seeds": None if seeds is None else seeds[None]}
        return scaled_dot_product_attention(q[None], k[None], v[None], mask, dropout, is_causal, **options)[0]
    check(q, k, v, mask, dropout)
    if (is_causal and mask is not None) or not (enable_gqa or k.shape[1] in (1, q.shape[1])):
        raise Uncovered("its arguments do not match")
    keys = masks.described(mask, q.shape[2], k.shape[2], q.dtype)
    return attend(q, k, v, keys, is_causal, scale, dropout=dropout, seeds=seeds, mask=mask)
