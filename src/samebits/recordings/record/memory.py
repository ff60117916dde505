"""Remember what was last written to each tensor's memory, so as to say which earlier array an operand is a view of."""

import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from samebits.formats.arrays import Array, differing, to_numpy
from samebits.formats.format import type_name
from samebits.recordings.flow.views import viewed
from samebits.recordings.format.entries import Entry, Placed, Stored, View, dtype_named
from samebits.recordings.record.session import Session

_LARGEST = 1 << 28  # a view of more bytes than this is not followed, and no more than this is kept for later views
_MOST_COPIES = 8
_MOST_WRITES = 1024  # to one storage, between two reads of it


@dataclass(eq=False)
class _Write:
    """An array in a storage.

    Attributes:
        data: A copy of it, which is made only once a view may need it.
        is_overwritten: Whether the storage no longer holds it whole, so that the copy must be kept.
        is_merged: Whether it stands for several writes, with zeros where nothing is known to have been written.
    """

    placed: Placed
    end: int
    data: Array | None = None
    is_overwritten: bool = False
    is_merged: bool = False

    def overlaps(self, other: "_Write") -> bool:
        return self.placed.start < other.end and other.placed.start < self.end

    def covers(self, other: "_Write") -> bool:
        is_around = self.placed.start <= other.placed.start and other.end <= self.end
        return is_around and (self.placed.layout.is_dense or self.placed.layout == other.placed.layout)


class Operand(NamedTuple):
    """A tensor that a call reads. It has `changed` if its memory does not hold what an operator last wrote there."""

    stored: Stored
    changed: bool


class Memory:
    """Follows the storages of one program. A view is claimed only after its bytes have been compared."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._writes = weakref.WeakKeyDictionary[Any, list[_Write]]()  # for each storage, the oldest first
        self._copied = deque[_Write]()

    def is_followed(self, x: Any) -> bool:
        return bool(self._writes.get(x.untyped_storage()))

    def is_obtainable(self, x: Any) -> bool:
        """Whether a replay will have all that was written to a tensor's storage, with nothing more stored."""
        ledger, writes = self._session.ledger, self._writes.get(x.untyped_storage())
        names = [each.placed.array.sha256 for each in writes or ()]
        return bool(names) and all(name in ledger.obtainable or name in ledger.parameters for name in names)

    def forget(self, x: Any) -> None:
        self._writes.pop(x.untyped_storage(), None)

    def will_write(self, x: Any) -> None:
        """Before an operator changes a part of an earlier array, copy that array."""
        coming = _write_of(x, Stored("", type_name(x.dtype), tuple(x.shape)))
        for each in self._writes.get(x.untyped_storage(), ()):
            if each.overlaps(coming) and not coming.covers(each):
                self._load(each, x)
                each.is_overwritten = True

    def wrote(self, x: Any, stored: Stored) -> None:
        """Note that a tensor now holds this array."""
        if not x.numel() or x.is_neg():
            return
        new, storage = _write_of(x, stored), x.untyped_storage()
        others = [each for each in self._writes.get(storage, ()) if not new.covers(each)]
        self._writes[storage] = [*others[-_MOST_WRITES:], new]

    def read(self, x: Any, module: str, keep: bool = False) -> Operand:
        """Name an operand. It is stored if nothing accounts for it, and with `keep` in any case."""
        operand, data = self._traced(x, module)
        if keep or operand.stored.sha256 not in self._session.ledger.obtainable:
            self._session.keep(operand.stored, data)
        return operand

    def copied(self, source: Any, target: Any, module: str) -> None:
        """Note a copy that changes no bit. It needs no entry, since the array keeps its name."""
        fills_storage = target.numel() * target.element_size() == target.untyped_storage().nbytes()
        if fills_storage and not self.is_followed(source):
            self.forget(target)
            return
        operand, data = self._traced(source.expand_as(target), module)
        ledger, name = self._session.ledger, operand.stored.sha256
        if source.is_cpu and not target.is_cpu and name in ledger.obtainable:
            self._session.keep(operand.stored, data)  # another host might not compute the same
            ledger.pinned.add(name)
        self.wrote(target, operand.stored)

    def _traced(self, x: Any, module: str) -> tuple[Operand, Array]:
        """Name a tensor, and add an entry if it is a view of earlier arrays. Also return its ordered elements."""
        values = to_numpy(x, "an operand")
        stored, data = Stored.of(values)
        writes = self._writes.get(x.untyped_storage())
        if not writes or stored.sha256 in self._session.ledger.obtainable or not x.numel() or x.is_neg():
            return Operand(stored, False), data
        wanted = _write_of(x, stored)
        under = [each for each in writes if each.overlaps(wanted)]
        if len(under) > 1 and not under[-1].covers(wanted):
            under = self._merged(writes, x, module)
        if not under or under[-1].placed.array.sha256 == stored.sha256 or under[-1].placed.array.nbytes > _LARGEST:
            return Operand(stored, False), data

        latest = under[-1]
        earlier = self._load(latest, x)
        if earlier is not None and not differing(viewed([latest.placed], [earlier], wanted.placed), values).any():
            self._add_view([latest], wanted.placed, module)
            self._limit_copies(latest)
            return Operand(stored, False), data
        changed = latest.covers(wanted) and not latest.is_merged
        if changed:
            writes.remove(latest)
        return Operand(stored, changed), data

    def _merged(self, writes: list[_Write], x: Any, module: str) -> list[_Write]:
        """Replace all the writes to a storage by one array of bytes, so that later views need not list them again."""
        first, end = min(each.placed.start for each in writes), max(each.end for each in writes)
        known = [each for each in writes if end - first <= _LARGEST and self._load(each, x) is not None]
        if not known:
            return []
        whole = Placed(Stored("", "uint8", (end - first,)), (1,), first)
        arrays = [each.data for each in known if each.data is not None]
        stored, data = Stored.of(viewed([each.placed for each in known], arrays, whole))
        writes[:] = [_Write(Placed(stored, (1,), first), end, data, is_overwritten=True, is_merged=True)]
        self._add_view(known, writes[0].placed, module)
        return writes

    def _add_view(self, writes: list[_Write], result: Placed, module: str) -> None:
        for each in writes:
            if (stored := each.placed.array).sha256 not in self._session.ledger.obtainable and each.data is not None:
                self._session.keep(*Stored.of(each.data, stored.transposed))
        self._session.add(Entry("view", "a view", (), module, view=View(tuple(x.placed for x in writes), result)))

    def _load(self, write: _Write, x: Any) -> Array | None:
        """Return an array that was written to x's storage, or None if it is no longer there."""
        placed, storage = write.placed, x.untyped_storage()
        if write.data is None and write.end <= storage.nbytes() and placed.array.nbytes <= _LARGEST:
            tensor = torch.empty(0, dtype=getattr(torch, placed.array.dtype), device=x.device)
            tensor.set_(storage, placed.start // tensor.element_size(), placed.array.shape, placed.strides)
            found, data = Stored.of(to_numpy(tensor, "an earlier result"), placed.array.transposed)
            if found == placed.array:
                write.data = found.read_from(np.array(data))
        return write.data

    def _limit_copies(self, latest: _Write) -> None:
        """Drop the oldest copies that can be made again from the storage, as those of weights can."""
        if latest not in self._copied:
            self._copied.append(latest)
        while len(self._copied) > _MOST_COPIES or sum(x.placed.array.nbytes for x in self._copied) > _LARGEST:
            oldest = self._copied.popleft()
            if not oldest.is_overwritten:
                oldest.data = None


def _write_of(x: Any, stored: Stored) -> _Write:
    placed = Placed(stored, x.stride(), x.storage_offset() * dtype_named(stored.dtype).itemsize)
    return _Write(placed, placed.end)
