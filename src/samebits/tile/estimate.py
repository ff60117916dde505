"""A rough count of the cycles that a schedule takes, enough to rank them. Its figures fit timings on an H100."""

import math
from collections.abc import Sequence

from samebits.formats.format import Format
from samebits.tile import placement
from samebits.tile.cuda.target import Target
from samebits.tile.extents import extents
from samebits.tile.program import Op, Program, evaluate, leaves, operand_shape, sizes
from samebits.tile.schedule import Schedule

_PRODUCT_RATE = {"wgmma": 4096, "mma": 2600}  # multiply-adds a cycle, times an operand's bytes
_FETCH_RATE = 77  # bytes a cycle, into one multiprocessor and from L2 for each
_OPERAND_RATE = 128  # bytes a cycle, from shared memory
_STORE_RATE = 10  # outputs a cycle
_STEP, _TILE, _CLUSTER, _RESTART = 346, 300, 770, 170  # cycles: the least for each; after a product has been awaited
_SHARPNESS = 6.6  # limits that are near each other add a little


def _word(op: Op) -> int:
    assert isinstance(op.element, Format)
    return op.element.word.itemsize


class Estimate:
    def __init__(self, program: Program, target: Target, shapes: Sequence[Sequence[int]]) -> None:
        self._program, self._target = program, target
        batches, self._rows, self._columns = extents(program, shapes)
        self._batches = math.prod(batches)
        known = sizes(shapes) | {leaf: self._rows // 2 // leaf[1] for leaf in program.bands}
        self._steps: dict[Op | None, int] = {None: 1}
        for loop in program.of_kind("loop"):
            self._steps[loop] = max(0, evaluate(loop.detail[1], dict.fromkeys(leaves(loop.detail), 0) | known))
        self._products, self._stages = program.of_kind("mma"), program.of_kind("stage")
        self._weights = {op: self._weight(op, shapes[op.detail.array]) for op in self._stages}
        self._promoted = {op for op in self._products if len(op.inputs) == 2 and program.users[op][0].kind == "add"}
        self._busy = {op.loop for op in program.ops if op.loop and op.kind not in ("stage", "mma", "end")}

    def _weight(self, stage: Op, shape: Sequence[int]) -> float:
        """What lies along the rows is mostly found in L2. Lines that straddle its 128 bytes cost twice."""
        length = shape[placement.contiguous_axis(self._program, stage) - 2] * _word(stage)
        return (1 if "rows" in stage.shape else 1.5) * (2.1 if length % 128 else 1)

    def cycles(self, schedule: Schedule) -> float:
        (down, across), rows, length = schedule.cluster, schedule.rows, schedule.length
        tiles = self._batches * -(-self._rows // (rows * down)) * -(-self._columns // (schedule.columns * across))
        waves = max(1, -(-tiles * schedule.blocks // self._target.multiprocessors))
        active = tiles * schedule.blocks / waves / self._target.multiprocessors
        received = fetched = each_step = 0.0
        for op in self._stages:
            size = length(op.shape[0]) * length(op.shape[1]) * _word(op)
            outside = 2.8 * max(0, 1 - self._rows / rows) * ("rows" in op.shape)  # zeros are slow to fill in
            received, each_step = received + self._steps[op.loop] * size, each_step + size * bool(op.loop)
            fetched += (
                self._steps[op.loop] * size * (self._weights[op] + outside) / schedule.cluster["rows" in op.shape]
            )
        products = sum(self._steps[op.loop] * self._product(op, schedule) for op in self._products)
        limits = products, received / _FETCH_RATE, fetched * active / _FETCH_RATE, sum(self._steps.values()) * _STEP
        stages = max(1, min(12, (self._target.shared_limit - 2048 * schedule.warps) // max(1, each_step)))
        loop: float = sum(each**_SHARPNESS for each in limits) ** (1 / _SHARPNESS) * (1 + 0.25 / stages**2)
        narrow = 0.9 + 6.4 / min(64, schedule.columns & -schedule.columns)
        return waves * (loop + rows * schedule.columns * narrow / _STORE_RATE + _TILE) + _CLUSTER * (
            schedule.blocks > 1
        )

    def _product(self, op: Op, schedule: Schedule) -> float:
        rows, columns, instruction = schedule.rows, schedule.length(op.shape[1]), self._target.instruction
        depth = schedule.length(operand_shape(op, 0)[1]) * _word(op.inputs[0])
        cycles = rows * columns * depth / _PRODUCT_RATE[instruction]
        if instruction == "mma":  # each warp reads its own operands
            return cycles + 2 * math.sqrt(rows * columns * schedule.warps) * depth / _OPERAND_RATE
        if op in self._promoted:  # while one group adds, only the others multiply
            return cycles * max(1, (_RESTART + 3 * columns) / (columns * schedule.warps / 2))
        return cycles * (1 + 6 / schedule.warps * (op.loop in self._busy))  # more groups hide more of its other work
