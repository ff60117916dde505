"""Writing C++ source for any target: indented lines, names, and the expressions for indices and elements."""

import contextlib
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from samebits.formats.format import FP32
from samebits.tile.compiler import placement
from samebits.tile.language import ir
from samebits.tile.language.elementwise import FUNCTIONS
from samebits.tile.language.expressions import INDEX_OPERATORS, Expression, variables
from samebits.tile.language.ir import Line, Range, TileOp, Window
from samebits.tile.language.program import Program


def identifier(name: str) -> str:
    """Return the ASCII words of a Python name, joined by underscores."""
    return "_".join(re.findall("[a-z][a-z0-9]*", name.lower()))[:40] or "t"


def comment(text: str) -> str:
    """Return a C++ comment, without any character that could end it early or continue it on the next line."""
    return "// " + re.sub(r"[^ -~]|\\|\?", " ", text)[:116].rstrip()


def boolean(value: object) -> str:
    return "true" if value else "false"


def _slow_parts(x: object) -> Iterator[Expression]:
    """Yield the divisions, minima and maxima in x that no loop counter affects, innermost first."""
    if isinstance(x, tuple):
        for each in x:
            yield from _slow_parts(each)
        if x and x[0] in ("//", "minimum", "maximum") and all(each[0] != "step" for each in variables(x)):
            yield x


def _literal(bits: int) -> str:
    value = float(np.uint32(bits).view(np.float32))
    nine_digits = float(f"{value:.9g}")  # enough to identify any float32
    return f"{nine_digits}f" if math.isfinite(value) else f"from_bits({bits:#x})"


class SourceWriter:
    """Collects lines of source, and translates a program's integers and pointwise operations into C++ expressions.

    Elements are written in terms of `r` and `c`, which count the rows and columns of a tile that one thread holds.
    """

    def __init__(self, program: Program) -> None:
        self.program, self.held = program, placement.held(program)
        self.lines: list[str] = []
        self.aliases: dict[TileOp, str] = {}  # tiles that live in another tile's variable
        self._integers: dict[Expression, str] = {}
        self._depth, self._noted = 1, Line()

    # Lines of text

    def write(self, *lines: str) -> None:
        self.lines += ["  " * self._depth + line for line in lines]

    @contextlib.contextmanager
    def block(self, opening: str, closing: str = "}") -> Iterator[None]:
        self.write(f"{opening} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.write(closing)

    def note(self, op: TileOp) -> None:
        """Write the operation's line of Python as a comment, unless it was just written."""
        if op.line != self._noted and op.line.text:
            self.write(comment(op.line.text))
        self._noted = op.line

    # Names and expressions

    def name_of(self, op: TileOp) -> str:
        """Return a tile's variable. The number keeps it apart from all others, and from C++ keywords."""
        return self.aliases.get(op) or f"{identifier(op.name)}_{len(self.program.arrays) + self.program.position[op]}"

    def array(self, number: int) -> str:
        return f"{identifier(self.program.arrays[number].name)}_{number}"

    def integer(self, x: Expression) -> str:
        if isinstance(x, int):
            return str(x)
        if x in self._integers:
            return self._integers[x]
        if x[0] == "size":
            return f"{self.array(x[1])}.size[{x[2]}]"
        if x[0] == "read":
            return f"integer_at({self.array(x[1])}, {{{', '.join(map(self.integer, x[2])) or 0}}})"
        if x[0] not in INDEX_OPERATORS:
            return {"batch": f"batch{x[1]}", "step": "step", "band": f"(grid.row / {x[1]})"}[x[0]]
        left, right = self.integer(x[1]), self.integer(x[2])
        return f"({left} {x[0]} {right})" if x[0] in "+-*" else f"{x[0].replace('//', 'floor_div')}({left}, {right})"

    def start(self, span: Range, prefix: str) -> str:
        """Return a span's first index: in the block's whole tile if `prefix` is "grid.", or this warp's if "warp_"."""
        if isinstance(span.extent, int):
            first = "0" if span.block == 0 else f"{self.integer(span.block)} * {span.extent}"
            return first if span.start == 0 else f"{first} + {self.integer(span.start)}"
        return prefix + span.extent.removesuffix("s")

    def corner(self, window: Window, prefix: str = "grid.") -> list[str]:
        """Return the indices of a window's first element."""
        return [*map(self.integer, window.indices), *(self.start(span, prefix) for span in window.ranges)]

    def index(self, span: Range) -> str:
        """Return the index along a span of the element (r, c)."""
        return f"{self.start(span, 'warp_')} + {'row_of(r)' if span.extent == 'rows' else 'column_of(c)'}"

    def place(self, window: Window) -> str:
        """Return all the array indices of the element (r, c), in braces."""
        return f"{{{', '.join([*map(self.integer, window.indices), *map(self.index, window.ranges)]) or 0}}}"

    def element(self, op: TileOp) -> str:
        """Return the expression that reads a tile's element (r, c)."""
        if op in self.held:
            return f"{self.name_of(op)}(r, c)"
        if not isinstance(op, ir.GeneratedOp):
            return self.name_of(op)
        text = self.formula(op)
        return f"({text})" if isinstance(op, ir.ArangeOp) or text[0] == "-" else text

    def formula(self, op: TileOp) -> str:
        """Return the expression that computes the element (r, c) of a `PointwiseOp` from its inputs."""
        inputs = list(map(self.element, op.inputs))
        match op:
            case ir.ConstantOp():
                return _literal(op.bits)
            case ir.IndexOp():
                return self.integer(op.expression)
            case ir.ArangeOp():
                return self.index(op.range)
            case ir.LoadOp():
                return f"{self.array(op.window.array)}.read({self.place(op.window)})"
            case ir.CastOp():
                return f"float({inputs[0]})" if op.element == FP32 else f"rounded<{op.element}>({inputs[0]})"
            case ir.ElementwiseOp():
                return FUNCTIONS[op.function].source.format(*inputs)
        raise NotImplementedError(f"there is no source for {type(op).__name__}")

    def name_indices(self) -> None:
        """Define variables for the batch indices, and for the slow parts of other indices, once for each tile."""
        batches = list(map(self.integer, self.program.grid.batches))
        for axis, size in enumerate(batches):
            quotient = " / ".join(["grid.batch", *batches[axis + 1 :]])
            self.write(f"const int batch{axis} = {quotient}{f' % {size}' if axis else ''};")
        for x in (x for op in self.program.ops for x in _slow_parts(op.attributes) if x not in self._integers):
            self.write(f"const int index{len(self._integers)} = {self.integer(x)};")
            self._integers[x] = f"index{len(self._integers)}"

    @contextlib.contextmanager
    def substituting(self, texts: Mapping[Any, str]) -> Iterator[None]:
        """Write these integers as the given texts. On leaving, forget them and any variables defined meanwhile."""
        before, self._integers = self._integers, {**self._integers, **texts}
        yield
        self._integers = before
