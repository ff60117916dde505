"""Launching a program on CUDA tensors."""

import functools
from collections.abc import Sequence
from typing import Any

from samebits.base.errors import Refused
from samebits.perf import chips
from samebits.perf.chips import Card
from samebits.runtime import cuda
from samebits.runtime.cuda import Arguments
from samebits.runtime.functions import CudaFunction, tensor_map
from samebits.tile.compiler.arrays import ALIGNMENT, Memory, as_struct
from samebits.tile.compiler.emitter import Emitter
from samebits.tile.compiler.schedule import Schedule, Unfit
from samebits.tile.language.program import Program
from samebits.tile.launches.tensors import addresses_of, stream_of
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


class CudaLaunch:
    """A program that is compiled and loaded, ready for any tensors with the same shapes and strides as these."""

    def __init__(
        self, device: cuda.CudaGpu, target: Target, program: Program, schedule: Schedule, tensors: Sequence[Any]
    ) -> None:
        self.schedule, self._device, self._program = schedule, device, program
        emitter, self._function = _load(device, target, program, schedule)
        self.threads, self.registers, self.shared = emitter.threads, self._function.registers, emitter.shared
        self._maps = emitter.maps if isinstance(emitter, WgmmaEmitter) else {}
        self._memories = list(map(Memory.of, tensors))
        clusters = emitter.clusters([x.shape for x in self._memories])
        waves = -(-clusters * schedule.blocks // self._function.resident) if schedule.persistent and clusters else 1
        self._blocks = -(-clusters // waves) * schedule.blocks  # the fewest that finish in that many waves
        self._arguments = functools.lru_cache(maxsize=256)(self._packed)

    def __call__(self, tensors: Sequence[Any]) -> None:
        if self._blocks:
            self._function.start(self._blocks, stream_of(self._device.index), self._arguments(*addresses_of(tensors)))

    def _packed(self, *addresses: int) -> Arguments:
        arrays = map(as_struct, addresses, self._memories)
        return Arguments([*arrays, *(self._map(each, addresses[each.array]) for each in self._maps)])

    def _map(self, wanted: TensorMap, address: int) -> bytes:
        """Return the TMA descriptor of an array. Its axes go from the contiguous one outward."""
        shape, strides, itemsize = self._memories[wanted.array]
        axes = list(range(len(shape)))[::-1]
        if self._program.arrays[wanted.array].layout == "column_major":
            axes[:2] = reversed(axes[:2])
        sizes = [max(1, shape[axis]) for axis in axes]
        steps = [strides[axis] if shape[axis] > 1 else ALIGNMENT for axis in axes[1:]]
        return tensor_map(self._device, address, itemsize, sizes, steps, wanted.lines, wanted.width)
