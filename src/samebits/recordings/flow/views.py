"""Compute the array that a view names."""

from collections.abc import Sequence

import numpy as np

from samebits.files.binary import check_memory
from samebits.formats.arrays import Array, words_of
from samebits.recordings.format.entries import Placed, dtype_named


def viewed(written: Sequence[Placed], arrays: Sequence[Array], result: Placed) -> Array:
    """Write the arrays at their places in a block of zeros, in order, and return what it holds at the result's."""
    first = min(each.start for each in (*written, result))
    size = max(each.end for each in (*written, result)) - first
    check_memory(max(size, result.array.nbytes))
    is_whole = len(written) == 1 and written[0].array.nbytes == written[0].end - written[0].start == size
    if is_whole and written[0].layout.is_contiguous and arrays[0].flags.c_contiguous:
        memory = arrays[0].reshape(-1).view(np.uint8)
    else:
        memory = np.zeros(size, np.uint8)
        for place, x in zip(written, arrays, strict=True):
            _words_at(memory, first, place)[...] = words_of(x)
    return _words_at(memory, first, result).view(dtype_named(result.array.dtype))


def _words_at(memory: Array, first: int, place: Placed) -> Array:
    shape, itemsize = place.array.shape, dtype_named(place.array.dtype).itemsize
    if 0 in shape:
        return np.empty(shape, f"u{itemsize}")
    strides = [stride * itemsize if size > 1 else 0 for size, stride in zip(shape, place.strides, strict=True)]
    return np.ndarray(shape, f"u{itemsize}", memory, place.start - first, strides)
