"""Define the problems that are timed: their inputs, and how a sample of their output is checked on the CPU."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from samebits.formats.arrays import Array, to_numpy, words_of
from samebits.formats.casting import round_to
from samebits.formats.format import BF16, FP32, FP64, Format
from samebits.gemm.bounds import rounding_bound
from samebits.gemm.operands import Operands
from samebits.gemm.products import matmul, unit_for
from samebits.gemm.shapes import spread
from samebits.kernels import flash, gemm
from samebits.plans.call import operation
from samebits.plans.library import plan_for
from samebits.tile.launches.interpreter import Part

Shape = tuple[int, ...]
Draw = Callable[..., Any]
"""Returns a float32 tensor of the given shape, drawn from the standard normal distribution."""

_GELU_FORMS = 4.8e-4  # the most by which GELU's tanh approximation differs from its erf definition
_SIDE, _HEADS, _QUERIES = 256, 2, 16  # a sample's rows and columns for a GEMM; its heads and queries for attention


def by(shape: Shape) -> str:
    """Write a shape as the command line does, such as 128x4096x4096."""
    return "x".join(map(str, shape))


class Expected(NamedTuple):
    """What a sample of the outputs should be.

    Attributes:
        pick: Takes the sample from a whole output.
        known: The sample's bits under each known order of operations, with samebits's own first.
        exact: The sample in exact arithmetic.
        bound: How far rounding can take each output from `exact`.
    """

    pick: Callable[[Any], Any]
    known: dict[str, Array]
    exact: Array
    bound: Array


def picked(x: Any, *indices: Array) -> Array:
    """Copy part of a tensor to the host. The n-th of `indices` selects along the n-th axis."""
    words = words_of(x.detach())
    for axis, each in enumerate(indices):
        words = words[(slice(None),) * axis + (each.tolist(),)]
    return to_numpy(words.view(x.dtype), "a sample")


@dataclass(frozen=True)
class GemmProblem:
    """The product a @ b, or gelu(a @ b + bias) if `fused`. A `transposed` b is stored like a linear layer's weight."""

    shape: Shape
    dtype: Format
    transposed: bool = True
    fused: bool = False

    def __str__(self) -> str:
        return f"{by(self.shape)} {self.dtype}{' b.T' if self.transposed else ''}"

    @property
    def operations(self) -> int:
        return 2 * math.prod(self.shape)

    @property
    def results(self) -> list[tuple[Shape, Format]]:
        """Each output's shape and format."""
        return [(self.shape[:2], BF16 if self.dtype.word.itemsize == 1 else self.dtype)]

    def inputs(self, draw: Draw, torch: Any) -> tuple[Any, ...]:
        """Draw the operands. A fused product's b is scaled so that the activation sees values near 1."""
        (m, n, k), dtype = self.shape, getattr(torch, self.dtype.type_name)
        b = draw(n, k).T if self.transposed else draw(k, n)
        return tuple(x.to(dtype) for x in ((draw(m, k), b * k**-0.5, draw(n)) if self.fused else (draw(m, k), b)))

    def sharpened(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        """Turn inputs into ones with a narrow bound, since on long random sums the bound lets much through.

        Each sum becomes zeros and about 900 terms of 1 or -1, which any unit adds exactly in any order.
        """
        k = self.shape[2]
        least = NormalDist().inv_cdf(1 - min(0.9, 30 / k**0.5) / 2)
        a, b = inputs[0].float(), inputs[1].float() * (k**0.5 if self.fused else 1)
        return *((x.sign() * (x.abs() > least)).to(inputs[0].dtype) for x in (a, b)), *(x.round() for x in inputs[2:])

    def expected(self, inputs: Sequence[Any], gpu: str, rng: np.random.Generator) -> Expected:
        (m, n, k), out = self.shape, self.results[0][1]
        rows, columns = spread(m, _SIDE, rng), spread(n, _SIDE, rng)
        a, b = picked(inputs[0], rows), picked(inputs[1].T, columns).T
        bias = picked(inputs[2], columns) if self.fused else None
        own = gemm(a, b, bias=bias, activation="gelu" if self.fused else None, out_dtype=out, gpu=gpu)
        known = {"the interpreter": own}
        x = Operands(a, b, bias).exact()
        exact, bound = x.product(), rounding_bound(x, [unit_for(a, b, gpu, None)], out, nearest=not self.fused)
        if self.fused:
            bound = 1.13 * bound + _GELU_FORMS + np.abs(exact) * 2.0**-11  # GELU's greatest slope; tanh.approx's error
            exact = exact * np.vectorize(math.erfc)(exact * -(0.5**0.5)) / 2
            bound += (np.abs(exact) + bound) * 2.0 ** -(out.fraction_bits + 1)
        else:
            plan = plan_for(operation(self.dtype, self.transposed), m, n, k, self.dtype, gpu=gpu, out_dtype=out)
            known[str(plan)] = matmul(a, b, gpu=gpu, plan=plan, out_dtype=out)
        return Expected(lambda output: picked(output, rows, columns), known, exact, bound)


@dataclass(frozen=True)
class Attention:
    """Scaled dot-product attention. The shape is (batch, heads, length, head size)."""

    shape: Shape
    dtype: Format
    causal: bool

    def __str__(self) -> str:
        return f"{by(self.shape)} {self.dtype}{' causal' if self.causal else ''}"

    @property
    def operations(self) -> int:
        return 4 * math.prod(self.shape) * self.shape[2] // (2 if self.causal else 1)

    @property
    def results(self) -> list[tuple[Shape, Format]]:
        return [(self.shape, self.dtype)]

    def inputs(self, draw: Draw, torch: Any) -> tuple[Any, ...]:
        return tuple(draw(*self.shape).to(getattr(torch, self.dtype.type_name)) for _ in range(3))

    def sharpened(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        """Turn inputs into ones with a narrow bound: each query equals its own key, which gets much of the weight."""
        return inputs[1].clone(), *(x.clone() for x in inputs[1:])

    def expected(self, inputs: Sequence[Any], gpu: str, rng: np.random.Generator) -> Expected:
        batch, heads, length, size = self.shape
        chosen, rows = spread(batch * heads, _HEADS, rng), spread(length, _QUERIES, rng)
        q, k, v = (picked(x.flatten(0, 1), chosen)[None] for x in inputs)
        own = np.zeros_like(q)
        parts = [Part((0, head), rows, np.arange(1)) for head in range(len(chosen))]
        flash.attention._sampled(parts, q, k, v, own, size, self.causal, gpu=gpu)
        exact, bound = self.bounds(q[0][:, rows], k[0], v[0], rows, gpu)
        known = {"the interpreter": own[0][:, rows]}
        return Expected(lambda output: picked(output.flatten(0, 1), chosen, rows), known, exact, bound)

    def bounds(self, q: Array, k: Array, v: Array, rows: Array, gpu: str) -> tuple[Array, Array]:
        """Return the exact output of some heads' queries, which are the `rows` of the whole, and its rounding bound.

        If each weight has a relative error of at most e, the output's error is at most
        e * (weights @ |v| + |output|) / (1 - e).
        """
        length, size = self.shape[2:]
        unit, step = unit_for(q, k, gpu, None), 2.0 ** -(self.dtype.fraction_bits + 1)
        exacts, bounds = [], []
        for queries, keys, values in zip(*(round_to(x, FP64) for x in (q, k, v)), strict=True):
            x = Operands(queries, keys.T, scale_a=np.array(size**-0.5)).exact()
            scores = np.where(self.causal & (np.arange(length) > rows[:, None]), -np.inf, x.product())
            weights = np.exp(scores - scores.max(1, keepdims=True))
            weights /= weights.sum(1, keepdims=True)
            slip = (rounding_bound(x, [unit], FP32) + (1 + np.abs(x.product())) * 2.0**-20).max(1, keepdims=True)
            share = np.expm1(slip + step + (length + 256) * 2.0**-23)  # scores and exp2 + weights' format + sums
            exact, underflow = weights @ values, np.abs(values).sum(0) * step * 2.0**self.dtype.min_exponent
            bound = share * (weights @ np.abs(values) + np.abs(exact)) / (1 - share) + underflow
            exacts.append(exact)
            bounds.append(bound + (np.abs(exact) + bound) * step)
        return np.stack(exacts), np.stack(bounds)


@dataclass(frozen=True)
class SameShape:
    """A problem whose results have its own shape and format."""

    shape: Shape
    dtype: Format

    def __str__(self) -> str:
        return f"{by(self.shape)} {self.dtype}"

    @property
    def operations(self) -> int:
        return 4 * math.prod(self.shape)

    @property
    def results(self) -> list[tuple[Shape, Format]]:
        return [(self.shape, self.dtype)]
