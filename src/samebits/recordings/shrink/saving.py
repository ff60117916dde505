"""Write a shrunk case to a file: as a script, or as a recording with a call for each side."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from samebits.base.atomic import replacing
from samebits.base.paths import as_path, check_output, naming
from samebits.base.schema import to_data
from samebits.formats.compare import sha256
from samebits.ops.base.pieces import Piece, Selection
from samebits.recordings.format.container import SUFFIX, Writer, check_replaceable
from samebits.recordings.format.entries import Digest, Entry, Head, Setup
from samebits.recordings.format.recording import store_all
from samebits.recordings.models import operator_of
from samebits.recordings.record.session import provenance_of


class SavedCall(NamedTuple):
    setup: Setup
    piece: Piece
    selection: Selection = ()


def check_saving(path: Path, inputs: Iterable[str | Path]) -> None:
    check_output(path, (".py", SUFFIX), inputs)
    if path.suffix.lower() == SUFFIX:
        check_replaceable(path)


def save(
    path: str | os.PathLike[str], sources: Iterable[Path], script: Callable[[], str], calls: Iterable[SavedCall]
) -> None:
    check_saving(path := as_path(path, "the file"), sources)
    if path.suffix.lower() == ".py":
        text = script()
        with replacing(path) as stream:
            stream.write(text.encode())
        return
    setups = []
    with Writer(path) as writer:
        for number, call in enumerate(calls):
            setups.append(call.setup)
            with naming(f"cannot write {path}"):
                writer.add(to_data(_entry(writer, call, number)))
        writer.finish(to_data(Head(provenance_of(setups), tuple(setups), {})))


def _entry(writer: Writer, call: SavedCall, number: int) -> Entry:
    operator = operator_of(call.setup)
    return Entry(
        kind=operator.kind,
        name=operator.name,
        digests=tuple(Digest(sha256(x), x.dtype.name, x.shape) for x in call.piece.outputs.values()),
        turn=number,
        number=number if operator.kind == "product" else None,
        setup=number,
        inputs=store_all(writer, call.piece.inputs),
        outputs=store_all(writer, call.piece.outputs),
        selection=call.selection,
    )
