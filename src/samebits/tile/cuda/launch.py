"""Starting a program on CUDA tensors."""

import functools
import math
import struct
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from samebits.errors import Refused
from samebits.models import chips
from samebits.models.chips import Card
from samebits.runtime import cuda
from samebits.runtime.functions import Arguments, Function, tensor_map
from samebits.tile.arrays import ALIGNMENT, Memory
from samebits.tile.cuda.emitter import Emitter, TensorMap
from samebits.tile.cuda.target import Target
from samebits.tile.extents import extents
from samebits.tile.program import ArrayType, Program
from samebits.tile.schedule import Schedule, Unfit


@functools.cache
def card_of(device: cuda.Device) -> Card:
    return chips.described(
        device.name, device.architecture, device.multiprocessors, device.megahertz, device.gigabytes, device.l2 >> 20
    )


def target_of(device: cuda.Device, instruction: str | None) -> Target:
    target = Target.of(device.architecture, instruction, device.shared_limit, card_of(device))
    if device.architecture != "sm_90":
        message = f"tile kernels are compiled for {device.architecture}, but their bits were checked only on an H100"
        warnings.warn(message, stacklevel=1)
    return target


def _stream(index: int) -> int:
    torch = sys.modules["torch"]
    quick = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # as Triton and Inductor ask
    return int(quick(index) if quick else torch.cuda.current_stream(index).cuda_stream)


def laid_out(tensors: Sequence[Any], copies: Mapping[int, ArrayType]) -> list[Any]:
    """The tensors, with some replaced by copies whose lines are padded with zeros until they are aligned."""
    result, torch = list(tensors), sys.modules["torch"]
    for number, type in copies.items():
        x = tensors[number].detach().view(getattr(torch, f"int{8 * tensors[number].itemsize}"))
        x = x.mT if (turned := type.layout == "column_major") else x
        *outer, length = (max(1, size) for size in x.shape)
        padding = -length % (ALIGNMENT // x.itemsize)
        room = (x.new_zeros if padding or not x.numel() else x.new_empty)(*outer, length + padding)
        copy = room[tuple(map(slice, x.shape))].copy_(x)
        result[number] = copy.mT if turned else copy
    return result


@functools.lru_cache(maxsize=512)
def _loaded(device: cuda.Device, target: Target, program: Program, schedule: Schedule) -> tuple[Emitter, Function]:
    emitter = target.emitter(program, schedule)
    code, early = target.compile(emitter.source()), target.instruction == "wgmma"
    function = Function(device, code, emitter.name, emitter.threads, emitter.shared, schedule.blocks, early)
    if function.registers < emitter.least_registers:  # its warps would wait for ever for more
        raise Refused(f"the compiler gave {emitter.name} {function.registers} registers, not {emitter.least_registers}")
    if not function.resident:
        raise Unfit(f"{device.name} cannot run a cluster of {schedule}")
    return emitter, function


class Launch:
    """A program and a schedule, ready for any tensors with the shapes and strides of these."""

    def __init__(
        self, device: cuda.Device, target: Target, program: Program, schedule: Schedule, tensors: Sequence[Any]
    ) -> None:
        self.schedule, self._device, self._program = schedule, device, program
        self._emitter, self._function = _loaded(device, target, program, schedule)
        self.threads, self.registers, self.shared = (
            self._emitter.threads,
            self._function.registers,
            self._emitter.shared,
        )
        self._memories = list(map(Memory.of, tensors))
        batches, rows, columns = extents(program, [x.shape for x in self._memories])
        down = -(-rows // (schedule.rows * schedule.cluster[0] * (2 if program.band else 1)))
        clusters = math.prod(batches) * down * -(-columns // (schedule.columns * schedule.cluster[1]))
        waves = -(-clusters * schedule.blocks // self._function.resident) if schedule.persistent and clusters else 1
        self._blocks = -(-clusters // waves) * schedule.blocks  # no more than end as soon
        self._arguments = functools.lru_cache(maxsize=256)(self._packed)

    def __call__(self, tensors: Sequence[Any]) -> None:
        if self._blocks:
            stream = _stream(self._device.index)
            addresses = [x.data_ptr() or x.untyped_storage().data_ptr() for x in tensors]  # an empty view gives 0
            self._function.start(self._blocks, stream, self._arguments(*addresses))

    def _packed(self, *addresses: int) -> Arguments:
        arrays = []
        for address, (shape, strides, word) in zip(addresses, self._memories, strict=True):
            numbers = [stride // word for stride in strides] + list(shape) or [0, 1]
            arrays.append(struct.pack("P{0}q{0}i0q".format(len(numbers) // 2), address, *numbers))
        return Arguments([*arrays, *(self._map(each, addresses[each.array]) for each in self._emitter.maps)])

    def _map(self, wanted: TensorMap, address: int) -> bytes:
        shape, strides, word = self._memories[wanted.array]
        axes = list(range(len(shape)))[::-1]
        if self._program.arrays[wanted.array].layout == "column_major":
            axes[:2] = axes[1::-1]
        sizes = [max(1, shape[axis]) for axis in axes]
        steps = [strides[axis] if shape[axis] > 1 else ALIGNMENT for axis in axes[1:]]
        return tensor_map(self._device, address, word, sizes, steps, wanted.lines, wanted.width)
