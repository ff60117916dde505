"""The interpreter, which runs a program on the CPU with NumPy, and uses the emulator as its matrix unit."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from samebits.base.errors import BadValue
from samebits.compiled import in_default_fp_state
from samebits.engines.choose import thread_count
from samebits.formats.arrays import Array
from samebits.formats.casting import round_to
from samebits.formats.format import FP32, Format
from samebits.gemm.products import mma
from samebits.scalar import approximate, maths
from samebits.tile.compiler.extents import extents
from samebits.tile.language import ir
from samebits.tile.language.elementwise import FUNCTIONS
from samebits.tile.language.expressions import Expression, evaluate, sizes
from samebits.tile.language.program import Program
from samebits.tile.targets.facts import INSTRUCTIONS, InstructionFacts
from samebits.units import catalog
from samebits.units.catalog import Gpu
from samebits.units.unit import Unit, instruction_named

_ROWS, _COLUMNS = 256, 512  # the interpreter's own tile size, on which no result depends
_Units = dict[ir.MmaOp, Unit]


class Part(NamedTuple):
    """A part of the grid: one batch, and any of its rows and columns in ascending order."""

    batch: tuple[int, ...]
    rows: Array
    columns: Array


def unit_for(gpu: Gpu, instruction: str | None, a: Format, b: Format, depth: int) -> Unit:
    """Return the GPU's unit for these formats that has the largest K which divides `depth`."""
    offered = catalog.units_of(gpu)
    usual = catalog.choose(gpu, offered, a, b, instruction=instruction)
    if usual.accumulator != FP32:
        raise BadValue(f"tile programs sum in fp32, but {usual.name} sums in {usual.accumulator}")
    wanted = usual.instruction, usual.a, usual.b, FP32
    alike = (x for x in offered if (x.instruction, x.a, x.b, x.accumulator) == wanted and depth % x.k == 0)
    return max(alike, key=lambda x: x.k, default=usual)


def interpret(
    program: Program, arrays: Sequence[Array], gpu: Gpu, instruction: str | None, parts: Iterable[Part] | None = None
) -> None:
    """Fill a program's outputs with a GPU's bits, for the whole grid or only for some parts of it."""
    offered = (name for name in INSTRUCTIONS for unit in catalog.units_of(gpu) if unit.instruction == name)
    instruction = instruction_named(instruction) if instruction else next(offered, None)
    products = program.of_kind(ir.MmaOp)
    units = {op: unit_for(gpu, instruction, op.inputs[0].format, op.inputs[1].format, op.k) for op in products}
    facts, architecture = INSTRUCTIONS.get(str(instruction), InstructionFacts()), catalog.units_of(gpu)[0].architecture
    uses_exp2 = any(op.function == "exp2" for op in program.of_kind(ir.ElementwiseOp))
    if uses_exp2 and not facts.polynomial_exp2 and architecture != approximate.RECORDED_ON:
        message = "exp2 was recorded only on an H100, and is assumed to give the same bits on this GPU"
        warnings.warn(message, stacklevel=2)
    batches, rows, columns = extents(program, [x.shape for x in arrays])
    if parts is None:
        whole = np.arange(rows), np.arange(columns)
        parts = (Part(batch, *whole) for batch in np.ndindex(batches))
    tiles = (tile for part in parts for tile in _tiles(part, program.band))
    threads = thread_count(None)
    with ThreadPoolExecutor(threads) as pool, contextlib.ExitStack() as cleanup:
        cleanup.callback(pool.shutdown, cancel_futures=True)
        while some := list(itertools.islice(tiles, 64 * threads)):
            list(pool.map(lambda tile: _TileRun(program, arrays, units, facts, tile).run(), some))


def _tiles(part: Part, band: int) -> Iterator[Part]:
    """Cut a part of the grid into tiles, none of which has rows in two bands."""
    for rows in np.split(part.rows, np.flatnonzero(np.diff(part.rows // band)) + 1) if band else [part.rows]:
        for down, across in itertools.product(range(0, len(rows), _ROWS), range(0, len(part.columns), _COLUMNS)):
            yield Part(part.batch, rows[down : down + _ROWS], part.columns[across : across + _COLUMNS])


def _row_sums(x: Array, run: int) -> Array:
    """Sum each row as a GPU does: some lanes take `run` columns each in turn, and their sums are added in pairs."""
    count, run = (ir.LONG_ROW_LANES, ir.LONG_RUN) if ir.is_long(x.shape[1]) else (4, run)
    terms = x.reshape(len(x), -1, count, run).transpose(1, 3, 0, 2).reshape(-1, len(x), count)
    lanes: Array = functools.reduce(np.add, terms)
    while lanes.shape[1] > 1:
        lanes = lanes[:, ::2] + lanes[:, 1::2]
    return lanes


def _row_maxima(x: Array) -> Array:
    """Return each row's maximum. One that is zero is -0 only if every element of the row has its sign bit set."""
    top: Array = x.max(1, keepdims=True)
    return np.where(top == 0, np.where(np.signbit(x).all(1, keepdims=True), top, np.abs(top)), top)


class _TileRun:
    """Runs the program for one tile. Register tiles of any float format are float32 arrays; shared ones keep theirs."""

    def __init__(self, program: Program, arrays: Sequence[Array], units: _Units, facts: InstructionFacts, part: Part):
        self.program, self.arrays, self.units, self.facts, self.part = program, arrays, units, facts, part
        self.known = sizes([x.shape for x in arrays]) | {("batch", axis): i for axis, i in enumerate(part.batch)}
        self.known |= {band: int(part.rows[0]) // band[1] for band in program.bands}
        self.values: dict[ir.TileOp, Any] = {}

    @in_default_fp_state
    def run(self) -> None:
        with np.errstate(all="ignore"):
            self._body(None)

    def _body(self, loop: ir.LoopOp | None) -> None:
        for op in self.program.ops:
            if op.loop is loop:
                self.values[op] = self._execute(op, [self.values[x] for x in op.inputs])

    def _execute(self, op: ir.TileOp, inputs: list[Array]) -> Any:
        """Run one operation, and return its tile if it has one."""
        match op:
            case ir.ElementwiseOp(function="exp2") if self.facts.polynomial_exp2:
                return maths.polynomial_exp2(*inputs)
            case ir.ElementwiseOp():
                return FUNCTIONS[op.function].compute(*inputs)
            case ir.ConstantOp():
                return np.full(self._shape(op), op.bits, np.uint32).view(np.float32)
            case ir.IndexOp():
                return np.full((1, 1), self._integer(op.expression), np.int32)
            case ir.ArangeOp():
                return self._indices(op.range).astype(np.int32).reshape(self._shape(op))
            case ir.CastOp():
                return (inputs[0] if op.element == FP32 else round_to(inputs[0], op.format)).astype(np.float32)
            case ir.StageOp():
                return self._read(op)
            case ir.LoadOp():
                return self._read(op).astype(np.float32)
            case ir.MmaOp():
                return self._mma(op, *inputs)
            case ir.ReduceOp(function="sum"):
                return _row_sums(inputs[0], self.facts.sum_run)
            case ir.ReduceOp(function="amax"):
                return _row_maxima(inputs[0])
            case ir.CarriedOp():
                return inputs[0]
            case ir.StoreOp():
                self._write(op, inputs[0])
            case ir.LoopOp():
                for step in range(self._integer(op.steps)):
                    self.known["step", op.number] = step
                    self._body(op)
            case ir.EndOp():
                self.values.update(zip(op.carried, inputs, strict=True))
            case _:
                raise NotImplementedError(f"the interpreter cannot run {type(op).__name__}")
        return None

    def _integer(self, x: Expression) -> int:
        return evaluate(x, self.known, self.arrays)

    def _shape(self, op: ir.TileOp) -> tuple[int, ...]:
        return tuple(x if isinstance(x, int) else len(getattr(self.part, x)) for x in op.shape)

    def _indices(self, span: ir.Range) -> Array:
        if isinstance(span.extent, int):
            return self._integer(span.first) + np.arange(span.extent)
        return self.part.rows if span.extent == "rows" else self.part.columns

    def _overlap(self, window: ir.Window) -> tuple[list[int], Any, Any]:
        """Return a window's shape, and two NumPy indices for its part inside the array: into it, and into the array."""
        indices = [*(np.array([self._integer(x)]) for x in window.indices), *map(self._indices, window.ranges)]
        shape = self.arrays[window.array].shape
        inside = [slice(*np.searchsorted(each, (0, size))) for each, size in zip(indices, shape, strict=True)]
        kept = [each[part] for each, part in zip(indices, inside, strict=True)]
        if all(len(each) and each[-1] - each[0] == len(each) - 1 for each in kept):  # slices are faster
            return list(map(len, indices)), (*inside, ...), (*(slice(each[0], each[-1] + 1) for each in kept), ...)
        return list(map(len, indices)), tuple(inside), np.ix_(*kept)

    def _read(self, op: ir.MemoryOp) -> Array:
        shape, in_window, in_array = self._overlap(op.window)
        bits = np.zeros(shape, op.format.word)
        bits[in_window] = self.arrays[op.window.array].view(bits.dtype)[in_array]
        return bits.view(op.format.dtype).reshape(self._shape(op))

    def _write(self, op: ir.StoreOp, x: Array) -> None:
        format, (shape, in_window, in_array) = op.format, self._overlap(op.window)
        bits = np.where(x != x, format.sign_bit - 1, round_to(x, format).view(format.word))
        bits = np.broadcast_to(bits, self._shape(op)).reshape(shape)
        self.arrays[op.window.array].view(format.word)[in_array] = bits[in_window]

    def _mma(self, op: ir.MmaOp, a: Array, b: Array, c: Array | None = None) -> Any:
        a = a if isinstance(op.inputs[0], ir.StageOp) else round_to(a, op.inputs[0].format)
        return mma(a.T if op.transposed[0] else a, b.T if op.transposed[1] else b, c, unit=self.units[op], threads=1)
