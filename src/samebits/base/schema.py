"""Convert records to the plain values of JSON and TOML, and back with every type checked.

A record is a dataclass. One that needs a form of its own defines `_to_data(self)` or a static `_from_data(data)`.
"""

import dataclasses
import functools
import types
import typing
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from samebits.base.checks import check_choice, check_fields, check_range
from samebits.base.errors import BadValue

T = TypeVar("T")

Keep: TypeAlias = Callable[[dataclasses.Field[Any], Any], bool]
"""Given a field and its value, says whether to write it."""

_Reader: TypeAlias = Callable[[Any, str], Any]

_LARGEST = 1 << 62
_TYPE_WORDS = {str: "text", bool: "true or false", float: "a number", tuple: "a list", types.NoneType: "null"}
_PLAIN = frozenset({str, int, float, bool, types.NoneType})


def unless_default(field: dataclasses.Field[Any], value: Any) -> bool:
    default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    return bool(value != default)


def always(field: dataclasses.Field[Any], value: Any) -> bool:
    return True


def to_data(x: Any, keep: Keep = unless_default) -> Any:
    """Convert a record, or a container of records, to plain values."""
    if type(x) in _PLAIN:
        return x
    if hasattr(x, "_to_data"):
        return x._to_data()
    if dataclasses.is_dataclass(x):
        return fields_to_data(x, keep)
    if isinstance(x, dict):
        return {key: to_data(value, keep) for key, value in x.items()}
    if isinstance(x, tuple | list):
        return [to_data(each, keep) for each in x]
    return x


def fields_to_data(record: Any, keep: Keep) -> dict[str, Any]:
    """Convert a record field by field. If its class has a constant `kind`, that comes first."""
    fields = _fields(record.__class__)
    data = {"kind": record.kind} if hasattr(record, "kind") and "kind" not in fields else {}
    for field in fields.values():
        if keep(field, value := getattr(record, field.name)):
            data[field.name] = to_data(value, keep)
    return data


@functools.cache
def _fields(record: Any) -> dict[str, dataclasses.Field[Any]]:
    return {field.name: field for field in dataclasses.fields(record)}


def from_data(expected: Any, data: Any, name: str, lenient: bool = False) -> Any:
    """Convert plain values to the `expected` type, or raise an error that starts with `name`.

    An `int` must be a count, from 0 to 2^62. With `lenient`, keys that a record does not have are ignored.
    """
    return _reader(expected, lenient)(data, name)


@functools.cache
def _reader(expected: Any, lenient: bool) -> _Reader:
    """Return the function that reads one type. It is made once, since a recording has many thousands of records."""
    origin, parts = typing.get_origin(expected), typing.get_args(expected)

    def read_plain(data: Any, name: str) -> Any:
        if expected is Any or type(data) is expected:
            return data
        if expected is float and type(data) is int and abs(data) <= _LARGEST:
            return float(data)
        if hasattr(expected, "_from_data"):
            return expected._from_data(data)
        raise BadValue(f"{name} must be {_TYPE_WORDS.get(origin or expected, 'an object')}, not {data!r:.40}")

    def read_count(data: Any, name: str) -> Any:
        check_range(name, data, 0, _LARGEST)
        return data

    def read_choice(data: Any, name: str) -> Any:
        check_choice(name, data, parts)
        return data

    def read_union(data: Any, name: str) -> Any:
        part: Any = type(data) if type(data) in parts else parts[0]
        return _reader(part, lenient)(data, name)

    def read_tuple(data: Any, name: str) -> Any:
        if not isinstance(data, list):
            return read_plain(data, name)
        read = _reader(parts[0], lenient)
        return tuple([read(each, name) for each in data])

    def read_dict(data: Any, name: str) -> Any:
        if not isinstance(data, dict):
            return read_plain(data, name)
        read_key, read = _reader(parts[0], False), _reader(parts[1], lenient)
        return {read_key(key, name): read(value, f"{key:.40}") for key, value in data.items()}

    def read_record(data: Any, name: str) -> Any:
        if not isinstance(data, dict):
            return read_plain(data, name)
        readers, required = _field_readers(expected, lenient)
        known = {key: readers[key](value, key) for key, value in data.items() if key in readers}
        if len(known) == len(data) and required <= known.keys():
            return expected(**known)
        return build(expected, known if lenient else data | known)

    if expected is int:
        return read_count
    if dataclasses.is_dataclass(expected) and not hasattr(expected, "_from_data"):
        return read_record
    by_origin: dict[Any, _Reader] = {typing.Literal: read_choice, tuple: read_tuple, dict: read_dict}
    return read_union if origin in (types.UnionType, typing.Union) else by_origin.get(origin, read_plain)


@functools.cache
def _field_readers(record: Any, lenient: bool) -> tuple[dict[str, _Reader], set[str]]:
    """Return the reader of each of a record's fields, and the names of those that have no default."""
    hints, fields = typing.get_type_hints(record), dataclasses.fields(record)
    required = {each.name for each in fields if each.default is each.default_factory is dataclasses.MISSING}
    return {each.name: _reader(hints[each.name], lenient) for each in fields}, required


def build(record: type[T], data: object) -> T:
    """Make a record that checks its own values from a dictionary of its fields."""
    name = f"a {record.__name__.lower()}"
    if not isinstance(data, dict):
        raise BadValue(f"{name} must be an object, not {data!r:.40}")
    check_fields(data, record, name)
    return record(**data)
