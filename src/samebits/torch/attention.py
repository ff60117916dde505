"""Making attention show its matrix products."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

_MASKS = {  # the names of each function's masks, and their places among its arguments
    functional.scaled_dot_product_attention: {"attn_mask": 3},
    functional.multi_head_attention_forward: {"key_padding_mask": 14, "attn_mask": 16},
}


@contextlib.contextmanager
def unfused_attention() -> Iterator[None]:
    """Attention runs as PyTorch's math back end, in its operands' format."""
    cuda: Any = torch.backends.cuda
    mha = torch.backends.mha
    with sdpa_kernel(SDPBackend.MATH), _NarrowMasks(), contextlib.ExitStack() as undo:
        undo.callback(cuda.allow_fp16_bf16_reduction_math_sdp, cuda.fp16_bf16_reduction_math_sdp_allowed())
        undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        cuda.allow_fp16_bf16_reduction_math_sdp(True)
        mha.set_fastpath_enabled(False)
        yield


class _NarrowMasks(TorchFunctionMode):
    """A float32 mask would widen the scores, and the second product would then have two formats."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if masks := next((places for each, places in _MASKS.items() if each is func), None):
            query, args, kwargs = args[0] if args else kwargs["query"], list(args), dict(kwargs)
            for name, place in masks.items():
                holder, key = (args, place) if place < len(args) else (kwargs, name)
                mask = holder[key] if holder is args else kwargs.get(name)
                if type(mask) is torch.Tensor and mask.dtype == torch.float32 and query.element_size() == 2:
                    least = torch.finfo(query.dtype).min  # a finite mask must stay so, or a masked row changes
                    holder[key] = torch.where(mask.isinf(), mask, mask.clamp(min=least)).to(query.dtype)
        return func(*args, **kwargs)
