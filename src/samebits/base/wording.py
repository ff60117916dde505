"""Helpers for writing messages and tables."""

from collections.abc import Iterable, Sequence


def listed(items: Iterable[object], last: str = "or") -> str:
    """Join items as `a, b or c`, without repeats."""
    words = list(dict.fromkeys(map(str, items)))
    return f"{', '.join(words[:-1])} {last} {words[-1]}" if len(words) > 1 else "".join(words)


def amount(count: int, noun: str) -> str:
    """Write a count with its noun, as in `1 call` or `2 launches`."""
    plural = noun + ("es" if noun.endswith("h") else "s")
    return f"{count:,} {noun if count == 1 else plural}"


def applicable(*phrases: tuple[str, object]) -> list[str]:
    """Given pairs of a phrase and a condition, return the phrases whose conditions hold."""
    return [phrase for phrase, condition in phrases if condition]


def printable(text: str) -> str:
    """Escape the characters that a terminal would not print."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return ` (did you mean x?)`, or an empty string if no known word is close."""
    import difflib

    near = difflib.get_close_matches(word[:100], list(known), n=3, cutoff=0.6)
    return f" (did you mean {listed(near)}?)" if near else ""


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Lay out rows as the lines of a table, with two spaces between columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def first_few(names: Sequence[str], shown: int = 3) -> str:
    """Write `a, b, c and 9 more`."""
    text = ", ".join(names[:shown])
    return f"{text} and {len(names) - shown:,} more" if len(names) > shown else text
