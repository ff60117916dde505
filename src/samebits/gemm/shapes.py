"""Apply `np.matmul`'s rules for shapes, to turn a caller's arrays into an `EngineProduct`."""

import itertools
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from samebits.base.errors import BadValue
from samebits.engines.product import Coded, EngineProduct
from samebits.engines.schedule import TermSchedule
from samebits.formats.arrays import Array, byte_strides, is_tensor
from samebits.formats.format import FP32, Format
from samebits.units.unit import Unit


def result_shape(a: Sequence[int], b: Sequence[int]) -> tuple[int, ...]:
    a, b = tuple(a), tuple(b)
    if not a or not b:
        raise BadValue(f"{'b' if a else 'a'} is a scalar; a product needs vectors or matrices")
    k = b[-2] if len(b) > 1 else b[0]
    if a[-1] != k:
        hint = "; is b transposed?" if b[-1] == a[-1] else ""
        raise BadValue(f"K does not match: a has shape {a}, so K = {a[-1]}, but b has shape {b}, so K = {k}{hint}")
    try:
        batch = np.broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        raise BadValue(f"the batch dimensions of a {a} and b {b} do not broadcast") from None
    return (*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def as_matrices(a: Array, b: Array) -> tuple[Array, Array]:
    """Turn a vector a into a row, and a vector b into a column."""
    return np.atleast_2d(a), b[:, None] if b.ndim == 1 else b


def arrange(
    unit: Unit,
    a: Any,
    b: Any,
    out: Format,
    *,
    c: Coded | None = None,
    bias: Coded | None = None,
    scales: tuple[Any, Any] | None = None,
    factors: tuple[Any, Any] | None = None,
    plan: TermSchedule | None = None,
) -> tuple[Any, EngineProduct]:
    """Allocate the result's bit patterns, and describe the product that fills them. No operand is copied.

    a, b and the scales are bit patterns of the unit's formats, and the factors are bit patterns of fp32. Either all are
    NumPy arrays or all are CUDA tensors.
    """
    shape = result_shape(a.shape, b.shape)
    batch = shape[: max(a.ndim, b.ndim, 2) - 2]
    m, n = a.shape[-2] if a.ndim > 1 else 1, b.shape[-1] if b.ndim > 1 else 1
    d = _empty(shape, out, a)

    def left(x: Any, format: Format) -> Coded:
        return Coded(_broadcast(x, (*batch, m, x.shape[-1])), format)

    def right(x: Any, format: Format) -> Coded:
        x = x if x.ndim > 1 else x[:, None]
        return Coded(_broadcast(x, (*batch, *x.shape[-2:])), format)

    by_row, shared = {"a": left(a, unit.a)}, {"b": right(b, unit.b)}
    for name, x in {"c": c, "bias": bias, "d": Coded(d, out)}.items():
        if x:
            words = x.words if name == "d" else fitted(x.words, shape, name, "the result's")
            by_row[name] = Coded(words.reshape(*batch, m, n), x.format)
    if factors:
        for name, x, lines in zip("ab", factors, ((m, 1), (1, n)), strict=True):
            whose = f"one for each {'row' if name == 'a' else 'column'}, which is"
            lines_of = fitted(x, (*batch, *lines), f"scale_{name}", whose)
            by_row[f"{name}_factor"] = Coded(_broadcast(lines_of, (*batch, m, n)), FP32)
    if scales and unit.a.scale:
        a_shape, b_shape = list(a.shape), list(b.shape)
        a_shape[-1] = b_shape[max(-2, -b.ndim)] = -(-a.shape[-1] // unit.a.scale_block)
        whose = f"one for each {unit.a.scale_block} along K, which is"
        by_row["a_scales"] = left(fitted(scales[0], tuple(a_shape), "scale_a", whose), unit.a.scale)
        shared["b_scales"] = right(fitted(scales[1], tuple(b_shape), "scale_b", whose), unit.a.scale)

    # A stack of short matrices against one b is one tall matrix, for which b is packed far less often.
    if math.prod(batch) > 1 and math.prod(b.shape[:-2]) == 1 and all(_stacks(x.words) for x in by_row.values()):
        rows = math.prod(batch) * m
        by_row = {name: Coded(x.words.reshape(rows, x.words.shape[-1]), x.format) for name, x in by_row.items()}
        shared = {name: Coded(x.words[(0,) * len(batch)], x.format) for name, x in shared.items()}
    return d, EngineProduct(unit, plan=plan, **by_row, **shared)


def _stacks(x: Any) -> bool:
    """Whether all the rows of a batch lie one stride apart."""
    axes = [(extent, stride) for extent, stride in zip(x.shape[:-1], byte_strides(x), strict=False) if extent != 1]
    return all(outer == extent * inner for (_, outer), (extent, inner) in itertools.pairwise(axes))


def _broadcast(x: Any, shape: tuple[int, ...]) -> Any:
    return x.expand(shape) if is_tensor(x) else np.broadcast_to(x, shape)


def fitted(x: Any, shape: tuple[int, ...], name: str, whose: str) -> Any:
    try:
        return _broadcast(x, shape)
    except (ValueError, RuntimeError):
        raise BadValue(f"{name} has shape {tuple(x.shape)}, which does not broadcast to {whose} {shape}") from None


def _empty(shape: tuple[int, ...], format: Format, beside: Any) -> Any:
    if is_tensor(beside):
        return beside.new_empty(shape, dtype=getattr(sys.modules["torch"], f"int{8 * format.itemsize}"))
    try:
        return np.empty(shape, format.word)
    except ValueError:
        raise BadValue(f"a result of shape {shape} is larger than any array can be") from None


def spread(size: int, count: int, rng: np.random.Generator) -> Array:
    """Sample `count` indices: one at random from each of `count` equal ranges, including the first and the last."""
    edges = np.arange(min(size, count) + 1) * size // min(size, count)
    chosen = rng.integers(edges[:-1], edges[1:])
    chosen[[0, -1]] = 0, size - 1
    return chosen
