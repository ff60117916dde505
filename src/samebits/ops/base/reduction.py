"""The base class of operators that reduce one tensor along some of its axes."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from samebits.formats.arrays import Array, differing
from samebits.formats.format import BF16, FP16, FP32, format_of
from samebits.formats.tensors import TensorLayout
from samebits.ops.base.call import Malformed, OpCall, SameEverywhere, Unsupported
from samebits.ops.base.numbers import cast, float_format
from samebits.ops.base.operator import CHECKED_ON, Operator, R, Recipe, Target
from samebits.ops.base.pieces import Arrays, Piece, common_rows, one_copy_of_each
from samebits.reductions.launch import ThreadTree, choose_tree, reduce
from samebits.reductions.shape import ReductionShape
from samebits.reductions.tree import Fold

_MOST_BYTES = 1 << 31  # PyTorch cuts a larger tensor up, and launches a kernel for each part


class Reduction(Operator[R]):
    """Reads the arguments `self`, `dim` and `keepdim`.

    Attributes:
        layout: That of the input, whose array is `inputs["self"]`.
        axes: The axes that are reduced, in rising order. An absent or empty `dim` means all of them.
        result_shape: The shape of the result.
    """

    shape_arguments = ("dim", "keepdim")

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        self.layout = call.tensor("self")
        rank, dims = len(self.layout.shape), call.integers("dim")
        most = max(rank, 1)  # PyTorch lets a scalar be reduced along axis 0
        if not all(-most <= dim < most for dim in dims) or len({dim % most for dim in dims}) < len(dims):
            raise Malformed(f"expected dim to be distinct axes from {-most} to {most - 1}, found {dims!r:.40}")
        self.axes = tuple(axis for axis in range(rank) if not dims or axis in dims or axis - rank in dims)
        if call.flag("keepdim"):
            self.result_shape = tuple(1 if axis in self.axes else size for axis, size in enumerate(self.layout.shape))
        else:
            self.result_shape = tuple(size for axis, size in enumerate(self.layout.shape) if axis not in self.axes)

    def result(self, dtype: str) -> TensorLayout:
        """Return the layout of a result of this type."""
        return TensorLayout.dense(dtype, self.result_shape)

    def rows(self, x: Array) -> Array:
        """Return the input as a matrix with a row for each output."""
        moved = np.moveaxis(x, self.axes, range(-len(self.axes), 0))
        return moved.reshape(math.prod(self.result_shape), -1)

    @property
    def parameters(self) -> Mapping[str, Any]:
        """The axes are given in one way, however the program spelled them."""
        return {**self.call.scalars, "dim": list(self.axes)}

    def shared(self, ours: Piece, other: Self, theirs: Piece) -> Iterator[tuple[Piece, Piece]]:
        """Pair the outputs that reduce the same values, wherever those lie in each run's batch."""
        if math.prod(self.result_shape) < math.prod(other.result_shape):
            yield from (pair[::-1] for pair in other.shared(theirs, self, ours))
            return
        dtypes = [[x.dtype for x in (*each.inputs.values(), *each.outputs.values())] for each in (ours, theirs)]
        if dtypes[0] != dtypes[1]:
            return
        in_ours, in_theirs = common_rows(self.rows(ours.inputs["self"]), other.rows(theirs.inputs["self"]))
        if len(in_ours):
            one, two = self._picked(ours, in_ours), other._picked(theirs, in_theirs)
            wrong = np.any([differing(x, two.outputs[name]) for name, x in one.outputs.items()], 0)
            kept = one_copy_of_each(in_theirs, wrong)
            yield self._picked(ours, in_ours[kept]), other._picked(theirs, in_theirs[kept])

    def _picked(self, piece: Piece, numbers: Array) -> Piece:
        """Return the outputs that have these row-major indices."""
        outputs = {name: x.reshape(-1)[numbers] for name, x in piece.outputs.items()}
        return Piece({}, outputs, np.unravel_index(numbers, self.result_shape or (1,)))


@dataclass(frozen=True, kw_only=True)
class TreeRecipe(Recipe):
    tree: ThreadTree

    def __str__(self) -> str:
        return str(self.tree)


class TreeReduction(Reduction[TreeRecipe]):
    """A reduction by PyTorch's general CUDA kernel, which keeps its running values in float32.

    Attributes:
        format: That of the result.
        read_format: The format that the kernel reads. Any other input is cast to it first.
        running_sums: The number of running values in each thread, where it does not load vectors.
        vector: The number of inputs that a thread loads at once, where it can.
    """

    recipe_type = TreeRecipe
    running_sums = 4
    vector = 4

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        layout, out = self.layout, call.outs.get("out")
        dtype = call.dtype("dtype") or (out or layout).dtype
        if "complex" in layout.dtype:
            raise Unsupported(f"its input is {layout.dtype}")
        if format_of(layout.dtype) and "int" in dtype:
            raise Unsupported(f"it casts {layout.dtype} to {dtype} as it goes")
        self.format = float_format(dtype)
        self.results = {"out": self.result(self.format.type_name)}
        if 0 in layout.shape:
            self.refuse_empty()
        if out and out.shape == self.result_shape and not out.is_contiguous:
            raise Unsupported("its out is not contiguous")

        given = format_of(layout.dtype)
        self.read_format = given if given and given in (FP16, BF16) and self.format == FP32 else self.format
        if given != self.read_format:
            if not layout.is_dense:
                raise Unsupported("it casts an input that has gaps or overlaps")
            layout = dataclasses.replace(layout, offset=0)
        if max(layout.extent, math.prod(layout.shape)) * self.read_format.itemsize > _MOST_BYTES:
            raise Unsupported("its input spans more than 2 GiB")
        self.shape = ReductionShape(layout, self.axes, self.read_format.itemsize, call.flag("keepdim"))

    def refuse_empty(self) -> None:
        raise SameEverywhere("its input is empty")

    def choose(self, target: Target) -> TreeRecipe:
        target.check_cuda()
        tree = choose_tree(self.shape, self.vector, self.running_sums, target.resident_blocks)
        return TreeRecipe(tree=tree, evidence=target.evidence(CHECKED_ON))

    def reduce(self, kind: Fold, x: Array, recipe: TreeRecipe) -> Array:
        """Return the float32 result, with one more axis for the values that the fold keeps."""
        return reduce(kind, x, self.shape, recipe.tree).reshape(*self.result_shape, -1)

    def read(self, inputs: Arrays) -> Array:
        return cast(inputs["self"], self.read_format)
