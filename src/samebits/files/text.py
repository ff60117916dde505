"""Matrices as spreadsheets, MATLAB, Octave, NumPy, pandas and R write them in text."""

import codecs
import csv
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from samebits.errors import BadFile
from samebits.formats.arrays import Array
from samebits.wording import listed

MAX_BYTES = 1 << 28

Lines = list[tuple[int, str]]

_SPREADSHEET_ERROR = re.compile(r"#([A-Z][A-Z/0]*[!?]|N/?[AVD]\b|###)")
_MISSING = re.compile(r"(n/?a|null|none|true|false|[-?])$", re.IGNORECASE)
_STARTS_AS_NUMBER = re.compile(r"[-+($\u20ac\u00a3']*[.,]?\d")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_LOOKALIKES = str.maketrans(
    {"\u2212": "-", "\u2013": "-", "\u00a0": " ", "\u202f": " ", "\u200b": "", "\ufeff": "", "\x1a": ""}
)


class Row(NamedTuple):
    line: int
    cells: list[str]


class Table:
    """Lines that are split into cells only as they are visited, so that memory stays near the file's size."""

    def __init__(self, lines: Lines, delimiter: str, skipped_columns: int = 0) -> None:
        self.lines, self.delimiter, self.skipped_columns = lines, delimiter, skipped_columns

    def __iter__(self) -> Iterator[Row]:
        return (self.row(i) for i in range(len(self.lines)))

    def row(self, index: int) -> Row:
        number, line = self.lines[index]
        if '"' not in line:
            cells = line.split(self.delimiter or None)
        else:
            try:
                text = line if self.delimiter else line.strip()
                cells = next(csv.reader([text], delimiter=self.delimiter or " ", skipinitialspace=True))
            except (csv.Error, ValueError) as error:
                raise BadFile(f"line {number}: {error}") from None
        cells = [cell.strip() for cell in cells[self.skipped_columns :]]
        while cells and not cells[-1]:
            cells.pop()
        return Row(number, cells)

    def empty_columns(self) -> int:
        """How many columns on the left hold nothing."""
        least = MAX_BYTES
        for row in self:
            least = min(least, next((i for i, cell in enumerate(row.cells) if cell), least))
            if not least:
                break
        return least


def read_text(data: bytes, note: Callable[[str], None], name: str | None = None) -> Array:
    """A float64 matrix. `note` is told of titles, headers and labels that were left out. `name` picks a
    variable from a file that Octave saved."""
    lines, shape = _octave_variable(numbered_lines(data), name)
    table = _without_margins(_table([(n, text) for n, line in lines if (text := _uncommented(line)).strip()]), note)
    first, mark = table.row(0), _decimal_mark(table)
    if mark == ",":
        note("its commas are taken as decimal marks")
    if len(first.cells) == 1:  # a spreadsheet saves an empty cell of a single column as a blank line
        for number in (n for n, line in lines if first.line < n < table.lines[-1][0] and not line.strip()):
            raise BadFile(f"line {number}: the cell is empty")
    rows = []
    for row in table:
        if len(row.cells) != len(first.cells):
            raise BadFile(f"line {row.line} has {len(row.cells)} values, but line {first.line} has {len(first.cells)}")
        values = [_number(cell, mark) for cell in row.cells]
        if None in values:
            cell = row.cells[values.index(None)]
            found = f"{cell[:40]!r} is not a number" if cell else "the cell is empty"
            raise BadFile(f"line {row.line}, value {values.index(None) + 1}: {found}")
        rows.append(np.array(values).tobytes())
    matrix = np.frombuffer(bytearray().join(rows)).reshape(len(rows), -1)
    if shape and shape != tuple(map(str, matrix.shape)):
        raise BadFile(f"its header says {' x '.join(shape)}, but it holds {matrix.shape[0]} x {matrix.shape[1]}")
    return matrix


def numbered_lines(data: bytes) -> Lines:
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
        raise BadFile("it is not a .npy, .npz, .safetensors, .mat or text file")
    if not text.isascii() and (grouped := re.search(r"\d{1,3}[\u00a0\u202f]\d{3}(?!\d)", text)):
        raise BadFile(f"{grouped[0]!r} has a thousands separator; save the file without them")
    return list(enumerate(re.split(r"\r\n|\r|\n", text.translate(_LOOKALIKES)), 1))


def _octave_variable(lines: Lines, name: str | None) -> tuple[Lines, tuple[str, ...]]:
    """The lines of the chosen variable, and the shape that Octave's header gives it, if it has one."""
    starts = {line[8:].strip(): i for i, (_, line) in enumerate(lines) if line.startswith("# name: ")}
    if not starts or not any(line.startswith("# type: ") for _, line in lines):
        if name is not None:
            raise BadFile(f"it holds one array with no name, so leave out ':{name}'")
        return lines, ()
    if name not in starts and (name is not None or len(starts) > 1):
        raise BadFile(f"it holds {listed(list(starts)[:8], 'and')}; name one, as in FILE:{next(iter(starts))}")
    start = starts[name or next(iter(starts))]
    lines = lines[start : min((i for i in starts.values() if i > start), default=len(lines))]
    header = dict(line[2:].strip().split(": ", 1) for _, line in lines[:6] if re.match(r"# \w+: \S", line))
    if not re.fullmatch(r"(float |bool )?(matrix|scalar)|bool", header.get("type", "")) or "ndims" in header:
        raise BadFile(
            f"it holds Octave's {header.get('type', '')[:40]!r}; save a full 2-D matrix of doubles, or use -v7"
        )
    return lines, (header["rows"], header["columns"]) if "rows" in header and "columns" in header else ()


def _uncommented(line: str) -> str:
    start = line.lstrip()
    if start.startswith(("#", "%", "//")):
        return line if _SPREADSHEET_ERROR.match(start) else ""
    comment = re.search(r"[ \t](#|%) ", line) if "#" in line or "%" in line else None
    return line[: comment.start()] if comment and re.search(r"[A-Za-z]", line[comment.end() :]) else line


def _table(lines: Lines) -> Table:
    if lines and (declared := re.fullmatch(r'"?sep=(.)"?', lines[0][1].strip(" "))):
        return Table(lines[1:], declared[1])
    if lines and re.match(r"\s*(\w+\s*=\s*)?\[", lines[0][1]) and lines[-1][1].rstrip("; \t").endswith("]"):
        return Table(list(_bracketed([(lines[0][0], lines[0][1].partition("[")[2]), *lines[1:]])), "")
    # The last line with several values decides: a title may hold any mark, and a file may be cut short.
    unquoted = (re.sub(r'"[^"]*"', "0", line.strip()) for _, line in reversed(lines))
    last = next((line for line in unquoted if re.search(r"\d[.]?\s*[;\t|, ]|[;\t|,]\s*[-+.\d]", line)), None)
    if last is None:
        last = lines[-1][1].strip() if lines else ""
    if re.search(r",\s*\t", last):
        return Table(lines, ",")
    if "," in last and last.find(";") == len(last) - 1:
        raise BadFile(f"{last[:40]!r} could be a row or a number with a decimal comma; leave out the last semicolons")
    delimiter = next((mark for mark in ";\t|," if mark in last), "")
    mixed = delimiter == "\t" and re.search(r"\d +[-+.\d]", last)  # tabs and spaces both part the values
    if mixed and re.search(r"(^|\t)[-+]?\d{1,3} \d{3}\b", last):
        raise BadFile(
            "a space between digits could part values or thousands; use one delimiter and no thousands separators"
        )
    return Table(lines, "" if mixed else delimiter)


def _bracketed(lines: Lines) -> Iterator[tuple[int, str]]:
    """The rows inside the outer bracket: MATLAB's end at `;` or a line's end, and a list of lists' at `]`."""
    for number in (n for n, line in lines if re.search(r",\s*,", line)):
        raise BadFile(f"line {number}: a cell is empty")
    if not any("[" in line for _, line in lines):
        yield from (
            (n, part.replace(",", " ")) for n, line in lines for part in re.split(r"[;\]]", line) if part.strip()
        )
        return
    row: list[str] | None = None
    for number, line in lines:
        for piece in re.split(r"([\[\]])", line):
            if piece == "[" and row is None:
                row = []
            elif piece == "]" and row is not None:
                yield number, " ".join(row).replace(",", " ")
                row = None
            elif piece == "[" or (row is None and piece.strip(" \t,;]")):
                raise BadFile(f"line {number}: the brackets do not make one matrix")
            elif row is not None:
                row.append(piece)


def _is_label(cell: str) -> bool:
    is_value = _STARTS_AS_NUMBER.match(cell) or _MISSING.match(cell) or _SPREADSHEET_ERROR.match(cell)
    return not is_value and _number(cell, ".") is None


def _counts(cells: list[str]) -> bool:
    return any(all(cell == str(i) for i, cell in enumerate(cells, first)) for first in (0, 1))


def _without_margins(table: Table, note: Callable[[str], None]) -> Table:
    """Drops titles and a header above the numbers, empty rows below, and empty columns and labels to the left."""
    end = next((i + 1 for i in reversed(range(len(table.lines))) if table.row(i).cells), 0)
    if not end:
        raise BadFile("it holds no numbers")
    table = Table(table.lines[:end], table.delimiter, table.empty_columns())
    first = next((i for i, row in enumerate(table) if not all(map(_is_label, row.cells))), None)
    if first is None:
        raise BadFile(f"it holds no numbers: line {table.lines[-1][0]} has {table.lines[-1][1].strip()[:40]!r}")

    def body(start: int) -> Table:
        return Table(table.lines[start:], table.delimiter, table.skipped_columns)

    corner, *names = table.row(first).cells
    if (
        _is_label(corner)
        and _counts(names)
        and first + 1 < end
        and all(row.cells[:1] != [""] for row in body(first + 1))
    ):
        is_data = corner and first  # under a header, a label starts a row
        first += not is_data  # pandas numbers its columns
    above = next((i for i in reversed(range(first)) if table.row(i).cells), None)
    header = [] if above is None else table.row(above).cells
    if header:
        note(f"the numbers start on line {table.lines[first][0]}; what stands above them is left out")

    rows = body(first)
    indent, width = rows.empty_columns(), len(rows.row(0).cells)
    if width > indent + 1:
        labels = (row.cells[indent] if len(row.cells) > indent else "" for row in rows)
        under_corner = len(header) == width and not header[indent]
        numbered = len(header) == width - 1 and all(line.startswith('"') for _, line in rows.lines)  # R's write.table
        if under_corner or (_counts(list(labels)) if numbered else all(cell and _is_label(cell) for cell in labels)):
            note("the first column holds row labels, and is left out")
            indent += 1
    rows.skipped_columns += indent
    return rows


def _decimal_mark(table: Table) -> str:
    def holding(mark: str) -> Iterator[tuple[int, str]]:
        hidden = '"' if mark == table.delimiter else mark  # a delimiter is in a cell only between quotes
        rows = (table.row(i) for i, (_, line) in enumerate(table.lines) if hidden in line)
        return ((row.line, cell[:40]) for row in rows for cell in row.cells if mark in cell)

    comma, point = next(holding(","), None), next(holding("."), None)
    advice = "save the file with commas between values, one decimal mark and no thousands separators"
    if comma and not table.delimiter:
        raise BadFile(f"line {comma[0]} has {comma[1]!r}, but other lines part their values with spaces")
    if comma and point:
        raise BadFile(f"line {comma[0]} has {comma[1]!r} and line {point[0]} has {point[1]!r}; {advice}")
    mark, doubtful = (",", comma) if comma else (".", point if table.delimiter == ";" else None)
    if doubtful and all(_GROUPED.fullmatch(cell) for _, cell in holding(mark)):
        raise BadFile(f"line {doubtful[0]}: {doubtful[1]!r} could be a fraction or thousands; {advice}")
    return mark


def _number(cell: str, mark: str) -> float | None:
    if "_" in cell:  # Python's float would take it
        return None
    try:
        return float(cell if mark == "." else cell.replace(mark, "."))
    except ValueError:
        fortran = re.fullmatch(r"([-+]?\d+(?:\.\d*)?)[dD]([-+]?\d+)", cell, re.ASCII)
        return float(f"{fortran[1]}e{fortran[2]}") if fortran else None
