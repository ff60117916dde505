"""Which random words each element of a tensor gets, and how words become uniform and normal numbers."""

import math
from typing import NamedTuple

import numpy as np

from samebits.compiled import core
from samebits.formats.arrays import Array
from samebits.formats.format import FP32
from samebits.formats.tensors import TensorLayout
from samebits.ops.base.operator import FixedOperator, Recipe, Target
from samebits.ops.base.pieces import Arrays, ArrayType
from samebits.scalar import approximate
from samebits.scalar.formulas import Real, evaluate, fma, sqrt
from samebits.scalar.functions import log

WORDS = 4
"""One call of Philox gives this many words, and moves a thread's offset by as many."""
_BLOCK = 256
_FULL_TURN = float(np.float32(2 * math.pi))


class Stream(NamedTuple):
    """The state of a CUDA generator."""

    seed: int
    offset: int

    def words(self, threads: int, call: int = 0, first_thread: int = 0) -> Array:
        """Return a row of words for each thread, from its call of this number."""
        words = np.empty((threads, WORDS), np.uint32)
        core.random_words(self.seed, (self.offset // WORDS + call) % (1 << 64), first_thread, words)
        return words


class Launch(NamedTuple):
    """PyTorch's usual kernel for `size` elements. Value i of call j of thread t goes to t + threads * (each * j + i).

    Attributes:
        each: The number of values that one call gives: 4, or 2 where each takes 64 bits.
    """

    size: int
    threads: int
    each: int

    @staticmethod
    def of(size: int, target: Target, each: int = WORDS) -> "Launch":
        return Launch(size, _BLOCK * min(math.ceil(size / _BLOCK), target.resident_blocks(_BLOCK)), each)

    @property
    def calls(self) -> int:
        return math.ceil(self.size / (self.threads * self.each))

    @property
    def offset_step(self) -> int:
        return WORDS * self.calls

    def words(self, stream: Stream) -> Array:
        """Return all the words. The axes are the calls, a call's words and the threads."""
        return np.stack([stream.words(self.threads, call).T for call in range(self.calls)])

    def words_of(self, stream: Stream, elements: Array) -> Array:
        """Return the word that each of some elements gets."""
        rounds, threads = np.divmod(elements, self.threads)
        calls, places = np.divmod(rounds, WORDS)
        words = np.empty(len(elements), np.uint32)
        for call in np.unique(calls).tolist():
            own = calls == call
            first, last = int(threads[own].min()), int(threads[own].max())
            words[own] = stream.words(last - first + 1, call, first)[threads[own] - first, places[own]]
        return words

    def in_order(self, values: Array) -> Array:
        """Return each element's value, given values whose axes are those of `words`."""
        return values.reshape(-1)[: self.size]


class Draw(FixedOperator):
    """The input `generator` is a seed and an offset: a `Stream`, or an array as a recording stores it."""

    draws = True
    suits_trials = False

    def input_types(self) -> dict[str, ArrayType]:
        return super().input_types() | {"generator": ArrayType("uint64", (2,))}

    def run(self, inputs: Arrays, recipe: Recipe, target: Target) -> Arrays:
        return super().run(inputs | {"generator": Stream(*map(int, inputs["generator"]))}, recipe, target)


def in_memory_order(values: Array, layout: TensorLayout) -> Array:
    """Give a vector of values a tensor's shape, so that they follow each other as its elements do in memory."""
    axes = sorted(range(len(layout.shape)), key=lambda axis: -layout.strides[axis])
    return values.reshape([layout.shape[axis] for axis in axes]).transpose(np.argsort(axes))


def uniform(words: Array, scale: float = 1.0) -> Array:
    """Return a float32 in (0, scale] for each word."""
    return evaluate(fma, words.astype(np.float32), scale * 2.0**-32, scale * 2.0**-33)


def _box_muller(u: Real, sine: Real, cosine: Real) -> tuple[Real, Real]:
    radius = sqrt(-2 * log(u))
    return sine * radius, cosine * radius


def normal(words: Array, size: int) -> Array:
    """Return standard normal numbers for the words of a `Launch`. Each two words of a call give two."""
    words = words[:, :2] if size <= 2 * words.shape[2] else words
    values = np.empty(words.shape, FP32.dtype)
    turn = approximate.sin_and_cos(uniform(words[:, 1::2], _FULL_TURN))
    evaluate(_box_muller, uniform(words[:, ::2]), *turn, into=(values[:, ::2], values[:, 1::2]))
    return values


def wide(words: Array) -> Array:
    """Join each two words of a `Launch` into 64 bits, the first of them high."""
    return np.asarray(words[:, ::2].astype(np.uint64) << np.uint64(32) | words[:, 1::2])
