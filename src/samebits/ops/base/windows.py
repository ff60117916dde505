"""Find the arrays of one call inside those of a call on a larger or a padded batch."""

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from samebits.formats.arrays import Array, differing
from samebits.ops.base.pieces import Arrays, Piece

_MOST_PADDED_SIZES, _MOST_ROWS_TRIED = 3, 64


class _Growth(NamedTuple):
    """The two lengths of an axis. Axes with equal growths are taken to be one axis of the model, such as its tokens."""

    is_batch: bool
    small: int
    large: int


def lined_up(ours: Piece, theirs: Piece, batched: bool = True, padded: bool = True) -> Iterator[tuple[Piece, Piece]]:
    """If one call's inputs are a window of the other's, yield both calls' outputs in that window.

    The window lies anywhere along the first axis if that may be `batched`, and at either end of the others if they may
    be `padded`.
    """
    if _size(ours) > _size(theirs):
        yield from ((one, two) for two, one in lined_up(theirs, ours, batched, padded))
        return
    of_inputs, of_outputs = _growths(ours.inputs, theirs.inputs), _growths(ours.outputs, theirs.outputs)
    if of_inputs is None or of_outputs is None or not of_outputs <= of_inputs:
        return
    batches = {each for each in of_inputs if each.is_batch}
    lengths = sorted(of_inputs - batches)
    if len(batches) > (1 if batched else 0) or len(lengths) > (_MOST_PADDED_SIZES if padded else 0):
        return
    if not batches <= of_outputs:
        return  # outputs that lack the batch's axis are sums over it
    for ends in itertools.product(*((each.large - each.small, 0) for each in lengths)):
        for starts in _with_batch(dict(zip(lengths, ends, strict=True)), batches, ours.inputs, theirs.inputs):
            if not any(differing(x, _cut(x, theirs.inputs[name], starts)).any() for name, x in ours.inputs.items()):
                outputs = {name: _cut(x, theirs.outputs[name], starts) for name, x in ours.outputs.items()}
                yield ours, Piece(ours.inputs, outputs)
                return


def _size(piece: Piece) -> int:
    return sum(x.size for x in piece.inputs.values())


def _axes(small: Array, large: Array) -> list[_Growth]:
    return [_Growth(axis == 0, *sizes) for axis, sizes in enumerate(zip(small.shape, large.shape, strict=True))]


def _growths(small: Arrays, large: Arrays) -> set[_Growth] | None:
    """Return the ways in which the arrays' axes have grown, or None if some array does not fit in its partner."""
    if {name: (x.dtype, x.ndim) for name, x in small.items()} != {name: (x.dtype, x.ndim) for name, x in large.items()}:
        return None
    growths = {each for name, x in small.items() for each in _axes(x, large[name]) if each.small != each.large}
    return growths if all(each.small < each.large for each in growths) else None


def _cut(small: Array, large: Array, starts: Mapping[_Growth, int]) -> Array:
    return np.asarray(large[tuple(slice(starts.get(x, 0), starts.get(x, 0) + x.small) for x in _axes(small, large))])


def _with_batch(
    starts: dict[_Growth, int], batches: set[_Growth], small: Arrays, large: Arrays
) -> Iterator[dict[_Growth, int]]:
    """Add each start along the batch at which every input's first row matches."""
    if not batches:
        yield starts
        return
    (batch,) = batches
    matches = np.ones(batch.large - batch.small + 1, bool)
    for name, x in small.items():
        if batch in _axes(x, large[name]):
            rows = _cut(np.broadcast_to(x[:1], (batch.large, *x.shape[1:])), large[name], starts)[: len(matches)]
            matches &= ~differing(rows, x[:1]).reshape(len(matches), -1).any(1)
    yield from (starts | {batch: start} for start in np.flatnonzero(matches)[:_MOST_ROWS_TRIED].tolist())
