"""Writing a kernel's statements under a schedule. This is the part that all targets share."""

import abc
import contextlib
import functools
import itertools
import math
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar

from samebits.formats.format import BF16, FP16, Format
from samebits.tile.compiler import placement
from samebits.tile.compiler.extents import extents
from samebits.tile.compiler.placement import Fetch, Panels
from samebits.tile.compiler.schedule import Schedule, Unfit, length_of
from samebits.tile.compiler.writer import SourceWriter, boolean, comment, identifier
from samebits.tile.language.ir import (
    LONG_ROW_LANES,
    CarriedOp,
    CastOp,
    EndOp,
    GeneratedOp,
    LoadOp,
    LoopOp,
    MemoryOp,
    MmaOp,
    ReduceOp,
    StageOp,
    StoreOp,
    TileOp,
    is_long,
)
from samebits.tile.language.program import Program

_SPARE_REGISTERS = 26  # for addresses, counters and temporary values


class Emitter(SourceWriter, abc.ABC):
    """Generates one kernel. Constructing it quickly checks that the schedule fits, and `source` writes the code.

    Attributes:
        instruction: The target's matrix instruction.
        header: The file in targets/include that the kernel includes.
        caveat: What has not been checked about this target, for warnings.
        lanes: The threads in a warp.
        row_lanes: The lanes that share a row of a tile.
        slab: The rows that one warp's matrix instruction covers.
        down: How many warps share out the tile's rows.
        across: How many warps share out its columns.
        shared: The bytes of shared memory that the kernel needs.
        slot_sizes: The size in bytes of one slot of each ring.
        starts: The offset of each ring in shared memory.
        fetches: Each fetch, by its first `StageOp`.
        definitions: C++ types to write before the kernel, by name.
    """

    instruction: ClassVar[str]
    header: ClassVar[str]
    caveat: ClassVar[str] = ""
    lanes: ClassVar[int] = 32
    slab: int = 16
    row_lanes: int = 4

    def __init__(self, program: Program, schedule: Schedule, shared_limit: int) -> None:
        super().__init__(program)
        self.schedule, self.shared_limit, self.threads = schedule, shared_limit, self.lanes * schedule.warps
        if program.has_long_rows:
            self.row_lanes, self.slab = LONG_ROW_LANES, self.lanes // LONG_ROW_LANES
        self.down = self.warps_down()
        self.across = schedule.warps // self.down
        if schedule.blocks > 1 and self.instruction != "wgmma":
            raise Unfit(f"clusters need wgmma, and this target uses {self.instruction}")
        if schedule.rows % (self.slab * self.down) or schedule.columns % (16 * self.across):
            raise Unfit(f"{schedule.warps} warps cannot share {schedule.rows} rows in multiples of {self.slab}")
        if program.band % (height := schedule.rows * schedule.cluster[0]):
            raise Unfit(f"the kernel uses rows // n, so a cluster's {height} rows must divide {program.band}")
        self.panels = {op: self.panels_of(op) for op in program.of_kind(StageOp)}
        self.rings = placement.rings(program)
        self.ring_of = {fetch: ring for ring in self.rings for fetch in ring.fetches}
        self.fetches = {fetch.stages[0]: fetch for fetch in self.ring_of}
        self.slot_sizes = {ring: sum(self.panels[op].size for op in ring.fetches[0].stages) for ring in self.rings}
        ring_sizes = (size * ring.depth(schedule) for ring, size in self.slot_sizes.items())
        *starts, self.shared = itertools.accumulate(ring_sizes, initial=0)
        self.starts = dict(zip(self.rings, starts, strict=True))
        self.definitions: dict[str, str] = {}

    @functools.cached_property
    def name(self) -> str:
        schedule = self.schedule
        sides = schedule.rows if self.program.grid.columns is None else f"{schedule.rows}x{schedule.columns}"
        cluster = "_cluster{}x{}".format(*schedule.cluster) if schedule.blocks > 1 else ""
        return f"samebits_{identifier(self.program.name)}_{self.instruction}_{sides}_stages{schedule.stages}{cluster}"

    def warps_down(self) -> int:
        """Choose `down` so that each warp's part of the tile is nearly square, which reads the least shared memory."""
        rows, columns, warps = self.schedule.rows, self.schedule.columns, self.schedule.warps
        divisors = (n for n in range(1, warps + 1) if warps % n == 0)
        fitting = [n for n in divisors if rows % (self.slab * n) == 0 and columns % (16 * warps // n) == 0]
        if self.program.grid.columns is None or not fitting:
            return warps
        return min(fitting, key=lambda n: rows / n + columns * n / warps)

    def panels_of(self, stage: StageOp) -> Panels:
        axis = placement.contiguous_axis(self.program, stage)
        length = length_of(stage.shape[axis], self.schedule) * stage.format.itemsize
        return Panels.of(length_of(stage.shape[1 - axis], self.schedule), length, self.schedule)

    def folded(self) -> bool:
        """Return whether tiles are handed out in pairs, one from the top and one from the bottom of the grid.

        That balances kernels whose work grows with the row, such as causal attention.
        """
        return bool(self.program.band)

    def clusters(self, shapes: Sequence[Sequence[int]]) -> int:
        """Return how many clusters the grid needs, if each computes one tile or folded pair."""
        (batches, rows, columns), schedule = extents(self.program, shapes), self.schedule
        height = schedule.rows * schedule.cluster[0] * (2 if self.folded() else 1)
        return math.prod(batches) * -(-rows // height) * -(-columns // (schedule.columns * schedule.cluster[1]))

    def check_room(self, registers: int, operands: int = 0) -> None:
        """Check shared memory, and that a thread's `registers` hold its tiles and `operands` further registers."""
        if self.shared > self.shared_limit:
            raise Unfit(f"it needs {self.shared:,} bytes of shared memory, and a block has {self.shared_limit:,}")
        if (needed := self.registers_needed + operands) > registers:
            raise Unfit(f"it needs about {needed} registers a thread, and {self.schedule.warps} warps get {registers}")

    @functools.cached_property
    def registers_needed(self) -> int:
        return placement.peak_registers(self.program, self.registers) + _SPARE_REGISTERS

    def counts(self, op: TileOp) -> tuple[int, int]:
        """Return how many of a tile's rows and columns one thread holds."""
        down, across = op.shape
        columns = length_of(across, self.schedule) // (self.across if across == "columns" else 1)
        rows = self.schedule.rows // self.down // (self.lanes // self.row_lanes)
        return 1 if down == 1 else rows, max(1, columns // self.row_lanes)

    def packed(self, op: TileOp) -> bool:
        """Return whether a tile keeps two elements in each register."""
        is_carried = any(isinstance(user, EndOp) for user in self.program.users[op])
        is_long_load = isinstance(op, LoadOp) and is_long(op.shape[1]) and not is_carried
        return op.element in (FP16, BF16) and (1 not in op.shape or is_long_load)

    def registers(self, op: TileOp) -> int:
        return math.prod(self.counts(op)) // (2 if self.packed(op) else 1)

    def declaration(self, op: TileOp) -> str:
        """Return the type and name of a register tile's variable."""
        rows, columns = self.counts(op)
        if self.packed(op):
            return f"Packed<{op.element}, {rows}, {columns}> {self.name_of(op)}"
        element = "float" if isinstance(op.element, Format) else op.element.removesuffix("32")
        return f"Tile<{element}, {rows}, {columns}> {self.name_of(op)}"

    def shared_type(self, stage: StageOp) -> str:
        return "Shared<{}, {}, {}>".format(*self.panels[stage])

    def shared_tiles(self, fetch: Fetch, slot: str) -> dict[StageOp, str]:
        """Return an expression for each of a fetch's tiles, which lie one after another from the address `slot`."""
        offsets = itertools.accumulate((self.panels[op].size for op in fetch.stages), initial=0)
        addresses = (f"{slot} + {offset}" if offset else slot for offset in offsets)
        return {op: f"{self.shared_type(op)}{{{at}}}" for op, at in zip(fetch.stages, addresses, strict=False)}

    def name_tiles(self, tiles: dict[StageOp, str]) -> None:
        self.write(*(f"const auto {self.name_of(op)} = {tile};" for op, tile in tiles.items()))

    def operand(self, op: MmaOp, which: int, first: str) -> str:
        """Return an mma's a (`which` is 0) or b (1). A shared one is read from the row or column `first` on."""
        if not isinstance(x := op.inputs[which], StageOp):
            return self.name_of(x)
        return f"operand<{boolean(placement.along_k(self.program, op, which))}>({self.name_of(x)}, {first})"

    def operands(self, op: MmaOp) -> str:
        """Return an mma's a and b, for a warp that computes its own rows and columns."""
        column = "warp_column - grid.column" if op.shape[1] == "columns" else "0"
        return f"{self.operand(op, 0, 'warp_row - grid.row')}, {self.operand(op, 1, column)}"

    # Statements

    def inline(self, op: TileOp, define: bool = False, narrowed: bool = False) -> tuple[list[TileOp], str]:
        """Return the operations that need temporaries for one element of op, and the expression for that element.

        Args:
            define: Compute op even if it is held, because this statement fills its registers.
            narrowed: The statement itself rounds to op's format, so a final cast can be left out.
        """
        if op in self.held and not define:
            self.reading([op])
            return [], self.element(op)
        steps = placement.with_inlined(self.program, op)
        self.reading(x for each in steps for x in each.inputs)
        result = self.element(op.inputs[0]) if narrowed and isinstance(op, CastOp) else self.formula(op)
        return [x for x in steps[:-1] if not isinstance(x, GeneratedOp)], result

    def write_temporaries(self, ops: Iterable[TileOp]) -> None:
        for each in ops:
            self.note(each)
            self.write(f"const auto {self.name_of(each)} = {self.formula(each)};")

    def write_call(self, opening: str, op: TileOp, define: bool = False, narrowed: bool = False) -> None:
        """Write a call that starts with `opening`, and whose last argument is a lambda that gives op's elements."""
        temporaries, result = self.inline(op, define, narrowed)
        if not temporaries:
            self.write(f"{opening}EACH {{ return {result}; }});")
            return
        with self.block(f"{opening}EACH", "});"):
            self.write_temporaries(temporaries)
            self.write(f"return {result};")

    def define(self, op: TileOp, source: TileOp | None) -> None:
        """Declare op's registers, and fill them with the elements of `source`, or with zeros."""
        if source:
            self.write_call(f"{self.declaration(op)}(", source, source is op, self.packed(op))
        else:
            self.write(f"{self.declaration(op)}(EACH {{ return 0.0f; }});")

    def reduce(self, op: ReduceOp) -> None:
        rows, columns = self.counts(op.inputs[0])
        self.write_call(f"auto {self.name_of(op)} = {op.function}<{rows}, {columns}>(", op.inputs[0])

    def emit(self, op: TileOp) -> None:
        """Write an operation's statements. An inlined operation has none."""
        if op in self.held or isinstance(op, StoreOp | LoopOp):
            self.note(op)
        match op:
            case StoreOp():
                self.store(op)
            case StageOp() if op in self.fetches:
                self.stage(self.fetches[op])
            case LoopOp():
                self.loop(op)
            case MmaOp():
                self.mma(op)
            case ReduceOp():
                self.reduce(op)
            case _ if op in self.held:
                self.define(op, op.inputs[0] if isinstance(op, CarriedOp) else op)

    def body(self, loop: LoopOp | None) -> None:
        """Write the operations of a loop, or those outside all loops."""
        for op in self.program.ops:
            if op.loop is loop:
                self.emit(op)

    def accumulator(self, op: MmaOp) -> None:
        """Make the registers of an mma's result hold its c, or zeros."""
        if placement.in_place(self.program, op):
            self.aliases[op] = self.name_of(op.inputs[2])
        else:
            self.define(op, op.c)

    def moves(self, loop: LoopOp) -> dict[str, str]:
        """Return the variable of each tile that a loop carries, with the variable that holds its next value."""
        end = self.program.ends[loop]
        return dict(zip(map(self.name_of, end.carried), map(self.name_of, end.inputs), strict=True))

    def carry(self, loop: LoopOp) -> None:
        """Assign the carried tiles their next values, through temporaries if one is the source of another."""
        moves = {to: source for to, source in self.moves(loop).items() if to != source}
        if moves.keys() & moves.values():
            self.write(*(f"const auto next_{to} = {source};" for to, source in moves.items()))
            moves = {to: f"next_{to}" for to in moves}
        self.write(*(f"{to} = {source};" for to, source in moves.items()))

    def is_aligned(self, op: MemoryOp) -> bool:
        """Return whether a load or a store can move neighbouring elements at once, up to 16 bytes of them."""
        array = self.program.arrays[op.window.array]
        return array.aligned and array.layout == "row_major" and op.shape[1] != 1 and op.window.ranges[-1].start == 0

    def places(self, op: MemoryOp) -> str:
        """Return a lambda that gives the array indices of each of a window's elements."""
        dimensions = max(1, self.program.arrays[op.window.array].dimensions)
        return f"EACH {{ return Place<{dimensions}>{self.place(op.window)}; }}"

    def store(self, op: StoreOp) -> None:
        (rows, columns), place = self.counts(op), self.places(op)
        call = f"store<{rows}, {columns}, {boolean(self.is_aligned(op))}>({self.array(op.window.array)}, {place}, "
        self.write_call(call, op.inputs[0], narrowed=True)

    def order(self) -> str:
        """Return the C++ type of the schedule's order, such as `Grouped<8>`."""
        name, numbers = type(self.schedule.order).__name__, ", ".join(map(str, vars(self.schedule.order).values()))
        return f"{name}<{numbers}>" if numbers else name

    @contextlib.contextmanager
    def tiles(self) -> Iterator[None]:
        """Open the loop over this block's share of the grid."""
        grid = self.program.grid
        batches = " * ".join(map(self.integer, grid.batches)) or 1
        sizes = f"{batches}, {self.integer(grid.rows)}, {self.integer(grid.columns or 1)}"
        with self.block(f"for (Grid<{self.order()}> grid({sizes}); grid.next();)"), self.substituting({}):
            self.name_indices()
            yield

    def compute(self) -> None:
        """Write what a warp does for one tile."""
        row, column = "warp", ""
        if self.across > 1:
            row, column = f"warp % {self.down}", f" + warp / {self.down} * {self.schedule.columns // self.across}"
        self.write(f"const int warp_row = grid.row + {row} * {self.slab};")
        if self.program.grid.columns is not None:
            self.write(f"const int warp_column = grid.column{column};")
        self.body(None)

    def parameters(self) -> list[str]:
        found = []
        for number, array in enumerate(self.program.arrays):
            count = max(1, array.dimensions)
            contiguous = {"row_major": count - 1, "column_major": count - 2, "strided": -1}[array.layout]
            found.append(f"const Array<{array.format}, {count}, {contiguous}> {self.array(number)}")
        return found

    def layout(self) -> list[str]:
        """Return the macros that tell the header which elements a thread holds, if they are not a product's."""
        return ["#define LONG_ROWS"] if self.program.has_long_rows else []

    def constants(self) -> list[str]:
        """Return the definitions that the header needs before it is included."""
        sides = f"ROWS = {self.schedule.rows}, COLUMNS = {self.schedule.columns}, WARPS_DOWN = {self.down}"
        cluster = "CLUSTER_DOWN = {}, CLUSTER_ACROSS = {}".format(*self.schedule.cluster)
        return [f"constexpr int {sides}, {cluster};", f"constexpr bool FOLDED = {boolean(self.folded())};"]

    @functools.cached_property
    def parts(self) -> tuple[str, str]:
        """The source that comes before the kernel, and the kernel's body."""
        self.kernel()
        title = comment(f"{self.program.name}, from samebits.tile{f': {self.caveat}' if self.caveat else ''}")
        before = title, *self.layout(), *self.constants(), f'#include "{self.header}"\n', *self.definitions.values()
        return "\n".join(before) + "\n", "\n".join(self.lines) + "\n"

    def source(self) -> str:
        before, body = self.parts
        parameters = textwrap.indent(",\n".join(self.parameters()), "    ")
        return f"{before}{self.qualifiers()} {self.name}(\n{parameters}) {{\n{body}}}\n"

    # What a target adds

    def reading(self, ops: Iterable[TileOp]) -> None:
        """Write whatever must come before a statement that reads these tiles."""

    @abc.abstractmethod
    def qualifiers(self) -> str:
        """Return what comes before the kernel's name in its declaration."""

    @abc.abstractmethod
    def kernel(self) -> None:
        """Write the kernel's whole body, which calls `compute` inside `tiles`."""

    @abc.abstractmethod
    def stage(self, fetch: Fetch) -> None:
        """Write what is needed where the program first stages one of a fetch's tiles."""

    @abc.abstractmethod
    def loop(self, op: LoopOp) -> None:
        """Write a loop, whose steps call `body` and `carry`."""

    @abc.abstractmethod
    def mma(self, op: MmaOp) -> None:
        """Write a matrix product."""
