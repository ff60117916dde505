"""Read from an attention mask what the kernel needs: a bias, the keys to visit, and where each sequence starts.

All of it is worked out on the mask's device, so nothing waits for the host.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from samebits.kernels.invariant.attention import BAND, GROUP
from samebits.ops.base.numbers import MASKED


class Keys(NamedTuple):
    """The arguments of the attention kernel that describe a mask.

    Attributes:
        may_have_dropped: Whether an anchor may be negative, so that the keys may reach into one more group.
    """

    bias: Any = None
    ranges: Any = None
    anchors: Any = None
    may_have_dropped: bool = False


def described(mask: Any, queries: int, keys: int, dtype: Any, positions: Any = None) -> Keys:
    """Describe a mask of booleans or of addends. An addend below `MASKED` hides its key.

    Args:
        positions: The queries' positions, if the mask has a sliding window. Each query must see its own key last.
            Otherwise a sequence is taken to start at the first key that any of its queries sees.
    """
    if mask is None:
        if positions is None or queries > 1:
            return Keys()
        return Keys(anchors=_within_a_group(keys - 1 - positions[:, 0]), may_have_dropped=True)
    mask = mask.detach()[(None,) * (4 - mask.ndim)]
    mask = mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride())]  # undo any expansion
    if mask.dtype == torch.bool:
        bias = torch.zeros(mask.shape, dtype=dtype, device=mask.device).masked_fill_(~mask, -math.inf)
    else:
        bias = mask.masked_fill(mask < MASKED, -math.inf)
    shape = len(mask), queries, keys
    is_seen, is_plain = (bias != -math.inf).any(1).expand(shape), (bias == 0).all(1).expand(shape)
    first, plain, plain_end, end = _bounds(is_seen, is_plain)
    ranges = [_least(first), -_least(-plain), _least(plain_end), -_least(-end)]

    if positions is None:
        anchors = first.amin(1)
    else:
        end = end.expand(max(len(end), len(positions)), -1)
        last_query = end.argmax(1, keepdim=True)  # of equal ends it takes the first, which is no padding
        anchors = _within_a_group((end - 1 - positions).gather(1, last_query)[:, 0])
    bias = bias.expand(*mask.shape[:2], queries, keys)
    return Keys(bias, torch.stack(ranges, -1).int(), anchors.int(), positions is not None)


def ranges_of_keys(ranges: Any, queries: int, keys: int) -> Any:
    """Turn four keys for each band of queries into four queries for each band of keys, for the backward pass."""
    starts = torch.arange(0, keys, BAND, device=ranges.device)[:, None]
    ends, (first, plain, plain_end, end) = (starts + BAND).clamp(max=keys), ranges[:, None].unbind(-1)
    bands = _bounds((first < ends) & (starts < end), (plain <= starts) & (ends <= plain_end))
    return (torch.stack(bands, -1) * BAND).clamp(max=queries).int()


def _bounds(is_seen: Any, is_plain: Any) -> tuple[Any, Any, Any, Any]:
    """Return for each row the first column that it sees, the first and the end of its plain ones, and the end."""
    (first, end), (plain, plain_end) = _extent(is_seen), _extent(is_plain)
    has_a_hole = is_plain.sum(-1) < plain_end - plain  # and so needs its mask
    return first, plain, plain_end.masked_fill(has_a_hole, 0), end


def _extent(chosen: Any) -> tuple[Any, Any]:
    """Return the first chosen key of each query, and the end of them. With none, the first is past the end."""
    count, is_empty, chosen = chosen.shape[-1], ~chosen.any(-1), chosen.to(torch.uint8)
    first, end = chosen.argmax(-1), count - chosen.flip(-1).argmax(-1)
    return first.masked_fill(is_empty, count), end.masked_fill(is_empty, 0)


def _least(x: Any) -> Any:
    """Return the least value in each band of queries."""
    padded = F.pad(x, (0, -x.shape[1] % BAND), value=torch.iinfo(torch.int32).max)
    return padded.view(len(x), -1, BAND).amin(-1)


def _within_a_group(anchors: Any) -> Any:
    """Skip the whole groups that a cache has dropped, which would change no bit."""
    return torch.where(anchors < 0, -(-anchors % GROUP), anchors).int()
