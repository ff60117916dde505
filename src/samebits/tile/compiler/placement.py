"""Where a program's tiles live, on any GPU: which ones get registers, and how the others use shared memory."""

import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from samebits.formats.format import BF16, FP16
from samebits.tile.compiler.schedule import Schedule
from samebits.tile.language import ir
from samebits.tile.language.ir import CarriedOp, EndOp, MmaOp, StageOp, TileOp
from samebits.tile.language.program import Program


@functools.lru_cache(maxsize=256)
def held(program: Program) -> frozenset[TileOp]:
    """Return the tiles that are held whole in registers.

    Any other register tile is inlined: it is computed one element at a time, in the statement that reads it.
    """
    found: set[TileOp] = set()
    statements: dict[TileOp, set[TileOp]] = {}  # for each tile, the operations in whose statements it is computed
    for op in reversed(program.ops):
        users = program.users[op]
        statements[op] = {op}
        if isinstance(op, ir.PointwiseOp):
            readers = set().union(*(statements[user] for user in users))
            reused = len(readers) > 1 or any(_spreads(op, user) for user in users)
            needed_whole = any(isinstance(user, MmaOp | EndOp) for user in users)
            has_runs = program.has_long_rows or program.is_pointwise
            is_read_in_runs = has_runs and isinstance(op, ir.LoadOp) and op.shape[1] != 1
            if needed_whole or is_read_in_runs or (reused and not _is_cheap(op)):
                found.add(op)
            else:
                statements[op] = readers
        elif isinstance(op, MmaOp | ir.ReduceOp | CarriedOp):
            found.add(op)
    return frozenset(found)


def _spreads(op: TileOp, user: TileOp) -> bool:
    """Whether a user reads each of op's elements several times, by broadcasting or in a loop's steps."""
    return user.loop is not op.loop or (user.shape != op.shape and not isinstance(user, ir.ReduceOp))


def _is_cheap(op: TileOp) -> bool:
    """Whether to compute a tile again at each use: it has no inputs, or it only compares such tiles."""
    is_comparison = op.element == "bool" and all(isinstance(x, ir.GeneratedOp) for x in op.inputs)
    return is_comparison or isinstance(op, ir.GeneratedOp)


@functools.lru_cache(maxsize=256)
def with_held_operands(program: Program) -> Program:
    """Return the program with each 16-bit `a` operand that is staged before a loop loaded into registers instead.

    This is for GPUs with little shared memory.
    """
    copies: dict[Any, TileOp] = {}
    for op in program.ops:
        fields: Any = dict(vars(op), inputs=tuple(copies[x] for x in op.inputs), loop=copies.get(op.loop))
        if isinstance(op, EndOp):
            fields["carried"] = tuple(copies[x] for x in op.carried)
        is_a = isinstance(op, StageOp) and op.shape[0] == "rows" and op.element in (FP16, BF16)
        enters_loop = not op.loop and any(user.loop for user in program.users[op])
        copies[op] = (ir.LoadOp if is_a and enters_loop else type(op))(**fields)
    return replace(program, ops=tuple(copies.values()))


def with_inlined(program: Program, op: TileOp) -> list[TileOp]:
    """Return the operations that are inlined into op's statement, in order, and then op itself."""
    found, waiting = {op}, [op]
    while waiting:
        new = set(waiting.pop().inputs) - held(program) - found
        found |= new
        waiting += new
    return sorted(found, key=program.position.__getitem__)


def in_place(program: Program, mma: MmaOp) -> bool:
    """Return whether an mma may overwrite its c, because nothing else needs that value."""
    if not (c := mma.c):
        return False
    if program.carries(mma.loop, c):
        return [user for user in program.users[c] if user.loop is mma.loop] == [mma]
    return program.users[c] == [mma] and c.loop is mma.loop and not isinstance(c, CarriedOp)


def peak_registers(program: Program, size: Callable[[TileOp], int]) -> int:
    """Return the most registers that held tiles take at once. A tile may reuse those of the tiles it reads last."""
    tiles, position, live = held(program), program.position, defaultdict[TileOp, set[int]](set)
    for reader in (op for op in program.ops if op in tiles or isinstance(op, ir.StoreOp | EndOp)):
        statement = [reader] if isinstance(reader, MmaOp | EndOp) else with_inlined(program, reader)
        for x in tiles.intersection(x for op in statement for x in op.inputs):
            first, last = x, reader
            if not program.carries(reader.loop, x):  # a carried tile that is read after its loop is live from the end
                first = next((end for end in program.ends.values() if x in end.carried), x)
                last = program.needed_until(x, reader)
            live[x].update(range(position[first], position[last]))
    return max(sum(size(x) for x, span in live.items() if at in span) for at in range(len(program.ops)))


class Panels(NamedTuple):
    """The layout of a shared tile, which has `lines` contiguous rows or columns of `length` bytes each.

    The tile is cut into panels that are `width` bytes wide. In a panel, each line's 16-byte pieces are permuted
    according to the line's number (swizzled), as both TMA and wgmma expect.
    """

    lines: int
    length: int
    width: int

    @staticmethod
    def of(lines: int, length: int, schedule: Schedule) -> "Panels":
        largest_power_of_two = length & -length  # that divides the length
        return Panels(lines, length, min(schedule.swizzle, largest_power_of_two))

    @property
    def size(self) -> int:
        """The tile's size in bytes, rounded up to 1 KiB."""
        return -(-self.lines * self.length // 1024) * 1024


def contiguous_axis(program: Program, stage: StageOp) -> int:
    return 0 if program.arrays[stage.window.array].layout == "column_major" else 1


def along_k(program: Program, mma: MmaOp, which: int) -> bool:
    """Return whether K is the contiguous axis of a shared operand. `which` is 0 for a and 1 for b."""
    stage = mma.inputs[which]
    assert isinstance(stage, StageOp)
    k_axis = which if mma.transposed[which] else 1 - which
    return contiguous_axis(program, stage) == k_axis


class Fetch(NamedTuple):
    """Shared tiles that are fetched together. They are awaited at `first`, and their memory is free after `last`."""

    stages: tuple[StageOp, ...]
    first: TileOp
    last: TileOp

    @property
    def loop(self) -> ir.LoopOp | None:
        return self.stages[0].loop


@dataclass(eq=False)
class Ring:
    """A ring buffer in shared memory. Fetches of like tiles, from anywhere in the program, use its slots in turn."""

    fetches: list[Fetch] = field(default_factory=list)

    def depth(self, schedule: Schedule) -> int:
        """Return its number of slots."""
        return schedule.stages if any(fetch.loop for fetch in self.fetches) else 1


@functools.lru_cache(maxsize=256)
def rings(program: Program) -> tuple[Ring, ...]:
    """Group a program's shared tiles into fetches, and the fetches into rings.

    Two fetches share a ring only if one is finished with before the other starts, so no ring can deadlock.
    """
    together: dict[tuple[TileOp | None, TileOp, TileOp], list[StageOp]] = defaultdict(list)
    for op in program.of_kind(StageOp):
        first, last = program.users[op][0], program.users[op][-1]
        awaited = first.loop if first.loop and first.loop is not op.loop else first
        together[op.loop, awaited, program.needed_until(op, last)].append(op)
    found: list[Ring] = []
    for (loop, first, last), stages in together.items():
        start, tiles = program.position[loop or stages[0]], [(op.window.array, op.shape) for op in stages]
        for ring in found:
            before = ring.fetches[-1]
            done = program.ends[before.loop] if before.loop else before.last
            if program.position[done] < start and tiles == [(op.window.array, op.shape) for op in before.stages]:
                break
        else:
            found.append(ring := Ring())
        ring.fetches.append(Fetch(tuple(stages), first, last))
    return tuple(found)
