"""Find the outputs that two products have in common, though their batches or their padding differ."""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from samebits.formats.arrays import Array, differing
from samebits.formats.compare import sha256
from samebits.ops.base.pieces import Grid, Piece, common_rows, one_copy_of_each

_ALL = slice(None)
_Terms: TypeAlias = tuple[slice, slice]


def shared_outputs(grid: Grid, ours: Piece, theirs: Piece) -> Iterator[tuple[Piece, Piece]]:
    """Yield the outputs that come from the same row of a, column of b, bias and scales, a matrix at a time."""
    if ours.outputs["d"].size < theirs.outputs["d"].size:
        yield from (pair[::-1] for pair in shared_outputs(grid, theirs, ours))
        return
    dtypes = [{name: x.dtype for name, x in (each.inputs | each.outputs).items()} for each in (ours, theirs)]
    if dtypes[0] != dtypes[1]:
        return
    terms = _terms_in_common(ours, theirs)
    for matrix, partner, (our_terms, their_terms) in _paired_matrices(ours, theirs, terms):
        one = grid.cut(ours, [slice(matrix, matrix + 1), _ALL, _ALL])
        two = grid.cut(theirs, [slice(partner, partner + 1), _ALL, _ALL])
        rows = _common_rows(one.inputs["a"][0], our_terms, two.inputs["a"][0], their_terms)
        columns = common_rows(one.inputs["b"][0, our_terms].T, two.inputs["b"][0, their_terms].T)
        if not (len(rows[0]) and len(columns[0])):
            continue
        one, two = grid.cut(one, [_ALL, rows[0], columns[0]]), grid.cut(two, [_ALL, rows[1], columns[1]])
        if any(differing(one.inputs[role], two.inputs[role]).any() for role in one.inputs.keys() - {"a", "b"}):
            continue
        wrong_outputs = differing(one.outputs["d"][0], two.outputs["d"][0]).sum(1)
        kept = one_copy_of_each(rows[1], wrong_outputs > 0)
        yield grid.cut(one, [_ALL, kept, _ALL]), grid.cut(two, [_ALL, kept, _ALL])


def _terms_in_common(ours: Piece, theirs: Piece) -> list[_Terms]:
    """Return the ways to line the two sums up. If one is longer, its first or its last terms may be padding."""
    lengths = ours.inputs["a"].shape[2], theirs.inputs["a"].shape[2]
    first, last = slice(min(lengths)), slice(-min(lengths), None)
    return [(_ALL, _ALL)] if lengths[0] == lengths[1] else [(last, last), (first, first)]


def _common_rows(x: Array, x_terms: slice, y: Array, y_terms: slice) -> tuple[Array, Array]:
    """As `common_rows` of some terms, for the rows whose other terms are all zero."""
    kept = []
    for each, terms in ((x, x_terms), (y, y_terms)):
        others = np.delete(each, terms, 1) if terms != _ALL else each[:, :0]
        kept.append(np.flatnonzero((others == 0).all(1)))
    in_x, in_y = common_rows(x[kept[0], x_terms], y[kept[1], y_terms])
    return kept[0][in_x], kept[1][in_y]


def _paired_matrices(larger: Piece, smaller: Piece, ways: Sequence[_Terms]) -> Iterator[tuple[int, int, _Terms]]:
    """Pair each matrix of the larger batch with one that has the same a and b, or else the same b, or the same a."""
    found: dict[int, tuple[int, _Terms]] = {}
    for terms in ways:
        known: dict[tuple[str, str], int] = {}
        for index, (a, b) in enumerate(_hashes(smaller, terms[1])):
            for key in ((a, b), ("", b), (a, "")):
                known.setdefault(key, index)
        for index, (a, b) in enumerate(_hashes(larger, terms[0])):
            for key in ((a, b), ("", b), (a, "")):
                if key in known:
                    found.setdefault(index, (known[key], terms))
    for index in range(len(larger.outputs["d"])):
        yield index, *found.get(index, (index % len(smaller.outputs["d"]), ways[0]))


def _hashes(piece: Piece, terms: slice) -> Iterator[tuple[str, str]]:
    """Yield the hashes of some terms of a and b, for each matrix of the batch."""
    a, b = [sha256(x[:, terms]) for x in piece.inputs["a"]], [sha256(x[terms]) for x in piece.inputs["b"]]
    return ((a[index % len(a)], b[index % len(b)]) for index in range(len(piece.outputs["d"])))
