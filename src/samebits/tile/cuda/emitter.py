"""CUDA source for a program under a schedule: the parts that both of NVIDIA's targets share."""

import abc
import contextlib
import functools
import itertools
import math
import re
import textwrap
from collections.abc import Iterable, Iterator
from typing import ClassVar, NamedTuple

import numpy as np

from samebits.errors import amount
from samebits.formats.format import BF16, FP16, FP32, Format
from samebits.tile import placement
from samebits.tile.maths import OPERATIONS
from samebits.tile.placement import Panels
from samebits.tile.program import INDEX_OPERATORS, Expression, Line, Op, Program, Range, Window, leaves, operand_shape
from samebits.tile.schedule import Schedule, Unfit

_SPARE_REGISTERS = 26  # for addresses, counters and elements on their way
PTX_TYPES = {"fp16": "f16", "bf16": "bf16", "e4m3": "e4m3", "e5m2": "e5m2"}


class TensorMap(NamedTuple):
    """TMA's description of an array, from which it moves boxes of so many lines of so many bytes."""

    array: int
    lines: int
    width: int


def identifier(name: str, number: int) -> str:
    """The number keeps it apart from every other, and from C++'s own words."""
    return f"{'_'.join(re.findall('[a-z][a-z0-9]*', name.lower()))[:40] or 't'}_{number}"


def _comment(text: str) -> str:
    """Nothing in it can end the comment early, or run it on to the next line."""
    return "// " + re.sub(r"[^ -~]|\\|\?", " ", text)[:116].rstrip()


def _divisions(x: object) -> Iterator[Expression]:
    """The parts of an operation's indices that are slow, and worked out once for each tile. Inner ones come first."""
    if isinstance(x, tuple):
        for each in x:
            yield from _divisions(each)
        if x and x[0] in ("//", "minimum", "maximum") and all(leaf[0] != "step" for leaf in leaves(x)):
            yield x


@functools.lru_cache(maxsize=256)
def _foreseeable(program: Program) -> frozenset[Op]:
    """The tiles whose values a compiler might know on some path. It would work out their exp2 itself, and not as
    the GPU does. A load gives a known zero outside its array, and a comparison has only two values."""
    found = set(program.of_kind("carried"))
    for op in program.ops:
        known = [x in found for x in op.inputs]
        if op.element == "bool" or (any(known[1:]) if op.kind == "where" else all(known) and op.kind != "mma"):
            found.add(op)
    return frozenset(found)


def _literal(bits: int) -> str:
    value = np.uint32(bits).view(np.float32)
    return f"{float(f'{float(value):.9g}')}f" if math.isfinite(value) else f"__uint_as_float({bits:#x})"


class Emitter(abc.ABC):
    """Making one checks that the schedule fits, which is quick. `source` then writes the kernel."""

    instruction: ClassVar[str]
    least_registers = 0
    """What each thread must start with."""

    def __init__(self, program: Program, schedule: Schedule, warps_down: int, shared_limit: int) -> None:
        self.program, self.schedule, self.shared_limit = program, schedule, shared_limit
        self.down, self.across = warps_down, schedule.warps // warps_down
        sides = f"{schedule.rows}{f'x{schedule.columns}' * (program.grid.columns is not None)}"
        cluster = "_cluster{}x{}".format(*schedule.cluster) * (schedule.blocks > 1)
        self.name = (
            f"samebits_{identifier(program.name, 0)[:-2]}_{self.instruction}_{sides}_stages{schedule.stages}{cluster}"
        )
        self.threads = 32 * schedule.warps
        self.kept, self.maps = placement.kept(program), dict[TensorMap, str]()
        if schedule.rows % (16 * self.down) or schedule.columns % (16 * self.across):
            raise Unfit(f"{schedule.warps} warps cannot share {schedule.rows} rows in slabs of 16")
        if program.band % (schedule.rows * schedule.cluster[0]):
            raise Unfit(f"a cluster's rows must divide {program.band}, since the kernel divides its rows by that")
        self.panels = {op: placement.panels(program, op, schedule) for op in program.of_kind("stage")}
        self.rings = placement.rings(program)
        self.slots = {ring: sum(self.panels[op].size for op in ring.fetches[0].stages) for ring in self.rings}
        *starts, self.shared = itertools.accumulate((s * r.depth(schedule) for r, s in self.slots.items()), initial=0)
        self.starts = dict(zip(self.rings, starts, strict=True))
        self.lines: list[str] = []
        self.names: dict[Op, str] = {}
        self.instructions: dict[str, str] = {}
        self._integers: dict[Expression, str] = {}
        self._depth, self._noted = 0, Line("", 0, "")

    def check_room(self, registers: int) -> None:
        if self.shared > self.shared_limit:
            raise Unfit(
                f"it needs {amount(self.shared, 'byte')} of shared memory, and a block has {self.shared_limit:,}"
            )
        if (needed := placement.peak(self.program, self.registers) + _SPARE_REGISTERS) > registers:
            raise Unfit(f"it needs about {needed} registers a thread, and {self.schedule.warps} warps get {registers}")

    def counts(self, op: Op) -> tuple[int, int]:
        """The rows and columns of a tile that one thread holds."""
        down, across = op.shape
        columns = self.schedule.length(across) // (self.across if across == "columns" else 1)
        return 1 if down == 1 else self.schedule.rows // self.down // 8, max(1, columns // 4)

    def packed(self, op: Op) -> bool:
        return op.element in (FP16, BF16) and 1 not in op.shape

    def registers(self, op: Op) -> int:
        return math.prod(self.counts(op)) // (1 + self.packed(op))

    # Lines of text

    def write(self, *lines: str) -> None:
        self.lines += ["  " * self._depth + line for line in lines]

    @contextlib.contextmanager
    def block(self, opening: str, closing: str = "}") -> Iterator[None]:
        self.write(f"{opening} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.write(closing)

    def note(self, op: Op) -> None:
        """The line of Python that what follows comes from."""
        if op.line != self._noted and op.line.text:
            self.write(_comment(op.line.text))
        self._noted = op.line

    # Names and expressions

    def name_of(self, op: Op) -> str:
        return self.names.get(op) or identifier(op.name, len(self.program.arrays) + self.program.place[op])

    def array(self, number: int) -> str:
        return identifier(self.program.arrays[number].name, number)

    def integer(self, x: Expression) -> str:
        if isinstance(x, int):
            return str(x)
        if x in self._integers:
            return self._integers[x]
        if x[0] not in INDEX_OPERATORS:
            if x[0] == "size":
                return f"{self.array(x[1])}.size[{x[2]}]"
            return {"batch": f"batch{x[1]}", "step": "step", "band": f"(grid.row / {x[1]})"}[x[0]]
        left, right = self.integer(x[1]), self.integer(x[2])
        return f"({left} {x[0]} {right})" if x[0] in "+-*" else f"{x[0].replace('//', 'floor_div')}({left}, {right})"

    def start(self, span: Range, whose: str) -> str:
        """A span's first index, for the whole `grid` tile or for this `warp`."""
        if isinstance(span.extent, int):
            return "0" if span.block == 0 else f"{self.integer(span.block)} * {span.extent}"
        return f"{whose}{'.' if whose == 'grid' else '_'}{span.extent[:-1]}"

    def corner(self, window: Window, whose: str) -> list[str]:
        return [*map(self.integer, window.indices), *(self.start(span, whose) for span in window.ranges)]

    def index(self, span: Range) -> str:
        return f"{self.start(span, 'warp')} + {'row_of(r)' if span.extent == 'rows' else 'column_of(c)'}"

    def place(self, window: Window) -> str:
        return f"{{{', '.join([*map(self.integer, window.indices), *map(self.index, window.ranges)]) or 0}}}"

    def element(self, op: Op) -> str:
        """Where it is read, in a function of r and c."""
        if op in self.kept:
            return f"{self.name_of(op)}(r, c)"
        if op.kind not in placement.FREE:
            return self.name_of(op)
        text = self.formula(op)
        return f"({text})" if op.kind == "arange" or text[0] == "-" else text

    def formula(self, op: Op) -> str:
        inputs = list(map(self.element, op.inputs))
        match op.kind:
            case "constant":
                return _literal(op.detail)
            case "index":
                return self.integer(op.detail)
            case "arange":
                return self.index(op.detail)
            case "load":
                return f"{self.array(op.detail.array)}.read({self.place(op.detail)})"
            case "cast":
                return f"float({inputs[0]})" if op.element == FP32 else f"rounded<{op.element}>({inputs[0]})"
            case "exp2" if op.inputs[0] in _foreseeable(self.program):
                inputs = [f"opaque({inputs[0]})"]
        return OPERATIONS[op.kind].source.format(*inputs)

    def type_of(self, op: Op) -> str:
        kind = "float" if isinstance(op.element, Format) else op.element.removesuffix("32")
        return "{}<{}, {}, {}>".format(
            *(("Packed", op.element) if self.packed(op) else ("Tile", kind)), *self.counts(op)
        )

    def shared_type(self, panels: Panels) -> str:
        return "Shared<{}, {}, {}>".format(*panels)

    def shared_tiles(self, stages: Iterable[Op], slot: str) -> dict[Op, str]:
        """Each of a fetch's tiles, in the slot at that address."""
        offsets = itertools.accumulate((self.panels[op].size for op in stages), initial=0)
        places = (slot + f" + {offset}" * bool(offset) for offset in offsets)
        return {op: f"{self.shared_type(self.panels[op])}{{{at}}}" for op, at in zip(stages, places, strict=False)}

    def operand(self, op: Op, which: int, first: str) -> str:
        if (x := op.inputs[which]).kind != "stage":
            return self.name_of(x)
        return f"operand<{str(placement.along_k(self.program, op, which)).lower()}>({self.name_of(x)}, {first})"

    def k_steps(self, op: Op) -> tuple[int, int]:
        """An mma's instructions along K, and the K of each."""
        a, k = op.inputs[0].element, operand_shape(op, 0)[1]
        assert isinstance(a, Format)
        return self.schedule.length(k) * a.word.itemsize // 32, 32 // a.word.itemsize

    # Statements

    def function(self, opening: str, op: Op, define: bool = False, narrowed: bool = False) -> None:
        """A call whose last argument gives op's elements. `narrowed` says that the callee rounds them."""
        steps = [] if op in self.kept and not define else placement.worked_out(self.program, op)
        self.reading({x for each in steps for x in each.inputs} if steps else {op})
        result = self.formula(op) if steps else self.element(op)
        if steps and narrowed and op.kind == "cast":
            result = self.element(op.inputs[0])
        if not (before := [x for x in steps[:-1] if x.kind not in placement.FREE]):
            self.write(f"{opening}EACH {{ return {result}; }});")
            return
        with self.block(f"{opening}EACH", "});"):
            for each in before:
                self.note(each)
                self.write(f"const auto {self.name_of(each)} = {self.formula(each)};")
            self.write(f"return {result};")

    def emit(self, op: Op) -> None:
        if op.kind == "store":
            self.note(op)
            self.store(op)
        elif op.kind == "stage":
            self.stage(op)
        elif op.kind == "loop":
            self.note(op)
            self.loop(op)
        elif op in self.kept:
            self.note(op)
            if op.kind == "mma":
                self.mma(op)
            elif op.kind in ("sum", "amax"):
                rows, columns = self.counts(op.inputs[0])
                self.function(f"auto {self.name_of(op)} = {op.kind}<{rows}, {columns}>(", op.inputs[0])
            else:
                source = op.inputs[0] if op.kind == "carried" else op
                self.function(f"{self.type_of(op)} {self.name_of(op)}(", source, source is op, self.packed(op))

    def body(self, loop: Op | None) -> None:
        for op in self.program.ops:
            if op.loop is loop:
                self.emit(op)

    def accumulator(self, op: Op) -> None:
        """Makes the registers of an mma's result hold its c."""
        if placement.in_place(self.program, op):
            self.names[op] = self.name_of(op.inputs[2])
        else:
            self.function(f"{self.type_of(op)} {self.name_of(op)}(", op.inputs[2])

    def carry(self, loop: Op) -> None:
        end = self.program.ends[loop]
        moves = {self.name_of(x): self.name_of(y) for x, y in zip(end.detail, end.inputs, strict=True)}
        moves = {to: source for to, source in moves.items() if to != source}
        if moves.keys() & moves.values():
            self.write(*(f"const auto next_{to} = {source};" for to, source in moves.items()))
            moves = {to: f"next_{to}" for to in moves}
        self.write(*(f"{to} = {source};" for to, source in moves.items()))

    def in_pairs(self, store: Op) -> bool:
        array = self.program.arrays[store.detail.array]
        return array.aligned and array.layout == "row_major" and store.shape[1] != 1

    def store(self, op: Op) -> None:
        (rows, columns), array = self.counts(op), self.program.arrays[op.detail.array]
        place = f"EACH {{ return Place<{max(1, array.dimensions)}>{self.place(op.detail)}; }}"
        call = f"store<{rows}, {columns}, {str(self.in_pairs(op)).lower()}>({self.array(op.detail.array)}, {place}, "
        self.function(call, op.inputs[0], narrowed=True)

    @contextlib.contextmanager
    def tiles(self) -> Iterator[None]:
        """The loop over this block's share of the grid."""
        grid = self.program.grid
        batches = list(map(self.integer, grid.batches))
        extents = " * ".join(batches) or 1, self.integer(grid.rows), self.integer(grid.columns or 1)
        numbers = ", ".join(map(str, vars(self.schedule.order).values()))
        order = type(self.schedule.order).__name__ + f"<{numbers}>" * bool(numbers)
        with self.block("for (Grid<{}> grid({}, {}, {}); grid.next();)".format(order, *extents)):
            for axis, size in enumerate(batches):
                inner = "".join(f" / {each}" for each in batches[axis + 1 :])
                self.write(f"const int batch{axis} = grid.batch{inner}{f' % {size}' * bool(axis)};")
            for x in (x for op in self.program.ops for x in _divisions(op.detail) if x not in self._integers):
                self.write(f"const int index{len(self._integers)} = {self.integer(x)};")
                self._integers[x] = f"index{len(self._integers)}"
            yield
        self._integers = {}

    def compute(self) -> None:
        width = self.schedule.columns // self.across
        self.write(f"const int warp_row = grid.row + warp{f' % {self.down}' * (self.across > 1)} * 16;")
        if self.program.grid.columns is not None:
            self.write(f"const int warp_column = grid.column{f' + warp / {self.down} * {width}' * (self.across > 1)};")
        self.body(None)

    def source(self) -> str:
        schedule, parameters = self.schedule, []
        self.lines, self.names, self._depth = [], {}, 1
        self.kernel()
        for number, array in enumerate(self.program.arrays):
            count = max(1, array.dimensions)
            unit = {"row_major": count - 1, "column_major": count - 2, "strided": -1}[array.layout]
            parameters.append(f"const Array<{array.format}, {count}, {unit}> {self.array(number)}")
        parameters += [f"const __grid_constant__ TensorMap {name}" for name in self.maps.values()]
        constants = f"ROWS = {schedule.rows}, COLUMNS = {schedule.columns}, WARPS_DOWN = {self.down}"
        cluster = "CLUSTER_DOWN = {}, CLUSTER_ACROSS = {}".format(*schedule.cluster)
        attributes = f"__launch_bounds__({self.threads}, 1) " + f"__cluster_dims__({schedule.blocks}) " * (
            schedule.blocks > 1
        )
        parts = [
            _comment(f"{self.program.name}, from samebits.tile"),
            f"constexpr int {constants}, {cluster};",
            f"constexpr bool FOLDED = {str(bool(self.program.band)).lower()};",
            f'#include "{self.instruction}.cuh"\n',
            *self.instructions.values(),
            f'extern "C" __global__ void {attributes}{self.name}(',
            textwrap.indent(",\n".join(parameters), "    ") + ") {",
            *self.lines,
            "}\n",
        ]
        return "\n".join(parts)

    # What a target adds

    def reading(self, ops: Iterable[Op]) -> None:  # noqa: B027
        """Called before the source reads these tiles."""

    @abc.abstractmethod
    def kernel(self) -> None: ...

    @abc.abstractmethod
    def stage(self, op: Op) -> None: ...

    @abc.abstractmethod
    def loop(self, op: Op) -> None: ...

    @abc.abstractmethod
    def mma(self, op: Op) -> None: ...
