"""Listing the schedules that are worth trying for a program, with the likeliest to be fastest first."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial

from samebits.tile.compiler import placement
from samebits.tile.compiler.extents import Extents, extents
from samebits.tile.compiler.schedule import Schedule, Unfit
from samebits.tile.language.ir import LONG_ROW_LANES, LONG_RUN, LoadOp, StageOp, is_long
from samebits.tile.language.program import Program
from samebits.tile.targets.estimate import Estimate, straddling
from samebits.tile.targets.facts import INSTRUCTIONS, METAL_LIMITS
from samebits.tile.targets.target import Target

_SMALLEST = Schedule(64, 16, 1, 4)
_WITH_NO_PRODUCTS = Schedule(64, 32, 1, 4, persistent=False)  # many small blocks hide the latency of loads
_MANY_ROWS = 1 << 14
_MOST_WHOLE_ROWS = 32  # for one warp, in a grid with no columns; with more, attention spills registers on AMD


def candidates(program: Program, target: Target, shapes: Sequence[Sequence[int]]) -> Iterator[Schedule]:
    """Return the schedules that fit, each with as many stages as fit. They are checked lazily, since that is slow.

    If there is none, raise `Unfit` to say why.
    """
    if program.has_long_rows:
        return _for_long_rows(program, target, shapes)
    facts, stages = INSTRUCTIONS[target.instruction], program.of_kind(StageOp)
    widths = facts.columns if program.grid.columns is not None else (128,)
    if any(op.shape[placement.contiguous_axis(program, op)] == "columns" for op in stages):
        widths = [width for width in widths if width % 32 == 0]  # narrower panels take too many fetches
    schedules = [
        Schedule(rows, columns, 1, warps, cluster, persistent=target.nvidia)
        for (rows, warps), columns, cluster in itertools.product(facts.rows_and_warps, widths, facts.clusters)
        if program.grid.columns is not None or rows // warps <= _MOST_WHOLE_ROWS
    ]
    if target.nvidia:
        schedules.sort(key=partial(Estimate(program, target, shapes).cycles, most_stages=facts.most_stages))
        if not stages:
            schedules.insert(0, _WITH_NO_PRODUCTS)
    else:
        schedules.sort(key=partial(_rough_cost, target, extents(program, shapes)))
    fits = partial(_fits, program, target)
    depths = range(facts.most_stages, 1, -1) if any(op.loop for op in stages) else ()
    variants = ((replace(x, stages=n) for n in depths) for x in schedules if depths and fits(x))
    deepest = (next(filter(fits, each), None) for each in variants)
    for found in (filter(None, deepest), filter(fits, schedules)):  # for a loop, a single stage is the last resort
        if first := next(found, None):
            return itertools.chain([first], found)
    try:
        target.emitter(program, _SMALLEST)
    except Unfit as error:
        raise Unfit(f"{program.name} is too large for {target.architecture}: even with {_SMALLEST}, {error}") from None
    return iter([_SMALLEST])


def default_schedule(program: Program, target: Target, shapes: Sequence[Sequence[int]]) -> Schedule:
    """Return the first of the candidates. Ranking them takes milliseconds, so similar shapes share the answer."""
    batches, rows, columns = extents(program, shapes)
    step = 16 if rows <= 128 else 64
    magnitudes = [(n - 1).bit_length() for shape in shapes for n in shape]
    key = batches, -(-rows // step) * step, columns, *magnitudes, *straddling(program, shapes).values()
    if key not in (chosen := _chosen(program, target)):
        chosen[key] = next(candidates(program, target, shapes))
    return chosen[key]


@lru_cache(maxsize=256)
def _chosen(program: Program, target: Target) -> dict[tuple[object, ...], Schedule]:
    return {}


def _for_long_rows(program: Program, target: Target, shapes: Sequence[Sequence[int]]) -> Iterator[Schedule]:
    """Each warp should have as few rows as it can, so that a few rows are still spread widely.

    But with very many rows that are each too short for one load by every lane, a warp needs several to be kept busy.
    """
    width = max((shapes[op.window.array][-1] for op in program.of_kind(LoadOp) if is_long(op.shape[1])), default=0)
    batches, rows, _ = extents(program, shapes)
    is_thin = target.nvidia and width <= LONG_ROW_LANES * LONG_RUN and math.prod(batches) * rows >= _MANY_ROWS
    schedules = [Schedule(16, 16, 1, warps, persistent=False) for warps in ((4, 8, 16) if is_thin else (16, 8, 4))]
    if fitting := [each for each in schedules if _fits(program, target, each)]:
        return iter(fitting)
    raise Unfit(f"{program.name} is too large for {target.architecture}: its tiles need too many registers")


def _rough_cost(target: Target, grid: Extents, schedule: Schedule) -> float:
    """Return a cost for GPUs that were never timed: the waves of tiles, times one tile's products and operands."""
    tiles = math.prod(grid.batches) * -(-grid.rows // schedule.rows) * -(-grid.columns // schedule.columns)
    waves = -(-tiles // (target.card.multiprocessors if target.card else METAL_LIMITS["cores"]))
    return waves * (schedule.rows * schedule.columns + 64 * (schedule.rows + schedule.columns))


def _fits(program: Program, target: Target, schedule: Schedule) -> bool:
    try:
        target.emitter(program, schedule)
    except Unfit:
        return False
    return True
