"""Telling whether a kernel was traced with these constants before."""

import types
from collections.abc import Hashable

import numpy as np

from samebits.errors import BadType

_PLAIN = (bool, int, float, str, type(None), np.generic)


def fingerprint(value: object, name: str, seen: tuple[object, ...] = ()) -> Hashable:
    """A function counts as its code with the numbers and functions that it can see, so a lambda that is made anew is
    not traced again, and one whose surroundings have changed is."""
    if isinstance(value, _PLAIN):
        return type(value).__name__, repr(value)
    if isinstance(value, tuple | list):
        return tuple(fingerprint(each, name, seen) for each in value)
    if isinstance(value, types.FunctionType):
        if value in seen or (str(value.__module__).startswith("samebits.") and not value.__closure__):
            return value.__code__
        seen = (*seen, value)
        own = [
            *(value.__defaults__ or ()),
            *(value.__kwdefaults__ or {}).values(),
            *map(_held, value.__closure__ or ()),
        ]
        named = (value.__globals__.get(each) for each in _names(value.__code__))
        return value.__code__, fingerprint([*own, *named], name, seen)
    if isinstance(value, Hashable):
        return value
    if not seen:
        raise BadType(f"{name} is neither an array nor a constant that can be hashed, but {type(value).__name__}")
    return (
        fingerprint(list(value.items()), name, (*seen, value))
        if isinstance(value, dict) and len(seen) < 4
        else id(value)
    )


def _held(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not yet assigned
        return None


def _names(code: types.CodeType) -> list[str]:
    return [*code.co_names, *(name for x in code.co_consts if isinstance(x, types.CodeType) for name in _names(x))]
