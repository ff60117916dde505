"""What the attention kernels share: their arguments, their matrix products, and the lanes that sum a row."""

import abc
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from samebits.base.checks import check_range
from samebits.formats.arrays import Array
from samebits.formats.format import FP32, Format
from samebits.formats.tensors import TensorLayout
from samebits.gemm.prepared import computed, unchecked_product
from samebits.ops.base.call import Malformed, OpCall, Unsupported
from samebits.ops.base.numbers import MASKED, float_format
from samebits.ops.base.operator import Operator, Recipe, Target
from samebits.ops.base.pieces import Arrays, Piece
from samebits.ops.base.windows import lined_up
from samebits.reductions.tree import Deal, Fold, Merges, Tree
from samebits.scalar import approximate, threads
from samebits.scalar.formulas import Real, where
from samebits.units import catalog
from samebits.units.catalog import Gpu
from samebits.units.unit import Unit

LANES = 4
"""The threads that hold one row of a matrix instruction's result. Lane j has keys 8i + 2j and 8i + 2j + 1."""

NOT_FINITE = "attention met an Inf or NaN, and its kernel may spread NaN to hidden or padded places of a block"

_CAUSAL_ROWS = 128  # queries that go together, and share the keys that the last of them can see
_MOST_SCORES = 1 << 21  # in memory at once, for each block of keys
_LARGEST_BLOCK = 256


@dataclass(frozen=True, kw_only=True)
class AttentionRecipe(Recipe):
    """`block` is the number of keys that the kernel takes at once, and `splits` the number of parts it sums apart."""

    block: int
    splits: int = 1

    def __post_init__(self) -> None:
        check_range("block", self.block, 32, _LARGEST_BLOCK)
        check_range("splits", self.splits, 1, 128)

    def __str__(self) -> str:
        return f"blocks of {self.block} keys" + (f" in {self.splits} splits" if self.splits > 1 else "")


class Queries(NamedTuple):
    """Some consecutive queries of every head, and the keys that they can see.

    Attributes:
        q: Its axes are the batch, the key heads, the query heads that share each, the queries and the features.
        k: Its axes are the batch, the key heads, the keys and the features. So are those of `v`.
        bias: As q, but with the keys last.
        first: The index of the first query if attention is causal, and otherwise None.
    """

    q: Array
    k: Array
    v: Array
    bias: Array | None
    first: int | None

    def blocks(self, size: int) -> list[slice]:
        count = self.k.shape[2]
        return [slice(start, min(start + size, count)) for start in range(0, count, size)]

    def hide_later_keys(self, scores: Array, keys: slice) -> Array:
        """Set the scores of keys that come after their query to minus infinity, in place."""
        if self.first is not None and keys.stop - 1 > self.first:
            positions = self.first + np.arange(self.q.shape[-2])
            np.copyto(scores, -np.inf, where=np.arange(keys.start, keys.stop) > positions[:, None])
        return scores

    def by_row(self, value: float) -> Array:
        return np.full((*self.q.shape[:-1], 1), value, np.float32)


class OtherResult(NamedTuple):
    """Values that the GPU may give for part of one query's output. `place` indexes an array with the axes of q."""

    place: tuple[Any, ...]
    values: Array


class Attended(NamedTuple):
    """The output for some queries, with the axes of `Queries.q`, and a function that gives each one's log-sum-exp."""

    out: Array
    log_sums: Callable[[], Array]


class Sizes(NamedTuple):
    """The sizes of one call of attention, or of its backward pass."""

    batch: int
    heads: int
    queries: int
    size: int
    key_heads: int
    keys: int
    value_size: int

    @staticmethod
    def of(call: OpCall) -> "Sizes":
        """Read the sizes, and check that the call's query, key, value and mask go together."""
        q, k, v = (call.tensor(name) for name in ("query", "key", "value"))
        if any(len(x.shape) != 4 or x.dtype != q.dtype or 0 in x.shape for x in (q, k, v)):
            raise Malformed("expected a query, a key and a value of one type, each with four axes and not empty")
        if k.shape != (q.shape[0], *v.shape[1:3], q.shape[3]) or v.shape[0] != q.shape[0] or q.shape[1] % k.shape[1]:
            raise Malformed(f"expected shapes that attend to each other, found {q.shape}, {k.shape} and {v.shape}")
        if bias := call.tensors.get("attn_bias"):
            float_format(bias.dtype)
            scores = (*q.shape[:3], k.shape[2])
            sizes = zip(bias.shape[::-1], scores[::-1], strict=False)
            if len(bias.shape) > 4 or any(x not in (1, y) for x, y in sizes):
                raise Malformed(f"expected a mask that broadcasts to {scores}, found {bias.shape}")
        if call.number("dropout_p", 0):
            raise Unsupported("it has dropout")
        return Sizes(*q.shape, *v.shape[1:])

    def by_key_head(self, x: Array) -> Array:
        """Give an array that has a row for each query the axes of `Queries.q`."""
        rows = np.broadcast_to(x, (self.batch, self.heads, self.queries, x.shape[-1]))
        return rows.reshape(self.batch, self.key_heads, self.heads // self.key_heads, self.queries, -1)

    def whole(self, inputs: Arrays, is_causal: bool) -> Queries:
        bias = None
        if "attn_bias" in inputs:
            bias = self.by_key_head(np.broadcast_to(inputs["attn_bias"], (*inputs["attn_bias"].shape[:-1], self.keys)))
        return Queries(
            self.by_key_head(inputs["query"]), inputs["key"], inputs["value"], bias, 0 if is_causal else None
        )


class Attention(Operator[AttentionRecipe]):
    """It computes the output, and each query's log-sum-exp if the call asks for that. Other results are empty."""

    recipe_type = AttentionRecipe
    shape_arguments = ("is_causal",)
    other_results: tuple[int | None, ...]
    """For each of PyTorch's results after the output and the log-sum-exp, its value, or None for a tensor."""

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        q, self.sizes = call.tensor("query"), Sizes.of(call)
        self.format = float_format(q.dtype)
        self.batch, self.heads, self.queries, self.size, self.key_heads, self.keys, self.value_size = self.sizes
        self.is_causal, self.scale = call.flag("is_causal"), call.number("scale", 1 / math.sqrt(self.size))
        self.trial_length = self.keys
        self.results = {"out": self.output_layout(q, (*q.shape[:3], self.value_size))}
        if shape := self.log_sums_shape():
            self.results["log_sums"] = TensorLayout.dense("float32", shape)

    @abc.abstractmethod
    def log_sums_shape(self) -> tuple[int, ...] | None:
        """Return the shape of the log-sum-exp, or None if the call has none. Its third axis may have padding."""

    def output_layout(self, q: TensorLayout, shape: tuple[int, ...]) -> TensorLayout:
        """Return a dense layout whose axes lie in the order of the query's."""
        return TensorLayout.in_order(q.dtype, shape, sorted(range(4), key=lambda axis: -q.strides[axis]))

    @abc.abstractmethod
    def unit(self, recipe: AttentionRecipe, gpu: Gpu) -> Unit: ...

    @abc.abstractmethod
    def attend(self, queries: Queries, recipe: AttentionRecipe, target: Target) -> Attended:
        """Return the output for some queries, in the result's format."""

    def possible(self, queries: Queries, recipe: AttentionRecipe, target: Target) -> tuple[Array, list[OtherResult]]:
        """Return what `attend` does, and every other result that the GPU may give if its kernel does not repeat."""
        return self.attend(queries, recipe, target).out, []

    def compute(self, inputs: Arrays, recipe: AttentionRecipe, target: Target) -> Arrays:
        q, k, v, bias, _ = self.sizes.whole(inputs, self.is_causal)
        out, log_sums = np.empty((*q.shape[:-1], self.value_size), self.format.dtype), []
        step = max(_MOST_SCORES // (self.batch * self.heads * _LARGEST_BLOCK), 16)
        step = min(step, _CAUSAL_ROWS) if self.is_causal else step
        for first in range(0, self.queries, step):
            rows, keys = slice(first, first + step), slice(first + step if self.is_causal else None)
            own_bias = None if bias is None else bias[..., rows, keys]
            queries = Queries(
                q[..., rows, :], k[:, :, keys], v[:, :, keys], own_bias, first if self.is_causal else None
            )
            out[..., rows, :], own_log_sums = self.attend(queries, recipe, target)
            log_sums += [own_log_sums()] if "log_sums" in self.results else []
        if self.is_causal and not np.isfinite(v).all():
            target.doubts[NOT_FINITE] += out.size
        found = {"out": out.reshape(self.results["out"].shape)}
        if log_sums:
            found["log_sums"] = np.full(self.results["log_sums"].shape, np.inf, np.float32)
            own = found["log_sums"][:, :, : self.queries]
            own[...] = np.concatenate(log_sums, -2).reshape(own.shape)
        return found

    def form(self, target: Target) -> str:
        flags = {"decoding": self.queries == 1, "causal": self.is_causal, "masked": self.call.has("attn_bias")}
        sizes = f"{self.batch}x{self.heads}/{self.key_heads}x{self.size}/{self.value_size}"
        return " ".join([self.name, self.format.name, sizes, *(name for name, holds in flags.items() if holds)])

    def alternatives(self, chosen: AttentionRecipe) -> Iterator[AttentionRecipe]:
        counts = (1, 2, 4, 8, 16, 32) if self.queries == 1 else (1,)
        for splits, block in itertools.product(dict.fromkeys((chosen.splits, *counts)), (128, 64, 32, 256)):
            if (splits - 1) * block < self.keys:
                yield AttentionRecipe(block=block, splits=splits)

    @property
    def parameters(self) -> Mapping[str, Any]:
        return {"scale": self.scale, "is_causal": self.is_causal}

    def is_like(self, other: Operator[Any]) -> bool:
        return isinstance(other, Attention)

    def shared(self, ours: Piece, other: Self, theirs: Piece) -> Iterator[tuple[Piece, Piece]]:
        """A padded batch has a mask where the other run has a flag, and often has its key heads repeated."""
        if self.scale == other.scale and self.heads == other.heads:
            yield from lined_up(self._spelled_out(ours), other._spelled_out(theirs))

    def _spelled_out(self, piece: Piece) -> Piece:
        """Give a call's arrays a key head for each query head, and a mask that hides keys by minus infinity."""
        inputs, shape = piece.inputs, (self.batch, self.heads, self.queries, self.keys)
        bias = inputs["attn_bias"].astype(np.float32) if "attn_bias" in inputs else np.float32(0)
        is_hidden = bias < MASKED
        if self.is_causal:
            is_hidden = is_hidden | (np.arange(self.keys) > np.arange(self.queries)[:, None])
        mask = np.broadcast_to(np.where(is_hidden, np.float32(-np.inf), bias), shape)
        repeated = {name: inputs[name].repeat(self.heads // self.key_heads, 1) for name in ("key", "value")}
        return Piece({"query": inputs["query"], **repeated, "attn_bias": mask}, {"out": piece.outputs["out"]})

    def outputs_of(self, results: Sequence[Any]) -> Arrays:
        return dict(zip(self.results, results, strict=False))

    def results_of(self, outputs: Arrays) -> Sequence[Any]:
        out = outputs["out"]
        others = (out.new_empty(0) if each is None else each for each in self.other_results)
        return [out, outputs.get("log_sums", out.new_empty(0)), *others]


def matrix_unit(gpu: Gpu, format: Format, k: int | None = None) -> Unit:
    """Return a named GPU's usual unit for a format, or its `mma` instruction with this K."""
    return _named_unit(str(gpu), format, k)


@functools.lru_cache(maxsize=64)
def _named_unit(gpu: str, format: Format, k: int | None) -> Unit:
    return catalog.unit(gpu, format, instruction="mma" if k else None, k=k)


def product(unit: Unit, a: Array, b: Array, c: Array | None = None) -> Array:
    """Return c + a @ b by the matrix unit. a and c have the axes of `Queries.q`, and b has one matrix a key head."""
    rows = a.reshape(*a.shape[:2], -1, a.shape[-1])
    start = None if c is None else c.reshape(*rows.shape[:-1], -1)
    return computed(unchecked_product(unit, rows, b, FP32, c=start), threads.count.get()).reshape(*a.shape[:-1], -1)


def raised(largest: Array, scores: Array) -> Array:
    """Return each row's running maximum after a block of scores."""
    return np.asarray(np.fmax(largest, np.fmax.reduce(scores, -1, keepdims=True)))


def or_zero(largest: Real) -> Real:
    """While every key is masked, 0 stands in for the maximum, so that the powers are 0 and not NaN."""
    return where(largest.equals(-math.inf), 0, largest)


def fast_log2(total: Array) -> Array:
    """Return `lg2.approx` of a softmax's sum. One that is 0, infinite or NaN gives 0."""
    return approximate.log2(np.where((total >= 0.5) & (total < np.inf), total, np.float32(1)))


def lane_sums(powers: Array) -> Array:
    """Sum each lane's keys in order. The result has the four lanes as its last axis."""
    return _lanes(powers.shape[-1]).fold(Fold.SUM, powers)


def each_lane(sums: Array) -> Iterator[Array]:
    return (sums[..., lane : lane + 1] for lane in range(LANES))


@functools.cache
def _lanes(length: int) -> Tree:
    return Tree(LANES, [Deal(length, LANES, group=2)], Merges(), results=LANES)
