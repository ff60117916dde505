"""An open recording, whose entries are checked as they are read."""

import contextlib
import dataclasses
import itertools
import os
import sys
from collections.abc import Iterator, Mapping, Set
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from samebits.base.documents import parse
from samebits.base.errors import BadFile
from samebits.base.parallel import in_order
from samebits.base.paths import as_path, naming
from samebits.base.schema import from_data
from samebits.engines.choose import thread_count
from samebits.formats.arrays import Array
from samebits.formats.compare import sha256
from samebits.ops.base.pieces import Arrays, Piece
from samebits.recordings.format import version1
from samebits.recordings.format.checking import check_entry
from samebits.recordings.format.container import MAX_LINE_BYTES, Reader, Writer
from samebits.recordings.format.entries import Digest, Entry, Head, Setup, Stored


def store(writer: Writer, x: Array) -> Stored:
    stored, ordered = Stored.of(x)
    writer.put(ordered, stored.sha256)
    return stored


def store_all(writer: Writer, arrays: Arrays) -> dict[str, Stored]:
    return {name: store(writer, x) for name, x in arrays.items()}


class Recording(contextlib.AbstractContextManager["Recording"]):
    """A recording of any version, seen as one of the newest.

    Attributes:
        altered: The arrays, among those that have been read, that do not match their hashes.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = as_path(path, "a recording")
        self.altered: set[str] = set()
        self._intact: set[str] = set()
        self._groups: list[str] = []  # of each entry that has been read, so that later passes can skip it unparsed
        with contextlib.ExitStack() as opened:
            self.file = opened.enter_context(Reader(self.path))
            first = next(self.file.lines(), b"")
            with self._line(0):
                data = parse(first, MAX_LINE_BYTES)
                head = from_data(Head, version1.upgraded_head(data) if self.file.version == 1 else data, "the head")
                self.head: Head = dataclasses.replace(head, setups=tuple(each.checked() for each in head.setups))
            opened.pop_all()

    def __exit__(self, *_: object) -> None:
        self.file.__exit__()

    def _line(self, number: int) -> contextlib.AbstractContextManager[None]:
        return naming(f"{self.path}: line {number + 1} of its index is wrong")

    def entries(self, group: str | None = None) -> Iterator[Entry]:
        """Yield all entries, or one group: `call` for those that have a setup, or else a kind such as `launch`."""
        for index, line in enumerate(itertools.islice(self.file.lines(), 1, None)):
            if group and index < len(self._groups) and self._groups[index] != group:
                continue
            with self._line(index + 1):
                data = version1.upgraded_entry(parse(line)) if self.file.version == 1 else parse(line)
                entry: Entry = from_data(Entry, data, "an entry")
                check_entry(entry, self.head, self.file)
            if index == len(self._groups):
                self._groups.append(sys.intern(entry.kind if entry.setup is None else "call"))
            if group in (None, self._groups[index]):
                yield entry

    def calls(self) -> Iterator[tuple[Entry, Setup]]:
        """Yield the calls that name their arrays and are not exact, each with its setup."""
        return ((x, setup) for x in self.entries("call") if (setup := self.setup(x)) and not setup.is_exact)

    def setup(self, entry: Entry) -> Setup | None:
        return None if entry.setup is None else self.head.setups[entry.setup]

    def piece(self, entry: Entry, held: Mapping[str, Array] | None = None, *, strict: bool = True) -> Piece:
        """Read a call's arrays, as `array` does. `held` has those that the file lacks, by their names."""

        def read(stored: Stored) -> Array:
            if held and stored.sha256 in held:
                return stored.read_from(held[stored.sha256])
            return self.array(stored, strict=strict)

        inputs, outputs = ({name: read(x) for name, x in each.items()} for each in (entry.inputs, entry.outputs))
        setup = self.setup(entry)
        grid = setup.operator.grid if setup and setup.operator else None
        return Piece(inputs, outputs, grid.places(entry.selection) if grid else None)

    def checksums(self, digest: Digest) -> Array | None:
        """Return the checksum of each row of a result, if they were kept."""
        if digest.rows:
            return self.array(digest.rows).ravel()
        return np.frombuffer(bytes.fromhex(digest.few_rows), "<u4") if digest.few_rows else None

    def array(self, stored: Stored, *, strict: bool = True) -> Array:
        """Read an array. One that fails its hash is an error if `strict`, and otherwise only joins `altered`."""
        name = stored.sha256
        data = self.file.read(name)
        if name not in self._intact:
            (self._intact if sha256(data) == name else self.altered).add(name)
        if strict and name in self.altered:
            raise self._refusal(name)
        return stored.read_from(data)

    def verify(self, *, everything: bool = True, excused: Set[str] = frozenset()) -> None:
        """Refuse the file if an array fails its hash. Without `everything`, only those already read are considered."""
        names = list(self.file.names() - self._intact - self.altered) if everything else []
        with ThreadPoolExecutor(thread_count(None)) as pool:
            for name, intact in zip(names, in_order(pool, self.file.is_intact, names), strict=True):
                (self._intact if intact else self.altered).add(name)
        if wrong := self.altered - excused:
            raise self._refusal(min(wrong))

    def _refusal(self, sha256: str) -> BadFile:
        uses = (
            f"{'the output' if name in entry.outputs else name} of {entry}"
            for entry in self.entries("call")
            for name, stored in (entry.inputs | entry.outputs).items()
            if stored.sha256 == sha256
        )
        what = next(uses, f"array {sha256[:16]}")
        return BadFile(f"{self.path}: it has been altered: {what} does not match its hash")
