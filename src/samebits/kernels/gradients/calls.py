"""Allocating the results of backward passes, and launching their kernels. `dry` is as in `kernels.calls`."""

import math
from typing import Any, NamedTuple

from samebits.base.errors import BadValue
from samebits.formats.format import FP32, as_format
from samebits.kernels import calls
from samebits.kernels.arguments import new
from samebits.kernels.gradients import activations, attention, rows
from samebits.kernels.invariant.attention import Form
from samebits.kernels.invariant.rows import layer_sums
from samebits.units.catalog import Gpu

_MOST_FEATURES = 256  # of a key and a value together, for one thread block to hold both gradients


class Mask(NamedTuple):
    """What hides attention's weights: a bias, its ranges for each band of queries and of keys, and dropout's seeds."""

    bias: Any = None
    of_queries: Any = None
    of_keys: Any = None
    seeds: Any = None


def attention_gradients(
    operands: tuple[Any, ...],
    out: Any,
    log_sums: Any,
    d_out: Any,
    into: tuple[Any, ...],
    mask: Mask,
    form: Form,
    gpu: Gpu | None,
) -> None:
    """Fill `into` with the gradients of the operands q, k and v, and of the bias if it has a fourth array."""
    (q, k, _), (d_q, d_k, d_v, *d_bias) = operands, into
    attention.mean_gradients(out, d_out, means := new(tuple(q.shape[:3]), FP32, q), gpu=gpu)
    common = mask.seeds, d_out, log_sums, means
    attention.query_gradient(*operands, mask.bias, mask.of_queries, *common, d_q, form, gpu=gpu)
    if d_bias:
        attention.bias_gradient(*operands, mask.bias, *common, d_bias[0], form, gpu=gpu)
    turned, sharing = None if mask.bias is None else mask.bias.swapaxes(2, 3), q.shape[1] // k.shape[1]
    is_small = form.size + form.value_size <= _MOST_FEATURES
    for results in [(d_k, d_v)] if is_small else [(d_k, None), (None, d_v)]:
        attention.key_gradients(*operands, turned, mask.of_keys, *common, *results, sharing, form, gpu=gpu)


def attention_backward(
    q: Any, k: Any, v: Any, out: Any, log_sums: Any, d_out: Any, causal: bool, gpu: Gpu | None, dry: bool = False
) -> tuple[Any, ...]:
    q, k, v, format = calls.attention_operands(q, k, v, dry)
    _check_shapes(tuple(q.shape), out, d_out)
    _check_shapes(tuple(q.shape[:3]), log_sums)
    results = tuple(new(tuple(x.shape), format, q) for x in (q, k, v))
    if not dry:
        form = Form(q.shape[3], q.shape[3], 1 / math.sqrt(q.shape[3]), is_causal=causal)
        attention_gradients((q, k, v), out, log_sums, d_out, results, Mask(), form, gpu)
    return results


def _check_shapes(expected: tuple[int, ...], *arrays: Any) -> None:
    for x in arrays:
        if x is not None and tuple(x.shape) != expected:
            raise BadValue(f"expected an array of shape {expected}, as in the forward pass, found {tuple(x.shape)}")


def activation_backward(
    sums: Any, d_out: Any, activation: str | None, dtype: str, gpu: Gpu | None, dry: bool = False
) -> Any:
    """Return the gradient of a product's sums, in this type."""
    _check_shapes(tuple(d_out.shape), sums)
    result = new(tuple(d_out.shape), as_format(dtype), d_out)
    if not dry:
        matrices = (x if x is None else calls.as_rows(x) for x in (sums, d_out, result))
        activations.activation_gradient(*matrices, activation, gpu=gpu)
    return result


def column_sums(terms: Any, dtype: str, gpu: Gpu | None, dry: bool = False) -> Any:
    """Sum along every axis but the last."""
    terms, _ = calls.floats(terms, "terms", dry)
    result = new(tuple(terms.shape[-1:]), as_format(dtype), terms)
    if not dry:
        _sum_columns(calls.as_rows(terms), (None, None, None), result, gpu)
    return result


def _sum_columns(terms: Any, normed: tuple[Any, Any, Any], into: Any, gpu: Gpu | None) -> None:
    """Sum each chunk of rows, and then the chunks in order. `normed` is x and its statistics, as in `column_parts`."""
    (x, means, factors), parts = normed, new((-(-len(terms) // rows.CHUNK), terms.shape[1]), FP32, terms)
    rows.column_parts(terms.T, None if x is None else x.T, means, factors, parts, gpu=gpu)
    layer_sums(parts[:, None], into[None], False, gpu=gpu)


class NormGradients(NamedTuple):
    """The arrays to fill. All but the first may be None. The first two are matrices."""

    x: Any
    dropped: Any
    weight: Any
    bias: Any


def norm_gradients(
    x: Any,
    weight: Any,
    d_out: Any,
    into: NormGradients,
    eps: float,
    is_centred: bool,
    gpu: Gpu | None,
    d_direct: Any = None,
    seed: Any = None,
    p: float = 0.0,
) -> None:
    """Fill in the gradients of a layer norm or an RMS norm. `rows.norm_gradient` describes the last arguments."""
    means, factors = new((len(x),), FP32, x) if is_centred else None, new((len(x),), FP32, x)
    rows.norm_gradient(x, weight, d_out, d_direct, seed, into.x, into.dropped, means, factors, eps, p, gpu=gpu)
    if into.weight is not None:
        _sum_columns(d_out, (x, means, factors), into.weight, gpu)
    if into.bias is not None:
        _sum_columns(d_out, (None, None, None), into.bias, gpu)


def dropout_add_layer_norm_backward(
    sums: Any, weight: Any, seed: Any, d_out: Any, d_sums: Any, p: float, eps: float, gpu: Gpu | None, dry: bool = False
) -> tuple[Any, ...]:
    """Return the gradients of x, the residual, the weight and the bias. The last is in float32."""
    calls.check_dropout(p, seed)
    _check_shapes(tuple(sums.shape), d_out, d_sums)
    _check_shapes(tuple(sums.shape[-1:]), weight)
    d_x, d_residual, d_weight = (new(tuple(x.shape), as_format(x.dtype), sums) for x in (d_out, sums, weight))
    d_bias = new(tuple(weight.shape), FP32, sums)
    if not dry:
        into = NormGradients(calls.as_rows(d_residual), calls.as_rows(d_x), d_weight, d_bias)
        dropout = calls.as_rows(d_sums), seed.reshape(1) if p else None, p
        norm_gradients(calls.as_rows(sums), weight, calls.as_rows(d_out), into, eps, True, gpu, *dropout)
    return d_x, d_residual, d_weight, d_bias
