"""Inspecting the arrays that a kernel is called with: their types and layouts, which need copying, and overlaps."""

import itertools
import struct
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from samebits.base.errors import BadType, BadValue
from samebits.formats.arrays import byte_strides, check_dense, is_tensor
from samebits.formats.format import FP64, format_of, type_name
from samebits.tile.compiler import placement
from samebits.tile.language.expressions import MAX_INDEX
from samebits.tile.language.ir import MmaOp, StageOp
from samebits.tile.language.program import ArrayLayout, ArrayType, Misuse, Program

MAX_DIMENSIONS = 5
ALIGNMENT = 16


class Memory(NamedTuple):
    """An array's shape, with its strides and the size of an element in bytes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    @staticmethod
    def of(x: Any) -> "Memory":
        return Memory(tuple(x.shape), byte_strides(x), x.itemsize)

    def reach(self) -> range:
        """Return the range of bytes that the array spans, as offsets from its first element."""
        steps = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        low, high = sum(step for step in steps if step < 0), sum(step for step in steps if step > 0)
        return range(low, high + self.itemsize) if all(self.shape) else range(0)

    def overlaps_itself(self) -> bool:
        """Return whether two elements may share memory, which is so unless each stride clears all smaller ones."""
        spanned = self.itemsize
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and stride < spanned:
                return all(self.shape)
            spanned += (size - 1) * stride
        return False

    def is_aligned(self, contiguous: int, address: int) -> bool:
        """Return whether each run along the contiguous axis starts and ends on a 16-byte boundary."""
        others = (self.strides[axis] for axis, size in enumerate(self.shape) if axis != contiguous and size != 1)
        steps = self.shape[contiguous] * self.itemsize, *others
        return all(self.shape) and min(steps) > 0 and all(n % ALIGNMENT == 0 for n in (address, *steps))


def address_of(x: Any) -> int:
    return int(x.data_ptr() if is_tensor(x) else x.ctypes.data)


def as_struct(address: int, memory: Memory) -> bytes:
    """Pack an array's address, strides and sizes as the `Array` of tiles.hpp. A scalar counts as one element."""
    numbers = [stride // memory.itemsize for stride in memory.strides] + list(memory.shape) or [0, 1]
    return struct.pack("P{0}q{0}i0q".format(len(numbers) // 2), address, *numbers)


def padded_shape(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    """Return the shape with its last axis padded to a multiple of 16 bytes, and with no empty axis."""
    *outer, length = (max(1, size) for size in shape)
    return *outer, length + -length % (ALIGNMENT // itemsize)


def type_of(name: str, x: Any, dense: bool = False) -> ArrayType:
    """Check an argument and return its type. `dense` says that the launch makes every array row-major."""
    if is_tensor(x) and not x.is_meta:
        check_dense(x, name)
        if x.is_neg():
            raise BadValue(f"{name} is a lazily negated view; call resolve_neg() on it")
    format: Any = "int32" if type_name(x.dtype) == "int32" else format_of(x.dtype)
    if format is None or format == FP64:
        raise BadType(f"{name} is {type_name(x.dtype)}; kernels take float32, float16, bfloat16, float8 and int32")
    if len(shape := tuple(x.shape)) > MAX_DIMENSIONS or max(shape, default=0) > MAX_INDEX:
        raise BadValue(f"{name} has shape {shape}; the limit is {MAX_DIMENSIONS} dimensions of {MAX_INDEX:,} each")
    if dense:
        return ArrayType(name, format, len(shape))
    memory = Memory.of(x)
    layouts: tuple[ArrayLayout, ...] = ("row_major", "column_major")
    found = [
        ArrayType(name, format, len(shape), layout, memory.is_aligned(axis, address_of(x)))
        for layout, axis in zip(layouts, reversed(range(len(shape))), strict=False)
        if memory.strides[axis] == memory.itemsize or shape[axis] == 1
    ]
    return max(found, key=lambda each: each.aligned, default=ArrayType(name, format, len(shape), "strided", False))


def copies_needed(program: Program) -> dict[int, ArrayType]:
    """Return the arrays that must be copied before a launch, by position, with the type that each copy must have.

    The GPU fetches only aligned data into shared memory, and multiplies 8-bit values only if K is contiguous.
    A block with a `start` may begin anywhere, so its axis must not be the contiguous one.
    """
    wanted: dict[int, ArrayType] = {}
    for op in program.of_kind(MmaOp):
        for which, x in enumerate(op.inputs[:2]):
            if isinstance(x, StageOp):
                given = program.arrays[x.window.array]
                row_major = given.layout != "column_major"
                if x.format.itemsize == 1 and not placement.along_k(program, op, which):
                    row_major = not row_major
                down, across = (each.start != 0 for each in x.window.ranges)
                if across if row_major else down:
                    if (down and across) or x.format.itemsize == 1:
                        raise Misuse.at(x.line, "a shared tile may have a start on one axis only, and in fp8 not on K")
                    row_major = not row_major
                copy = given._replace(layout="row_major" if row_major else "column_major", aligned=True)
                if wanted.setdefault(x.window.array, copy) != copy:
                    reason = "may have a start on one axis only"
                    if x.format.itemsize == 1:
                        reason = "is fp8, so every mma must use the same axis of it as K"
                    raise Misuse.at(op.line, f"{given.name} {reason}")
    return {number: type for number, type in wanted.items() if type != program.arrays[number]}


class Outputs:
    """Checks that no output overlaps itself or another argument."""

    def __init__(self, program: Program, arrays: Sequence[Any]) -> None:
        self._names, self._clashes = [each.name for each in program.arrays], []
        self.written, memories = program.outputs, list(map(Memory.of, arrays))
        for output, other in itertools.product(program.outputs, range(len(arrays))):
            mine, theirs = memories[output].reach(), memories[other].reach()
            if output == other and memories[output].overlaps_itself():
                raise BadValue(f"{self._names[output]} is written, so its memory must not overlap itself")
            if output != other and mine and theirs:
                self._clashes.append((output, other, range(theirs.start - mine.stop + 1, theirs.stop - mine.start)))
        self.check(list(map(address_of, arrays)))

    def check(self, addresses: Sequence[int]) -> None:
        """Repeat the check for arrays with the same shapes and strides at other addresses."""
        for output, other, distances in self._clashes:
            if addresses[output] - addresses[other] in distances:
                raise BadValue(f"{self._names[output]} is written, so its memory must not overlap {self._names[other]}")

    def mark_written(self, arrays: Sequence[Any]) -> None:
        """Tell autograd that the outputs changed in place, so that it refuses to use values that it saved earlier."""
        for x in (arrays[number] for number in self.written):
            if is_tensor(x) and not x.is_inference():
                sys.modules["torch"].autograd.graph.increment_version(x)
