"""Adding values into a tensor at given indices. CUDA does so with atomic additions, in no fixed order."""

import math
import operator

import numpy as np

from samebits.formats.arrays import Array
from samebits.formats.format import FP32, Format
from samebits.formats.tensors import Shape, TensorLayout
from samebits.ops.base.call import Malformed, OpCall, SameEverywhere, Unsupported
from samebits.ops.base.numbers import float_format
from samebits.ops.base.operator import FixedOperator, Recipe, Target
from samebits.ops.base.pieces import Arrays
from samebits.ops.base.races import atomics
from samebits.ops.casts import layout_like
from samebits.reductions.segments import add_in_order, rounds_of, sums_by_key, turns_of
from samebits.reductions.tree import WARP, Fold, block_tree
from samebits.scalar.approximate import flushed_sum
from samebits.scalar.formulas import Real, evaluate

_MINUS_ZERO = 0x8000
_IN_PAIRS = "{}'s atomics take 16-bit values in pairs and add 0 to the other one, which may turn a -0 into +0"


def _scaled(x: Real, alpha: Real, format: Format) -> Real:
    return x * alpha.to(format)


class ScatterAdd(FixedOperator):
    """The values are added in the order of their indices, and each sum is rounded to the tensor's format.

    With deterministic algorithms on, PyTorch hands the work to `index_put`.
    """

    names = ("index_add", "scatter_add")
    is_stored = True
    reads_settings = True
    axis: int

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        self.source = "source" if self.name == "index_add" else "src"
        x, index, source = (call.tensor(name) for name in ("self", "index", self.source))
        self.format, self.axis = float_format(x.dtype), call.axis("dim", len(x.shape))
        if 0 in x.shape + index.shape:
            raise SameEverywhere("it adds nothing")
        if not (x.shape and index.shape and source.shape):
            raise Unsupported("an operand has no axes")
        if self.name == "index_add":
            expected = (*x.shape[: self.axis], *index.shape, *x.shape[self.axis + 1 :])
            fits = len(index.shape) == 1 and source.shape == expected
        else:
            limits = [min(x, y) for x, y in zip(x.shape, source.shape, strict=False)]
            limits[self.axis : self.axis + 1] = source.shape[self.axis : self.axis + 1]
            fits = len(index.shape) == len(source.shape) == len(x.shape) and all(map(operator.le, index.shape, limits))
        if not fits or source.dtype != x.dtype or index.dtype not in ("int32", "int64"):
            raise Malformed(f"its index {index.shape} and source {source.shape} do not fit {x.shape}")
        self.results = {"out": TensorLayout.dense(x.dtype, x.shape)}
        self.repeats = bool(call.settings.get("deterministic"))

    def _slice_size(self) -> int:
        """Return how many neighbouring values `index_put` gets for each index, which an expanded index repeats."""
        index, behind = self.call.tensor("index"), self.call.tensor("self").shape[self.axis + 1 :]
        is_expanded = index.shape[self.axis + 1 :] == behind and not any(index.strides[self.axis + 1 :])
        return math.prod(behind) if self.name == "index_add" or is_expanded else 1

    def compute(self, inputs: Arrays, recipe: Recipe, target: Target) -> Arrays:
        out, index, values = inputs["self"].copy(), inputs["index"], inputs[self.source]
        if index.min() < 0 or index.max() >= out.shape[self.axis]:
            raise Unsupported("an index is out of range")
        if self.name == "index_add":
            values = evaluate(_scaled, values, self.call.number("alpha", 1), into=self.format, format=self.format)
            index = np.broadcast_to(index.reshape(-1, *[1] * (out.ndim - 1 - self.axis)), values.shape)
        axes = list(np.indices(index.shape, sparse=True))
        values = values[tuple(axes)].ravel()
        axes[self.axis] = index
        places, flat = np.ravel_multi_index(axes, out.shape).ravel(), out.reshape(-1)

        if self.repeats:
            _accumulate(flat, places, values, self._slice_size(), self.format)
            return {"out": out}

        # Two values that meet a zero give the same sum in either order.
        counts = np.bincount(places, minlength=out.size)
        if racing := np.count_nonzero(counts + (flat != 0) > 2):
            target.doubts[atomics(self.name)] += int(racing)
        if self.format == FP32:
            for taken in rounds_of(places):
                flat[places[taken]] = evaluate(flushed_sum, flat[places[taken]], values[taken])
        else:
            add_in_order(flat, places, values, self.format)
            if negative_zeros := np.count_nonzero(flat.view(np.uint16) == _MINUS_ZERO):
                target.doubts[_IN_PAIRS.format(self.name)] += int(negative_zeros)
        return {"out": out}


class IndexPut(FixedOperator):
    """`index_put` with `accumulate=True`. It sorts the indices, so values for one place are added in their order.

    A warp adds each slice in turn to the tensor. For slices of up to 32 values it first sums them in float32, and for
    single values its lanes share that sum.
    """

    names = ("index_put", "_index_put_impl", "_unsafe_index_put")

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        x = call.tensor("self")
        if not call.flag("accumulate") or 0 in x.shape:
            raise SameEverywhere("it only moves values")
        self.format = float_format(x.dtype)
        if "indices" in call.scalars or call.tensor("values").dtype != x.dtype:
            raise Unsupported("it has no indices, or values of another type")
        given = {name.removeprefix("indices.") for name in call.tensors if name.startswith("indices.")}
        self.indexed = [place for place in range(len(x.shape)) if str(place) in given]
        if not self.indexed or len(self.indexed) != len(given):
            raise Malformed(f"expected indices for some of the axes of {x.shape}")
        self.results = {"out": layout_like(x, x.dtype)}

    def compute(self, inputs: Arrays, recipe: Recipe, target: Target) -> Arrays:
        out = inputs["self"].copy()
        indices = tuple(inputs.get(f"indices.{place}", slice(None)) for place in range(self.indexed[-1] + 1))
        try:
            places = np.arange(out.size).reshape(out.shape)[indices]
            values = np.broadcast_to(inputs["values"], np.shape(places))
        except (IndexError, ValueError) as error:
            raise Unsupported(f"its indices do not fit: {error}") from None
        _accumulate(out.reshape(-1), np.ravel(places), values.ravel(), _slice_size(out.shape, indices), self.format)
        return {"out": out}


def _slice_size(shape: Shape, indices: tuple[Array | slice, ...]) -> int:
    """Return the number of values after the indexed axes, which PyTorch moves to the front unless they are adjacent."""
    axes: list[int] = []
    end = 0
    for index in indices:
        start, end = end, end + (index.ndim if isinstance(index, np.ndarray) and index.dtype == bool else 1)
        if isinstance(index, np.ndarray):
            axes += range(start, end)
    if not axes or axes == list(range(axes[0], end)):
        return math.prod(shape[end:])
    return math.prod(length for axis, length in enumerate(shape) if axis not in axes)


def _accumulate(flat: Array, places: Array, values: Array, size: int, format: Format) -> None:
    """Add values to their places as `index_put` does, where each index names a slice of `size` values."""
    if size > WARP:
        add_in_order(flat, places, values, format)
    else:
        used, sums = sums_by_key(places, values) if size > 1 else _sums_by_a_warp(places, values)
        flat[used] = evaluate(operator.add, flat[used], sums, into=format)


def _sums_by_a_warp(places: Array, values: Array) -> tuple[Array, Array]:
    """The lanes take whole rounds of a place's values and are merged by halves. The rest are then added in order."""
    used, numbers, counts = np.unique(places, return_inverse=True, return_counts=True)
    turns, sums = turns_of(numbers), np.zeros(len(used), np.float32)
    is_shared = turns < counts[numbers] // WARP * WARP
    if is_shared.any():
        keys, lanes = sums_by_key((numbers * WARP + turns % WARP)[is_shared], values[is_shared])
        sums[keys[::WARP] // WARP] = block_tree(WARP, WARP).fold(Fold.SUM, lanes.reshape(-1, WARP))[:, 0]
    return used, add_in_order(sums, numbers[~is_shared], values[~is_shared])
