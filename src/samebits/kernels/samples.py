"""Sample launches of the shipped kernels, by name and size, for `samebits kernel` and `samebits selftest`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from samebits import tile
from samebits.base.errors import BadValue
from samebits.base.wording import listed
from samebits.formats.format import FP32, Format
from samebits.kernels import flash, fused_norm, products, rotation
from samebits.kernels.calls import HALVES, HEAD_SIZES
from samebits.kernels.gradients.attention import key_gradients, query_gradient
from samebits.kernels.invariant import rows
from samebits.kernels.invariant.attention import Form
from samebits.kernels.products import Step
from samebits.plans.call import FP8_FORMATS, natural_output

PRODUCTS = ("gemm", "fused", "three-pass")
OF_HEADS = ("attention", "causal", "query-gradient", "key-gradients", "rotary", "add-norm")
NAMES = PRODUCTS + OF_HEADS
Make = Callable[[Format, tuple[int, ...]], Any]


def steps(name: str, format: Format, shape: tuple[int, ...], make: Make, turned: bool) -> tuple[list[Step], Any]:
    """Return the launches for a named kernel, and the array that the last of them fills.

    Args:
        shape: M, N and K, or else the heads, the length and D.
        make: Allocates a row-major array of a format and shape.
        turned: Whether b is stored transposed, as N x K.
    """
    if name not in NAMES:
        raise BadValue(f"there is no kernel {name!r:.40}; choose {listed(NAMES)}")
    if format not in (formats := HALVES + FP8_FORMATS if name in PRODUCTS else HALVES):
        raise BadValue(f"{name} takes {listed(formats)}, not {format}")
    if name in OF_HEADS:
        if shape[2] not in HEAD_SIZES:
            raise BadValue(f"{name}'s shape is HEADSxLENGTHxD, where D is {listed(HEAD_SIZES)}, not {shape[2]}")
        step, out = _of_heads(name, format, shape, make)
        return [step], out
    m, n, k = shape
    a, b = make(format, (m, k)), make(format, (n, k)).T if turned else make(format, (k, n))
    out = make(result := natural_output(format), (m, n))
    bias, activation = (None, None) if name == "gemm" else (make(result, (n,)), tile.gelu)
    between = partial(make, FP32, (m, n)) if name == "three-pass" else None
    return products.steps(a, b, out, bias, activation, between), out


def _of_heads(name: str, format: Format, shape: tuple[int, ...], make: Make) -> tuple[Step, Any]:
    heads, length, size = shape
    if name == "rotary":
        x, out = (make(format, (1, heads, 2, length, size // 2)) for _ in range(2))
        cos, sin = (make(format, (1, length, size // 2)) for _ in range(2))
        return Step(rotation.rotary, (x, cos, sin, out, False)), out
    if name == "add-norm":  # of rows that hold all the heads, with no dropout
        if not (blocks := rows.held_blocks(width := heads * size, format.itemsize)):
            raise BadValue(f"add-norm is one kernel only for rows of up to 8 KiB, not {heads} x {size} values")
        x, residual, sums, out = (make(format, (length, width)) for _ in range(4))
        arguments = x, residual, None, make(format, (width,)), make(format, (width,)), sums, out, 0.0, 1e-5, blocks
        return Step(fused_norm.dropout_add_layer_norm, arguments), out
    *inputs, out = (make(format, (1, *shape)) for _ in "qkvo")
    if name in ("attention", "causal"):
        return Step(flash.attention, (*inputs, out, size, name == "causal")), out
    d_out, log_sums, means = make(format, (1, *shape)), make(FP32, (1, heads, length)), make(FP32, (1, heads, length))
    common, form = (*inputs, None, None, None, d_out, log_sums, means), Form(size, size, size**-0.5, is_causal=True)
    if name == "query-gradient":
        return Step(query_gradient, (*common, out, form)), out
    return Step(key_gradients, (*common, out, make(format, (1, *shape)), 1, form)), out
