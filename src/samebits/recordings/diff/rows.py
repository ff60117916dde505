"""Compare two tensors that are known only by their hashes and by the checksums of their rows."""

from typing import NamedTuple

import numpy as np

from samebits.recordings.format.entries import Digest
from samebits.recordings.format.recording import Recording


class Match(NamedTuple):
    """Whether two tensors agree. If they were compared row by row, `missing` of the `rows` had no equal."""

    same: bool
    rows: int = 0
    missing: int = 0


def matched(first: Recording, x: Digest, second: Recording, y: Digest, no_others: bool) -> Match | None:
    """Compare two tensors, or return None if their shapes do not allow it.

    Tensors of different shapes agree if the larger has every row of the smaller. With `no_others`, it must also have
    no rows but those.
    """
    if (x.sha256, x.dtype, x.shape) == (y.sha256, y.dtype, y.shape):
        return Match(True)
    if x.dtype != y.dtype:
        return Match(False)
    ours, theirs = first.checksums(x), second.checksums(y)
    if ours is None or theirs is None or x.shape[-1] != y.shape[-1]:
        return Match(False) if x.shape == y.shape else None
    few, many = sorted((ours, theirs), key=len)
    if x.shape == y.shape and len(few) == len(many):
        return Match(False, len(few), int(np.count_nonzero(few != many)))
    if no_others and (others := int(np.count_nonzero(~np.isin(many, few)))):
        return Match(False, len(many), others)
    missing = int(np.count_nonzero(~np.isin(few, many)))
    return Match(not missing, len(few), missing)
