"""`sort` and `topk`. They round nothing, but CUDA orders equal values in its own way."""

import numpy as np

from samebits.formats.arrays import Array, words_of
from samebits.formats.format import format_of
from samebits.formats.tensors import TensorLayout
from samebits.ops.base.call import OpCall, SameEverywhere, Unsupported
from samebits.ops.base.operator import FixedOperator, Recipe, Target
from samebits.ops.base.pieces import Arrays

_NETWORK = 32  # a sort of this many values or fewer need not be stable, and goes through a bitonic network


class Sort(FixedOperator):
    names = ("sort", "topk")
    axis: int

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        x = call.tensor("self")
        self.axis = call.axis("dim", len(x.shape), -1)
        if not x.shape or 0 in x.shape or "complex" in x.dtype:
            raise SameEverywhere("it has nothing to order")
        if x.dtype == "uint64" or "float8" in x.dtype or (x.dtype, self.name) == ("bool", "topk"):
            raise Unsupported(f"its input is {x.dtype}")
        length = x.shape[self.axis]
        if self.name == "sort":
            self.descending = call.flag("descending")
            if call.flag("stable") and not format_of(x.dtype):
                raise SameEverywhere("it is a stable sort of integers")
            strides = x.strides if x.is_dense else TensorLayout.dense(x.dtype, x.shape).strides
            layout = TensorLayout(x.dtype, x.shape, strides)
        else:
            self.descending, self.count = call.flag("largest", True), call.integer("k")
            if not 0 < self.count <= length:
                raise SameEverywhere("it is empty, or an error")
            layout = TensorLayout.dense(x.dtype, (*x.shape[: self.axis], self.count, *x.shape[self.axis + 1 :]))
        self.results = {"values": layout, "indices": TensorLayout("int64", layout.shape, layout.strides)}

    def compute(self, inputs: Arrays, recipe: Recipe, target: Target) -> Arrays:
        x = np.moveaxis(inputs["self"], self.axis, -1)
        rows = x.reshape(-1, x.shape[-1])
        if self.name == "sort":
            order = self._order(rows)
        else:
            order = _selected(self._keys(rows, zeros_differ=True), self.count)
            if self.call.flag("sorted", True):
                order = np.take_along_axis(order, self._order(np.take_along_axis(rows, order, 1)), 1)
        indices = np.moveaxis(order.reshape(*x.shape[:-1], -1), -1, self.axis)
        return {"values": np.take_along_axis(inputs["self"], indices, self.axis), "indices": indices}

    def _order(self, rows: Array) -> Array:
        """Return the indices that sort each row."""
        keys = self._keys(rows, zeros_differ=False)
        if rows.shape[1] <= _NETWORK and not self.call.flag("stable"):
            return _by_network(keys)
        with np.errstate(invalid="ignore"):
            if format_of(rows.dtype) and np.signbit(rows[np.isnan(rows)]).any():
                raise Unsupported("it sorts a negative NaN, which some of CUDA's kernels put first")
        return np.argsort(keys, 1, "stable")

    def _keys(self, rows: Array, zeros_differ: bool) -> Array:
        """Return integers that rise in the order that is wanted. NaN counts as the largest value."""
        if format := format_of(rows.dtype):
            size = (words_of(rows) & (format.sign_bit - 1)).astype(np.int64)
            keys = np.where(words_of(rows) == size, size, ~size if zeros_differ else -size)
            with np.errstate(invalid="ignore"):
                keys[np.isnan(rows)] = np.iinfo(np.int64).max
        else:
            keys = rows.astype(np.int64)
        return np.asarray(~keys if self.descending else keys)


def _selected(keys: Array, count: int) -> Array:
    """Return the indices of the keys below the one of rank `count`, in order, and then the first that equal it."""
    limit = np.partition(keys, count - 1, 1)[:, count - 1 : count]
    return np.argsort((keys >= limit).astype(np.int8) + (keys > limit), 1, "stable")[:, :count]


def _by_network(keys: Array) -> Array:
    """Return the indices that sort each row, by a bitonic network that also exchanges equal keys."""
    length = keys.shape[1]
    keys = np.pad(keys, ((0, 0), (0, _NETWORK - length)))
    order = np.tile(np.arange(_NETWORK), (len(keys), 1))
    threads = np.arange(_NETWORK // 2)
    for size in (2, 4, 8, 16, 32):
        direction = (threads & size // 2) != 0
        for stride in (size >> power for power in range(1, size.bit_length())):
            low = 2 * threads - threads % stride
            one, other = order[:, low], order[:, low + stride]
            is_before = np.take_along_axis(keys, one, 1) < np.take_along_axis(keys, other, 1)
            swaps = (is_before & (one < length) | (other >= length)) == direction
            order[:, low], order[:, low + stride] = np.where(swaps, other, one), np.where(swaps, one, other)
    return order[:, :length]
