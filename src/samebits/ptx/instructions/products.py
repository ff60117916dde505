"""The matrix instructions `mma.sync` and `wgmma`, computed by the GPU's units."""

import functools

import numpy as np

from samebits.base.errors import NotReproduced
from samebits.devices.device import Formats
from samebits.devices.forms import Form, known_layout
from samebits.formats.arrays import Array
from samebits.formats.format import E4M3, FP32, Format
from samebits.gemm import integers
from samebits.gemm.products import mma
from samebits.ptx.instructions.table import handles
from samebits.ptx.instructions.tensors import swizzled
from samebits.ptx.instructions.warps import in_groups
from samebits.ptx.memory import loaded
from samebits.ptx.parsing import Operand
from samebits.ptx.threads import WARP, Threads, dtypes, format_named

_GROUP, _COLUMNS, _CHUNK = 128, 8, 16  # a warp group's threads; the columns of one fragment of D; a core matrix's row
_SHAPE = r"m(?P<m>\d+)n(?P<n>\d+)k(?P<k>\d+)"
_INPUT = r"f16|bf16|tf32|f64|e4m3|e5m2|[su]8"
_TYPES = rf"(?P<sat>\.satfinite)?\.(?P<total>f16|f32|f64|s32)\.(?P<of_a>{_INPUT})\.(?P<of_b>{_INPUT})"
_SWIZZLE_BYTES = _CHUNK, 128, 64, 32  # by the top two bits of a descriptor


def _format(type: str) -> Format:
    """Integers lie in registers as floats of their size do."""
    return {"s8": E4M3, "u8": E4M3, "s32": FP32}.get(type) or format_named(type)


@functools.cache
def _places(instruction: str, m: int, k: int, *types: str) -> list[tuple[Array, ...]]:
    """Return the row and the column of each element of each lane, for A, B and D."""
    formats = Formats(*map(_format, types))
    known = known_layout(Form("cuda", instruction, m, _COLUMNS, k, formats, _GROUP if instruction == "wgmma" else WARP))
    if not known or (m, k, types[0]) == (8, 4, "f16"):
        raise NotReproduced("this shape is not modelled")
    return [tuple(fragment.places.values())[1:] for fragment in known[0]]


def _held(t: Threads, registers: Operand, type: str, lanes: int) -> Array:
    return in_groups(t, t.read_all(registers, "b64" if type == "f64" else "b32").view(dtypes(type)[1]), lanes)


def _matrix(held: Array, places: tuple[Array, ...]) -> Array:
    """Arrange the elements of some groups' lanes as matrices."""
    matrix = np.empty((len(held), places[0].max() + 1, places[1].max() + 1), held.dtype)
    matrix[:, places[0], places[1]] = held
    return matrix


def _write(t: Threads, registers: Operand, held: Array) -> None:
    words = np.ascontiguousarray(held).reshape(len(t.active), -1)
    t.write_all(registers, words.view(np.uint64 if held.itemsize == 8 else np.uint32))


def _product(t: Threads, instruction: str, a: Array, b: Array, c: Array, sat: str, *types: str) -> Array:
    if c.dtype == np.int32:
        return integers.product(a, b, c, saturate_every=a.shape[-1] if sat else None)
    wanted = instruction, a.shape[-1], *map(format_named, types)
    for unit in t.launch.units:
        if (unit.instruction, unit.k, unit.a, unit.b, unit.accumulator) == wanted:
            return np.asarray(mma(a, b, c, unit=unit))
    raise NotReproduced("this GPU has no unit for it")


@handles(rf"mma\.sync\.aligned\.{_SHAPE}\.row\.col{_TYPES}\.(?P=total)", together=WARP)
def _mma(
    t: Threads, d: Operand, *operands: Operand, m: str, n: str, k: str, sat: str, total: str, of_a: str, of_b: str
) -> None:
    types = of_a, of_b, total
    places = _places("mma", int(m), int(k), *types)
    a, b, c = (_matrix(_held(t, x, type, WARP), own) for x, type, own in zip(operands, types, places, strict=True))
    _write(t, d, _product(t, "mma", a, b, c, sat, *types)[:, places[2][0], places[2][1]])


def _from_shared(t: Threads, descriptor: Operand, rows: int, k: int, type: str, is_transposed: Operand) -> Array:
    """Read a matrix of rows along M or N and columns along K, as each warp group's descriptor lays it out."""
    words, dtype = in_groups(t, t.read(descriptor, "s64"), _GROUP), dtypes(type)[1]
    mode = int(words[0, 0] >> 62 & 3)
    if (words != words[:, :1]).any() or (words >> 62 & 3 != mode).any() or (words >> 49 & 7).any():
        raise NotReproduced("descriptors that differ within a warp group, or have a base offset, are not modelled")
    start, leading, stride = ((words[:, :1, None] >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    width, (lines, length) = _SWIZZLE_BYTES[mode], (k, rows) if is_transposed else (rows, k)
    line, byte = np.arange(lines)[:, None], np.arange(0, length * dtype.itemsize, _CHUNK)
    if is_transposed and width == _CHUNK:
        leading, stride = stride, leading
    addresses = start + line % 8 * width + line // 8 * stride + byte % width + byte // width * leading
    found = loaded(t.space("shared", t.active[::_GROUP]), swizzled(addresses, width), _CHUNK)
    matrix = found.reshape(len(found), lines, -1).view(dtype)
    return matrix.swapaxes(1, 2) if is_transposed else matrix


@handles(rf"wgmma\.mma_async\.sync\.aligned\.{_SHAPE}{_TYPES}", together=_GROUP)
def _wgmma(
    t: Threads, d: Operand, a: Operand, b: Operand, adds: Operand, *flags: Operand,
    m: str, n: str, k: str, sat: str, total: str, of_a: str, of_b: str,
) -> None:  # fmt: skip
    """The flags are the signs of A and B, and then for 16 bits whether each one in shared memory is transposed."""
    if -1 in flags[:2]:
        raise NotReproduced("a negated operand is not modelled")
    types, transposed = (of_a, of_b, total), flags[2:] or (0,)
    places = _places("wgmma", int(m), int(k), *types)
    if isinstance(a, list):
        left = _matrix(_held(t, a, of_a, _GROUP), places[0])
    else:
        left = _from_shared(t, a, int(m), int(k), of_a, transposed[0])
    right = _from_shared(t, b, int(n), int(k), of_b, transposed[-1]).swapaxes(1, 2)
    fragments = int(n) // _COLUMNS
    rows, columns = (np.tile(x, fragments) for x in places[2])
    columns += np.arange(fragments).repeat(places[2][0].shape[1]) * _COLUMNS
    held = _held(t, d, total, _GROUP)
    held[~in_groups(t, t.read(adds, "pred"), _GROUP)] = 0
    _write(t, d, _product(t, "wgmma", left, right, _matrix(held, (rows, columns)), sat, *types)[:, rows, columns])
