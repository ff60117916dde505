"""The registers of many threads, each as one array. An instruction runs for all the active threads at once."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from samebits.base.errors import NotReproduced
from samebits.formats.arrays import Array
from samebits.formats.casting import round_to
from samebits.formats.format import Format, as_format
from samebits.ptx.memory import GlobalMemory, PrivateMemory, Space
from samebits.ptx.parsing import Address, Kernel, Name, Operand, width_of
from samebits.units.unit import Unit

WARP = 32
WINDOWS = {"shared": 1 << 60, "local": 1 << 61}
"""Where these spaces start among generic addresses."""


@dataclass(frozen=True)
class Launch:
    """What all the blocks of a launch share.

    Attributes:
        units: The GPU's matrix units.
        addresses: Each variable's, in its own space.
        sizes: The bytes of `shared` memory for each block, and of `local` memory for each thread.
    """

    kernel: Kernel
    grid: tuple[int, int, int]
    block: int
    units: Sequence[Unit]
    memory: GlobalMemory
    addresses: dict[Name, int]
    sizes: dict[str, int]

    @functools.cached_property
    def read_names(self) -> set[Name]:
        return {name for each in self.kernel.instructions for name in each.inputs}


def format_named(type: str) -> Format:
    """Return the format of the values in a type such as `f32` or `bf16x2`."""
    name = type.removesuffix("x2")
    return as_format(f"fp{name[1:]}" if name.startswith("f") else name)


@functools.cache
def dtypes(type: str) -> tuple[np.dtype[Any], np.dtype[Any]]:
    """Return a type's unsigned word, and the dtype of the one or two values in it."""
    if type == "pred":
        return np.dtype(bool), np.dtype(bool)
    word = np.dtype(f"u{width_of(type) // 8}")
    if type[0] in "bus" and not type.startswith("bf"):
        return word, np.dtype(f"{'i' if type[0] == 's' else 'u'}{width_of(type.removesuffix('x2')) // 8}")
    return word, format_named(type).dtype


class Threads:
    """The threads of some consecutive blocks.

    Attributes:
        active: The indices of those that run the present instruction, in order.
    """

    def __init__(self, launch: Launch, blocks: range) -> None:
        self.launch, self.count = launch, len(blocks) * launch.block
        self.active = np.arange(self.count)
        self._first = blocks.start * launch.block
        self._registers: dict[Name, Array] = {}
        self._shared = PrivateMemory(len(blocks), launch.sizes["shared"])
        self._local = PrivateMemory(self.count, launch.sizes["local"])
        block, thread = np.divmod(self.numbers, launch.block)
        special = {"%tid.x": thread, "%laneid": thread % WARP, "%ntid.x": launch.block, "%cluster_ctarank": 0}
        special |= {"%tid.y": 0, "%tid.z": 0, "%ntid.y": 1, "%ntid.z": 1, "%cluster_nctarank": 1}
        for place, axis in enumerate("xyz"):
            index, size = block // math.prod(launch.grid[:place]) % launch.grid[place], launch.grid[place]
            special |= {f"%ctaid.{axis}": index, f"%clusterid.{axis}": index}
            special |= {f"%nctaid.{axis}": size, f"%nclusterid.{axis}": size}
        self._registers |= {name: np.full(self.count, value, np.uint32) for name, value in special.items()}

    @property
    def numbers(self) -> Array:
        """Each active thread's place in the whole launch."""
        return self.active + self._first

    def read(self, operand: Operand, type: str) -> Array:
        """Return an operand of each active thread. A packed type gives two values for each. Never change the array."""
        word, value = dtypes(type)
        if isinstance(operand, str):
            if operand.startswith("!"):
                return ~self.read(operand[1:], type)
            if (held := self._registers.get(operand)) is not None:
                own = held if len(self.active) == self.count else held[self.active]
                return own.astype(word, copy=False).view(value)
            if operand not in self.launch.addresses and operand not in self.launch.kernel.widths:
                raise NotReproduced(f"it reads {operand}, which is not modelled")
            operand = self.launch.addresses.get(operand, 0)
        if isinstance(operand, float):
            return round_to(np.full(len(self.active), operand), format_named(type))
        if isinstance(operand, list):
            part = f"b{width_of(type) // len(operand)}"
            return self.read_all(operand, part).view(value).reshape(-1)
        assert isinstance(operand, int)
        return np.full(len(self.active), operand % (1 << width_of(type)), word).view(value)

    def read_all(self, operands: Operand, type: str) -> Array:
        """Return a vector's elements as the columns of a matrix."""
        return np.stack([self.read(each, type) for each in (operands if isinstance(operands, list) else [operands])], 1)

    def write(self, operand: Operand, values: Array) -> None:
        """Set a register of each active thread. It keeps the array. A wider register extends the values' sign."""
        if isinstance(operand, list):
            size = values.nbytes // len(self.active) // len(operand)
            parts = np.ascontiguousarray(values).reshape(-1).view(bool if values.dtype == bool else f"u{size}")
            return self.write_all(operand, parts.reshape(len(self.active), -1))
        assert isinstance(operand, str)
        if operand == "_":
            return None
        width = self.launch.kernel.widths.get(operand, 1)
        word = np.dtype(bool if width == 1 else f"u{width // 8}")
        if values.size > len(self.active):
            values = np.ascontiguousarray(values).reshape(-1).view(word)
        elif values.dtype.kind not in "iub":
            values = values.view(f"u{values.itemsize}")
        values = np.ascontiguousarray(values.reshape(-1), word)
        if len(self.active) < self.count:
            held = self._registers.get(operand)
            own, values = values, np.zeros(self.count, word) if held is None else held.copy()
            values[self.active] = own
        self._registers[operand] = values
        return None

    def write_all(self, operands: Operand, columns: Array) -> None:
        for each, values in zip(operands if isinstance(operands, list) else [operands], columns.T, strict=True):
            self.write(each, values)

    def address(self, operand: Operand) -> Array:
        assert isinstance(operand, Address)
        is_short = isinstance(operand.base, str) and self.launch.kernel.widths.get(operand.base) == 32
        return self.read(operand.base, "s32" if is_short else "s64").astype(np.int64) + operand.offset

    def space(self, name: str | None, threads: Array | None = None) -> Space:
        """Return a space as the active threads see it, or some others."""
        threads = self.active if threads is None else threads
        if name == "shared":
            return self._shared.of(threads // self.launch.block)
        return self._local.of(threads) if name == "local" else self.launch.memory

    def place(self, name: str | None, operand: Operand) -> tuple[Space, Array]:
        """Return a space and the addresses in it. With no name, the addresses say which space they are in."""
        addresses = self.address(operand)
        for window, start in WINDOWS.items():
            if name is None and (addresses & start).all():
                return self.space(window), addresses - start
        return self.space(name), addresses
