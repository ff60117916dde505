"""`softmax` and `log_softmax`. PyTorch has five kernels for them, which differ in the order of the sum."""

import functools
import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from samebits.formats.arrays import Array
from samebits.formats.format import FP16, FP32
from samebits.formats.tensors import TensorLayout
from samebits.ops.base.call import Malformed, OpCall, SameEverywhere
from samebits.ops.base.numbers import cast, float_format
from samebits.ops.base.operator import CHECKED_ON, Operator, Recipe, Target
from samebits.ops.base.pieces import Arrays
from samebits.reductions.tree import WARP, Deal, Fold, Merges, Tree, block_tree, fold_by_alignment, halving_tree
from samebits.scalar.formulas import Real, evaluate
from samebits.scalar.functions import exp, log

_BLOCK = 1024
_LONGEST_IN_A_WARP, _LONGEST_IN_REGISTERS, _SHARED_BYTES = 2048, 9216, 49024
_VECTOR_BYTES = 16


@dataclass(frozen=True, kw_only=True)
class SoftmaxRecipe(Recipe):
    """A warp or a block takes each row, which it keeps in registers, in shared memory or in global memory.

    The `spatial` kernel serves an axis that is not the last.
    """

    kernel: Literal["warp", "registers", "shared", "global", "spatial"]


def _exponential(x: Real, largest: Real) -> Real:
    return exp(x - largest)


def _log_softmax(x: Real, largest: Real, total: Real) -> Real:
    return x - largest - log(total)


def _share(power: Real, total: Real) -> Real:
    return power / total


class Softmax(Operator[SoftmaxRecipe]):
    names = ("_softmax", "_log_softmax")
    recipe_type = SoftmaxRecipe
    is_stored = False
    takes_padding = True
    axis: int

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        x = call.tensor("self")
        self.read_format = float_format(x.dtype)
        self.axis, self.widens = call.axis("dim", len(x.shape)), call.flag("half_to_float")
        if self.widens and self.read_format != FP16:
            raise Malformed(f"half_to_float needs float16, not {x.dtype}")
        if 0 in x.shape:
            raise SameEverywhere("its input is empty")
        self.format = FP32 if self.widens else self.read_format
        self.results = {"out": TensorLayout.dense(self.format.type_name, x.shape)}
        self.length, self.inner = math.prod(x.shape[self.axis : self.axis + 1]), math.prod(x.shape[self.axis + 1 :])
        self.vector = _VECTOR_BYTES // self.read_format.itemsize
        self.start = x.offset // self.read_format.itemsize if x.is_contiguous else 0  # any other input is copied

    def choose(self, target: Target) -> SoftmaxRecipe:
        target.check_cuda()
        is_aligned = self.start % self.vector == 0 and self.length % self.vector == 0
        kernel: Literal["warp", "registers", "shared", "global", "spatial"] = "global"
        if self.inner > 1:
            kernel = "spatial"
        elif self.length <= _LONGEST_IN_A_WARP // (2 if self.widens else 1):
            kernel = "warp"
        elif self.length <= _LONGEST_IN_REGISTERS and not self.widens:
            kernel = "registers"
        elif is_aligned and self.length * self.read_format.itemsize < _SHARED_BYTES:
            kernel = "shared"
        return SoftmaxRecipe(kernel=kernel, evidence=target.evidence(CHECKED_ON))

    def compute(self, inputs: Arrays, recipe: SoftmaxRecipe, target: Target) -> Arrays:
        x = cast(inputs["self"], FP32).reshape(-1, self.length, self.inner).mT
        largest = np.fmax.reduce(x, -1, keepdims=True)
        powers = evaluate(_exponential, x, largest)
        totals = self._sums(powers.reshape(-1, self.length), recipe).reshape(largest.shape)
        if self.name == "_softmax":
            out = evaluate(_share, powers, totals, into=self.format)
        else:
            out = evaluate(_log_softmax, x, largest, totals, into=self.format)
        return {"out": out.mT.reshape(self.results["out"].shape)}

    def _sums(self, rows: Array, recipe: SoftmaxRecipe) -> Array:
        length = self.length
        if recipe.kernel == "global":
            misalignments = (self.start + np.arange(len(rows)) * length) % self.vector
            return fold_by_alignment(Fold.SUM, rows, misalignments, functools.partial(_ragged, length, self.vector))
        if recipe.kernel == "spatial":
            tree = spatial_tree(length, self.inner)
        elif recipe.kernel == "warp":
            tree = block_tree(length, WARP)
        else:
            tree = block_tree(length, _BLOCK, self.vector if recipe.kernel == "shared" else 1)
        return tree.fold(Fold.SUM, rows)


def spatial_tree(length: int, inner: int) -> Tree:
    """Return the order along an axis that has `inner` elements behind it. Threads share only a long one."""
    is_shared = inner <= 64 and length >= 64
    return halving_tree(length, 1 << min(length, _BLOCK // inner).bit_length() - 1 if is_shared else 1)


def ragged_deals(length: int, threads: int, vector: int, misalignment: int) -> list[Deal]:
    """A misaligned row starts with one input for each thread. Whole rounds of vectors follow, and then the rest."""
    head = min(length, threads - misalignment) if misalignment else 0
    body = (length - head) // (threads * vector) * (threads * vector)
    return [
        Deal(head, threads - misalignment, first=misalignment),
        Deal(body, threads, group=vector),
        Deal(length - head - body, threads),
    ]


@functools.lru_cache(maxsize=256)
def _ragged(length: int, vector: int, misalignment: int) -> Tree:
    merges = Merges()
    merges.by_warps(np.arange(_BLOCK))
    return Tree(_BLOCK, ragged_deals(length, _BLOCK, vector, misalignment), merges)
