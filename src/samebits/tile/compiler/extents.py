"""Evaluating a program's grid for arrays of given shapes, and checking that its indices stay in range."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from samebits.base.errors import BadValue
from samebits.tile.language.expressions import INDEX_OPERATORS, MAX_INDEX, Expression, evaluate, sizes
from samebits.tile.language.ir import Line, LoopOp, Range, StoreOp
from samebits.tile.language.program import Misuse, Program

Bounds = Mapping[Expression, tuple[int, int]]


class Extents(NamedTuple):
    """The grid's sizes as numbers. A grid with no columns counts as having one."""

    batches: tuple[int, ...]
    rows: int
    columns: int


def extents(program: Program, shapes: Sequence[Sequence[int]]) -> Extents:
    """Return the grid's sizes. Raise an error if an index could overflow, or an output is larger than the grid."""
    return _extents(program, tuple(map(tuple, shapes)))


@functools.lru_cache(maxsize=256)
def _extents(program: Program, shapes: tuple[tuple[int, ...], ...]) -> Extents:
    known = sizes(shapes)
    is_safe = _is_safe(program, tuple(tuple(size.bit_length() for size in shape) for shape in shapes))
    bounds = {variable: (size, size) for variable, size in known.items()}
    if not is_safe:
        _grid_bounds(program, bounds)
    *batches, rows, columns = (max(0, evaluate(each, known)) for each in _grid_sizes(program))
    if (tiles := math.prod(batches) * -(-rows // 16) * -(-columns // 16)) > MAX_INDEX // 2:
        raise BadValue(f"a grid of {(*batches, rows, columns)} has too many tiles: {tiles:,}, of about 2^30 allowed")
    if tiles and not is_safe:
        _check_indices(program, bounds)
    for op in program.of_kind(StoreOp):
        for span, size in zip(op.window.ranges[::-1], shapes[op.window.array][::-1], strict=False):
            if isinstance(span.extent, str) and size > (covered := rows if span.extent == "rows" else columns):
                problem = f"the array has {size:,} {span.extent} and the grid {covered:,}"
                raise Misuse.at(op.line, f"{problem}; pass a view of the part to write, or tiles spill past it")
    return Extents(tuple(batches), rows, columns)


def _grid_sizes(program: Program) -> list[Expression]:
    grid = program.grid
    return [*grid.batches, grid.rows, 1 if grid.columns is None else grid.columns]


def _grid_bounds(program: Program, bounds: Bounds) -> list[int]:
    """Return the most that each of the grid's sizes can be."""
    return [_bounds_of(each, bounds, program.ops[0].line)[1] for each in _grid_sizes(program)]


@functools.lru_cache(maxsize=1024)
def _is_safe(program: Program, bit_lengths: tuple[tuple[int, ...], ...]) -> bool:
    """Return whether no index can overflow for any sizes of so many bits. A growing cache is then checked seldom."""
    try:
        _check_indices(program, {size: (2**bits // 2, 2**bits - 1) for size, bits in sizes(bit_lengths).items()})
    except Misuse:
        return False
    return True


def _check_indices(program: Program, of_sizes: Bounds) -> None:
    *batches, rows, _ = _grid_bounds(program, of_sizes)
    bounds = dict(of_sizes)
    bounds |= {("batch", axis): (0, max(0, size - 1)) for axis, size in enumerate(batches)}
    bounds |= {band: (0, max(0, rows - 1) // band[1]) for band in program.bands}
    for op in program.ops:
        if isinstance(op, LoopOp):
            _, most_steps = _bounds_of(op.steps, bounds, op.line)
            bounds["step", op.number] = 0, max(0, most_steps - 1)
        for each in _integers(op.attributes):
            _bounds_of(each, bounds, op.line)


def _integers(x: object) -> Iterator[Expression]:
    """Yield the indices that are computed in an operation's attributes. For a block, that is its first index."""
    if isinstance(x, Range) and isinstance(x.extent, int):
        yield x.first
    elif isinstance(x, tuple) and x and x[0] in INDEX_OPERATORS:
        yield x
    elif isinstance(x, tuple):
        yield from itertools.chain(*map(_integers, x))


def _bounds_of(x: Expression, bounds: Bounds, line: Line) -> tuple[int, int]:
    """Return the least and greatest value of an expression, given those of its variables. Refuse an overflow."""
    if isinstance(x, int):
        return x, x
    if x[0] == "read":
        for each in x[2]:
            _bounds_of(each, bounds, line)
        return -MAX_INDEX, MAX_INDEX  # `tile.read` clamps it at once
    if x[0] not in INDEX_OPERATORS:
        return bounds[x]
    left, (low, high) = _bounds_of(x[1], bounds, line), _bounds_of(x[2], bounds, line)
    right = [low, high, *(y for y in (-1, 0, 1) if low <= y <= high)]  # a quotient peaks at a divisor near zero
    values = list(itertools.starmap(INDEX_OPERATORS[x[0]], itertools.product(left, right)))
    if abs(worst := max(values, key=abs)) > MAX_INDEX:
        raise Misuse.at(line, f"indices must stay within {MAX_INDEX:,} of zero, but here one could be {worst:,}")
    return min(values), max(values)
