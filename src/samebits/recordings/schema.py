"""Records as the values of JSON, and back with every type checked against its annotation."""

import dataclasses
import functools
import types
import typing
from collections.abc import Callable
from typing import Any

from samebits.checks import check_choice, check_range
from samebits.errors import BadValue
from samebits.plans import tables
from samebits.plans.call import Call
from samebits.plans.plan import Plan, plan_from
from samebits.units import storage
from samebits.units.unit import Unit

_OWN_FORMS: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    Call: (tables.as_table, functools.partial(tables.from_table, Call)),
    Plan: (tables.as_table, plan_from),
    Unit: (storage.as_table, storage.from_table),
}
_LARGEST = 1 << 62
_hints = functools.cache(typing.get_type_hints)


def dumped(x: Any) -> Any:
    """Fields that have their default are left out."""
    if type(x) in _OWN_FORMS:
        return _OWN_FORMS[type(x)][0](x)
    if dataclasses.is_dataclass(x):
        values = ((field, getattr(x, field.name)) for field in dataclasses.fields(x))
        return {field.name: dumped(value) for field, value in values if value != field.default}
    if isinstance(x, dict):
        return {key: dumped(value) for key, value in x.items()}
    return [dumped(each) for each in x] if isinstance(x, tuple | list) else x


def loaded(kind: Any, x: Any, name: str, lenient: bool = False) -> Any:
    """Whole numbers are counts, from 0 to 2^62. If `lenient`, keys that a record lacks are passed over."""
    if type(x) is kind and (kind is not int or 0 <= x <= _LARGEST):
        return x
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if kind is int:
        check_range(name, x, 0, _LARGEST)
    elif kind is float and type(x) is int and abs(x) <= _LARGEST:
        return float(x)
    elif origin is typing.Literal:
        check_choice(name, x, parts)
    elif origin in (types.UnionType, typing.Union):
        return loaded(type(x) if type(x) in parts else parts[0], x, name, lenient)
    elif origin is tuple and isinstance(x, list):
        return tuple(loaded(parts[0], each, name, lenient) for each in x)
    elif origin is dict and isinstance(x, dict):
        return {loaded(parts[0], key, name): loaded(parts[1], value, f"{key:.40}", lenient) for key, value in x.items()}
    elif kind in _OWN_FORMS:
        return _OWN_FORMS[kind][1](x)
    elif dataclasses.is_dataclass(kind) and isinstance(kind, type) and isinstance(x, dict):
        hints = _hints(kind)
        known = {key: loaded(hints[key], value, key, lenient) for key, value in x.items() if key in hints}
        return tables.from_table(kind, known if lenient else x | known)
    else:
        raise BadValue(f"{name} cannot be {x!r:.40}")
    return x
