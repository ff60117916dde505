"""Hopper's copies of a tile between a tensor and shared memory, and the tensor maps that describe them."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from samebits.base.errors import NotReproduced
from samebits.formats.arrays import Array
from samebits.ptx.instructions.table import handles
from samebits.ptx.memory import Space, loaded, store
from samebits.ptx.parsing import Address, Operand
from samebits.ptx.threads import Threads

_MOST_AXES, _CHUNK = 5, 16
_MAP = np.dtype(
    [
        ("global_address", "i8"),
        ("global_stride", "i8", _MOST_AXES - 1),
        ("global_dim", "i4", _MOST_AXES),
        ("box_dim", "i4", _MOST_AXES),
        *((name, "i4") for name in ("elemtype", "swizzle_mode", "fill_mode", "interleave_layout")),
        ("unused", "V32"),
    ]
)
"""A map is opaque to a kernel, so this layout is our own. Axes go from the fastest, and strides are in bytes."""
_ELEMENT_BYTES = {0: 1, 1: 2, 2: 4, 3: 4, 4: 8, 5: 8, 6: 2, 7: 4, 9: 8, 10: 2}  # the types that are copied unchanged
_ELEMENT_OF_BYTES = {size: type for type, size in _ELEMENT_BYTES.items()}


def swizzled(addresses: Array, width: int) -> Array:
    """Permute the 16-byte chunks within each line of `width` bytes, by the bits of the address above 128."""
    return np.asarray(addresses ^ (addresses >> 7 & width // _CHUNK - 1) * _CHUNK)


def tensor_map(
    address: int, shape: Sequence[int], strides: Sequence[int], box: Sequence[int], itemsize: int, swizzle: int
) -> bytes:
    """Return the map that the driver would make. Axes are listed from the slowest, and strides are in elements."""
    made = np.zeros((), _MAP)
    made["global_address"], made["elemtype"], made["swizzle_mode"] = address, _ELEMENT_OF_BYTES[itemsize], swizzle
    made["global_dim"][: len(shape)], made["box_dim"][: len(shape)] = shape[::-1], box[::-1]
    made["global_stride"][: len(shape) - 1] = [stride * itemsize for stride in strides[-2::-1]]
    return made.tobytes()


@handles(r"tensormap\.replace\.tile\.(?P<name>\w+)\.shared::cta\.b1024\.b(?P<bits>32|64)")
def _replace(t: Threads, address: Operand, *operands: Operand, name: str, bits: str) -> None:
    values = t.read(operands[-1], f"s{bits}")
    if name == "rank" or (name == "element_stride" and (values == 1).all()):  # each copy names its rank
        return
    if name not in (_MAP.names or ()):
        raise NotReproduced("this field is not modelled")
    space, addresses = t.place("shared", address)
    maps = loaded(space, addresses, _MAP.itemsize).view(_MAP)
    field: Any = maps[name]
    field[:, 0, *operands[:-1]] = values
    store(space, addresses, maps)


@handles(r"tensormap\.cp_fenceproxy\.global\.shared::cta\..*")
def _publish(t: Threads, to: Operand, source: Operand, size: int) -> None:
    store(*t.place("global", to), loaded(*t.place("shared", source), size))


def _tiles(t: Threads, tensor: Address, tile: Operand) -> Iterator[tuple[Space, Array, Array, Array, int]]:
    """For each thread, yield its shared memory, and each element's place there, in the tensor and whether it exists."""
    maps = loaded(t.space("global"), t.address(tensor), _MAP.itemsize).view(_MAP)[:, 0]
    corners = t.read_all(list(tensor.coordinates), "s32")
    for thread, own, corner, start in zip(t.active, maps, corners, t.address(tile), strict=True):
        if own["fill_mode"] or own["interleave_layout"] or own["elemtype"] not in _ELEMENT_BYTES:
            raise NotReproduced("padding with NaN, interleaving, and types that the copy converts are not modelled")
        rank, size = len(corner), _ELEMENT_BYTES[own["elemtype"]]
        indices = np.indices(own["box_dim"][:rank][::-1]).reshape(rank, -1)[::-1].T + corner
        exists = ((indices >= 0) & (indices < own["global_dim"][:rank])).all(1)
        in_tensor = own["global_address"] + indices[exists] @ np.array([size, *own["global_stride"][: rank - 1]])
        in_tile = swizzled(start + size * np.arange(len(indices)), _CHUNK << own["swizzle_mode"])
        yield t.space("shared", np.array([thread])), in_tile, in_tensor, exists, size


@handles(r"cp\.async\.bulk\.tensor\.\dd\.shared::c(?:ta|luster)\.global\.mbarrier::complete_tx::bytes")
def _load_tile(t: Threads, tile: Operand, tensor: Address, barrier: Operand) -> None:
    for shared, in_tile, in_tensor, exists, size in _tiles(t, tensor, tile):
        values = np.zeros((len(exists), size), np.uint8)
        values[exists] = loaded(t.space("global"), in_tensor, size)
        store(shared, in_tile, values)


@handles(r"cp\.async\.bulk\.tensor\.\dd\.global\.shared::cta\.bulk_group")
def _store_tile(t: Threads, tensor: Address, tile: Operand) -> None:
    for shared, in_tile, in_tensor, exists, size in _tiles(t, tensor, tile):
        store(t.space("global"), in_tensor, loaded(shared, in_tile[exists], size))
