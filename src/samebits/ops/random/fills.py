"""The operators that fill a tensor with random values, and dropout. `rand`, `randn` and `randint` call these."""

import abc
import math

import numpy as np

from samebits.formats.arrays import Array
from samebits.formats.format import FP64, Format, format_of
from samebits.formats.tensors import TensorLayout
from samebits.ops.base.call import Malformed, OpCall, SameEverywhere, Unsupported
from samebits.ops.base.numbers import cast, float_format, readable
from samebits.ops.base.operator import Recipe, Target
from samebits.ops.base.pieces import Arrays
from samebits.ops.random.base import WORDS, Draw, Launch, Stream, in_memory_order, normal, uniform, wide
from samebits.scalar import approximate
from samebits.scalar.formulas import Real, evaluate, fma, where
from samebits.scalar.functions import LN_2, LOG2_E, exp2

_WIDE_RANGE = 1 << 28  # from here on, an integer takes 64 random bits
_VECTOR_BYTES = 16
_TENSOR_BERNOULLI_STEP = 12


class Fill(Draw):
    """Writes over its first argument, whatever that holds."""

    each = WORDS
    unread = ("self",)

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        if not call.is_in_place:
            raise Unsupported("only its in-place form is modelled")
        self.layout = x = call.tensor("self")
        self.size = math.prod(x.shape)
        if not self.size:
            raise SameEverywhere("it is empty")
        if "complex" in x.dtype or "float8" in x.dtype:
            raise Unsupported(f"its result is {x.dtype}")
        self.results = {"out": x if x.is_dense else TensorLayout.dense(x.dtype, x.shape)}

    def offset_step(self, target: Target) -> int:
        return Launch.of(self.size, target, self.each).offset_step

    @abc.abstractmethod
    def values(self, launch: Launch, words: Array) -> Array:
        """Return the elements in memory order."""

    def compute(self, inputs: Arrays, recipe: Recipe, target: Target) -> Arrays:
        launch = Launch.of(self.size, target, self.each)
        values = self.values(launch, launch.words(inputs["generator"]))
        return {"out": in_memory_order(self.stored(values), self.layout)}

    def stored(self, values: Array) -> Array:
        format = format_of(self.layout.dtype)
        return cast(values, format) if format and format != FP64 else values.astype(self.layout.dtype)


def _uniform(u: Real, least: Real, most: Real, format: Format) -> Real:
    least, most = least.to(format), most.to(format)
    value = fma(u, (most - least).to(format), least).to(format)
    return where(value.equals(most), least, value)


def _log_normal(z: Real, mean: Real, deviation: Real) -> Real:
    return exp2(fma(z, deviation, mean) * LOG2_E)


def _exponential(u: Real, log2_of_u: Real, rate: Real) -> Real:
    return -1 / rate * where(u >= 1 - 2.0**-24, -(2.0**-24), log2_of_u * LN_2)


def exponential(words: Array, rate: float = 1.0) -> Array:
    u = uniform(words)
    return evaluate(_exponential, u, approximate.log2(u), rate)


class Continuous(Fill):
    names = ("uniform", "normal", "log_normal", "exponential")

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        if not format_of(self.layout.dtype):
            raise Malformed(f"expected a floating-point tensor, found {self.layout.dtype}")
        self.format = float_format(self.layout.dtype)
        is_log = self.name == "log_normal"
        self.ends, self.rate = (call.number("from", 0), call.number("to", 1)), call.number("lambd", 1)
        self.mean, self.deviation = call.number("mean", int(is_log)), call.number("std", 2 if is_log else 1)
        is_finite = max(*map(abs, self.ends), self.ends[1] - self.ends[0]) <= self.format.largest
        is_spread = self.deviation > 0 if is_log else self.deviation >= 0
        if not (self.ends[0] <= self.ends[1] and is_finite and self.rate > 0 and is_spread):
            raise Malformed("its parameters describe no distribution")

    def values(self, launch: Launch, words: Array) -> Array:
        if self.name == "uniform":
            return evaluate(_uniform, uniform(launch.in_order(words)), *self.ends, format=self.format)
        if self.name == "exponential":
            return exponential(launch.in_order(words), self.rate)
        z = launch.in_order(normal(words, self.size))
        if self.name == "normal":
            return evaluate(fma, z, self.deviation, self.mean)
        return evaluate(_log_normal, z, self.mean, self.deviation)


class Integers(Fill):
    """Each value is the remainder of 32 or 64 random bits."""

    names = ("random",)

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        dtype = self.layout.dtype
        if format := format_of(dtype):
            most = 2 << format.fraction_bits
            least = -most
        else:
            least, most = (0, 1) if dtype == "bool" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
        self.first, end = call.integer("from", 0), call.integer("to", most + 1)
        if format and not least <= self.first < end <= most + 1:
            raise Unsupported(f"{dtype} does not hold every integer of its range")
        if not least <= self.first < end <= most + 1:
            raise Malformed(f"expected a range that {dtype} holds, found {self.first} to {end}")
        self.count = end - self.first
        is_wide = dtype in ("int64", "float64") if call.overload in ("", "default") else self.count >= _WIDE_RANGE
        self.each = 2 if is_wide else WORDS

    def values(self, launch: Launch, words: Array) -> Array:
        bits = launch.in_order(words if self.each == WORDS else wide(words)).astype(np.uint64)
        if self.count == 1 << 64:
            return bits.view(np.int64)
        return np.asarray((bits % np.uint64(self.count)).view(np.int64) + self.first)


class Bernoulli(Fill):
    """With a tensor of probabilities, another kernel runs, in which each thread takes four neighbouring elements."""

    names = ("bernoulli",)

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        chances = call.tensors.get("p")
        if "float64" in (self.layout.dtype, chances and chances.dtype):
            raise Unsupported("it draws in float64")
        if chances and not self.layout.is_contiguous and chances.strides != self.layout.strides:
            raise Unsupported("its result is not contiguous, and lies otherwise than its probabilities")
        if not (format_of(chances.dtype) if chances else 0 <= call.number("p", 0.5) <= 1):
            raise Malformed("expected a probability from 0 to 1")

    def offset_step(self, target: Target) -> int:
        return _TENSOR_BERNOULLI_STEP if "p" in self.call.tensors else super().offset_step(target)

    def values(self, launch: Launch, words: Array) -> Array:
        return uniform(launch.in_order(words)) < np.float32(self.call.number("p", 0.5))

    def compute(self, inputs: Arrays, recipe: Recipe, target: Target) -> Arrays:
        if "p" not in inputs:
            return super().compute(inputs, recipe, target)
        chances = readable(inputs["p"]).astype(np.float32)
        if not ((chances >= 0) & (chances <= 1)).all():
            raise Malformed("expected probabilities from 0 to 1")
        u = uniform(inputs["generator"].words(math.ceil(self.size / WORDS)).reshape(-1)[: self.size])
        return {"out": self.stored(in_memory_order(u, self.layout) <= chances)}


def _dropped(x: Real, is_kept: Real, kept_share: Real) -> Real:
    return x * is_kept * (1 / kept_share)


class Dropout(Draw):
    """A thread takes neighbouring elements as one vector, where the tensor is dense and aligned."""

    names = ("native_dropout",)

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        self.layout = x = call.tensor("input")
        self.format, self.size, chance = float_format(x.dtype), math.prod(x.shape), call.number("p")
        if not (call.flag("train", True) and self.size) or chance == 1:
            raise SameEverywhere("it draws nothing")
        if not 0 <= chance < 1:
            raise Malformed(f"expected a probability from 0 to 1, found {chance}")
        self.kept_share = float(np.float32(1 - chance))
        self.vector = math.gcd(_VECTOR_BYTES, x.offset) // self.format.itemsize if x.is_dense else 1
        self.vector = math.gcd(self.vector, self.size)
        out = TensorLayout.in_order(x.dtype, x.shape, sorted(range(len(x.shape)), key=lambda axis: -x.strides[axis]))
        self.results = {"out": out, "mask": TensorLayout("bool", out.shape, out.strides)}

    def offset_step(self, target: Target) -> int:
        return Launch.of(self.size, target).offset_step

    def compute(self, inputs: Arrays, recipe: Recipe, target: Target) -> Arrays:
        launch, stream = Launch.of(self.size, target), inputs["generator"]
        if self.vector == 1:
            words = launch.in_order(launch.words(stream)).reshape(self.layout.shape)
        else:
            words = in_memory_order(self._by_vectors(launch.threads, stream), self.layout)
        mask = uniform(words) < np.float32(self.kept_share)
        out = evaluate(_dropped, inputs["input"], mask.astype(np.float32), self.kept_share, into=self.format)
        return {"out": out, "mask": mask}

    def _by_vectors(self, threads: int, stream: Stream) -> Array:
        calls_each, vectors = math.ceil(self.vector / WORDS), self.size // self.vector
        rounds = []
        for number, first in enumerate(range(0, vectors, threads)):
            calls = range(number * calls_each, (number + 1) * calls_each)
            rounds.append(np.hstack([stream.words(min(threads, vectors - first), call) for call in calls]))
        return np.vstack(rounds)[:, : self.vector].reshape(-1)
