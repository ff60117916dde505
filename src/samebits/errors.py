"""The errors that bad input raises. Each message is one line that names the cause."""

import importlib
from collections.abc import Iterable
from typing import Any


class SamebitsError(Exception):
    """Base of every error that samebits raises for bad input."""


class BadValue(SamebitsError, ValueError):
    """An argument of the right type whose value cannot be used."""


class BadType(SamebitsError, TypeError):
    """An argument, or an array's elements, of a type that cannot be used."""


class BadFile(BadValue):
    """A file that cannot be read or written."""


class Unavailable(BadValue):
    """Something that was asked for needs a package, a driver or a device that is not here."""


class Refused(SamebitsError, RuntimeError):
    """A compiler does not take some source for some target."""


def optional(module: str, extra: str) -> Any:
    """A module that only an extra installs."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise Unavailable(f'this needs {module}; install the {extra} extra, as in pip install ".[{extra}]"') from None


def listed(items: Iterable[object], last: str = "or") -> str:
    """`a, b or c`, without repeats."""
    words = list(dict.fromkeys(map(str, items)))
    return f"{', '.join(words[:-1])} {last} {words[-1]}" if len(words) > 1 else "".join(words)


def amount(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('h') else 's'}"


def printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def suggestion(word: str, known: Iterable[str]) -> str:
    """` (did you mean x?)`, or nothing when no known word is near."""
    import difflib

    near = difflib.get_close_matches(word[:100], list(known), n=3, cutoff=0.6)
    return f" (did you mean {listed(near)}?)" if near else ""
