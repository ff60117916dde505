"""Read the PTX of one kernel into a list of instructions."""

import dataclasses
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from samebits.base.errors import NotReproduced

Name: TypeAlias = str
"""A register, a variable or a label. A predicate may start with `!`, and `_` discards a result."""


class Address(NamedTuple):
    """An operand in brackets. A tensor's has coordinates too."""

    base: Name | int
    offset: int = 0
    coordinates: tuple["Operand", ...] = ()


Operand: TypeAlias = Name | int | float | Address | list["Operand"]
"""A float in hexadecimal is the integer with its bits. A list is a vector in braces, or two results joined by `|`."""


@dataclass(frozen=True)
class Instruction:
    """`offset` is where it starts in the text, and `origin` is the file and line that it was compiled from."""

    opcode: str
    operands: tuple[Operand, ...]
    guard: Name = ""
    offset: int = 0
    origin: str = ""

    @property
    def results(self) -> list[Name]:
        """The registers that it writes."""
        if not self.operands or isinstance(self.operands[0], Address) or self.opcode.startswith(("bra", "bar")):
            return []
        return list(names_in(self.operands[0]))

    @property
    def inputs(self) -> list[Name]:
        return list(names_in(list(self.operands[bool(self.results) :])))


class Variable(NamedTuple):
    """A variable in `param`, `global`, `const`, `shared` or `local` memory. Dynamic shared memory has no size."""

    space: str
    size: int
    alignment: int
    contents: bytes


@dataclass
class Kernel:
    """`widths` has each register's bits, which are 1 for a predicate. `labels` has each label's instruction."""

    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[Name, int] = field(default_factory=dict)
    variables: dict[Name, Variable] = field(default_factory=dict)
    widths: dict[Name, int] = field(default_factory=dict)


_NAME = r"[\w$%.]+"
_UNREAD = re.compile(r"//[^\n]*|^\s*\.(?:version|target|address_size|file|pragma)\b[^\n]*|\.section.*", re.M | re.S)
_STATEMENT = re.compile(
    rf"\s*(?:(?P<brace>[{{}}])|(?P<label>{_NAME}):(?!:)|\.loc\s+(?P<file>\d+)\s+(?P<line>\d+)[^\n]*|(?P<text>[^;]*);)"
)
_VARIABLE = re.compile(
    rf"\.(param|global|const|shared|local)\s+(?:\.align\s+(\d+)\s+)?\.[a-z]+(\d+)\s+(?:\.ptr\s+(?:\.\w+\s+)*(?:\d+\s+)?)?"
    rf"({_NAME})(?:\[(\d*)\])?(?:\s*=\s*\{{?([^}};]*))?"
)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s][^,]*")


def names_in(operand: Operand) -> Iterator[Name]:
    if isinstance(operand, str):
        yield operand.lstrip("!")
    elif isinstance(operand, Address):
        yield from names_in([operand.base, *operand.coordinates])
    elif isinstance(operand, list):
        for each in operand:
            yield from names_in(each)


def width_of(type: str) -> int:
    """Return the bits of a type such as `s32`, `pred` or `bf16x2`."""
    found = re.fullmatch(r"(?:e\dm\d|[a-z]+(\d+))(x2)?", type)
    return int(found[1] or 8) * (2 if found[2] else 1) if found else 1


def parsed(ptx: str, name: str) -> Kernel:
    """Read the kernel of this name. What the instructions mean is not checked until they run."""
    files = dict(re.findall(r'\.file\s+(\d+)\s+"([^"]*)"', ptx))
    text = _UNREAD.sub(lambda found: " " * len(found[0]), ptx)
    entry = re.search(rf"\.entry\s+{re.escape(name)}\s*\([^{{]*", text)
    if not entry:
        raise NotReproduced(f"the PTX has no kernel named {name!r}")
    reader = _Reader(files)
    for outside in (*re.findall(r"^\.(?:extern|visible|global|const|shared)\b[^;(]*;", text, re.M), entry[0]):
        reader.declare(outside)
    reader.read_body(text, entry.end())
    return reader.kernel


class _Reader:
    """Braces open a scope, whose registers and labels get names of their own."""

    def __init__(self, files: dict[str, str]) -> None:
        self.kernel, self._files = Kernel(), files
        self._scopes: list[tuple[dict[Name, Name], int]] = []

    def declare(self, text: str) -> None:
        for space, alignment, bits, name, count, values in _VARIABLE.findall(text):
            each = int(bits) // 8
            numbers = [int(_number(value) or 0) % (1 << int(bits)) for value in values.split(",") if value]
            size = each * int(count or f"{name}[]" not in text)
            contents = b"".join(number.to_bytes(each, "little") for number in numbers).ljust(size, b"\0")
            self.kernel.variables[name] = Variable(space, size, int(alignment or each), contents)

    def read_body(self, text: str, start: int) -> None:
        origin = ""
        for found in _STATEMENT.finditer(text, start):
            if found["brace"] == "{":
                self._scopes.append(({}, len(self.kernel.instructions)))
            elif found["brace"]:
                self._close_scope()
                if not self._scopes:
                    return
            elif found["label"]:
                self.kernel.labels[self._own(found["label"], found.start())] = len(self.kernel.instructions)
            elif found["file"]:
                origin = f"{self._files.get(found['file'])}:{found['line']}" if int(found["line"]) else origin
            elif found["text"].startswith(".reg"):
                self._declare_registers(found["text"], found.start())
            elif found["text"].startswith("."):
                self.declare(found["text"])
            elif found["text"]:
                self.kernel.instructions.append(_instruction(found["text"], found.start("text"), origin))

    def _own(self, name: Name, offset: int) -> Name:
        if len(self._scopes) == 1:
            return name
        return self._scopes[-1][0].setdefault(name, f"{name}@{offset}")

    def _declare_registers(self, text: str, offset: int) -> None:
        type, _, names = " ".join(text.removeprefix(".reg").split()).partition(" ")
        for name, count in re.findall(rf"({_NAME})(?:<(\d+)>)?", names):
            for each in [f"{name}{number}" for number in range(int(count))] if count else [name]:
                self.kernel.widths[self._own(each, offset)] = width_of(type[1:])

    def _close_scope(self) -> None:
        names, first = self._scopes.pop()
        for place, each in enumerate(self.kernel.instructions[first:] if names else (), first):
            operands = tuple(_renamed(operand, names) for operand in each.operands)
            self.kernel.instructions[place] = dataclasses.replace(
                each, operands=operands, guard=_name(each.guard, names)
            )


def _name(name: Name, names: dict[Name, Name]) -> Name:
    return f"!{_name(name[1:], names)}" if name.startswith("!") else names.get(name, name)


def _renamed(operand: Operand, names: dict[Name, Name]) -> Operand:
    if isinstance(operand, Address):
        base = _name(operand.base, names) if isinstance(operand.base, str) else operand.base
        return Address(base, operand.offset, tuple(_renamed(each, names) for each in operand.coordinates))
    if isinstance(operand, list):
        return [_renamed(each, names) for each in operand]
    return _name(operand, names) if isinstance(operand, str) else operand


def _instruction(text: str, offset: int, origin: str) -> Instruction:
    found = re.fullmatch(r"(?:@(\S+)\s+)?([\w.:]*)(.*)", text, re.S)
    assert found
    operands = tuple(map(_operand, _OPERAND.findall(found[3])))
    return Instruction(found[2], operands, found[1] or "", offset, origin)


def _operand(text: str) -> Operand:
    text = "".join(text.split())
    if text.startswith("["):
        place, _, coordinates = text[1:-1].partition(",")
        base, _, offset = place.partition("+")
        start = _number(base)
        indices = tuple(map(_operand, filter(None, coordinates.strip("{}").split(","))))
        return Address(base if start is None else int(start), int(offset or "0", 0), indices)
    if text.startswith("{") or "|" in text:
        return [_operand(each) for each in re.split("[,|]", text.strip("{}"))]
    number = _number(text)
    return text if number is None else number


def _number(text: str) -> int | float | None:
    text = text.strip()
    if re.fullmatch(r"0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}", text):
        return int(text[2:], 16)
    if re.fullmatch(r"-?(0[xX][0-9a-fA-F]+|0[bB][01]+|[1-9]\d*|0)U?", text):
        return int(text.removesuffix("U"), 0)
    return float(text) if re.fullmatch(r"-?\d+\.\d*(e[-+]?\d+)?", text) else None
