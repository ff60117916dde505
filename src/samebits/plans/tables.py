"""Plans and calls as the plain values of JSON."""

import dataclasses
import json
from typing import Any, TypeVar

from samebits.errors import BadType, BadValue
from samebits.formats.format import Format
from samebits.units.arithmetic import check_choice
from samebits.units.storage import check_keys

VERSION = 1
MAX_BYTES = 1 << 26

T = TypeVar("T")


def as_table(record: Any) -> dict[str, Any]:
    """Fields that have their default are left out."""
    values = ((field, getattr(record, field.name)) for field in dataclasses.fields(record))
    return {field.name: _plain(value) for field, value in values if value != field.default}


def _plain(value: Any) -> Any:
    if isinstance(value, Format):
        return value.name
    if isinstance(value, tuple):
        return [_plain(each) for each in value]
    return as_table(value) if dataclasses.is_dataclass(value) else value


def from_table(record: type[T], table: object) -> T:
    where, fields = f"a {record.__name__.lower()}", dataclasses.fields(record)  # type: ignore[arg-type]
    if not isinstance(table, dict):
        raise BadValue(f"{where} must be an object, not {table!r:.40}")
    check_keys(table, [field.name for field in fields], where)
    for field in fields:
        if (
            field.default is dataclasses.MISSING
            and field.default_factory is dataclasses.MISSING
            and field.name not in table
        ):
            raise BadValue(f"{where} lacks the key {field.name!r}")
    return record(**table)


def parse(text: object, most: int = MAX_BYTES) -> Any:
    if not isinstance(text, str | bytes):
        raise BadType(f"JSON is text, not {type(text).__name__}")
    if len(text) > most:
        raise BadValue(f"it is longer than {most >> 20} MiB")
    try:
        if isinstance(text, bytes):
            text = text.decode(json.detect_encoding(text), errors="replace")
        return json.loads(text.removeprefix("\ufeff").rstrip("\x1a"))
    except RecursionError:
        raise BadValue("it is nested too deeply") from None
    except ValueError as error:
        raise BadValue(f"it is not valid JSON: {error}") from None


def check_version(document: object) -> dict[str, Any]:
    """The rest of a document whose version can be read."""
    if not isinstance(document, dict):
        raise BadValue(f"it must be a JSON object, not {document!r:.40}")
    version = document.get("version")
    if type(version) is int and version > VERSION:
        raise BadValue(f"its version is {version}, and this samebits reads up to {VERSION}; upgrade samebits")
    check_choice("version", version, (VERSION,))
    return {key: value for key, value in document.items() if key != "version"}
