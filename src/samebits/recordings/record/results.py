"""Pick out an operator's results, and describe them by their hashes."""

import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from samebits.formats.arrays import MAX_DIMENSIONS
from samebits.formats.compare import sha256
from samebits.formats.format import type_name
from samebits.ops.base.pieces import Arrays, ArrayType
from samebits.recordings.format.container import Writer
from samebits.recordings.format.entries import Digest, Stored, can_hold
from samebits.recordings.format.recording import store
from samebits.recordings.record.binding import Bound
from samebits.recordings.record.watching import Watched, is_plain
from samebits.torch import races
from samebits.torch.calls import Arguments

# A result gets a checksum for each row if it has few rows, or if its rows are long enough to be worth it.
_FEW_ROWS, _MOST_ROWS, _SHORTEST_ROW_BYTES = 256, 1 << 20, 32
_ROWS_IN_THE_INDEX = 4096


def results_of(watched: Watched, result: Any) -> Iterator[Any]:
    """Yield the tensors that an operator returned or changed.

    Attention and cuDNN also return seeds and scratch memory. Those need not be the same twice, so they are left out.
    """
    leaves, name = tree_leaves(result), watched.name
    if "backward" not in name and any(word in name for word in ("attention", "cudnn", "miopen", "rnn")):
        leaves = leaves[:1]
    return filter(is_plain, {id(x): x for x in (*leaves, *tree_leaves(watched.changed))}.values())


def digest_of(x: Any, writer: Writer, named: Stored | None = None, by_row: bool = True) -> Digest:
    """Describe a tensor. If it has been `named`, it need not be hashed again."""
    flat = x.detach().resolve_conj().resolve_neg().contiguous().cpu().reshape(-1)
    data = np.from_dlpack(flat.as_strided(flat.shape, (1,)).view(torch.uint8))
    about = named.sha256 if named and not named.transposed else sha256(data), type_name(x.dtype), tuple(x.shape)
    rows = x.numel() // max(x.shape[-1], 1) if x.ndim else 0
    if not (by_row and 0 < rows <= _MOST_ROWS and (rows <= _FEW_ROWS or data.size >= rows * _SHORTEST_ROW_BYTES)):
        return Digest(*about)
    checksums = np.fromiter((zlib.crc32(row.data) for row in data.reshape(rows, -1)), "<u4", rows)
    if rows <= _ROWS_IN_THE_INDEX:
        return Digest(*about, few_rows=checksums.tobytes().hex())
    return Digest(*about, rows=store(writer, checksums))


def can_follow(x: Any) -> bool:
    """Whether x is a tensor that a recording can hold."""
    return is_plain(x) and can_hold(type_name(x.dtype)) and x.ndim <= MAX_DIMENSIONS


def outputs_of(watched: Watched, bound: Bound, result: Any) -> Arrays | None:
    """Return a call's results by their names, or None if it turns out that a replay could not give them."""
    results, operator = tree_leaves(result), bound.operator
    if not operator:
        call = watched.overload, watched.args, watched.kwargs
        if not all(map(can_follow, results)) or (races.only_writes(*call) and races.lost_writes(*call, result)):
            return None
        return {f"out{index or ''}": x for index, x in enumerate(results)}
    if operator.updates:
        tensors = Arguments.of(watched.overload, watched.args, watched.kwargs).tensors
        results = [tensors[name] for name in operator.updates.values()]
    try:
        outputs = operator.outputs_of(results)
    except (ValueError, RuntimeError):  # a CPU may return other statistics than CUDA does
        return None
    types = {name: ArrayType(type_name(x.dtype), tuple(x.shape)) for name, x in outputs.items() if can_follow(x)}
    return outputs if types == operator.output_types() else None
