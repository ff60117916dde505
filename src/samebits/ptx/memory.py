"""The memory that a kernel reads and writes. Every access is checked, since its addresses are this process's own."""

import ctypes
from collections.abc import Callable, Iterable
from typing import Protocol

import numpy as np

from samebits.base.errors import BadValue, NotReproduced
from samebits.formats.arrays import Array


class Space(Protocol):
    def locate(self, addresses: Array, size: int, /) -> tuple[Array, Array]:
        """Return memory as an array of items of `size` bytes, and the index of each address in it."""


def _check_aligned(addresses: Array, size: int) -> None:
    if (addresses & size - 1).any():
        raise BadValue(f"an access of {size} bytes is not aligned to its size")


class GlobalMemory:
    """Some ranges of this process's addresses.

    `search` returns more ranges. It is called when an address lies in none, as one from a table of pointers may.
    """

    def __init__(self, ranges: Iterable[range], search: Callable[[], Iterable[range]] = tuple) -> None:
        self._search, self.has_searched = search, False
        self._ranges: set[range] = set()
        self._kept: list[Array] = []
        self._owners: dict[int, int] = {}
        self._add(ranges)

    def _add(self, ranges: Iterable[range]) -> None:
        self._ranges.update(ranges)
        ordered = sorted((each.start, each.stop) for each in self._ranges)
        self._starts, stops = np.array([(-(1 << 63), -(1 << 63)), *ordered], np.int64).T
        self._stops = np.maximum.accumulate(stops)

    def allocate(self, contents: bytes, alignment: int = 128) -> int:
        """Return the address of a copy of some bytes."""
        self._kept.append(room := np.zeros(len(contents) + alignment, np.uint8))
        skipped = -room.ctypes.data % alignment
        room[skipped : skipped + len(contents)] = np.frombuffer(contents, np.uint8)
        start = int(room.ctypes.data + skipped)
        self._add([range(start, start + len(contents))])
        return start

    def _holds(self, first: Array, last: Array, size: int) -> bool:
        return bool((last <= self._stops[self._starts.searchsorted(first, "right") - 1] - size).all())

    def locate(self, addresses: Array, size: int) -> tuple[Array, Array]:
        _check_aligned(addresses, size)
        first, last = addresses.min(keepdims=True), addresses.max(keepdims=True)
        if not (first.item() > 0 and (self._holds(first, last, size) or self._holds(addresses, addresses, size))):
            self._add(self._search())
            self.has_searched = True
            if first.item() <= 0 or not self._holds(addresses, addresses, size):
                raise BadValue("an address lies outside every tensor; is a mask missing?")
        span = (ctypes.c_char * (last.item() - first.item() + size)).from_address(first.item())
        return np.frombuffer(span, f"V{size}"), (addresses - first.item()) // size

    def claim(self, addresses: Array, threads: Array) -> None:
        """Note the threads of an atomic operation whose outcome depends on their order. Each address may have one."""
        for address, thread in zip(addresses.tolist(), threads.tolist(), strict=True):
            if self._owners.setdefault(address, thread) != thread:
                raise NotReproduced("several threads reach one address, in an order that depends on the GPU's timing")


class PrivateMemory:
    """Memory of which each thread block, or each thread, has its own."""

    def __init__(self, owners: int, size: int) -> None:
        self.size = size + -size % 1024
        self._bytes = np.zeros(owners * self.size, np.uint8)

    def of(self, owners: Array) -> Space:
        """Return the space in which each address is that of one of these owners."""
        return _Owned(self._bytes, self.size, owners)


class _Owned:
    def __init__(self, memory: Array, size: int, owners: Array) -> None:
        self._memory, self._size, self._owners = memory, size, owners

    def locate(self, addresses: Array, size: int) -> tuple[Array, Array]:
        _check_aligned(addresses, size)
        if addresses.min() < 0 or addresses.max() + size > self._size:
            raise BadValue("an address lies outside shared or local memory")
        starts = self._owners.reshape(-1, *[1] * (addresses.ndim - 1)) * self._size
        return self._memory.view(f"V{size}"), (starts + addresses) // size


def loaded(space: Space, addresses: Array, size: int) -> Array:
    """Return the bytes at each address, along one more axis."""
    if not addresses.size:
        return np.zeros((*addresses.shape, size), np.uint8)
    memory, places = space.locate(addresses, size)
    return np.asarray(memory[places][..., None].view(np.uint8))


def store(space: Space, addresses: Array, values: Array) -> None:
    """Write the bytes of the values' last axis at each address."""
    if addresses.size:
        memory, places = space.locate(addresses, values.shape[-1] * values.itemsize)
        memory[places] = np.ascontiguousarray(values).view(memory.dtype)[..., 0]
