"""The target for Apple's GPUs, which multiplies with simdgroup_matrix. MLX takes its source as a header and a body."""

import contextlib
from collections.abc import Iterator

from samebits.formats.format import BF16, FP16
from samebits.tile.compiler.pipelining import Duties, PipelinedEmitter
from samebits.tile.compiler.placement import Panels
from samebits.tile.compiler.schedule import Schedule
from samebits.tile.compiler.writer import boolean
from samebits.tile.language.ir import ElementwiseOp, LoadOp, MmaOp, ReduceOp, StageOp, StoreOp, TileOp
from samebits.tile.language.program import Program
from samebits.tile.targets.facts import METAL_LIMITS

_PADDING = 16  # bytes after each line of a shared tile, where there is room, so that lines start in different banks
_ELEMENTS = {FP16: "half", BF16: "bfloat"}
_POSITIONS = {
    "threadgroup_position_in_grid": "uint3",
    "simdgroup_index_in_threadgroup": "uint",
    "thread_index_in_simdgroup": "uint",
}


class MetalEmitter(PipelinedEmitter):
    """The kernel's buffers are the inputs, then `sizes` with all the shapes, then the outputs. All are row-major."""

    instruction, header, slab = "simdgroup_matrix", "simdgroup.hpp", 8
    caveat = "simulated, never compiled by Apple's toolchain or run on hardware"

    def __init__(self, program: Program, schedule: Schedule, shared_limit: int) -> None:
        self._padding = _PADDING
        super().__init__(program, schedule, shared_limit)
        if self.shared > shared_limit:  # lay out shared memory again, with no padding
            self._padding = 0
            super().__init__(program, schedule, shared_limit)
        self.check_room(METAL_LIMITS["registers"])
        self.inputs = [number for number, _ in enumerate(program.arrays) if number not in program.outputs]
        self.outputs = sorted(program.outputs)

    def panels_of(self, stage: StageOp) -> Panels:
        lines, length, _ = super().panels_of(stage)
        return Panels(lines, length + self._padding, length + self._padding)

    def folded(self) -> bool:
        return False

    def packed(self, op: TileOp) -> bool:
        return False

    def buffer(self, number: int) -> str:
        return f"words{number}"

    def _pointer(self, number: int) -> str:
        pointer = f"device int{8 * self.program.arrays[number].itemsize}_t*"
        return f"const {pointer}" if number in self.inputs else pointer

    # Expressions

    def element(self, op: TileOp) -> str:
        if op not in self.held:
            return super().element(op)
        rows, columns = self.counts(op)
        return f"{self.name_of(op)}.at[{'r' if rows > 1 else 0}][{'c' if columns > 1 else 0}]"

    def formula(self, op: TileOp) -> str:
        if isinstance(op, LoadOp):
            return f"read_at({self.array(op.window.array)}, {self.place(op.window)})"
        if isinstance(op, ElementwiseOp) and op.function == "div":
            return "metal::precise::divide({}, {})".format(*map(self.element, op.inputs))
        return super().formula(op)

    def shared_type(self, stage: StageOp) -> str:
        lines, pitch, _ = self.panels[stage]
        return f"Shared<{_ELEMENTS[stage.format]}, {lines}, {(pitch - self._padding) // 2}, {pitch // 2}>"

    def address(self, offset: str) -> str:
        return f"(threadgroup char*)memory + {offset}"

    # Statements

    def _each(self, tile: TileOp, statement: str, op: TileOp, define: bool = False, narrowed: bool = False) -> None:
        """Write a loop over a tile's elements, since Metal has no lambdas. op's element replaces the `{}`."""
        temporaries, result = self.inline(op, define, narrowed)
        with self.block("EACH({}, {})".format(*self.counts(tile))):
            self.write_temporaries(temporaries)
            self.write(statement.replace("{}", result))

    def define(self, op: TileOp, source: TileOp | None) -> None:
        self.write(f"{self.declaration(op)}{'' if source else ' = {}'};")
        if source:
            self._each(op, f"{self.name_of(op)}.at[r][c] = {{}};", source, source is op)

    def reduce(self, op: ReduceOp) -> None:
        total, is_sum = f"{self.name_of(op)}.at[r][0]", boolean(op.function == "sum")
        self.write(f"{self.declaration(op)};")
        statement = f"const float term = {{}}; {total} = c ? joined<{is_sum}>({total}, term) : term;"
        self._each(op.inputs[0], statement, op.inputs[0])
        self.write(f"EACH({self.counts(op)[0]}, 1) {total} = along_row<{is_sum}>({total});")

    def store(self, op: StoreOp) -> None:
        statement = f"write_at({self.array(op.window.array)}, {self.place(op.window)}, {{}});"
        self._each(op, statement, op.inputs[0], narrowed=True)

    def phase(self, op: MmaOp | None, part: int, duties: Duties) -> None:
        self.write(*(f"fetch({each}, warp * 32 + lane);" for each in self.transfers(duties)))
        if op:
            format, steps = op.inputs[0].format, op.k // 8
            self.write(f"multiply<{format}, {_ELEMENTS[format]}, {steps}>({self.name_of(op)}, {self.operands(op)});")
        self.write("receive();")

    @contextlib.contextmanager
    def tiles(self) -> Iterator[None]:
        """Find the threadgroup's one tile. No loop is needed."""
        sizes = ", ".join(map(self.integer, (self.program.grid.rows, self.program.grid.columns or 1)))
        self.write(f"const Corner grid = corner_of<{self.order()}>(threadgroup_position_in_grid.y, {sizes});")
        self.name_indices()
        yield

    def kernel(self) -> None:
        self.write("using namespace samebits;")
        if self.shared:
            self.write(f"threadgroup uint4 memory[{self.shared // 16}];")
        self.write("const int warp = simdgroup_index_in_threadgroup, lane = thread_index_in_simdgroup;")
        first = 0
        for number, array in enumerate(self.program.arrays):
            sizes = ", ".join(f"sizes[{first + axis}]" for axis in range(array.dimensions)) or 1
            kind = f"Array<{array.format}, {self._pointer(number)}, {max(1, array.dimensions)}>"
            self.write(f"const {kind} {self.array(number)} = {{{self.buffer(number)}, {{{sizes}}}}};")
            first += array.dimensions
        with self.tiles():
            self.compute()

    def constants(self) -> list[str]:
        sides = f"ROWS = {self.schedule.rows}, COLUMNS = {self.schedule.columns}, WARPS_DOWN = {self.down}"
        return [f"constant constexpr int {sides}, THREADS = {self.threads};"]

    def qualifiers(self) -> str:
        return "kernel void"

    def parameters(self) -> list[str]:
        """Return the parameters as MLX writes them."""
        inputs, outputs = ([f"{self._pointer(n)} {self.buffer(n)}" for n in x] for x in (self.inputs, self.outputs))
        buffers = [f"{x} [[buffer({n})]]" for n, x in enumerate([*inputs, "const device int32_t* sizes", *outputs])]
        return buffers + [f"{kind} {name} [[{name}]]" for name, kind in _POSITIONS.items()]
