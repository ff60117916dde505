"""What the backward passes of the three attention kernels share.

Each thread block takes a block of keys, computes their softmax weights again from the saved log-sum-exp, and walks over
the queries. So the keys' and values' gradients have one order, but many blocks add to each query's gradient.
"""

import abc
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from samebits.base.checks import check_choice, check_range
from samebits.formats.arrays import Array, differing
from samebits.formats.tensors import TensorLayout
from samebits.ops.attention.base import NOT_FINITE, Queries, Sizes, product
from samebits.ops.base.call import Malformed, OpCall
from samebits.ops.base.gradients import Gradients
from samebits.ops.base.numbers import float_format
from samebits.ops.base.operator import Recipe, Target
from samebits.ops.base.pieces import Arrays
from samebits.ops.base.races import atomics
from samebits.scalar.formulas import evaluate
from samebits.units.catalog import Gpu
from samebits.units.unit import Unit


@dataclass(frozen=True, kw_only=True)
class BackwardRecipe(Recipe):
    """The kernel takes so many `keys` and `queries` at once.

    Attributes:
        splits: The number of sums among which the blocks of keys are dealt in turn, for the queries' gradient. It is 0
            if the blocks add to one sum in any order.
    """

    keys: int
    queries: int
    splits: int = 0

    def __post_init__(self) -> None:
        check_choice("keys", self.keys, (64, 128))
        check_choice("queries", self.queries, (64, 128))
        check_range("splits", self.splits, 0, 4096)


class Rows(NamedTuple):
    """Some queries, and what the backward pass has for each. All have the axes of `Queries.q`.

    Attributes:
        dots: The dot product of each output with its gradient.
    """

    queries: Queries
    gradient: Array
    log_sums: Array
    dots: Array

    def starting_at(self, first: int) -> "Rows":
        """Return the causal queries from this one on."""
        q, k, v, bias, _ = self.queries
        own = Queries(q[..., first:, :], k, v, None if bias is None else bias[..., first:, :], first)
        return Rows(own, *(x[..., first:, :] for x in self[1:]))


class AttentionGradient(Gradients[BackwardRecipe]):
    """A subclass's constructor calls `offer`, with the gradients of the query, the key and the value first."""

    recipe_type = BackwardRecipe
    reads_settings = True
    unread = ("philox_seed", "philox_offset", "cum_seq_q", "cum_seq_k")
    gradient_name = "grad_out"
    should_be_finite: tuple[str, ...] = ("query", "key", "value", "out")
    is_chained = False
    """Whether `added_to_queries` goes on with one chain, so that even two blocks of keys have two orders."""

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        self.sizes, self.format = Sizes.of(call), float_format(call.tensor("query").dtype)
        shape = (*self.sizes[:3], self.sizes.value_size)
        for name in (self.gradient_name, "out"):
            if (call.tensor(name).dtype, call.tensor(name).shape) != (self.format.type_name, shape):
                raise Malformed(f"expected {name} to be {self.format.type_name} {shape}")
        sums = call.tensor("logsumexp")
        if sums.dtype != "float32" or sums.shape[:2] != shape[:2] or math.prod(sums.shape[2:]) < shape[2]:
            raise Malformed(f"expected a float32 logsumexp for each query, found {sums.dtype} {sums.shape}")
        self.is_causal, self.scale = call.flag("is_causal"), call.number("scale", 1 / math.sqrt(self.sizes.size))
        self.is_deterministic = bool(call.settings.get("deterministic"))
        self.trial_length = self.sizes.keys

    @property
    def suits_trials(self) -> bool:
        return False  # a random log-sum-exp would make the weights overflow

    def operands(self) -> dict[str, TensorLayout]:
        return {f"of_{name}": self.call.tensor(name) for name in ("query", "key", "value")}

    @abc.abstractmethod
    def unit(self, recipe: BackwardRecipe, gpu: Gpu) -> Unit: ...

    @abc.abstractmethod
    def dots(self, gradient: Array, out: Array, target: Target) -> Array:
        """Return each query's dot product of these, with a last axis of length 1."""

    @abc.abstractmethod
    def of_scores(self, unit: Unit, rows: Rows, keys: slice) -> tuple[Array, Array]:
        """Return the softmax's weights for a block of keys, and the gradient of their scores, both rounded."""

    @abc.abstractmethod
    def over_queries(self, unit: Unit, x: Array, y: Array, recipe: BackwardRecipe, block: int) -> Array:
        """Return x.mT @ y in float32, for the keys of this block. Each query head has a result of its own."""

    @abc.abstractmethod
    def finished(self, name: str, sums: Array) -> Array:
        """Return a float32 gradient as the kernel stores it. `name` is that of a result."""

    def joined_heads(self, x: Array, target: Target) -> Array:
        """Add up the third axis, which has the gradients that a key head gets from each of its query heads."""
        raise Malformed("expected as many key heads as query heads")

    def added_to_queries(self, unit: Unit, slopes: Array, keys: Array, sums: Array) -> Array:
        """Return the queries' gradient so far, after one more block of keys."""
        return evaluate(operator.add, sums, product(unit, slopes, keys))

    def compute(self, inputs: Arrays, recipe: BackwardRecipe, target: Target) -> Arrays:
        sizes, unit = self.sizes, self.unit(recipe, target.gpu)
        gradient, out = (sizes.by_key_head(inputs[name]) for name in (self.gradient_name, "out"))
        log_sums = sizes.by_key_head(inputs["logsumexp"].reshape(*sizes[:2], -1, 1)[:, :, : sizes.queries])
        whole = Rows(sizes.whole(inputs, self.is_causal), gradient, log_sums, self.dots(gradient, out, target))
        blocks, q = whole.queries.blocks(recipe.keys), whole.queries.q
        of_key, of_value = (np.zeros((*q.shape[:3], sizes.keys, x.shape[-1]), np.float32) for x in (q, gradient))
        of_query = _QuerySums(q.shape, min(recipe.splits, len(blocks)), races=not recipe.splits and len(blocks) > 1)
        for block, keys in enumerate(blocks):
            first = keys.start // recipe.queries * recipe.queries if self.is_causal else 0
            if first >= sizes.queries:
                break
            rows = whole.starting_at(first) if first else whole
            weights, slopes = self.of_scores(unit, rows, keys)
            of_value[..., keys, :] = self.over_queries(unit, weights, rows.gradient, recipe, block)
            of_key[..., keys, :] = self.over_queries(unit, slopes, rows.queries.q, recipe, block)
            sums = of_query.of(block, first)
            of_query.replace(sums, self.added_to_queries(unit, slopes, rows.queries.k[:, :, keys], sums), first)

        found = {"of_query": self.finished("of_query", of_query.total()).reshape(sizes[:4])}
        if bounds := of_query.bounds(self.is_chained):
            in_doubt = int(differing(*(self.finished("of_query", each) for each in bounds)).sum())
            target.doubts.update({atomics(self.name): in_doubt} if in_doubt else {})
        if not all(np.isfinite(inputs[name]).all() for name in self.should_be_finite):
            target.doubts[NOT_FINITE] += sum(math.prod(x.shape) for x in self.results.values())
        for name, sums in (("of_key", of_key), ("of_value", of_value)):
            stored = self.finished(name, sums)
            found[name] = self.joined_heads(stored, target) if stored.shape[2] > 1 else stored[:, :, 0]
        return found


class _QuerySums:
    """The float32 gradient of the queries, in some splits. If blocks may come in any order, it bounds the effect."""

    def __init__(self, shape: Sequence[int], splits: int, races: bool) -> None:
        self._sums = np.zeros((max(splits, 1), *shape), np.float32)
        self._sizes = np.zeros(shape) if races else None
        self._counts = np.zeros((shape[-2], 1))

    def of(self, block: int, first: int) -> Array:
        return self._sums[block % len(self._sums), ..., first:, :]

    def replace(self, sums: Array, new: Array, first: int) -> None:
        if self._sizes is not None:
            with np.errstate(invalid="ignore"):
                self._sizes[..., first:, :] += np.abs(new - sums.astype(np.float64))
            self._counts[first:] += 1
        sums[...] = new

    def total(self) -> Array:
        total: Array = self._sums[0]
        for each in self._sums[1:]:
            total = evaluate(operator.add, total, each)
        return total

    def bounds(self, is_chained: bool) -> list[Array]:
        """Return the least and the greatest total of any order, or nothing if there is only one."""
        if self._sizes is None:
            return []
        error = np.where(self._counts > 2, self._counts * 2.0**-23 * self._sizes, 0)
        if is_chained:
            error = np.where(self._counts > 1, np.inf, error)
        with np.errstate(all="ignore"):
            return [(self.total() + sign * error).astype(np.float32) for sign in (-1, 1)]


def by_query_head(unit: Unit, x: Array, y: Array) -> Array:
    """Return x.mT @ y for each query head, as one chain over the queries."""
    flat_x, flat_y = (each.reshape(len(x), -1, *each.shape[-2:]) for each in (x, y))
    return product(unit, flat_x.mT[:, :, None], flat_y).reshape(*x.shape[:3], x.shape[-1], -1)
