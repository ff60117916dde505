"""The tracer, which runs a kernel's Python function once and records its operations."""

import contextlib
import contextvars
import itertools
import linecache
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

from samebits.base.errors import SamebitsError
from samebits.formats.format import FP32, Format, as_format
from samebits.tile.language import loops
from samebits.tile.language.expressions import Expression, variables
from samebits.tile.language.ir import EndOp, Line, LoopOp, Range, StoreOp, TileOp, Window, is_long
from samebits.tile.language.program import AnyOp, ArrayType, Grid, Misuse, Program

MAX_OPS = 2000
_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
_current: contextvars.ContextVar["Tracer"] = contextvars.ContextVar("tracer")


def _caller() -> FrameType:
    """Return the innermost frame outside the tile package, which is the kernel's own code."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return frame


def _line(frame: FrameType) -> Line:
    file, number = frame.f_code.co_filename, frame.f_lineno
    return Line(file, number, linecache.getline(file, number, frame.f_globals).strip())


def misuse(message: str) -> Misuse:
    """Return an error that points to the kernel's line that is being traced."""
    return Misuse.at(_line(_caller()), message)


class _NoSuchAttribute(Misuse, AttributeError):
    pass


class Traced:
    """A placeholder for a value that exists only when the kernel runs. Using it as an ordinary value is an error."""

    __array_ufunc__ = None

    def __bool__(self) -> bool:
        raise misuse("Python cannot branch on a run-time value; use tile.where, tile.minimum or tile.maximum")

    def __index__(self) -> int:
        raise misuse("expected a number, found a run-time value; loop with tile.range, or use the tile module's maths")

    def __array__(self, *_: object, **__: object) -> Any:
        raise misuse("NumPy cannot take a tile; use the tile module's functions")

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> Any:
        raise misuse("PyTorch cannot take a tile; use the tile module's functions")

    if not TYPE_CHECKING:  # otherwise type checkers would allow any attribute

        def __getattr__(self, name):
            if name.startswith("_"):
                raise AttributeError(name)
            raise _NoSuchAttribute(str(misuse(f"{self!r} has no attribute {name!r}")))


class Value(Traced):
    """A placeholder for the tile that an operation produces."""

    _op: TileOp


class Tracer:
    """Collects the operations of one kernel."""

    def __init__(self) -> None:
        self.grid: Grid | None = None
        self.ops: list[TileOp] = []
        self.loop: LoopOp | None = None
        # The tiles that the kernel may still use. One that a finished loop carried maps to its `CarriedOp`.
        self._visible: dict[TileOp, TileOp] = {}

    def add(self, op: AnyOp) -> AnyOp:
        """Check an operation, fill in its line and loop, and append it to the program."""
        if len(self.ops) >= MAX_OPS:
            raise misuse(f"a kernel may have at most {MAX_OPS:,} operations; use tile.range, which does not unroll")
        if any(x not in self._visible for x in op.inputs):
            raise misuse("this tile is from another kernel, or from a loop that does not carry it from step to step")
        counters = {number for kind, number, *_ in variables(op.attributes) if kind == "step"}
        if counters - {self.loop.number if self.loop else None}:
            raise misuse("a loop's counter has no value outside its loop")
        frame = _caller()
        for name, value in frame.f_locals.items():
            if isinstance(value, Value) and not value._op.name:
                value._op.name = name
        if isinstance(op.element, Format):
            op.element = as_format(op.element.name)  # a tile's `dtype` is a subclass of Format, so unwrap it
        op.inputs, op.line, op.loop = tuple(self._visible[x] for x in op.inputs), _line(frame), self.loop
        self._visible[op] = op
        self.ops.append(op)
        return op

    def repeat(self, steps: Expression) -> Iterator[Expression]:
        """Trace a loop by yielding its counter twice. The first pass becomes the loop's body; see `loops`."""
        if self.loop:
            raise misuse("tile.range loops cannot nest, or be left early; use Python's range for an inner loop")
        start = len(self.ops)
        self.loop = loop = self.add(LoopOp((), (1, 1), FP32, start, steps))
        snapshots = [self._snapshot()]
        yield ("step", start)
        middle = len(self.ops)
        snapshots.append(self._snapshot())
        yield ("step", start)
        snapshots.append(self._snapshot())
        first, second = self.ops[start + 1 : middle], self.ops[middle:]
        carried = loops.carried(loop, first, second)
        twins = dict(zip(first, second, strict=True))
        loops.check_variables(loop, snapshots, twins, list(carried))
        # `carried` maps each pair of values, before and after a step, to the tile that carries it.
        nexts, tiles = tuple(after for _, after in carried), tuple(carried.values())
        for op, twin in twins.items():
            del self._visible[op], self._visible[twin]
            if nexts.count(op) == 1:  # after the loop it stands for its carried tile, unless it feeds several
                self._visible[twin] = tiles[nexts.index(op)]
        end = EndOp(nexts, (1, 1), FP32, carried=tiles, line=loop.line, loop=loop)
        self.ops[start:], self.loop = [*tiles, loop, *first, end], None

    def _snapshot(self) -> loops.Snapshot:
        """Return the kernel's local variables, including the items of its lists, tuples and dicts."""
        found: dict[str, object] = {}
        waiting = [(name, x, 0) for name, x in _caller().f_locals.items()]
        for name, x, depth in waiting:  # which grows as containers are opened
            if isinstance(x, Value):
                found[name] = self._visible.get(x._op, x._op)
            elif isinstance(x, Traced | int | float):
                found[name] = repr(vars(x) if isinstance(x, Traced) else x)
            elif isinstance(x, list | tuple | dict) and depth < 2 and len(x) <= MAX_OPS:
                items = x.items() if isinstance(x, dict) else enumerate(x)
                waiting += [(f"{name}[{key!r}]", each, depth + 1) for key, each in items]
        return found

    def program(self, name: str, line: Line, arrays: tuple[ArrayType, ...]) -> Program:
        """Check the finished trace and return it as a program. `line` is where the kernel is defined."""
        if self.loop:
            raise Misuse.at(self.loop.line, "a tile.range loop cannot be left early")
        stores = [op for op in self.ops if isinstance(op, StoreOp)]
        if self.grid is None or not stores:
            raise Misuse.at(line, "a kernel must call tile.grid and tile.store")
        for one, other in itertools.combinations(stores, 2):
            if not _disjoint(one.window, other.window):
                raise Misuse.at(other.line, f"this store could write where the one on line {one.line.number} does")
        program = Program(name, arrays, self.grid, _without_dead_code(self.ops, [*stores]))
        for op in program.ops if program.has_long_rows else ():
            if self.grid.columns is not None or not (op.shape[1] == 1 or is_long(op.shape[1])):
                raise Misuse.at(
                    op.line, "a kernel that has long blocks can have no short ones, and its grid no columns"
                )
        return program


def _disjoint(one: Window, other: Window) -> bool:
    """Return whether two windows are in different arrays, or differ in a constant index or block."""
    axes = ([*(Range(1, index) for index in each.indices), *each.ranges] for each in (one, other))
    return one.array != other.array or any(
        x.extent == y.extent and x.block != y.block and isinstance(x.block, int) and isinstance(y.block, int)
        for x, y in zip(*axes, strict=True)
    )


def _without_dead_code(ops: list[TileOp], waiting: list[TileOp]) -> tuple[TileOp, ...]:
    """Return the operations that those in `waiting` depend on, themselves included."""
    ends = [op for op in ops if isinstance(op, EndOp)]
    nexts: dict[TileOp, TileOp] = {x: after for end in ends for x, after in zip(end.carried, end.inputs, strict=True)}
    needed: set[TileOp | None] = set()
    while waiting:
        if (op := waiting.pop()) not in needed:
            needed.add(op)
            waiting += filter(None, (*op.inputs, nexts.get(op), op.loop))
    for end in ends:
        end.carried = tuple(x for x in end.carried if x in needed)
        end.inputs = tuple(nexts[x] for x in end.carried)
    needed |= {end for end in ends if end.loop in needed}
    return tuple(op for op in ops if op in needed)


def current() -> Tracer:
    if (tracer := _current.get(None)) is None:
        raise misuse("tiles exist only inside a function that is decorated with @tile.kernel")
    return tracer


@contextlib.contextmanager
def tracing() -> Iterator[Tracer]:
    """Make a new tracer current. A TypeError or AttributeError in the kernel's code becomes a Misuse at its line."""
    token = _current.set(tracer := Tracer())
    try:
        yield tracer
    except (TypeError, AttributeError) as error:
        theirs = [x for x in traceback.extract_tb(error.__traceback__) if not x.filename.startswith(_PACKAGE)]
        if isinstance(error, SamebitsError) or not theirs:
            raise
        frame = theirs[-1]
        raise Misuse.at(Line(frame.filename, frame.lineno or 0, frame.line or ""), str(error)) from error
    finally:
        _current.reset(token)
