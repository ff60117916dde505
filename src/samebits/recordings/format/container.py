"""A recording's file: safetensors, in which each array is named by the SHA-256 of its bytes.

One more array holds lines of JSON: `index`, or `index.xz` if they are compressed. The header's metadata gives the
version, and a hash of the index and of the header's own table, so every byte that means anything is under some hash.
"""

import contextlib
import hashlib
import io
import json
import lzma
import os
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from samebits.base.atomic import replacing
from samebits.base.checks import check_version
from samebits.base.errors import BadFile
from samebits.base.paths import check_output, naming
from samebits.files import binary
from samebits.files.matrices import refuse_other_kinds
from samebits.formats.arrays import Array
from samebits.formats.compare import sha256

VERSION, SUFFIX = 2, ".safetensors"
MAX_ARRAYS, MAX_INDEX_BYTES = 500_000, 1 << 30
MAX_LINE_BYTES = 1 << 28
_KIND = "samebits recording"
_PLAIN, _COMPRESSED = "index", "index.xz"
_CHUNK = 1 << 24
_WINDOW = 1 << 23  # of the compressor; a step of decoding repeats much of the one before


class Full(Exception):
    """The recording has reached a limit on its size."""


def is_recording(path: Path) -> bool:
    """Whether a file says that it is a recording. It may still be damaged."""
    with contextlib.suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as stream:
                return f'"{_KIND}"'.encode() in stream.read(1024)
    return False


def check_replaceable(path: Path) -> None:
    """Refuse to write a recording over other arrays, which may be the very weights that it was made from."""
    check_output(path, [SUFFIX])
    if path.exists() and not is_recording(path):
        with naming(f"cannot write {path}"), path.open("rb") as stream:
            if b"\0" in stream.read(1024):  # every file of arrays has one, and no placeholder does
                raise BadFile("it holds data and is not a recording, so it is kept; choose another name")


def _line(data: object) -> bytes:
    return json.dumps(data, separators=(",", ":")).encode() + b"\n"


def _seal(table: dict[str, Any]) -> Any:
    """Start the hash of the whole. The arrays' offsets are left out, so that another program may rewrite the file."""
    kinds = {name: (entry["dtype"], entry["shape"]) for name, entry in table.items()}
    return hashlib.sha256(json.dumps(kinds, sort_keys=True).encode())


class _Spool:
    """A file with no name, which the system removes however the process ends."""

    def __init__(self, folder: Path) -> None:
        self.file, self.size = tempfile.TemporaryFile(dir=folder, buffering=0), 0  # noqa: SIM115

    def add(self, data: Any) -> None:
        left = memoryview(data)
        while left:
            written = os.pwrite(self.file.fileno(), left, self.size)
            left, self.size = left[written:], self.size + written

    def read(self, first: int, end: int) -> bytes:
        """Return one chunk at most."""
        return os.pread(self.file.fileno(), min(end - first, _CHUNK), first)


class Writer(contextlib.AbstractContextManager["Writer"]):
    """Writes a recording. Nothing is at the path until `finish`. `put` and `add` may raise OSError or Full."""

    def __init__(self, path: Path, version: int = VERSION) -> None:
        self.path, self._version = path.resolve(), version
        self._table: dict[str, Any] = {}
        with naming(f"cannot write {path}"):
            self._data, self._lines = _Spool(self.path.parent), _Spool(self.path.parent)

    def __exit__(self, *_: object) -> None:
        self._data.file.close()
        self._lines.file.close()

    def size(self, name: str) -> int | None:
        """Return the bytes in an array, or None if it has not been put."""
        if name not in self._table:
            return None
        first, last = self._table[name]["data_offsets"]
        return int(last - first)

    def names(self) -> set[str]:
        return set(self._table)

    def put(self, x: Array, name: str = "") -> str:
        """Store an array unless its bytes are there already, and return its name, which the caller may know."""
        x = np.asarray(x, order="C")
        if (name := name or sha256(x)) not in self._table:
            if len(self._table) >= MAX_ARRAYS:
                raise Full(f"it reached {MAX_ARRAYS:,} arrays")
            span = [self._data.size, self._data.size + x.nbytes]
            self._data.add(x.reshape(-1).view(np.uint8).data)
            self._table[name] = {"dtype": binary.safetensors_name(x.dtype), "shape": x.shape, "data_offsets": span}
        return name

    def add(self, entry: object) -> None:
        if self._lines.size + len(line := _line(entry)) > MAX_INDEX_BYTES // 2:
            raise Full(f"its entries reached {MAX_INDEX_BYTES >> 21} MiB")
        self._lines.add(line)

    def finish(self, head: object, path: Path | None = None, left_out: Collection[str] = ()) -> None:
        """Write the file, at the writer's own path unless another is given, and without the arrays `left_out`.

        The arrays move from their spool last piece first, so the disk never holds them twice.
        """
        with naming(f"cannot write {self.path}"):
            index = self._index(_line(head))
        table, size = {}, 0
        for name, entry in self._table.items():
            if name not in left_out:
                first, last = entry["data_offsets"]
                table[name] = entry | {"data_offsets": [size, size := size + last - first]}
        of_index = {"dtype": "U8", "shape": [len(index)], "data_offsets": [size, size + len(index)]}
        whole = table | {_COMPRESSED if self._version > 1 else _PLAIN: of_index}
        (seal := _seal(whole)).update(index)
        metadata = {"format": _KIND, "version": str(self._version), "sha256": seal.hexdigest()}
        header = _line({"__metadata__": metadata} | whole).strip()
        header += b" " * (-len(header) % 8)  # safetensors aligns the arrays to 8 bytes
        with replacing(path or self.path) as stream:
            stream.write(len(header).to_bytes(8, "little") + header)
            for name in reversed(table):
                first, last = self._table[name]["data_offsets"]
                for at in reversed(range(first, last, _CHUNK)):
                    piece = self._data.read(at, last)
                    self._data.file.truncate(at)
                    stream.seek(8 + len(header) + table[name]["data_offsets"][0] + at - first)
                    stream.write(piece)
            stream.seek(8 + len(header) + size)
            stream.write(index)

    def _index(self, head: bytes) -> bytes:
        if len(head) > MAX_LINE_BYTES:
            raise BadFile(f"the head of its index would pass {MAX_LINE_BYTES >> 20} MiB")
        index, size = io.BytesIO(), self._lines.size
        filters = [{"id": lzma.FILTER_LZMA2, "preset": 1, "dict_size": min(max(size, 4096), _WINDOW)}]
        with lzma.open(index, "wb", filters=filters) if self._version > 1 else contextlib.nullcontext(index) as stream:
            stream.write(head)
            for at in range(0, size, _CHUNK):
                stream.write(self._lines.read(at, size))
        return index.getvalue()


class Reader(contextlib.AbstractContextManager["Reader"]):
    """Reads a recording's container. Arrays are read when they are asked for, from any thread.

    Attributes:
        version: The version of the format of its index.
        sha256: The hash of the table and the index, and so of the whole recording.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with contextlib.ExitStack() as opened, naming(self.path):
            if path.exists() and not path.is_file():
                raise BadFile("it is not an ordinary file")
            self._file = opened.enter_context(path.open("rb"))
            if (start := self._file.read(32))[8:9] != b"{":
                refuse_other_kinds(start)
                raise BadFile("it is not a recording, which is a .safetensors file" if start else "the file is empty")
            self._table, self._start = binary.safetensors_header(path, self._file)
            about = self._table.pop("__metadata__", None) or {}
            self._index_name = _COMPRESSED if _COMPRESSED in self._table else _PLAIN
            if about.get("format") != _KIND or self._index_name not in self._table:
                raise BadFile("it holds arrays, but is not a recording; `samebits record` makes one")
            version = about.get("version", "")
            check_version(int(version) if version.isdecimal() and len(version) < 20 else version, VERSION)
            self.version = int(version)
            if self.size(self._index_name) > MAX_INDEX_BYTES:
                raise BadFile(f"its index is longer than {MAX_INDEX_BYTES >> 20} MiB")
            self._index = self._read(self._index_name, 0, self.size(self._index_name)).tobytes()
            (seal := _seal(self._table)).update(self._index)
            if (found := seal.hexdigest()) != about.get("sha256"):
                raise BadFile("it has been altered: its header and index do not match their hash")
            self.sha256: str = found
            opened.pop_all()

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def lines(self) -> Iterator[bytes]:
        stream, left = io.BytesIO(self._index), MAX_INDEX_BYTES
        with naming(f"{self.path}: its index is damaged", lzma.LZMAError), naming(self.path, EOFError):
            text = lzma.open(stream, format=lzma.FORMAT_XZ) if self._index_name == _COMPRESSED else stream  # noqa: SIM115
            while line := text.readline(MAX_LINE_BYTES + 1):
                if (left := left - len(line)) < 0:
                    raise BadFile(f"{self.path}: its index is longer than {MAX_INDEX_BYTES >> 20} MiB")
                yield line

    def has(self, name: str) -> bool:
        return name in self._table and name != self._index_name

    def names(self) -> set[str]:
        return set(self._table) - {self._index_name}

    def size(self, name: str) -> int:
        """Return an array's size in bytes."""
        first, last = self._table[name]["data_offsets"]
        return int(last - first)

    def read(self, name: str) -> Array:
        """Return an array's bytes, whether or not they match its name."""
        with naming(self.path):
            binary.check_memory(self.size(name))
            return self._read(name, 0, self.size(name))

    def is_intact(self, name: str) -> bool:
        digest, size = hashlib.sha256(), self.size(name)
        with naming(self.path):
            for at in range(0, size, _CHUNK):
                digest.update(self._read(name, at, min(_CHUNK, size - at)).data)
        return digest.hexdigest() == name

    def _read(self, name: str, first: int, size: int) -> Array:
        data, done = np.empty(size, np.uint8), 0
        first += self._start + self._table[name]["data_offsets"][0]
        while done < size:
            if not (count := os.preadv(self._file.fileno(), [data[done : done + (1 << 30)].data], first + done)):
                raise BadFile("it was cut short while it was being read")
            done += count
        return data
