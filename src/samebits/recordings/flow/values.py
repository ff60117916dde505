"""The arrays of a recording: those in the file, the weights that it names, and those that must be computed again."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from samebits.base.errors import BadValue
from samebits.files.binary import check_memory
from samebits.formats.arrays import Array
from samebits.ops.base.live import LiveCall
from samebits.ops.base.pieces import Arrays, Piece, Selection
from samebits.recordings.flow.exact import ExactCall
from samebits.recordings.flow.views import viewed
from samebits.recordings.flow.weights import HOW_TO_GIVE, Weights
from samebits.recordings.format.entries import Entry, Setup, Stored
from samebits.recordings.format.recording import Recording
from samebits.recordings.models import Emulator, emulator_for, operator_of

BackEnd: TypeAlias = Emulator | LiveCall

ALTERED = "an operand has been altered"
_LOST = "an operand is not stored, and could not be computed again"


class Missing(Exception):
    """An entry cannot be computed again. The message says why."""


class _OnThisCpu(LiveCall):
    """A call that this CPU computes even inside `emulate` or `reproduce`."""

    def compute(self, inputs: Arrays, selection: Selection = ()) -> Arrays:
        with self.torch._C._DisableTorchDispatch():
            return super().compute(inputs, selection)


def own_back_end(setup: Setup) -> BackEnd:
    """Return what should give the very bits that a call was recorded with, or raise `BadValue`."""
    return _OnThisCpu(operator_of(setup), "cpu") if setup.device == "cpu" else emulator_for(setup)


class Values:
    """Holds each computed array from the entry that makes it until the last that reads it.

    First `survey` every entry in order. Then go through them again with `sweep`, and `recompute` what the file lacks.
    """

    def __init__(self, recording: Recording, weights: Weights | None) -> None:
        self.recording, self._given = recording, weights
        self._weights: dict[str, Entry] = {}
        self._held: dict[str, Array] = {}
        self._last_use: dict[str, int] = {}
        self._replaced_after = defaultdict[int, list[str]](list)
        self._surveyed = 0
        self._own: dict[int, BackEnd | ExactCall | str] = {}

    def survey(self, entry: Entry) -> None:
        if entry.kind == "weight" and entry.digests and self.recording.head.names_weights:
            self._weights.setdefault(entry.digests[0].sha256, entry)
        for name in self._absent(entry.reads):
            self._last_use[name] = self._surveyed
        for name in self._absent(entry.makes):
            if self._last_use.get(name, self._surveyed) < self._surveyed:  # as when one input is run twice
                self._replaced_after[self._last_use[name]].append(name)
            self._last_use[name] = self._surveyed
        self._surveyed += 1

    @property
    def lacks_weights(self) -> bool:
        return not self._given and any(name in self._last_use for name in self._weights)

    def sweep(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        """Yield the entries, and after each let go of the arrays that are no longer needed."""
        self._held.clear()
        for position, entry in enumerate(entries):
            yield entry
            for name in self._replaced_after.get(position, ()):
                self._held.pop(name, None)
            for each in (*entry.reads, *entry.makes):
                if self._last_use.get(each.sha256) == position:
                    self._held.pop(each.sha256, None)

    def _absent(self, arrays: Iterable[Stored]) -> list[str]:
        return [x.sha256 for x in arrays if not self.recording.file.has(x.sha256)]

    def are_stored(self, arrays: Iterable[Stored]) -> bool:
        return not self._absent(arrays)

    def held(self, arrays: Iterable[Stored]) -> dict[str, Array]:
        """Return those of the arrays that the file lacks, by their names, or raise `Missing`."""
        found = {}
        for name in self._absent(arrays):
            if name in self._held:
                found[name] = self._held[name]
            elif name in self._weights and self._given:
                found[name] = self._given.array(self._weights[name])
            else:
                raise Missing(HOW_TO_GIVE if self.lacks_weights else _LOST)
        return found

    def _read(self, arrays: Sequence[Stored]) -> list[Array]:
        held, recording = self.held(arrays), self.recording
        found = [x.read_from(held[x.sha256]) if x.sha256 in held else recording.array(x, strict=False) for x in arrays]
        if any(x.sha256 in recording.altered for x in arrays):
            raise Missing(ALTERED)
        return found

    def own(self, entry: Entry) -> BackEnd | ExactCall:
        """Return what computes a call as it was recorded, or raise `Missing`."""
        assert entry.setup is not None
        if entry.setup not in self._own:
            setup = self.recording.head.setups[entry.setup]
            try:
                self._own[entry.setup] = ExactCall(setup.call) if setup.is_exact else own_back_end(setup)
            except BadValue as error:
                self._own[entry.setup] = str(error)
        if isinstance(found := self._own[entry.setup], str):
            raise Missing(found)
        return found

    def recompute(self, entry: Entry, by: BackEnd | None = None) -> bool:
        """Compute a view or a call, by default as it was recorded, or raise `Missing`.

        Return whether the results have their recorded hashes. If they do, they are held for later entries.
        """
        inputs = self._read(entry.reads)
        try:
            results = self._computed(entry, inputs, by)
        except BadValue as error:
            raise Missing(str(error)) from None
        made = {}
        for expected, x in zip(entry.makes, results, strict=True):
            if x.shape != expected.shape:
                return False
            found, made[expected.sha256] = Stored.of(x, expected.transposed)
            if found != expected:
                return False
        self._held |= {name: made[name] for name in self._absent(entry.makes)}
        return True

    def _computed(self, entry: Entry, inputs: Sequence[Array], by: BackEnd | None) -> list[Array]:
        if entry.view:
            return [viewed(entry.view.written, inputs, entry.view.result)]
        check_memory(sum(x.nbytes for x in entry.makes))
        back_end, named = by or self.own(entry), dict(zip(entry.inputs, inputs, strict=True))
        if isinstance(back_end, ExactCall):
            return list(back_end.compute(named, entry.outputs).values())
        outputs: Arrays = back_end.compute(named)
        if back_end.operator.grid:  # along an axis that every input repeats, one computed result stands for all
            return [np.broadcast_to(outputs[name], x.shape) for name, x in entry.outputs.items()]
        return [np.asarray(outputs[name]) for name in entry.outputs]


class Pieces:
    """Gives the arrays of any call of a recording. It is quickest if they are asked for in the order that they ran."""

    def __init__(self, recording: Recording, weights: Weights | None) -> None:
        self.recording, self.entries = recording, list(recording.entries())
        self._values = Values(recording, weights)
        for entry in self.entries:
            self._values.survey(entry)
        self._positions = {id(entry): position for position, entry in enumerate(self.entries)}
        self._sweep, self._done = self._values.sweep(self.entries), 0

    def piece(self, entry: Entry) -> Piece:
        """Return the arrays of one of `entries`, or raise `Missing`."""
        arrays, position = [*entry.reads, *entry.makes], self._positions[id(entry)]
        if self._values.are_stored(arrays):
            return self.recording.piece(entry)
        if position < self._done - 1:
            self._sweep, self._done = self._values.sweep(self.entries), 0
        while self._done <= position:
            self._done += 1
            if not self._values.are_stored((step := next(self._sweep)).makes):
                try:
                    self._values.recompute(step)
                except Missing:
                    continue
        return self.recording.piece(entry, self._values.held(arrays))
