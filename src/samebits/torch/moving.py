"""Tell the operators whose results can depend on the device from those that only make, move, select or compare."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from samebits.formats.format import format_of
from samebits.torch import races
from samebits.torch.keys import has_kernel


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


COPIES = names("_to_copy copy")
_MOVES = names(
    """
    empty empty_like empty_strided empty_permuted new_empty new_empty_strided zero zeros zeros_like new_zeros
    _efficientzerotensor ones ones_like new_ones full full_like new_full fill eye scalar_tensor lift_fresh
    lift_fresh_copy clone _unsafe_view unsafe_split unsafe_split_with_sizes set resize resize_as cat stack block_diag
    repeat flip roll rot90 tril triu diag_embed where masked_fill masked_select masked_scatter gather take embedding
    index index_select index_copy index_fill index_put _index_put_impl _unsafe_index _unsafe_index_put put scatter
    select_scatter slice_scatter diagonal_scatter as_strided_scatter select_backward slice_backward constant_pad_nd
    reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d
    pixel_shuffle pixel_unshuffle channel_shuffle im2col complex nan_to_num max_pool2d_with_indices
    max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d type_as pad tile repeat_interleave concat
    concatenate hstack vstack _foreach_zero _amp_update_scale
    """
)
# These answer a question about floating-point values exactly. Of equal values, argmax takes the first on any device.
COMPARES = names(
    """
    eq ne lt le gt ge equal isnan isinf isposinf isneginf signbit isin logical_not logical_and logical_or logical_xor
    isfinite any all _is_any_true _is_all_true nonzero nonzero_static count_nonzero argmax argmin bucketize
    searchsorted
    """
)
# Even for integers, these round on the way, or choose among equal values as the device sees fit.
_INEXACT_FOR_INTEGERS = names(
    """
    sort topk kthvalue mode median.dim median.dim_values nanmedian.dim nanmedian.dim_values linspace logspace histc
    _upsample_bilinear2d_aa _upsample_bicubic2d_aa upsample_nearest3d _upsample_nearest_exact3d
    """
)
_BOOKKEEPING = ("prim", "profiler")  # namespaces whose operators compute nothing
_FEW = 1 << 12  # the product of two such whole numbers is exact in float32


@functools.cache
def only_moves(func: Any) -> bool:
    """Whether no call of this overload rounds anything or can race, or is built of operators that may."""
    if isinstance(func, torch._ops.HigherOrderOperator) or func.namespace != "aten":
        return False
    if not torch._C._dispatch_has_kernel(func.name()):
        return False
    if has_kernel(func.name(), "CompositeImplicitAutograd"):
        # Autograd has already noted a view such as `chunk`, and refuses to note its parts too.
        return bool(func.is_view and has_kernel(func.name(), "ADInplaceOrView"))
    name = func.overloadpacket.__name__.removesuffix("_")
    return bool(func.is_view or (name in _MOVES and name not in races.WRITERS))


def computes(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> bool:
    """Whether this call could have given other results on another device."""
    if func.namespace != "aten":
        return func.namespace not in _BOOKKEEPING and any(map(torch.is_tensor, tree_leaves((args, kwargs, result))))
    name = func.overloadpacket.__name__.removesuffix("_")
    if func.is_view or name in COMPARES or torch.Tag.inplace_view in func.tags or torch.Tag.view_copy in func.tags:
        return False
    written = args[:1] if result is None and func._schema.is_mutable else result  # optimisers return None
    outputs = [x for x in tree_leaves(written) if torch.is_tensor(x) and x.numel() and not x.is_meta]
    if not outputs:
        return False
    if name in COPIES:
        source = args[1] if name == "copy" else args[0]
        before, after = format_of(getattr(source, "dtype", None)), format_of(outputs[0].dtype)
        return bool(before and after and not after.holds(before))
    named = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | dict(kwargs)
    if name in _MOVES and not (named.get("accumulate") or named.get("reduce")):
        return False
    if name == "histc" and _counts_whole_numbers(named):
        return False
    if torch.Tag.nondeterministic_seeded in func.tags or _INEXACT_FOR_INTEGERS & {name, func.__name__}:
        return True
    return any(map(_holds_fractions, [*outputs, *tree_leaves(named)]))


def _holds_fractions(x: Any) -> bool:
    return torch.is_tensor(x) and (x.is_floating_point() or x.is_complex() or x.is_quantized)


def _counts_whole_numbers(named: Mapping[str, Any]) -> bool:
    """Whether `histc` has one bin for each whole number in its range and no other values, as when it counts experts."""
    x, bins, least, most = named["self"], named.get("bins", 100), named.get("min", 0), named.get("max", 0)
    if least != 0 or most not in (bins - 1, bins) or not 0 < most < _FEW or x.element_size() < 4:
        return False
    return x.numel() <= _FEW * _FEW and bool((x == x.round()).all())
