"""The route of `scaled_dot_product_attention`, which picks a back end as PyTorch does on CUDA."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend

from samebits.base import packaged
from samebits.ops.base.captured import AttentionBackends
from samebits.torch.fused import Fused, needs_gradient
from samebits.torch.mode import Mode, open_mode
from samebits.torch.unfused import unfused_attention, would_be_fused
from samebits.units import catalog

_aten: Any = torch.ops.aten
_cuda: Any = torch.backends.cuda
_HALVES = (torch.float16, torch.bfloat16)
_USUAL_ORDER = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH, SDPBackend.CUDNN_ATTENTION]


class _Call(NamedTuple):
    query: Any
    key: Any
    value: Any
    attn_mask: Any = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False


class _Kernel(NamedTuple):
    """A fused back end: whether it takes a call, and how PyTorch calls it.

    Attributes:
        forward: Takes the call, and whether to keep the log-sum-exp, which is its second result.
        backward: Takes the call, the gradient, the two results, and whether the mask needs a gradient.
    """

    suits: Callable[[_Call, AttentionBackends], bool]
    forward: Callable[[_Call, bool], Any]
    backward: Callable[[_Call, Any, Any, Any, bool], Any]


def route(mode: Mode, *args: Any, **kwargs: Any) -> Any:
    call = _Call(*args, **kwargs)
    if not mode.takes("_scaled_dot_product_cudnn_attention"):
        if not would_be_fused(*call[:4]):
            return NotImplemented
        mode.note("attention ran as two products and a softmax; a fused kernel's own bits are not reproduced")
        return unfused_attention(*args, **kwargs)
    if not _is_sound(call):
        return NotImplemented

    facts = mode.target.capture.attention if mode.target.capture else _backends_of(str(mode.target.gpu))
    for backend in _order(facts.prefers_cudnn):
        if backend == SDPBackend.MATH and _cuda.math_sdp_enabled():
            mask = _additive(call.attn_mask, call.query.dtype, -math.inf)
            how = {"scale": call.scale, "enable_gqa": call.enable_gqa}
            return _aten._scaled_dot_product_attention_math(*call[:3], mask, call.dropout_p, call.is_causal, **how)[0]
        if backend in _FUSED and _suits_any_fused_kernel(call) and _FUSED[backend].suits(call, facts):
            return _by_fused_kernel(mode, call, _FUSED[backend])
    raise RuntimeError("No available kernel. Aborting execution.")  # as PyTorch says on CUDA


def allowed_backends(gpu: str) -> list[SDPBackend]:
    """Return the back ends that are switched on, in the order in which this GPU tries them."""
    is_on = {
        SDPBackend.CUDNN_ATTENTION: _cuda.cudnn_sdp_enabled(),
        SDPBackend.FLASH_ATTENTION: _cuda.flash_sdp_enabled(),
        SDPBackend.EFFICIENT_ATTENTION: _cuda.mem_efficient_sdp_enabled(),
        SDPBackend.MATH: _cuda.math_sdp_enabled(),
    }
    return [backend for backend in _order(_backends_of(gpu).prefers_cudnn) if is_on.get(backend)]


@functools.lru_cache(maxsize=16)
def _backends_of(gpu: str) -> AttentionBackends:
    return AttentionBackends(**packaged.toml("torch/attention.toml").get(catalog.architecture(gpu).name, {}))


def _by_fused_kernel(mode: Mode, call: _Call, kernel: _Kernel) -> Any:
    def given(tensors: Sequence[Any]) -> _Call:
        return call._replace(**dict(zip(_Call._fields, tensors, strict=False)))

    def forward(*tensors: Any) -> Any:
        return kernel.forward(given(tensors), keeps_sums)[:2]

    def backward(gradient: Any, needed: Sequence[bool], *saved: Any) -> Any:
        found = kernel.backward(given(saved[:4]), gradient, saved[4], saved[5], needed[3])
        return *found[:3], None

    def unfused(*tensors: Any) -> Any:
        if open_mode():
            return unfused_attention(**given(tensors)._asdict())
        # The context has closed, and a CPU has no product of 16-bit operands with a float32 result.
        widened = [x.float() if x is not None and x.is_floating_point() else x for x in tensors]
        return unfused_attention(**given(widened)._asdict()).to(call.query.dtype)

    if call.dropout_p:
        mode.skip("attention", "it has dropout")
        return unfused(*call[:4])
    keeps_sums = needs_gradient(*call[:4])
    return Fused("attention", forward, backward, unfused)(mode, *call[:4])


def _is_sound(call: _Call) -> bool:
    """Whether the arguments are ordinary ones. For others, PyTorch raises its error or returns an empty result."""
    mask, dtype = call.attn_mask, call.query.dtype
    if mask is not None and (call.is_causal or mask.dtype not in (torch.bool, torch.float32, dtype)):
        return False
    return all(x.dtype == dtype and x.ndim > 1 and not (x.is_nested or x.is_meta) and x.numel() for x in call[:3])


def _order(prefers_cudnn: bool) -> list[SDPBackend]:
    """Return the back ends in the order in which they are tried, which `sdpa_kernel(set_priority=True)` can change."""
    order = [SDPBackend(number) for number in torch._C._get_sdp_priority_order()]
    if prefers_cudnn and order[:4] == _USUAL_ORDER:
        return [SDPBackend.CUDNN_ATTENTION, *_USUAL_ORDER[:3]]
    return order


def _suits_any_fused_kernel(call: _Call) -> bool:
    q, k, v = call[:3]
    if any(x.ndim != 4 or x.stride(-1) != 1 for x in (q, k, v)) or k.shape[:3] != v.shape[:3] or len(q) != len(k):
        return False
    heads_fit = q.shape[1] % k.shape[1] == 0 if call.enable_gqa else q.shape[1] == k.shape[1]
    mask_fits = call.attn_mask is None or call.attn_mask.stride(-1) == 1
    return bool(heads_fit and mask_fits and q.shape[-1] == k.shape[-1])


def _suits_cudnn(call: _Call, facts: AttentionBackends) -> bool:
    q, k, v, mask = call[:4]
    if not _cuda.cudnn_sdp_enabled() or q.dtype not in _HALVES or torch.are_deterministic_algorithms_enabled():
        return False
    if mask is not None and (mask.requires_grad or mask.ndim not in (2, 4)):
        return False
    return k.shape[2] > 1 and all(x.shape[-1] % 8 == 0 and x.shape[-1] <= facts.cudnn_head for x in (q, v))


def _suits_flash(call: _Call, facts: AttentionBackends) -> bool:
    q, k, v, mask = call[:4]
    if not _cuda.flash_sdp_enabled() or q.dtype not in _HALVES or mask is not None:
        return False
    return bool(q.shape[-1] == v.shape[-1] <= facts.flash_head and (not call.is_causal or q.shape[2] == k.shape[2]))


def _suits_efficient(call: _Call, facts: AttentionBackends) -> bool:
    q, k, v = call[:3]
    if not _cuda.mem_efficient_sdp_enabled() or q.dtype not in (torch.float32, *_HALVES) or q.shape[1] != k.shape[1]:
        return False
    return all(x.shape[-1] * x.element_size() % 16 == 0 for x in (q, v))


def _additive(mask: Any, dtype: Any, dropped: float) -> Any:
    """Turn a mask of booleans into one that is added to the scores."""
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.where(mask, *(torch.scalar_tensor(x, dtype=dtype, device=mask.device) for x in (0.0, dropped)))


def _cudnn_mask(call: _Call) -> Any:
    return _additive(call.attn_mask, call.query.dtype, torch.finfo(torch.float16).min)


def _cudnn(call: _Call, keeps_sums: bool) -> Any:
    kernel = _aten._scaled_dot_product_cudnn_attention
    return kernel(*call[:3], _cudnn_mask(call), keeps_sums, 0.0, call.is_causal, scale=call.scale)


def _cudnn_backward(call: _Call, gradient: Any, out: Any, sums: Any, _: bool) -> Any:
    seed, lengths = out.new_zeros((), dtype=torch.int64), (out.shape[2], call.key.shape[2])
    arguments = out, sums, seed, seed, _cudnn_mask(call), None, None, *lengths, 0.0, call.is_causal
    return _aten._scaled_dot_product_cudnn_attention_backward(gradient, *call[:3], *arguments, scale=call.scale)


def _flash(call: _Call, _: bool) -> Any:
    return _aten._scaled_dot_product_flash_attention(*call[:3], 0.0, call.is_causal, scale=call.scale)


def _flash_backward(call: _Call, gradient: Any, out: Any, sums: Any, _: bool) -> Any:
    seed, lengths = out.new_zeros((), dtype=torch.int64), (out.shape[2], call.key.shape[2])
    arguments = out, sums, None, None, *lengths, 0.0, call.is_causal, seed, seed
    return _aten._scaled_dot_product_flash_attention_backward(gradient, *call[:3], *arguments, scale=call.scale)


def _efficient(call: _Call, keeps_sums: bool) -> Any:
    mask, kernel = _additive(call.attn_mask, call.query.dtype, -math.inf), _aten._scaled_dot_product_efficient_attention
    return kernel(*call[:3], mask, keeps_sums, 0.0, call.is_causal, scale=call.scale)


def _efficient_backward(call: _Call, gradient: Any, out: Any, sums: Any, of_mask: bool) -> Any:
    mask, seed = _additive(call.attn_mask, call.query.dtype, -math.inf), out.new_zeros((), dtype=torch.int64)
    arguments = mask, out, sums, seed, seed, 0.0, [True, True, True, of_mask], call.is_causal
    return _aten._scaled_dot_product_efficient_attention_backward(gradient, *call[:3], *arguments, scale=call.scale)


_FUSED = {
    SDPBackend.CUDNN_ATTENTION: _Kernel(_suits_cudnn, _cudnn, _cudnn_backward),
    SDPBackend.FLASH_ATTENTION: _Kernel(_suits_flash, _flash, _flash_backward),
    SDPBackend.EFFICIENT_ATTENTION: _Kernel(_suits_efficient, _efficient, _efficient_backward),
}
