"""The kernels as functions of arrays. Tensors go through custom PyTorch operators, so `torch.compile` works."""

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from samebits.base.checks import check_range
from samebits.base.errors import BadType
from samebits.formats.arrays import is_tensor
from samebits.formats.format import as_format
from samebits.kernels import calls, epilogue, operators
from samebits.kernels.gradients.formulas import no_derivative
from samebits.tile import Tile
from samebits.tile.launches import shortcuts
from samebits.units.catalog import Gpu

_SEEDS = 1 << 30


def gemm(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    activation: str | Callable[[Tile], Tile] | None = None,
    out_dtype: Any = None,
    fused: bool = True,
    gpu: Gpu | None = None,
) -> Any:
    """Return `activation(a @ b + bias)`, computed in float32 and rounded once to the output's type.

    The kernel is batch-invariant: a row's bits depend only on that row of a, on b and on the bias. CUDA and HIP tensors
    and MLX arrays run on their GPU. Arrays on the CPU run in an interpreter, which gives the bits of `gpu`.

    Args:
        a: Shape (..., M, K), in fp16, bf16 or fp8, with any strides. Batches and vectors follow `np.matmul`.
        b: Shape (..., K, N), in a's format. If a is fp8, b may be another fp8 format.
        bias: Shape (N,), in fp32, fp16 or bf16. It is added in fp32.
        activation: "gelu", "gelu_tanh", "relu", "silu", "sigmoid", or a function from a float32 `Tile` to another.
        out_dtype: fp32, fp16 or bf16. The default is the operands' type, or float32 for fp8.
        fused: If False, the product, the bias and the activation each run as a kernel. The bits are the same.
        gpu: For arrays on the CPU, the GPU whose bits to give.

    Example:
        >>> a, b = np.float16([[1, 2]]), np.float16([[3, -3], [4, -4]])
        >>> sb.kernels.gemm(a, b, activation="relu", gpu="h100")
        array([[11.,  0.]], dtype=float16)
    """
    _check_flag("fused", fused)
    arrays = (a, b) if bias is None else (a, b, bias)
    if not _through_torch(gpu, *arrays):
        return calls.gemm(a, b, bias, epilogue.written(activation), out_dtype, fused, gpu)
    out = None if out_dtype is None else _format_name(out_dtype)
    if _is_unobserved(*arrays):
        return shortcuts.called(calls.gemm, a, b, bias, epilogue.written(activation), out, fused, gpu)
    return sys.modules["torch"].ops.samebits.gemm.default(a, b, bias, _written(activation), out, fused, gpu)


def attention(q: Any, k: Any, v: Any, *, causal: bool = False, gpu: Gpu | None = None) -> Any:
    """Return `softmax(q @ k.mT / sqrt(D)) @ v`, like `scaled_dot_product_attention` with `enable_gqa=True`.

    A query's bits do not depend on the other queries, or on the batch. The backward pass repeats too.

    Args:
        q: Shape (batch, heads, length, D), in fp16 or bf16. D is 64 or 128.
        k: Shape (batch, key heads, key length, D). Each key head serves an equal number of consecutive query heads.
        v: The same shape as k.
        causal: If True, query i sees only keys 0 to i.
        gpu: For arrays on the CPU, the GPU whose bits to give.

    Example:
        >>> q = k = np.zeros((1, 1, 2, 64), np.float16)
        >>> v = np.arange(128, dtype=np.float16).reshape(1, 1, 2, 64)
        >>> sb.kernels.attention(q, k, v, causal=True, gpu="h100")[0, 0, :, 0]
        array([ 0., 32.], dtype=float16)
    """
    _check_flag("causal", causal)
    if not _through_torch(gpu, q, k, v):
        return calls.attention(q, k, v, causal, gpu)
    if _is_unobserved(q, k, v):
        return shortcuts.called(calls.attention, q, k, v, causal, gpu)
    torch = sys.modules["torch"]
    if torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v)):
        return torch.ops.samebits.attention_forward.default(q, k, v, causal, gpu)[0]
    return torch.ops.samebits.attention.default(q, k, v, causal, gpu)


def rotary(x: Any, cos: Any, sin: Any, *, gpu: Gpu | None = None) -> Any:
    """Apply rotary position embedding, in which feature i pairs with feature i + D / 2, as in Llama.

    A pair (a, b) becomes (a cos - b sin, b cos + a sin). Each is computed in float32, and rounded once to x's type.

    Args:
        x: Shape (batch, heads, length, D), in fp32, fp16 or bf16, with any strides. D is even.
        cos: The cosines of the angles, of shape (length, D / 2) or (batch, length, D / 2), in any of those formats.
        sin: Their sines.
        gpu: For arrays on the CPU, the GPU whose bits to give.

    Example:
        >>> x = np.float32([1, 2]).reshape(1, 1, 1, 2)
        >>> sb.kernels.rotary(x, np.float32([[0]]), np.float32([[1]]), gpu="h100").ravel()
        array([-2.,  1.], dtype=float32)
    """
    if not _through_torch(gpu, x, cos, sin):
        return calls.rotary(x, cos, sin, False, gpu)
    return sys.modules["torch"].ops.samebits.rotary.default(x, cos, sin, False, gpu)


def dropout_add_layer_norm(
    x: Any,
    residual: Any,
    weight: Any,
    bias: Any = None,
    *,
    p: float = 0.0,
    seed: Any = None,
    eps: float = 1e-5,
    gpu: Gpu | None = None,
) -> tuple[Any, Any]:
    """Return `layer_norm(sums)` in x's type, and `sums = residual + dropout(x)` in the residual's type.

    Args:
        x: Shape (..., width), in fp32, fp16 or bf16. The other arrays may each have any of those formats.
        residual: The same shape as x.
        weight: Shape (width,).
        bias: Shape (width,).
        p: The share of x's elements to drop. The others are multiplied by 1 / (1 - p).
        seed: With an element's row and column, it decides whether that is dropped. It is an integer from 0 to
            2^30 - 1, or an array of one int32 beside x, which lets a CUDA graph drop other elements at each replay.
        eps: Is added to the variance.
        gpu: For arrays on the CPU, the GPU whose bits to give.

    Example:
        >>> x = np.ones(4, np.float32)
        >>> sb.kernels.dropout_add_layer_norm(x, x, x, p=0.5, seed=0, eps=3, gpu="h100")[1]
        array([1., 3., 3., 3.], dtype=float32)
    """
    p, eps = _number("p", p), _number("eps", eps)
    if seed is not None and not (is_tensor(seed) or isinstance(seed, np.ndarray)):
        seed = int(seed) if isinstance(seed, np.integer) else seed
        check_range("seed", seed, 0, _SEEDS - 1)
        seed = x.new_full((1,), seed, dtype=sys.modules["torch"].int32) if is_tensor(x) else np.full(1, seed, np.int32)
    arguments = x, residual, weight, bias, seed, p, eps, gpu
    if not _through_torch(gpu, *(each for each in arguments[:5] if each is not None)):
        return calls.dropout_add_layer_norm(*arguments)
    return sys.modules["torch"].ops.samebits.dropout_add_layer_norm.default(*arguments)  # type: ignore[no-any-return]


def _number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float | np.floating):
        raise BadType(f"{name} must be a number, not {value!r:.40}")
    return float(value)


def _check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise BadType(f"{name} must be True or False, not {value!r:.40}")


def _through_torch(gpu: object, *arrays: Any) -> bool:
    """Return whether a call can go through the PyTorch operator. Forward-mode derivatives are refused here."""
    if not (tensors := [x for x in arrays if is_tensor(x)]):
        return False
    torch = sys.modules["torch"]
    duals = torch.autograd.forward_ad
    if getattr(duals, "_current_level", 0) >= 0 and any(duals.unpack_dual(x).tangent is not None for x in tensors):
        no_derivative()
    if len(tensors) == len(arrays) and (gpu is None or isinstance(gpu, str)):
        return bool(_registered())
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        warnings.warn("the result has no gradient, which needs tensors for all arrays and a name for gpu", stacklevel=3)
    return False


def _is_unobserved(*tensors: Any) -> bool:
    """Return whether these are plain GPU tensors, and no compiler, mode or gradient needs to see the operator."""
    torch = sys.modules["torch"]
    if torch.compiler.is_compiling() or torch.overrides.has_torch_function(tensors):
        return False
    if torch._C._dispatch_tls_local_include_set().raw_repr() & ~_usual_keys():
        return False
    for x in tensors:
        is_plain = type(x) is torch.Tensor or type(x) is torch.nn.Parameter
        if not (is_plain and x.is_cuda) or x.is_neg() or (x.requires_grad and torch.is_grad_enabled()):
            return False
    return True


@functools.cache
def _usual_keys() -> int:
    """Return the bits of the dispatch keys that a thread has when no mode, tracer or transform is on."""
    keys, key_set = sys.modules["torch"]._C.DispatchKey, sys.modules["torch"]._C.DispatchKeySet
    return int(key_set(keys.BackendSelect).add(keys.ADInplaceOrView).raw_repr())


def _run_while_compiling(function: Callable[..., Any]) -> Callable[..., Any]:
    """Do what `torch.compiler.assume_constant_result` does, without the slow import of the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@_run_while_compiling
def _format_name(dtype: object) -> str:
    return as_format(dtype).name


def _written(activation: object) -> str | None:
    """Return an activation's text, outside any `torch.compile` graph, which would miss changes in its closure."""
    compiler = sys.modules["torch"].compiler
    if not (activation is None or isinstance(activation, str)) and compiler.is_dynamo_compiling():
        return compiler.disable(epilogue.written)(activation)  # type: ignore[no-any-return]
    return epilogue.written(activation)


@_run_while_compiling
def _registered() -> bool:
    return bool(operators.register())


if "torch" in sys.modules:
    operators.register()
