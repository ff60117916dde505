"""Cut a recorded call into tasks that any thread or machine can check."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from samebits.formats.arrays import Array
from samebits.formats.compare import Gap
from samebits.ops.base.call import Malformed, Unsupported
from samebits.ops.base.pieces import Grid, Piece
from samebits.recordings.models import Emulator

_MOST_TERMS, _MOST_BYTES = 1 << 31, 1 << 25  # in one task
_LANES = 64  # rows and columns are cut at multiples of this, which fill the engine's vectors


class Block(NamedTuple):
    """One task. If `chosen` is given, only the outputs with those indices are compared."""

    emulator: Emulator
    piece: Piece
    chosen: Array | None = None

    def check(self) -> Gap | str:
        """Return how the outputs compare, or the reason that they cannot be checked."""
        doubts = Counter[str]()
        try:
            gap = self.piece.compare(self.emulator.compute(self.piece.inputs, 1, doubts), self.chosen)
        except (Unsupported, Malformed) as reason:  # the operator declines these values
            return str(reason)
        if 0 < gap.differing <= doubts.total():
            return f"no more outputs differ than the GPU itself may not repeat, since {next(iter(+doubts))}"
        return gap


def blocks(emulator: Emulator, piece: Piece, chosen: Array | None) -> Iterator[Block]:
    """Yield the tasks that check a call's outputs: all of them, or only the chosen ones."""
    grid = emulator.operator.grid
    if grid is None:
        return iter([Block(emulator, piece, chosen)])
    pieces = _halves(grid, piece) if chosen is None else _scattered(grid, piece, chosen)
    return (Block(emulator, each) for each in pieces)


def _halves(grid: Grid, piece: Piece) -> Iterator[Piece]:
    """Halve a piece until its parts are small. The batch is halved first, since its matrices share no work."""
    batch, rows, columns = shape = _shape(piece)
    is_small = math.prod(shape) * grid.terms <= _MOST_TERMS and piece.nbytes <= _MOST_BYTES
    if is_small or (batch == 1 and max(rows, columns) <= _LANES):
        yield piece
        return
    if batch > 1:
        axis, middle = 0, batch // 2
    else:
        axis = 1 if rows > columns else 2
        middle = math.ceil(shape[axis] / (2 * _LANES)) * _LANES
    for half in (slice(middle), slice(middle, None)):
        yield from _halves(grid, grid.cut(piece, [half if each == axis else slice(None) for each in range(3)]))


def _scattered(grid: Grid, piece: Piece, chosen: Array) -> Iterator[Piece]:
    """Gather scattered outputs into batches, in which each matrix is one output."""
    arrays = piece.inputs | piece.outputs
    bytes_each = sum(x.itemsize * math.prod(_whole_axes(x, grid.axes[name])) for name, x in arrays.items())
    step = max(1, _MOST_BYTES // (bytes_each + 64))
    for first in range(0, len(chosen), step):
        at = np.unravel_index(chosen[first : first + step], _shape(piece))
        inputs, outputs = ({name: _picked(x, grid.axes[name], at) for name, x in each.items()} for each in piece[:2])
        places = [x.ravel()[own][:, None, None] for x, own in zip(piece.places or (), at, strict=True)]
        yield Piece(inputs, outputs, places)


def _shape(piece: Piece) -> tuple[int, ...]:
    return tuple(x.size for x in piece.places or ())


def _whole_axes(x: Array, axes: Sequence[int | None]) -> list[int]:
    """Return the shape of what one output needs of an array."""
    return [size if axis is None else 1 for axis, size in zip(axes, x.shape, strict=True)]


def _picked(x: Array, axes: Sequence[int | None], at: Sequence[Array]) -> Array:
    index = tuple(slice(None) if axis is None else at[axis] % size for axis, size in zip(axes, x.shape, strict=True))
    return x[index].reshape(-1, *_whole_axes(x, axes)[1:])
