"""Attention, in one order for prefill and decoding and for any padding."""

import math
from typing import Any

import torch

from samebits.kernels.invariant import attention as kernels
from samebits.torch.invariance import masks
from samebits.torch.invariance.run import Uncovered, launch

_LARGEST_HEAD = 256


def check(q: Any, k: Any, v: Any, mask: Any, dropout: float) -> None:
    """Raise `Uncovered` unless the kernel takes these operands, whose axes are batch, heads, tokens and features."""
    if dropout:
        raise Uncovered("it has dropout")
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


def attend(
    q: Any,
    k: Any,
    v: Any,
    keys: masks.Keys,
    is_causal: bool,
    scale: float | None,
    cap: float = 0.0,
    tokens_first: bool = False,
) -> Any:
    """Return attention's result for operands that `check` has passed.

    Args:
        tokens_first: Whether the result has its tokens before its heads, as a model's next layer wants them.
    """
    scale = 1 / math.sqrt(q.shape[3]) if scale is None else scale
    if not (0 < scale < math.inf and 0 <= cap < math.inf):
        raise Uncovered("its scale is not positive")
    batch, heads, queries, _ = q.shape
    result = q.new_empty(batch, *((queries, heads) if tokens_first else (heads, queries)), v.shape[3])
    out, bias, sharing = result.transpose(1, 2) if tokens_first else result, keys.bias, heads // k.shape[1]
    if queries == 1 < sharing <= kernels.BAND and not is_causal and (bias is None or bias.shape[1] == 1):
        # The heads that share their keys become the rows of one tile.
        q, out = (x[:, :, 0].unflatten(1, (-1, sharing)) for x in (q, out))
        bias = bias if bias is None else bias.expand(-1, -1, sharing, -1)

    size, value_size = (-(-x.shape[3] // 16) * 16 for x in (q, v))
    form = kernels.Form(size, value_size, float(scale), float(cap), is_causal)
    groups = -(-k.shape[2] // kernels.GROUP) + keys.may_have_dropped
    operands = q, k, v, bias, keys.ranges, keys.anchors
    if groups == 1:
        launch(kernels.attention, *operands, out[:, :, None], None, None, form)
        return result
    each = *q.shape[:2], groups, q.shape[2]
    parts = [q.new_empty(sizes, dtype=torch.float32) for sizes in ((*each, v.shape[3]), each, each)]
    launch(kernels.attention, *operands, *parts, form)
    launch(kernels.merge, *parts, out, is_causal)
    return result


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
) -> Any:
    if q.ndim == k.ndim == v.ndim == 3:
        return scaled_dot_product_attention(
            q[None], k[None], v[None], mask, dropout, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]
    check(q, k, v, mask, dropout)
    if (is_causal and mask is not None) or not (enable_gqa or k.shape[1] in (1, q.shape[1])):
        raise Uncovered("its arguments do not match")
    return attend(q, k, v, masks.described(mask, q.shape[2], k.shape[2], q.dtype), is_causal, scale)
