"""The errors that bad input raises. Each message is one line that names the cause."""

import importlib
from typing import Any


class SamebitsError(Exception):
    """The base class of every error that samebits raises for bad input.

    Each one is also a `ValueError`, a `TypeError` or a `RuntimeError`.

    Example:
        >>> try:
        ...     sb.unit("v100", "bf16")
        ... except sb.SamebitsError as error:
        ...     print(error)
        v100 has no unit for bf16; it has ...
    """


class BadValue(SamebitsError, ValueError):
    """An argument of the right type whose value cannot be used."""


class BadType(SamebitsError, TypeError):
    """An argument, or an array's elements, of a type that cannot be used."""


class BadFile(BadValue):
    """A file that cannot be read or written."""


class Unavailable(BadValue):
    """Something that was asked for needs a package, a driver or a device that is not here."""


class NotReproduced(BadValue):
    """A kernel does something whose bits on the GPU are not known, or do not repeat."""


class Refused(SamebitsError, RuntimeError):
    """A compiler rejected the source for a target."""


def optional(module: str, extra: str) -> Any:
    """Import an optional dependency, or raise an error that names the extra which installs it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise Unavailable(f'this needs {module}; install the {extra} extra, as in pip install ".[{extra}]"') from None
