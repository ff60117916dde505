"""The operators that PyTorch takes apart differently for CUDA tensors, each as a function that does so on a CPU.

A route takes the open mode and the operator's arguments. It returns the result, or NotImplemented to leave the call to
PyTorch.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decompositions

from samebits.ops.channel_norms import CUDNN_TRAINS
from samebits.torch import attention
from samebits.torch.fused import Fused, is_transformed, needs_gradient
from samebits.torch.mode import Mode

_aten: Any = torch.ops.aten
_LARGEST_CUDNN_BATCH, _LARGEST_CUDNN_BATCH_IN_TRAINING = 65535, 880801


def _softmax(kernel: Any, mode: Mode, x: Any, dim: int, dtype: Any = None) -> Any:
    """On CUDA, fp16 goes to float32 in one kernel, with no cast before it."""
    if not (mode.takes(kernel.__name__) and x.dtype == torch.float16 and dtype == torch.float32):
        return NotImplemented
    if x.is_nested or not (x.numel() and -x.ndim <= dim < x.ndim):
        return NotImplemented  # the CPU has no such kernel to fall back on

    def backward(gradient: Any, _: Any, x: Any, y: Any) -> Any:
        return [getattr(_aten, f"{kernel.__name__}_backward_data")(gradient, y, dim, x.dtype)]

    call = Fused(kernel.__name__, lambda x: [kernel(x, dim, True)], backward, lambda x: kernel(x.float(), dim, False))
    return call(mode, x)


def _layer_norm(
    mode: Mode, x: Any, shape: list[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, cudnn: bool = True
) -> Any:
    """On CUDA, a 16-bit layer norm keeps float32 statistics, which the CPU's backward pass would refuse."""
    if not (mode.takes("native_layer_norm") and x.element_size() == 2 and torch.is_grad_enabled()):
        return NotImplemented

    def whole(*tensors: Any) -> Any:
        return _aten.native_layer_norm(tensors[0], shape, *tensors[1:], eps)

    def backward(gradient: Any, needed: Any, x: Any, weight: Any, bias: Any, _: Any, *moments: Any) -> Any:
        return _aten.native_layer_norm_backward(gradient, x, shape, *moments, weight, bias, needed)

    def widened(*tensors: Any) -> Any:
        return whole(*(y if y is None else y.float() for y in tensors))[0].to(x.dtype)

    return Fused("layer_norm", whole, backward, widened, reads_result=False)(mode, x, weight, bias)


def _rms_norm(mode: Mode, x: Any, shape: list[int], weight: Any = None, eps: float | None = None) -> Any:
    is_channels_last = torch._prims_common.suggest_memory_format(x) != torch.contiguous_format
    is_mixed = weight is not None and weight.dtype != x.dtype
    if not mode.takes("_fused_rms_norm") or is_channels_last or is_mixed or not x.is_floating_point():
        return NotImplemented
    if not shape or list(x.shape[-len(shape) :]) != shape or (weight is not None and list(weight.shape) != shape):
        return NotImplemented  # PyTorch raises its error

    def whole(x: Any, weight: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():  # or else the CPU would take it apart before the mode sees it
            return _aten._fused_rms_norm(x, shape, weight, eps)

    def backward(gradient: Any, needed: Any, x: Any, weight: Any, _: Any, factor: Any) -> Any:
        return _aten._fused_rms_norm_backward(gradient, x, shape, factor, weight, needed)

    def unfused(x: Any, weight: Any) -> Any:
        return _aten._fused_rms_norm(x, shape, weight, eps)[0]

    return Fused("rms_norm", whole, backward, unfused, reads_result=False)(mode, x, weight)


def _batch_norm(mode: Mode, x: Any, *parameters: Any) -> Any:
    weight, bias, mean, variance, training, momentum, eps, _ = parameters  # PyTorch too ignores cudnn_enabled
    tensors = (weight, bias) if training else (weight, bias, mean, variance)
    if not mode.takes("cudnn_batch_norm") or any(y is None or y.dtype != torch.float32 for y in tensors):
        return NotImplemented
    if not x.numel() or any(y.shape != x.shape[1:2] for y in tensors):
        return NotImplemented  # the CPU has no such kernel to fall back on
    largest = _LARGEST_CUDNN_BATCH_IN_TRAINING if training else _LARGEST_CUDNN_BATCH
    suits_cudnn = x.dtype in (torch.float32, torch.float16) and x.ndim >= 3 and len(x) <= largest
    if not (suits_cudnn and torch.backends.cudnn.enabled):
        return NotImplemented
    if training:
        mode.skip("batch_norm", CUDNN_TRAINS)
        return NotImplemented
    x = x.contiguous(memory_format=torch._prims_common.suggest_memory_format(x))

    def whole(*operands: Any) -> Any:
        return _aten.cudnn_batch_norm(*operands, mean, variance, False, momentum, eps)[:1]

    def backward(gradient: Any, needed: Any, x: Any, weight: Any, *_: Any) -> Any:
        return _aten.native_batch_norm_backward(gradient, x, weight, mean, variance, None, None, False, eps, needed)

    def unfused(*operands: Any) -> Any:
        return _aten.native_batch_norm(*operands, mean, variance, False, momentum, eps)[0]

    return Fused("batch_norm", whole, backward, unfused, reads_result=False)(mode, x, weight, bias)


def _product(mode: Mode, x: Any, dim: int | None = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    """Under any dispatch mode, autograd takes this gradient by cumulative products. On a GPU it just divides."""
    if not (mode.takes("prod") and needs_gradient(x) and x.ndim and dtype in (None, x.dtype)):
        return NotImplemented
    arguments = () if dim is None else (dim, keepdim)

    def whole(x: Any) -> Any:
        return _aten.prod(x, *arguments)

    def backward(gradient: Any, _: Any, x: Any, out: Any) -> Any:
        if dim is not None and not keepdim:
            gradient, out = gradient.unsqueeze(dim), out.unsqueeze(dim)
        return [gradient * (out / x)]

    def unfused(x: Any) -> Any:
        if dim is None:
            return x.flatten().cumprod(0)[-1]
        last = x.cumprod(dim).narrow(dim, -1, 1)
        return last if keepdim else last.squeeze(dim)

    if is_transformed(x) or not x.numel() or (x == 0).any():
        return NotImplemented
    return Fused("prod", lambda x: [whole(x)], backward, unfused)(mode, x)


def _cumulative_product(mode: Mode, x: Any, dim: int, *, dtype: Any = None) -> Any:
    """Under any dispatch mode, some releases of PyTorch take this gradient term by term. On a GPU it is a scan."""
    if not (mode.takes("cumprod") and needs_gradient(x) and x.numel() > 1 and x.size(dim) > 1):
        return NotImplemented
    if dtype not in (None, x.dtype) or is_transformed(x) or (x == 0).any():
        mode.skip("the backward pass of cumprod", "its input has a zero, is cast or is transformed")
        return NotImplemented

    def backward(gradient: Any, _: Any, x: Any, out: Any) -> Any:
        return [(out * gradient).flip(dim).cumsum(dim).flip(dim) / x]

    def unfused(x: Any) -> Any:
        return torch.stack(list(itertools.accumulate(x.unbind(dim), torch.mul)), dim)

    return Fused("cumprod", lambda x: [_aten.cumprod(x, dim)], backward, unfused)(mode, x)


def _dropout(mode: Mode, x: Any, chance: float, train: bool) -> Any:
    if not (mode.takes("native_dropout") and train and 0 < chance < 1 and x.numel()):
        return NotImplemented
    return _aten.native_dropout(x, chance, train)[0]


def _bilinear(mode: Mode, x: Any, size: Any, align_corners: bool, scales: Any) -> Any:
    """With deterministic algorithms, `F.interpolate` builds it of indexing and arithmetic, but only for a GPU."""
    if not (mode.takes("upsample_bilinear2d") and torch.are_deterministic_algorithms_enabled()):
        return NotImplemented
    return decompositions._upsample_linear_vec(x, size, align_corners, scales)


def _histogram(mode: Mode, x: Any, *args: Any) -> Any:
    """Only CUDA takes integers, which is how transformers counts its experts' tokens there."""
    if not mode.takes_all or x.is_floating_point() or x.is_complex():
        return NotImplemented
    return torch.histc(x.double(), *args).to(x.dtype)


def _recurrent(name: str, mode: Mode, *args: Any, **kwargs: Any) -> Any:
    """A CPU builds these of products and activations, which would pass for reproduced."""
    if mode.takes_all:
        mode.skip(name, "CUDA has fused kernels for it, which are not modelled")
    return NotImplemented


_RECURRENT = [f"{cell}.{form}" for cell in ("lstm", "gru", "rnn_tanh", "rnn_relu") for form in ("input", "data")]
ROUTES: dict[str, Callable[..., Any]] = {
    "scaled_dot_product_attention": attention.route,
    "softmax.int": functools.partial(_softmax, _aten._softmax),
    "log_softmax.int": functools.partial(_softmax, _aten._log_softmax),
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "batch_norm": _batch_norm,
    "dropout": _dropout,
    "upsample_bilinear2d.vec": _bilinear,
    "histc": _histogram,
    "cumprod": _cumulative_product,
    "prod": _product,
    "prod.dim_int": _product,
    **{name: functools.partial(_recurrent, name.partition(".")[0]) for name in (*_RECURRENT, "lstm_cell", "gru_cell")},
}
