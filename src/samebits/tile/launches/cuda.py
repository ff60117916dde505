"""Launching a program on CUDA tensors."""

import functools
from collections.abc import Sequence
from typing import Any

from samebits.base.errors import Refused
from samebits.perf import chips
from samebits.perf.chips import Card
from samebits.runtime import cuda
from samebits.runtime.functions import CudaFunction, MapLayout, map_layout
from samebits.tile.compiler.arrays import ALIGNMENT, Memory, as_struct
from samebits.tile.compiler.emitter import Emitter
from samebits.tile.compiler.extents import extents
from samebits.tile.compiler.schedule import Schedule, Unfit
from samebits.tile.language.program import Program
from samebits.tile.launches.tensors import Launcher, stream_getter
from samebits.tile.targets.target import Target
from samebits.tile.targets.wgmma import TensorMap, WgmmaEmitter


@functools.cache
def card_of(device: cuda.CudaGpu) -> Card:
    return chips.described(
        device.name, device.architecture, device.multiprocessors, device.megahertz, device.gigabytes, device.l2 >> 20
    )


def target_of(device: cuda.CudaGpu, instruction: str | None) -> Target:
    target = Target.of(device.architecture, instruction, device.shared_limit, card_of(device))
    target.warn()
    return target


@functools.lru_cache(maxsize=512)
def _load(device: cuda.CudaGpu, target: Target, program: Program, schedule: Schedule) -> tuple[Emitter, CudaFunction]:
    emitter = target.emitter(program, schedule)
    code, early = target.compile(emitter.source()), isinstance(emitter, WgmmaEmitter)
    function = CudaFunction(device, code, emitter.name, emitter.threads, emitter.shared, schedule.blocks, early)
    if isinstance(emitter, WgmmaEmitter) and function.registers < emitter.least_registers:  # it would hang
        raise Refused(f"the compiler gave {emitter.name} {function.registers} registers, not {emitter.least_registers}")
    if not function.resident:
        raise Unfit(f"{device.name} has no room for one cluster of {schedule}")
    return emitter, function


class CudaLaunch(Launcher):
    def __init__(
        self, device: cuda.CudaGpu, target: Target, program: Program, schedule: Schedule, tensors: Sequence[Any]
    ) -> None:
        self.schedule, self._stream = schedule, stream_getter(device.index)
        emitter, function = _load(device, target, program, schedule)
        self.threads, self.registers, self.shared = emitter.threads, function.registers, emitter.shared
        memories = list(map(Memory.of, tensors))
        shapes = [x.shape for x in memories]
        clusters = emitter.clusters(shapes)
        waves = -(-clusters * schedule.blocks // function.resident) if schedule.persistent and clusters else 1
        self._blocks = -(-clusters // waves) * schedule.blocks  # the fewest that finish in that many waves
        wanted, rows = emitter.maps if isinstance(emitter, WgmmaEmitter) else {}, extents(program, shapes).rows
        maps = [_layout(each, program, memories[each.array], rows) for each in wanted]
        self._launch = function.bound(self._blocks, [as_struct(0, memory) for memory in memories], maps)

    def start(self, addresses: Sequence[int]) -> None:
        if self._blocks:
            self._launch(self._stream(), addresses)


def _layout(wanted: TensorMap, program: Program, memory: Memory, rows: int) -> MapLayout:
    """Describe an array to TMA, for a grid of so many rows. Its axes go from the contiguous one outward."""
    shape, strides, itemsize = memory
    axes = list(range(len(shape)))[::-1]
    if program.arrays[wanted.array].layout == "column_major":
        axes[:2] = reversed(axes[:2])
    sizes = [max(1, shape[axis]) for axis in axes]
    steps = [strides[axis] if shape[axis] > 1 else ALIGNMENT for axis in axes[1:]]
    lines = min(wanted.lines, rows) if wanted.is_clipped else wanted.lines
    return map_layout(wanted.array, itemsize, sizes, steps, lines, wanted.width)
