"""Matrices as spreadsheets, MATLAB, Octave, NumPy, pandas and R write them in text."""

import codecs
import csv
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from samebits.errors import BadFile
from samebits.formats.arrays import Array

MAX_BYTES = 1 << 28

_MISSING = re.compile(r"#(N/A|DIV/0|VALUE|REF|NAME|NUM|NULL|###)|(n/?a|null|none|true|false|[-?])$", re.IGNORECASE)
_STARTS_AS_NUMBER = re.compile(r"[-+($\u20ac\u00a3']*[.,]?\d")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_LOOKALIKES = str.maketrans(
    {"\u2212": "-", "\u2013": "-", "\u00a0": " ", "\u202f": " ", "\u200b": "", "\ufeff": "", "\x1a": ""}
)


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_text(data: bytes, note: Callable[[str], None]) -> Array:
    """A float64 matrix. `note` is told of titles, headers and labels that were left out."""
    lines, delimiter = _content(_decode(data))
    rows = _without_margins([row for row in (_split(*line, delimiter) for line in lines) if any(row.cells)], note)
    width = len(rows[0].cells)
    for row in rows:
        if len(row.cells) != width:
            raise BadFile(f"line {row.line} has {len(row.cells)} values, but line {rows[0].line} has {width}")
    mark = _decimal_mark(rows, delimiter)
    matrix = np.empty((len(rows), width))
    for i, row in enumerate(rows):
        values = [_number(cell, mark) for cell in row.cells]
        if None in values:
            cell = row.cells[values.index(None)]
            found = f"{cell[:40]!r} is not a number" if cell else "the cell is empty"
            raise BadFile(f"line {row.line}, value {values.index(None) + 1}: {found}")
        matrix[i] = values
    return matrix


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif b"\0\0" in (data[0:4:2], data[1:4:2]):
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    else:
        encoding = "utf-8"
    text = data.decode(encoding, errors="replace")  # in another code page only the labels differ
    if "\0" in text:
        raise BadFile("it is not a .npy, .npz, .safetensors or text file")
    return text.translate(_LOOKALIKES)


def _content(text: str) -> tuple[list[tuple[int, str]], str]:
    """The numbered lines that are neither blank nor comments, and their delimiter ('' for spaces)."""
    lines = [
        (number, line)
        for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1)
        if (start := line.strip()) and (not start.startswith(("#", "%", "//")) or _MISSING.match(start))
    ]
    if lines and (declared := re.fullmatch(r'"?sep=(.)"?', lines[0][1].strip(" "))):
        return lines[1:], declared[1]
    if lines and re.match(r"\s*(\w+\s*=\s*)?\[", lines[0][1]) and lines[-1][1].rstrip("; \t").endswith("]"):
        lines[0] = (lines[0][0], lines[0][1].partition("[")[2])  # a MATLAB matrix, or a list of lists
        parts = ((number, part.replace("[", " ")) for number, line in lines for part in re.split(r"[;\]]", line))
        return [(number, part.replace(",", " ")) for number, part in parts], ""
    # The last line with several values decides: a title may hold any mark, and a file may be cut short.
    unquoted = (re.sub(r'"[^"]*"', "0", line.strip()) for _, line in reversed(lines))
    last = next((line for line in unquoted if re.search(r"\d[.]?\s*[;\t|, ]|[;\t|,]\s*[-+.\d]", line)), None)
    if last is None:
        last = lines[-1][1].strip() if lines else ""
    if re.search(r",\s*\t", last):
        return lines, ","
    delimiter = next((mark for mark in ";\t|," if mark in last), "")
    if delimiter == "\t" and re.search(r"\d +[-+.\d]", last):  # tabs and spaces both part the values
        delimiter = ""
    return lines, delimiter


def _split(number: int, line: str, delimiter: str) -> Row:
    if '"' not in line:
        cells = line.split(delimiter or None)
    else:
        try:
            cells = next(
                csv.reader([line if delimiter else line.strip()], delimiter=delimiter or " ", skipinitialspace=True)
            )
        except csv.Error as error:
            raise BadFile(f"line {number}: {error}") from None
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return Row(number, cells)


def _is_label(cell: str) -> bool:
    return not (_STARTS_AS_NUMBER.match(cell) or _MISSING.match(cell)) and _number(cell, ".") is None


def _counts(cells: list[str]) -> bool:
    return any(cells == [str(first + i) for i in range(len(cells))] for first in (0, 1))


def _without_margins(rows: list[Row], note: Callable[[str], None]) -> list[Row]:
    """Drops titles and a header above the numbers, and empty columns and labels to their left."""
    if not rows:
        raise BadFile("it holds no numbers")
    indent = min(next(i for i, cell in enumerate(row.cells) if cell) for row in rows)
    rows = [Row(row.line, row.cells[indent:]) for row in rows] if indent else rows
    first = next((i for i, row in enumerate(rows) if not all(map(_is_label, row.cells))), None)
    if first is None:
        raise BadFile(f"it holds no numbers: line {rows[0].line} starts with {rows[0].cells[0][:40]!r}")
    corner, *names = rows[first].cells
    if not corner and _counts(names) and first + 1 < len(rows) and all(row.cells[0] for row in rows[first + 1 :]):
        first += 1  # pandas numbers its columns
    header, rows = rows[first - 1].cells if first else [], rows[first:]
    if first:
        note(f"the numbers start on line {rows[0].line}; what stands above them is left out")

    indent = min(next(i for i, cell in enumerate(row.cells) if cell) for row in rows)
    column, width = [row.cells[indent] for row in rows], len(rows[0].cells)
    under_corner = len(header) == width and not header[indent]
    numbered = len(header) == width - 1 and len(rows) > 1 and _counts(column)  # R's write.table
    if width > indent + 1 and (under_corner or numbered or all(cell and _is_label(cell) for cell in column)):
        note("the first column holds row labels, and is left out")
        indent += 1
    return [Row(row.line, row.cells[indent:]) for row in rows] if indent else rows


def _decimal_mark(rows: list[Row], delimiter: str) -> str:
    commas, points = ([(row.line, cell) for row in rows for cell in row.cells if mark in cell] for mark in ",.")
    advice = "save the file with one decimal mark and no thousands separators"
    if commas and not delimiter:
        raise BadFile(f"line {commas[0][0]} has {commas[0][1][:40]!r}, but other lines part their values with spaces")
    if commas and points:
        raise BadFile(
            f"line {commas[0][0]} has {commas[0][1][:40]!r} and line {points[0][0]} has {points[0][1][:40]!r}; {advice}"
        )
    doubtful = commas or (points if delimiter == ";" else [])
    if doubtful and all(_GROUPED.fullmatch(cell) for _, cell in doubtful):
        line, cell = doubtful[0]
        raise BadFile(
            f"line {line}: {cell!r} could be a fraction or thousands; "
            "save the file with commas between values, a decimal point and no thousands separators"
        )
    return "," if commas else "."


def _number(cell: str, mark: str) -> float | None:
    if "_" in cell:  # Python's float would take it
        return None
    try:
        return float(cell if mark == "." else cell.replace(mark, "."))
    except ValueError:
        fortran = re.fullmatch(r"([-+]?\d+(?:\.\d*)?)[dD]([-+]?\d+)", cell, re.ASCII)
        return float(f"{fortran[1]}e{fortran[2]}") if fortran else None
