"""Launching a program on the tensors of a ROCm build of PyTorch. This has never run on hardware."""

import functools
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from samebits.base.errors import Unavailable
from samebits.base.wording import listed
from samebits.runtime import hip
from samebits.tile.compiler.arrays import Memory, as_struct
from samebits.tile.compiler.emitter import Emitter
from samebits.tile.compiler.schedule import Schedule
from samebits.tile.language.program import Program
from samebits.tile.launches.tensors import Launcher, stream_getter
from samebits.tile.targets.facts import CDNA
from samebits.tile.targets.target import Target

_MOST_THREADS = (1 << 32) - 1  # in a grid


def target_of(device: hip.HipGpu, instruction: str | None) -> Target:
    if device.architecture not in CDNA:
        raise Unavailable(f"tile kernels need {listed(CDNA)}, and {device.name} is {device.architecture}")
    target = Target.named(device.architecture, instruction)
    assert target.card
    target.warn()
    return target._replace(card=replace(target.card, multiprocessors=device.multiprocessors))


def block_count(emitter: Emitter, shapes: Sequence[Sequence[int]], multiprocessors: int) -> int:
    """Return how many blocks to start. If there are more tiles than that, each block takes several."""
    most = multiprocessors if emitter.schedule.persistent else _MOST_THREADS // emitter.threads // 8 * 8
    return min(emitter.clusters(shapes), most)


@functools.lru_cache(maxsize=512)
def _load(device: hip.HipGpu, target: Target, program: Program, schedule: Schedule) -> tuple[Emitter, hip.HipFunction]:
    emitter = target.emitter(program, schedule)
    code = target.compile(emitter.source())
    with sys.modules["torch"].cuda.device(device.index):
        return emitter, hip.HipFunction(device, code, emitter.name)


class HipLaunch(Launcher):
    def __init__(
        self, device: hip.HipGpu, target: Target, program: Program, schedule: Schedule, tensors: Sequence[Any]
    ) -> None:
        self.schedule, self._index, self._memories = schedule, device.index, list(map(Memory.of, tensors))
        self._emitter, self._function = _load(device, target, program, schedule)
        self._blocks = block_count(self._emitter, [x.shape for x in self._memories], device.multiprocessors)

    def start(self, addresses: Sequence[int]) -> None:
        if self._blocks:
            arguments = b"".join(map(as_struct, addresses, self._memories))
            with sys.modules["torch"].cuda.device(self._index):
                self._function.start(self._blocks, self._emitter.threads, stream_getter(self._index)(), arguments)
