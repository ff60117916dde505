"""The `_foreach` operators. Most compute for each tensor what the operator of the same name does."""

import functools
import operator
from typing import Any

import numpy as np

from samebits.formats.arrays import Array
from samebits.formats.tensors import TensorLayout
from samebits.ops import arithmetic, functions
from samebits.ops.base.call import Malformed, OpCall, SameEverywhere, Unsupported
from samebits.ops.base.elementwise import Elementwise
from samebits.ops.base.numbers import cast, float_format
from samebits.ops.base.operator import FixedOperator, Recipe, Target
from samebits.ops.base.pieces import Arrays
from samebits.ops.optimisers.lists import length_of, suits_one_kernel
from samebits.ops.statistics import VectorNorm
from samebits.reductions.tree import Deal, Fold, Merges, Tree, block_tree
from samebits.scalar.formulas import evaluate, sqrt

_KINDS: dict[str, tuple[type[Elementwise], str]] = {
    **dict.fromkeys(("add", "sub"), (arithmetic.Add, "other")),
    "mul": (arithmetic.Multiply, "other"),
    "div": (arithmetic.Divide, "other"),
    **dict.fromkeys(("addcmul", "addcdiv"), (arithmetic.AddScaled, "value")),
    "lerp": (arithmetic.Lerp, "weight"),
    **dict.fromkeys(("clamp_min", "maximum"), (arithmetic.Clamp, "min")),
    **dict.fromkeys(("clamp_max", "minimum"), (arithmetic.Clamp, "max")),
    **dict.fromkeys(("sqrt", "rsqrt", "neg", "abs", "reciprocal", "sign"), (functions.Function, "")),
}
"""For each kind, the operator for one tensor, and its name for the argument that may be a number."""
_NUMBERS = ("scalar", "scalars", "other", "value", "weight", "weights")
_CHUNK, _THREADS, _VECTOR = 1 << 16, 512, 4


class Foreach(FixedOperator):
    """Where one kernel takes the whole list, it truly divides by a list of numbers, where `div` would multiply."""

    names = tuple(f"_foreach_{name}" for name in _KINDS)

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        self.single, count = self.name.removeprefix("_foreach_"), length_of(call)
        if "scalars" in call.tensors:
            raise Unsupported("its numbers are in a tensor")
        if any(isinstance(x, list) and len(x) != count for x in call.scalars.values()):
            raise Malformed(f"expected a number for each of {count} tensors")
        truly_divides = self.single == "div" and call.has("scalars") and suits_one_kernel(call)
        self._parts, self.results = {}, {}
        for index in range(count):
            sources, part = self._part(index)
            if truly_divides and part:
                part.define(operator.truediv, "self", "other")
            self._parts[f"out.{index}"] = sources, part
            self.results[f"out.{index}"] = part.results["out"] if part else call.tensor(f"self.{index}")
        if call.is_in_place:
            self.updates = {f"out.{index}": f"self.{index}" for index in range(count)}

    def _part(self, index: int) -> tuple[dict[str, str], Elementwise | None]:
        """Return the operator for the n-th tensors, or None if they are empty, after the source of each operand."""
        call, (kind, number) = self.call, _KINDS[self.single]
        renamed = dict.fromkeys(_NUMBERS, number) | {"tensors1": "end"}
        sources = {}
        for name in call.tensors:
            role, _, place = name.partition(".")
            if place in ("", str(index)):
                sources[renamed.get(role, role)] = name
        if 0 in call.tensor(f"self.{index}").shape:
            return sources, None
        scalars = {renamed.get(name, name): x[index] if isinstance(x, list) else x for name, x in call.scalars.items()}
        name = ("clamp" if kind is arithmetic.Clamp else self.single) + ("_" if call.is_in_place else "")
        tensors = {role: call.tensors[source] for role, source in sources.items()}
        try:
            return sources, kind(OpCall(name, tensors=tensors, scalars=scalars, settings=call.settings))
        except SameEverywhere:
            if any("float" in x.dtype for x in call.tensors.values()):
                raise Unsupported("its lists mix integers and floats") from None
            raise

    def compute(self, inputs: Arrays, recipe: Recipe, target: Target) -> Arrays:
        found = {}
        for name, (sources, part) in self._parts.items():
            own = {role: inputs[source] for role, source in sources.items()}
            found[name] = part.compute(own, recipe, target)["out"] if part else own["self"]
        return found


class ForeachNorm(FixedOperator):
    """Each block sums a chunk of 65,536 values, and another kernel then adds up each tensor's chunks."""

    names = ("_foreach_norm",)

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        self.order, self.results = call.number("ord", 2), {}
        self._alone: dict[str, Any] = {}
        is_fused = self.order in (1, 2) and suits_one_kernel(call)
        for index in range(length_of(call)):
            x = call.tensor(f"self.{index}")
            if 0 in x.shape:
                raise Unsupported("a tensor is empty")
            alone = VectorNorm(OpCall("linalg_vector_norm", tensors={"self": x}, scalars=call.scalars))
            self._alone[str(index)], self.results[f"out.{index}"] = None if is_fused else alone, alone.results["out"]

    def compute(self, inputs: Arrays, recipe: Recipe, target: Target) -> Arrays:
        found = {}
        for index, alone in self._alone.items():
            x, name = inputs[f"self.{index}"], f"out.{index}"
            if alone:
                found[name] = alone.compute({"self": x}, alone.choose(target), target)["out"]
                continue
            layout, format = self.call.tensor(f"self.{index}"), float_format(self.results[name].dtype)
            total = self._total(x, layout)
            found[name] = evaluate(sqrt, total, into=format) if self.order == 2 else cast(total, format)
        return found

    def _total(self, x: Array, layout: TensorLayout) -> Array:
        values = x.transpose(np.argsort(layout.strides, kind="stable")[::-1]).ravel()  # as they lie on the GPU
        kind, values = (Fold.SQUARES, values) if self.order == 2 else (Fold.SUM, evaluate(abs, values))
        is_vectorised = len(values) % _VECTOR == 0 and layout.offset % (_VECTOR * x.itemsize) == 0
        whole = len(values) // _CHUNK * _CHUNK
        parts = [each for each in (values[:whole].reshape(-1, _CHUNK), values[None, whole:]) if each.size]
        sums = np.concatenate([_chunk_tree(each.shape[1], is_vectorised).fold(kind, each) for each in parts])
        return block_tree(len(sums), _THREADS).fold(Fold.SUM, sums.T).reshape(())


@functools.lru_cache(maxsize=256)
def _chunk_tree(length: int, is_vectorised: bool) -> Tree:
    """Each thread has four sums. They take the four values of a vector, or else single values in turn."""
    slots = np.arange(_THREADS * _VECTOR)
    by_thread, merges = slots.reshape(_THREADS, _VECTOR) if is_vectorised else slots.reshape(_VECTOR, -1).T, Merges()
    merges.by_warps(merges.in_order(by_thread))
    return Tree(len(slots), [Deal(length, len(slots))], merges)
