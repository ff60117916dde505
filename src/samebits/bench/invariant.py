"""Define the problems on which the kernels of `sb.torch.invariant` are timed, other than its products."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from samebits.base.errors import optional
from samebits.bench.problems import Attention, Draw, Expected, SameShape, Shape, picked
from samebits.formats.arrays import Array, to_numpy
from samebits.formats.casting import round_to
from samebits.formats.format import FP64, Format
from samebits.gemm.shapes import spread

_HEADS, _ROWS = 2, 16  # in a sample
_SHARING = 4  # query heads for each key head, as in Llama 3 8B
EPSILON = 1e-5


def attention(q: Any, k: Any, v: Any, mask: Any = None, causal: bool = False) -> Any:
    kernel = optional("samebits.torch.invariance.attention", "torch").scaled_dot_product_attention
    return kernel(q, k, v, mask, is_causal=causal, enable_gqa=True)


def rms_norm(x: Any, weight: Any) -> Any:
    return optional("samebits.torch.invariance.rows", "torch").rms_norm(x, [len(weight)], weight, EPSILON)


def _predicted(function: Callable[..., Any], gpu: str, *inputs: Any) -> Array:
    """Run one of the functions above in the interpreter."""
    run = optional("samebits.torch.invariance.run", "torch")
    with run.opened(run.Invariance(gpu)):
        return to_numpy(function(*(x.cpu() for x in inputs)), "a sample")


@dataclass(frozen=True)
class Prefill(Attention):
    """Attention in the invariant order. A sample of the queries is checked, since none depends on another."""

    def expected(self, inputs: Sequence[Any], gpu: str, rng: np.random.Generator) -> Expected:
        torch, (batch, heads, length, _) = optional("torch", "torch"), self.shape
        chosen, rows = spread(batch * heads, _HEADS, rng), spread(length, _ROWS, rng)
        q, k, v = (x.flatten(0, 1)[None, chosen.tolist()] for x in inputs)
        q = q[:, :, rows.tolist()]
        mask = torch.from_numpy((np.arange(length) <= rows[:, None]) | (not self.causal))
        own = _predicted(attention, gpu, q, k, v, mask)[0]
        exact, bound = self.bounds(picked(q[0]), picked(k[0]), picked(v[0]), rows, gpu)
        return Expected(lambda out: picked(out.flatten(0, 1), chosen, rows), {"the interpreter": own}, exact, bound)


@dataclass(frozen=True)
class Decoding(Attention):
    """One query for each head, four of which share their keys. The shape's length is that of the keys."""

    causal: bool = False

    @property
    def operations(self) -> int:
        return 4 * math.prod(self.shape)

    @property
    def results(self) -> list[tuple[Shape, Format]]:
        return [((*self.shape[:2], 1, self.shape[3]), self.dtype)]

    def inputs(self, draw: Draw, torch: Any) -> tuple[Any, ...]:
        batch, heads, length, size = self.shape
        keys = batch, heads // math.gcd(heads, _SHARING), length, size
        return tuple(
            draw(*shape).to(getattr(torch, self.dtype.type_name)) for shape in (self.results[0][0], keys, keys)
        )

    def sharpened(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        """Turn inputs into ones with a narrow bound: each query equals its last key, which gets much of the weight."""
        q, k, v = inputs
        return k[:, :, -1:].repeat_interleave(q.shape[1] // k.shape[1], 1), k.clone(), v.clone()

    def expected(self, inputs: Sequence[Any], gpu: str, rng: np.random.Generator) -> Expected:
        grouped = math.prod(inputs[1].shape[:2]), -1, self.shape[3]  # a key head's queries become its rows
        chosen = spread(grouped[0], _HEADS, rng)
        q, k, v = (x.reshape(grouped)[None, chosen.tolist()] for x in inputs)
        own = _predicted(attention, gpu, q, k, v)[0]
        exact, bound = self.bounds(picked(q[0]), picked(k[0]), picked(v[0]), np.arange(q.shape[2]), gpu)
        return Expected(lambda out: picked(out.reshape(grouped), chosen), {"the interpreter": own}, exact, bound)


@dataclass(frozen=True)
class RmsNorm(SameShape):
    """RMS norm with a weight. The shape is (rows, width)."""

    def inputs(self, draw: Draw, torch: Any) -> tuple[Any, ...]:
        return tuple(draw(*shape).to(getattr(torch, self.dtype.type_name)) for shape in (self.shape, self.shape[1:]))

    def sharpened(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        """The bound is narrow on any inputs."""
        return tuple(x.clone() for x in inputs)

    def expected(self, inputs: Sequence[Any], gpu: str, rng: np.random.Generator) -> Expected:
        """The bound allows a float32 sum in any order, and two roundings to the format."""
        rows = spread(self.shape[0], _ROWS, rng)
        sample = inputs[0][rows.tolist()], inputs[1]
        x, weight = (round_to(picked(each), FP64) for each in sample)
        exact = x / np.sqrt((x * x).mean(1, keepdims=True) + EPSILON) * weight
        step = 2.0**-self.dtype.fraction_bits
        bound = np.abs(exact) * np.expm1(step + (self.shape[1] + 16) * 2.0**-24) + step * 2.0**self.dtype.min_exponent
        known = {"the interpreter": _predicted(rms_norm, gpu, *sample)}
        return Expected(lambda output: picked(output, rows), known, exact, bound)
