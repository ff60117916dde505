"""A traced program. It is plain data, which the interpreter runs and each target turns into source."""

import functools
import hashlib
import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

from samebits.base.errors import BadValue
from samebits.base.wording import printable
from samebits.formats.format import Format
from samebits.tile.language.expressions import Expression, variables
from samebits.tile.language.ir import EndOp, Line, MmaOp, ReduceOp, StoreOp, TileOp, is_long

ArrayLayout: TypeAlias = Literal["row_major", "column_major", "strided"]
AnyOp = TypeVar("AnyOp", bound=TileOp)


class Misuse(BadValue):
    """A tile program breaks a rule of the language. The message starts with the file and line."""

    @staticmethod
    def at(line: Line, message: str) -> "Misuse":
        quoted = f": `{line.text[:120]}`" if line.text else ""
        return Misuse(printable(f"{line.file}:{line.number}: {message}{quoted}"))


class ArrayType(NamedTuple):
    """What a program knows of an array. It is `aligned` if each contiguous row or column starts and ends on a
    16-byte boundary."""

    name: str
    format: Format | Literal["int32"]
    dimensions: int
    layout: ArrayLayout = "row_major"
    aligned: bool = True

    @property
    def itemsize(self) -> int:
        return self.format.itemsize if isinstance(self.format, Format) else 4


class Grid(NamedTuple):
    """The sizes that the kernel passed to `tile.grid`."""

    batches: tuple[Expression, ...]
    rows: Expression
    columns: Expression | None


@dataclass(eq=False)
class Program:
    """A kernel's operations, in order. A loop's body lies between its `LoopOp` and its `EndOp`."""

    name: str
    arrays: tuple[ArrayType, ...]
    grid: Grid
    ops: tuple[TileOp, ...]

    def of_kind(self, kind: type[AnyOp]) -> list[AnyOp]:
        return [op for op in self.ops if isinstance(op, kind)]

    @functools.cached_property
    def outputs(self) -> frozenset[int]:
        """The positions in `arrays` of those that the program writes."""
        return frozenset(op.window.array for op in self.of_kind(StoreOp))

    @functools.cached_property
    def has_long_rows(self) -> bool:
        """Whether its blocks are long ones. Each row of its tiles is then spread over 32 lanes, and not 4."""
        return any(is_long(op.shape[1]) for op in self.ops)

    @functools.cached_property
    def is_pointwise(self) -> bool:
        """Whether it has no product and no reduction. No bit then depends on which thread holds which element."""
        return not any(isinstance(op, MmaOp | ReduceOp) for op in self.ops)

    @functools.cached_property
    def bands(self) -> frozenset[tuple[Any, ...]]:
        """The "band" variables that the program uses: one for each `rows // height`."""
        return frozenset(each for op in self.ops for each in variables(op.attributes) if each[0] == "band")

    @property
    def band(self) -> int:
        """The number that a tile's height must divide, so that no tile lies in two bands. It is 0 with no bands."""
        return math.gcd(*(height for _, height in self.bands))

    @functools.cached_property
    def position(self) -> dict[TileOp, int]:
        return {op: position for position, op in enumerate(self.ops)}

    @functools.cached_property
    def users(self) -> dict[TileOp, list[TileOp]]:
        """For each operation, those that read its tile, in order."""
        users: dict[TileOp, list[TileOp]] = {op: [] for op in self.ops}
        for op in self.ops:
            for each in op.inputs:
                users[each].append(op)
        return users

    @functools.cached_property
    def ends(self) -> dict[TileOp | None, EndOp]:
        """For each loop, the operation that ends it."""
        return {op.loop: op for op in self.of_kind(EndOp)}

    def carries(self, loop: TileOp | None, op: TileOp) -> bool:
        """Return whether the loop updates this tile at each step."""
        return loop is not None and op in self.ends[loop].carried

    def needed_until(self, op: TileOp, user: TileOp) -> TileOp:
        """Return how long `user` needs op's tile: until its loop ends, if the tile comes from outside the loop."""
        return self.ends[user.loop] if user.loop not in (None, op.loop) else user

    @functools.cached_property
    def digest(self) -> str:
        """A hash of the program that ignores its names and line numbers."""
        steps = [(op.attributes, [self.position[x] for x in op.inputs]) for op in self.ops]
        return hashlib.sha256(repr(([x[1:] for x in self.arrays], self.grid, steps)).encode()).hexdigest()
