"""Define the problems on which training's kernels are timed: attention's backward pass, rotary and the fused norm."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from samebits.base.errors import optional
from samebits.bench.invariant import EPSILON
from samebits.bench.problems import Draw, Expected, SameShape, Shape, picked
from samebits.formats.arrays import Array
from samebits.formats.casting import round_to
from samebits.formats.format import FP64, Format
from samebits.gemm.shapes import spread
from samebits.kernels import dropout_add_layer_norm, fused_norm, rotary
from samebits.kernels.gradients import attention as kernels
from samebits.kernels.gradients.calls import attention_backward
from samebits.kernels.invariant.attention import Form
from samebits.kernels.logarithm import LOG2_E
from samebits.scalar.maths import uniform
from samebits.tile.launches.interpreter import Part

Contenders = dict[str, Callable[..., Any]]
_HEADS, _ROWS = 2, 16  # in a sample
_SEED = 1


@dataclass(frozen=True)
class TrainingProblem(SameShape):
    """A problem of training, checked on its ordinary inputs."""

    def sharpened(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        """The bound is narrow on any inputs."""
        return tuple(x.clone() for x in inputs)

    def _rounded(self, exact: Array, bound: Array) -> Array:
        """Add to a bound the error of rounding to the format."""
        step = 2.0 ** -(self.dtype.fraction_bits + 1)
        return np.asarray(bound + (np.abs(exact) + bound + 2.0**self.dtype.min_exponent) * step)


@dataclass(frozen=True)
class AttentionBackward(TrainingProblem):
    """The gradients of q, k and v, given attention's result, the log of its denominators, and the result's gradient."""

    causal: bool

    def __str__(self) -> str:
        return f"{super().__str__()}{' causal' if self.causal else ''}"

    @property
    def operations(self) -> int:
        """By custom this counts five products, however many a kernel computes."""
        return 10 * math.prod(self.shape) * self.shape[2] // (2 if self.causal else 1)

    @property
    def results(self) -> list[tuple[Shape, Format]]:
        return 3 * super().results

    def inputs(self, draw: Draw, torch: Any) -> tuple[Any, ...]:
        return self._with_forward_pass(*(draw(*self.shape).to(getattr(torch, self.dtype.type_name)) for _ in range(4)))

    def sharpened(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        """Turn inputs into ones with a narrow bound: each query is half its own key, which gets much of the weight."""
        _, k, v, *_, d_out = inputs
        return self._with_forward_pass(k / 2, k.clone(), v.clone(), d_out.clone())

    def _with_forward_pass(self, q: Any, k: Any, v: Any, d_out: Any) -> tuple[Any, ...]:
        out, log_sums = q.new_empty(q.shape), q.new_empty(q.shape[:3]).float()
        hidden = log_sums.new_full((q.shape[2],) * 2, -math.inf if self.causal else 0).triu_(1)
        for head in np.ndindex(self.shape[:2]):
            scores = hidden.addmm(q[head].float(), k[head].float().T, alpha=self.shape[3] ** -0.5)
            out[head], log_sums[head] = scores.softmax(-1) @ v[head].float(), scores.logsumexp(-1)
        return q, k, v, out, log_sums, d_out

    def contenders(self, gpu: str) -> Contenders:
        torch, length = optional("torch", "torch"), self.shape[2]

        def ours(q: Any, k: Any, v: Any, out: Any, log_sums: Any, d_out: Any) -> Any:
            return attention_backward(q, k, v, out, log_sums * LOG2_E, d_out, self.causal, gpu)

        def cudnn(q: Any, k: Any, v: Any, out: Any, log_sums: Any, d_out: Any) -> Any:
            seed = q.new_empty((), dtype=torch.long)
            rest = log_sums[..., None], seed, seed, None, None, None, length, length, 0.0, self.causal
            return torch.ops.aten._scaled_dot_product_cudnn_attention_backward(d_out, q, k, v, out, *rest)

        def flash(q: Any, k: Any, v: Any, out: Any, log_sums: Any, d_out: Any) -> Any:
            seed, settings = q.new_empty(2, dtype=torch.uint64), optional("torch.utils.deterministic", "torch")
            rest = log_sums, None, None, length, length, 0.0, self.causal, seed, seed[0]
            before = torch.are_deterministic_algorithms_enabled(), settings.fill_uninitialized_memory
            try:
                torch.use_deterministic_algorithms(True)
                settings.fill_uninitialized_memory = False  # which would only slow it
                return torch.ops.aten._scaled_dot_product_flash_attention_backward(d_out, q, k, v, out, *rest)
            finally:
                torch.use_deterministic_algorithms(before[0])
                settings.fill_uninitialized_memory = before[1]

        return {"samebits": ours, "cuDNN": cudnn, "deterministic flash": flash}

    def expected(self, inputs: Sequence[Any], gpu: str, rng: np.random.Generator) -> Expected:
        batch, heads, length, size = self.shape
        chosen, rows = spread(batch * heads, _HEADS, rng), spread(length, _ROWS, rng)
        q, k, v, out, log_sums, d_out = given = [picked(x.flatten(0, 1), chosen)[None] for x in inputs]
        form, own = Form(size, size, 1 / math.sqrt(size), is_causal=self.causal), np.zeros((3, *q.shape), q.dtype)
        kernels.mean_gradients(out, d_out, means := np.empty_like(log_sums), gpu=gpu)
        parts = [Part((0, head), rows, np.arange(1)) for head in range(len(chosen))]
        common = q, k, v, None, None, None, d_out, log_sums * np.float32(LOG2_E), means
        kernels.query_gradient._sampled(parts, *common, own[0], form, gpu=gpu)
        kernels.key_gradients._sampled(parts, *common, own[1], own[2], 1, form, gpu=gpu)
        each = [self._bounds(rows, *head) for head in zip(*(round_to(x[0], FP64) for x in given), strict=True)]
        exact, bound = np.moveaxis(np.array(each), 0, 2)

        def pick(outputs: Any) -> Array:
            return np.stack([picked(x.flatten(0, 1), chosen, rows) for x in outputs])

        return Expected(pick, {"the interpreter": own[:, 0][:, :, rows]}, exact, self._rounded(exact, bound))

    def _bounds(self, rows: Array, *head: Array) -> tuple[list[Array], list[Array]]:
        """Return some rows of one head's three exact gradients, and their bounds before the last rounding.

        A weight may be rounded to the format twice. Each sum may lose a float32's last place at every term.
        """
        (q, k, v, out, log_sums, d_out), (length, size) = head, self.shape[2:]
        step, scale, every = 2.0**-self.dtype.fraction_bits, size**-0.5, np.arange(length)

        def terms(queries: Array, keys: Array) -> tuple[Array, Array, Array, Array]:
            """Return the weights and the scores' gradients, each followed by its bound."""
            weights = np.exp(q[queries] @ k[keys].T * scale - log_sums[queries, None])
            weights[self.causal & (keys > queries[:, None])] = 0
            slip = np.abs(q[queries]) @ np.abs(k[keys]).T * scale * size + 16 * (1 + np.abs(log_sums[queries, None]))
            share, products = np.expm1(step + (slip + length) * 2.0**-22), out[queries] * d_out[queries]
            d_scores = weights * (d_out[queries] @ v[keys].T - products.sum(1, keepdims=True))
            largest = np.abs(d_out[queries]) @ np.abs(v[keys]).T + np.abs(products).sum(1, keepdims=True)
            underflow = step * 2.0**self.dtype.min_exponent
            error = share * np.abs(d_scores) + (weights * size * 2.0**-21 + underflow) * largest + underflow / scale
            return weights, share * weights + underflow, d_scores * scale, error * scale

        *_, of_queries, queries_error = terms(rows, every)
        weights, weights_error, of_keys, keys_error = (x.T for x in terms(every, rows))
        exact = [of_queries @ k, of_keys @ q, weights @ d_out]
        return exact, [queries_error @ np.abs(k), keys_error @ np.abs(q), weights_error @ np.abs(d_out)]


@dataclass(frozen=True)
class Rotary(TrainingProblem):
    """Rotary embedding. The shape is (batch, heads, length, head size), and the tables have x's format."""

    def inputs(self, draw: Draw, torch: Any) -> tuple[Any, ...]:
        angles = 3 * draw(self.shape[2], self.shape[3] // 2)
        return tuple(
            x.to(getattr(torch, self.dtype.type_name)) for x in (draw(*self.shape), angles.cos(), angles.sin())
        )

    def contenders(self, gpu: str) -> Contenders:
        def eager(x: Any, cos: Any, sin: Any) -> Any:
            first, second = x.chunk(2, -1)
            return optional("torch", "torch").cat([first * cos - second * sin, second * cos + first * sin], -1)

        return {"samebits": lambda *inputs: rotary(*inputs, gpu=gpu), "PyTorch": eager}

    def expected(self, inputs: Sequence[Any], gpu: str, rng: np.random.Generator) -> Expected:
        """The bound allows each product to be rounded to the format."""
        chosen, rows = spread(math.prod(self.shape[:2]), _HEADS, rng), spread(self.shape[2], _ROWS, rng)
        sample = picked(inputs[0].flatten(0, 1), chosen, rows)[None], *(picked(x, rows) for x in inputs[1:])
        x, cos, sin = (round_to(each, FP64) for each in sample)
        along, across = x[0] * np.hstack([cos, cos]), np.roll(x[0], cos.shape[1], -1) * np.hstack([-sin, sin])
        bound = self._rounded(along + across, self._rounded(along, 0 * along) + self._rounded(across, 0 * across))
        known = {"the interpreter": rotary(*sample, gpu=gpu)[0]}
        return Expected(lambda output: picked(output.flatten(0, 1), chosen, rows), known, along + across, bound)


@dataclass(frozen=True)
class FusedNorm(TrainingProblem):
    """Dropout, a residual and a layer norm. The shape is (rows, width)."""

    p: float

    def __str__(self) -> str:
        return f"{super().__str__()} p={self.p}"

    @property
    def results(self) -> list[tuple[Shape, Format]]:
        return 2 * super().results

    def inputs(self, draw: Draw, torch: Any) -> tuple[Any, ...]:
        shapes = self.shape, self.shape, self.shape[1:], self.shape[1:]
        return tuple(draw(*shape).to(getattr(torch, self.dtype.type_name)) for shape in shapes)

    def contenders(self, gpu: str) -> Contenders:
        """PyTorch's dropout would drop other elements than ours, so its output could not be checked."""

        def eager(x: Any, residual: Any, weight: Any, bias: Any) -> Any:
            return optional("torch", "torch").layer_norm(
                sums := x + residual, weight.shape, weight, bias, EPSILON
            ), sums

        def ours(*inputs: Any) -> Any:
            return dropout_add_layer_norm(*inputs, p=self.p, seed=_SEED if self.p else None, eps=EPSILON, gpu=gpu)

        return {"samebits": ours} | ({} if self.p else {"PyTorch": eager})

    def expected(self, inputs: Sequence[Any], gpu: str, rng: np.random.Generator) -> Expected:
        """The sums have one right value. Their norm's bound allows float32 sums in any order."""
        rows, width = spread(self.shape[0], _ROWS, rng), self.shape[1]
        weight, bias = map(picked, inputs[2:])
        x, residual, out, sums = (np.zeros(self.shape, weight.dtype) for _ in range(4))  # most pages stay untouched
        x[rows], residual[rows] = (picked(each, rows) for each in inputs[:2])
        seed = np.full(1, _SEED, np.int32)
        arguments = x, residual, seed if self.p else None, weight, bias, sums, out, self.p, EPSILON, 0
        fused_norm.dropout_add_layer_norm._sampled([Part((), rows, np.arange(1))], *arguments, gpu=gpu)

        shares = (uniform(seed, rows[:, None], np.arange(width)) >= np.float32(self.p)) * np.float32(1 / (1 - self.p))
        added = round_to(
            round_to(x[rows].astype(np.float32) * shares + residual[rows].astype(np.float32), self.dtype), FP64
        )
        spreads, weight, bias = (
            np.sqrt(added.var(1, keepdims=True) + EPSILON),
            round_to(weight, FP64),
            round_to(bias, FP64),
        )
        exact = (added - added.mean(1, keepdims=True)) / spreads * weight + bias
        largest = (np.abs(added) + np.abs(added).mean(1, keepdims=True)) / spreads * np.abs(weight) + np.abs(bias)
        bound = self._rounded(exact, largest * (width + 16) * 2.0**-23)
        known = {"the interpreter": np.stack([out[rows], sums[rows]])}

        def pick(outputs: Any) -> Array:
            return np.stack([picked(each, rows) for each in outputs])

        return Expected(pick, known, np.stack([exact, added]), np.stack([bound, 0 * added]))
