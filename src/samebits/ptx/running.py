"""Run a launch: lay out its memory, and take its threads through the instructions in groups."""

import math
from collections.abc import Sequence

import numpy as np

from samebits.base.errors import BadValue, NotReproduced
from samebits.compiled import in_default_fp_state
from samebits.formats.arrays import Array
from samebits.ptx import instructions
from samebits.ptx.memory import GlobalMemory
from samebits.ptx.parsing import Instruction, Kernel
from samebits.ptx.threads import Launch, Threads
from samebits.units.unit import Unit

_MOST_THREADS, _MOST_SHARED = 1 << 14, 1 << 25  # at once


@in_default_fp_state
def run(
    kernel: Kernel,
    grid: tuple[int, int, int],
    block: int,
    shared: int,
    parameters: Sequence[bytes],
    memory: GlobalMemory,
    units: Sequence[Unit],
) -> None:
    """Run a kernel with `block` threads and `shared` bytes of dynamic shared memory in each block."""
    declared = [name for name, each in kernel.variables.items() if each.space == "param"][: len(parameters)]
    if [kernel.variables[name].size for name in declared] != list(map(len, parameters)):
        raise NotReproduced("the kernel does not take its arguments as expected")
    contents = dict(zip(declared, parameters, strict=True))
    addresses, sizes = {}, {"shared": 0, "local": 0}
    for name, each in sorted(kernel.variables.items(), key=lambda item: not item[1].size):
        if each.space in sizes:
            addresses[name] = sizes[each.space] + -sizes[each.space] % (each.alignment if each.size else 1024)
            sizes[each.space] = addresses[name] + (each.size or shared)
        else:
            addresses[name] = memory.allocate(contents.get(name, each.contents))
    launch = Launch(kernel, grid, block, units, memory, addresses, sizes)
    blocks, at_once = range(math.prod(grid)), max(min(_MOST_THREADS // block, _MOST_SHARED // (shared or 1)), 1)
    with np.errstate(all="ignore"):
        for first in blocks[::at_once]:
            _Scheduler(Threads(launch, blocks[first : first + at_once])).run()


class _Scheduler:
    """Threads that are at the same instruction run together. The earliest group goes first, so that groups rejoin."""

    def __init__(self, threads: Threads) -> None:
        self._threads, self._kernel = threads, threads.launch.kernel
        self._ready: dict[int, Array] = {0: threads.active}
        self._stalled: dict[int, Array] = {}  # those that wait for others of their warp or block
        self._alive = threads.active

    def run(self) -> None:
        while self._ready:
            place = min(self._ready)
            group = self._ready.pop(place)
            if place == len(self._kernel.instructions):
                self._exit(group)
                continue
            instruction = self._kernel.instructions[place]
            try:
                self._step(place, instruction, group)
            except BadValue as error:
                where = f" at {instruction.origin}" if instruction.origin else ""
                raise type(error)(f"{instruction.opcode}{where}: {error}") from None
        if self._stalled:
            raise NotReproduced("the threads of a block wait for each other at different places")

    def _step(self, place: int, instruction: Instruction, group: Array) -> None:
        threads, opcode = self._threads, instruction.opcode
        if together := instructions.scope(opcode, threads.launch.block):
            group = self._gathered(place, group, together)
        threads.active, others = group, group[:0]
        if instruction.guard and len(group):
            holds = threads.read(instruction.guard, "pred")
            threads.active, others = group[holds], group[~holds]
        if opcode in ("bra", "bra.uni"):
            _join(self._ready, self._kernel.labels[str(instruction.operands[0])], threads.active)
            group = others
        elif opcode in ("ret", "exit"):
            self._exit(threads.active)
            group = others
        elif len(threads.active):
            instructions.execute(threads, instruction)
        _join(self._ready, place + 1, group)

    def _gathered(self, place: int, group: Array, together: int) -> Array:
        """Return those threads whose whole warp, or block, has arrived. The rest must wait."""
        _join(self._stalled, place, group)
        group = self._stalled.pop(place)
        if len(group) == len(self._alive):
            return group
        arrived, alive = (
            np.bincount(x // together, minlength=self._threads.count // together) for x in (group, self._alive)
        )
        is_whole = (arrived == alive)[group // together]
        _join(self._stalled, place, group[~is_whole])
        return np.asarray(group[is_whole])

    def _exit(self, group: Array) -> None:
        if len(group):
            self._alive = np.setdiff1d(self._alive, group, assume_unique=True)
            while self._stalled:
                _join(self._ready, *self._stalled.popitem())


def _join(groups: dict[int, Array], place: int, group: Array) -> None:
    if len(group):
        groups[place] = np.sort(np.concatenate([groups[place], group]), kind="stable") if place in groups else group
