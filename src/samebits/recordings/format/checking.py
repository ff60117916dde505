"""Check that an entry agrees with its setup and with the file's arrays, since a file may come from anyone."""

import itertools
import math
import re
from typing import Any

from samebits.base.errors import BadValue
from samebits.formats.arrays import MAX_DIMENSIONS
from samebits.ops.base.operator import Operator
from samebits.ops.base.pieces import ArrayType
from samebits.recordings.format.container import Reader
from samebits.recordings.format.entries import Entry, Head, KernelLaunch, Stored, check_layout

_MOST_ELEMENTS = 1 << 56
_INT32_LIMIT = 1 << 31
_CHECKSUMS = re.compile("[0-9a-f]*")


def check_entry(entry: Entry, head: Head, file: Reader) -> None:
    is_product = entry.kind == "product"
    expected = {"number": is_product, "launch": entry.kind == "launch", "view": entry.kind == "view"}
    _expect("list of fields", expected, {name: getattr(entry, name) is not None for name in expected})
    for each in (*entry.reads, *entry.makes):
        _check_stored(each, file, may_be_absent=file.version > 1 and not entry.selection)
    if entry.view:
        for placed in (*entry.view.written, entry.view.result):
            check_layout("a view", placed.layout)
    stored = []
    for digest in entry.digests:
        if digest.rows or digest.few_rows:
            _require(bool(digest.shape), "row checksums", "a tensor with axes", "a scalar")
            _require(bool(_CHECKSUMS.fullmatch(digest.few_rows)), "row checksums", "hexadecimal", digest.few_rows)
            _expect("number of spare digits in row checksums", 0, len(digest.few_rows) % 8)
        if digest.rows:
            _expect("type of row checksums", "uint32", digest.rows.dtype)
            stored.append(digest.rows)
    if launch := entry.launch:
        stored += [launch.image, *(x for each in launch.buffers for x in (each.before, each.after) if x)]
        _check_launch(launch)
    for each in stored:
        _check_stored(each, file)

    if entry.setup is None:
        _require(not (is_product or entry.inputs or entry.outputs), "entry", "a setup", "none")
        return
    _require(entry.setup < len(head.setups), "setup", f"an index below {len(head.setups)}", entry.setup)
    setup = head.setups[entry.setup]
    _require(not entry.view and bool(entry.outputs), "entry with a setup", "a call with outputs", entry.kind)
    if setup.is_exact:
        _expect("kind", "operator", entry.kind)
        for name, x in entry.inputs.items():
            layout = setup.call.tensor(name)
            _expect(f"array {name:.40}", (layout.dtype, layout.shape), (x.dtype, x.shape))
    if operator := setup.operator:
        _expect("kind", operator.kind, entry.kind)
        _check_call(entry, operator)


def _require(holds: bool, what: str, expected: object, found: object) -> None:
    if not holds:
        raise BadValue(f"invalid {what}: expected {expected!s:.120}, found {found!s:.120}")


def _expect(what: str, expected: object, found: object) -> None:
    _require(expected == found, what, expected, found)


def _check_stored(x: Stored, file: Reader, may_be_absent: bool = False) -> None:
    fewest_axes = 2 if x.transposed else 0
    fits = fewest_axes <= len(x.shape) <= MAX_DIMENSIONS and math.prod(filter(None, x.shape)) < _MOST_ELEMENTS
    _require(fits, "shape", f"{fewest_axes} to {MAX_DIMENSIONS} axes and under 2^56 elements", x.shape)
    nbytes = x.nbytes  # which refuses an unknown type
    if file.has(x.sha256):
        _expect(f"number of bytes in array {x.sha256[:16]}", nbytes, file.size(x.sha256))
    else:
        _require(may_be_absent, "array", "the name of an array in the file", x.sha256)


def _check_call(entry: Entry, operator: Operator[Any]) -> None:
    inputs, outputs, grid = operator.input_types(), operator.output_types(), operator.grid
    _expect("list of inputs", sorted(inputs), sorted(entry.inputs))
    _expect("list of outputs", sorted(outputs), sorted(entry.outputs))
    expected = inputs | outputs
    if entry.selection:
        _expect("number of axes in the selection", len(grid.shape) if grid else 0, len(entry.selection))
    if grid and entry.selection:
        for indices, size in zip(entry.selection, grid.shape, strict=True):
            is_rising = all(x < y for x, y in itertools.pairwise((*indices, size)))
            _require(bool(indices) and is_rising, "selection", f"rising indices below {size}", indices)
        for name, (dtype, shape) in expected.items():
            axes = zip(grid.axes[name], shape, strict=True)
            kept = (size if axis is None else min(size, len(entry.selection[axis])) for axis, size in axes)
            expected[name] = ArrayType(dtype, tuple(kept))
    arrays = entry.inputs | entry.outputs
    for name, array_type in expected.items():
        _expect(f"array {name:.40}", array_type, ArrayType(arrays[name].dtype, arrays[name].shape))


def _check_launch(launch: KernelLaunch) -> None:
    for name, sizes in (("grid", launch.grid), ("block", launch.block)):
        is_sound = len(sizes) == 3 and all(0 < size < _INT32_LIMIT for size in sizes)
        _require(is_sound, name, "three sizes from 1 to 2^31 - 1", sizes)
    _require(launch.shared < _INT32_LIMIT, "shared memory", "under 2^31 bytes", launch.shared)
    for each in launch.arguments:
        if each.buffer is None:
            is_hex = len(each.value) % 2 == 0 and bool(re.fullmatch("[0-9a-f]+", each.value))
            _require(is_hex, "argument", "bytes in hexadecimal", repr(each.value))
    used = sorted({each.buffer for each in launch.arguments if each.buffer is not None})
    _expect("list of the buffers that arguments point to", list(range(len(launch.buffers))), used)
    for buffer in launch.buffers:
        if before := buffer.before:
            _expect("buffer", ArrayType(before.dtype, before.shape), ArrayType(buffer.after.dtype, buffer.after.shape))
