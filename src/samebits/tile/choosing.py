"""The schedules that are worth trying for a program, best first by a count of cycles."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from samebits.formats.format import Format
from samebits.tile.cuda.target import Target
from samebits.tile.program import Op, Program, evaluate, leaves, operand_shape, sizes
from samebits.tile.schedule import Schedule, Unfit

_TILES = {
    "wgmma": [(64, 4), (128, 8), (192, 12), (256, 8)],
    "mma": [(16, 4), (32, 4), (64, 4), (128, 4), (128, 8), (256, 8)],
}
"""Rows and warps."""
_COLUMNS = (16, 32, 64, 96, 128, 160, 192, 224, 256)
_CLUSTERS = {"wgmma": [(1, 1), (2, 1), (1, 2)], "mma": [(1, 1)]}
_MOST_STAGES = {"wgmma": 12, "mma": 4}


def candidates(program: Program, target: Target, shapes: Sequence[Sequence[int]]) -> Iterator[Schedule]:
    """At least one, or the reason why the smallest does not fit."""
    choices = itertools.product(
        _TILES[target.instruction],
        _COLUMNS if program.grid.columns is not None else (128,),
        _CLUSTERS[target.instruction],
    )
    schedules = [Schedule(rows, columns, 2, warps, cluster) for (rows, warps), columns, cluster in choices]
    ranked, found = sorted(schedules, key=_Model(program, target, shapes).cycles), False
    for depths in (range(_MOST_STAGES[target.instruction], 1, -1), (1,)):
        for schedule in ranked:
            for stages in depths:
                try:
                    target.emitter(program, deeper := replace(schedule, stages=stages))
                except Unfit:
                    continue
                found = True
                yield deeper
                break
        if found:
            return
    try:
        target.emitter(program, Schedule(64, 16, 1, 4))
    except Unfit as error:
        raise Unfit(
            f"{program.name} fits {target.architecture} under no schedule; under the smallest, {error}"
        ) from None


class _Model:
    def __init__(self, program: Program, target: Target, shapes: Sequence[Sequence[int]]) -> None:
        self.program, self.target = program, target
        batches, self.rows, self.columns = program.extents(shapes)
        self.batches = math.prod(batches)
        known = sizes(shapes) | {leaf: self.rows // 2 // leaf[1] for leaf in program.bands}
        self.steps: dict[Op | None, int] = {None: 1}
        for loop in program.of_kind("loop"):
            self.steps[loop] = max(0, evaluate(loop.detail[1], dict.fromkeys(leaves(loop.detail), 0) | known))

    def cycles(self, schedule: Schedule) -> float:
        (down, across), length = schedule.cluster, schedule.length
        tiles = self.batches * -(-self.rows // (schedule.rows * down)) * -(-self.columns // (schedule.columns * across))
        waves = max(1, -(-tiles * schedule.blocks // self.target.multiprocessors))
        active = tiles * schedule.blocks / waves / 132
        products = received = fetched = 0.0
        for op in self.program.of_kind("mma"):
            area = math.prod(map(length, op.shape))
            products += self.steps[op.loop] * area * length(operand_shape(op, 0)[1]) * _word(op.inputs[0]) / 4096
        for op in self.program.of_kind("stage"):
            size = self.steps[op.loop] * math.prod(map(length, op.shape)) * _word(op)
            received, fetched = received + size, fetched + size / schedule.cluster["rows" in op.shape]
        each: float = (products**4 + (received / 80) ** 4 + (fetched * active / 60) ** 4) ** 0.25
        return waves * (each * (1 + 0.85 * active) + schedule.rows * schedule.columns / 8)


def _word(op: Op) -> int:
    assert isinstance(op.element, Format)
    return op.element.word.itemsize
