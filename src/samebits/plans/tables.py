"""Plans and calls as the plain values of JSON."""

import dataclasses
from typing import Any, TypeVar

from samebits.checks import check_fields
from samebits.errors import BadValue
from samebits.formats.format import Format

VERSION = 1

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
    where = f"a {record.__name__.lower()}"
    if not isinstance(table, dict):
        raise BadValue(f"{where} must be an object, not {table!r:.40}")
    check_fields(table, record, where)
    return record(**table)
