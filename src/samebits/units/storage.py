"""Units as tables of plain values, and the TOML files that hold them."""

import dataclasses
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from samebits.atomic import replacing
from samebits.errors import BadFile, BadValue, SamebitsError, listed, suggestion
from samebits.formats.format import Format, as_format
from samebits.units.arithmetic import KINDS, Edges, check_choice
from samebits.units.unit import Unit

VERSION = 1
MAX_BYTES = 1 << 20
_MAX_DEPTH = 16


def as_table(record: Any) -> dict[str, Any]:
    """A Unit, or a part of one, as values that JSON and TOML both have. What is absent is left out."""
    table = {"kind": record.kind} if hasattr(record, "kind") else {}
    for name in (field.name for field in dataclasses.fields(record)):
        value = getattr(record, name)
        if isinstance(value, Format):
            table[name] = value.name
        elif dataclasses.is_dataclass(value):
            table[name] = as_table(value)
        elif value not in (None, (), ""):
            table[name] = list(value) if isinstance(value, tuple) else value
    return table


def from_table(table: object, record: Any = Unit, where: str = "a unit") -> Any:
    """The inverse of `as_table`. With no `record`, the table's `kind` chooses it."""
    if not isinstance(table, dict):
        raise BadValue(f"{where} must be a table, not {table!r:.40}")
    given = dict(table)
    if record is None:
        check_choice(f"the kind of {where}", kind := given.pop("kind", None), tuple(KINDS))
        record = KINDS[kind]
    fields = dataclasses.fields(record)
    check_keys(given, [field.name for field in fields], where)
    for field in fields:
        if field.name in given:
            given[field.name] = _value(field.name, given[field.name])
        elif field.default is field.default_factory is dataclasses.MISSING:
            raise BadValue(f"{where} lacks the key {field.name!r}")
    return record(**given)


def _value(name: str, value: Any) -> Any:
    if name in ("arithmetic", "sum", "edges"):
        return from_table(value, Edges if name == "edges" else None, name)
    if name in ("a", "b", "accumulator", "format"):
        try:
            return as_format(value)
        except SamebitsError as error:
            raise BadValue(f"{name}: {error}") from None
    return tuple(value) if isinstance(value, list) else value


def check_keys(table: dict[str, Any], known: list[str], where: str) -> None:
    for key in table:
        if key not in known:
            raise BadValue(f"{where} has no key {key[:40]!r}{suggestion(key, known)}; it has {listed(known, 'and')}")


def read_units(path: str | os.PathLike[str]) -> tuple[Unit, ...]:
    try:
        with Path(path).open("rb") as stream:
            document = _parse(stream.read(MAX_BYTES + 1))
        version = document.get("version")
        if type(version) is int and version > VERSION:
            raise BadValue(f"its version is {version}, and this samebits reads up to {VERSION}; upgrade samebits")
        check_keys(document, ["version", "units"], "a unit file")
        check_choice("version", version, (VERSION,))
        if not isinstance(tables := document.get("units"), list) or not tables:
            raise BadValue("it has no [[units]] table")
        return tuple(from_table(table, where=f"unit {i}") for i, table in enumerate(tables, 1))
    except OSError as error:
        raise BadFile(f"{path}: {error.strerror or error}") from None
    except ValueError as error:
        raise BadFile(f"{path}: {error}") from None


def _parse(data: bytes) -> dict[str, Any]:
    import tomllib

    if len(data) > MAX_BYTES:
        raise BadValue(f"a unit file is at most {MAX_BYTES >> 20} MiB")
    text = data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig", errors="replace")
    text = re.sub(r"\r\n?", "\n", text).rstrip("\x1a")
    try:
        # The parser's time is quadratic in the parts of a dotted key.
        if any(line.partition("=")[0].partition("#")[0].count(".") > _MAX_DEPTH for line in text.split("\n")):
            raise RecursionError
        return tomllib.loads(text)
    except RecursionError:
        raise BadValue("it is nested too deeply") from None
    except tomllib.TOMLDecodeError as error:
        raise BadValue(f"it is not valid TOML: {error}") from None


def check_destination(path: str | os.PathLike[str]) -> None:
    if Path(path).suffix.lower() != ".toml":
        raise BadFile(f"cannot write {path}: a unit file's name ends in .toml")
    if not os.path.isdir(folder := Path(path).parent):  # noqa: PTH112 (Path.is_dir raises for a name that is too long)
        raise BadFile(f"cannot write {path}: there is no folder {folder}")


def write_units(path: str | os.PathLike[str], units: Iterable[Unit]) -> None:
    check_destination(path)
    with replacing(Path(path)) as stream:
        stream.write(as_toml(units).encode())


def as_toml(units: Iterable[Unit]) -> str:
    lines = [f"version = {VERSION}", *(line for u in units for line in _toml("[[units]]", "units", as_table(u)))]
    return "".join(f"{line}\n" for line in lines)


def _toml(heading: str, name: str, table: dict[str, Any]) -> Iterator[str]:
    yield from ("", heading)
    for key, value in table.items():
        if not isinstance(value, dict):
            yield f"{key} = {hex(value) if key.endswith('nan') else json.dumps(value, ensure_ascii=False)}"
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _toml(f"[{name}.{key}]", f"{name}.{key}", value)
