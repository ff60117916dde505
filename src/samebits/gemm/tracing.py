"""One dot product, step by step, for people to read."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from samebits.compiled import in_default_fp_state
from samebits.errors import BadValue
from samebits.formats.casting import exactly, to_numbers
from samebits.formats.format import Format
from samebits.gemm.products import check_unit
from samebits.gemm.shapes import result_shape
from samebits.reference import dot
from samebits.reference.numbers import Number, decode, encode, multiply, total
from samebits.units.describe import ROUNDING_WORDS
from samebits.units.unit import Unit


def trace(a: Any, b: Any, c: Any = 0, *, unit: Unit) -> "Trace":
    """One dot product c + a . b through a unit, step by step. Print what it returns.

    a and b are vectors and c is a number, of any type, whose values the unit's formats hold exactly.
    """
    check_unit(unit)
    x, y, start = _words(a, "a", unit.a), _words(b, "b", unit.b), _words(c, "c", unit.accumulator)
    result_shape((len(x),), (len(y),))
    if len(start) != 1:
        raise BadValue(f"c must be one number, not {len(start)}")
    left, right = [decode(word, unit.a) for word in x], [decode(word, unit.b) for word in y]
    first = decode(start[0], unit.accumulator)
    steps = tuple(dot.steps(left, right, first, unit))
    bits = encode(steps[-1].result, unit.accumulator) if steps else start[0]
    return Trace(unit, left, right, total([first, *map(multiply, left, right)]), steps, bits)


@dataclass(frozen=True, repr=False)
class Trace:
    """The steps of one dot product.

    Attributes:
        unit: The unit that it went through.
        bits: The result's word.
    """

    unit: Unit
    _a: list[Number]
    _b: list[Number]
    _exact: Number
    _steps: tuple[dot.Step, ...]
    bits: int

    @property
    def result(self) -> Any:
        """The result, as a NumPy scalar of the accumulator's type."""
        return np.array(self.bits, self.unit.accumulator.word).view(self.unit.accumulator.dtype)[()]

    def as_data(self) -> dict[str, Any]:
        """The trace as JSON values. Numbers are exact hexadecimal strings, which `float.fromhex` reads."""
        return {
            "result": _hex(self._result),
            "bits": self.unit.accumulator.hex(self.bits),
            "exact": _hex(self._exact),
            "steps": [_step_data(step) for step in self._steps],
        }

    @in_default_fp_state
    def __repr__(self) -> str:
        lines = [f"{self.unit.name} ({self.unit.evidence})"]
        numbers = itertools.count(1)
        for step in self._steps:
            lines += ["", *(self._block(step, next(numbers)) if isinstance(step, dot.Block) else self._addition(step))]
        lines += ["", f"result  {_both(self._result)}  bits {self.unit.accumulator.hex(self.bits)}"]
        lines += [f"exact   {_both(self._exact)}"]
        if self._result.kind == self._exact.kind == "finite":
            lines += [f"error   {self._error()}"]
        return "\n".join(lines)

    @property
    def _result(self) -> Number:
        return decode(self.bits, self.unit.accumulator)

    def _error(self) -> str:
        format, error = self.unit.accumulator, _minus(self._result, self._exact)
        place = (
            self._exact.exponent(format) if self._exact.significand else format.min_exponent
        ) - format.fraction_bits
        return f"{_decimal(error)} = {_decimal(error._replace(scale=error.scale - place), 3)} ulp"

    def _block(self, block: dot.Block, number: int) -> Iterator[str]:
        rule = self.unit.sum
        grid = block.exponent - rule.alignment_bits
        yield f"block {number}: exponent {block.exponent}, so terms are cut to multiples of 2^{grid}"
        rows = [("term", "a", "b", "value", "exponent", "kept", "lost")]
        for term, kept in zip(block.terms, block.kept, strict=True):
            if term.k is not None and term.k >= len(self._a):
                continue
            operands = ("", "") if term.k is None else (_decimal(self._a[term.k]), _decimal(self._b[term.k]))
            lost = _minus(term.value, kept)
            name = "sum so far" if term.k is None else f"k={term.k}"
            exponent = "" if term.exponent is None else str(term.exponent)
            rows.append(
                (name, *operands, _hex(term.value), exponent, _hex(kept), _hex(lost) if lost.significand else "")
            )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            yield "  " + "  ".join(map(str.ljust, row, widths)).rstrip()
        yield f"  the kept parts add up to {_hex(block.exact)}"
        yield f"  rounded {ROUNDING_WORDS[rule.rounding]} ({rule.result_bits} fraction bits): {_both(block.result)}"

    def _addition(self, step: dot.Addition) -> Iterator[str]:
        yield f"adding c = {_hex(step.c)} gives {_hex(step.exact)}"
        yield f"  rounded {ROUNDING_WORDS['nearest_even']}: {_both(step.result)}"


def _words(x: object, name: str, format: Format) -> list[int]:
    array = to_numbers(x, name)
    if sum(extent != 1 for extent in array.shape) > 1:
        raise BadValue(f"a trace follows one dot product, but {name} has shape {array.shape}; pick a row or column")
    values = exactly(array.ravel(), format, name, f"round it with sb.cast({name}, dtype='{format}')")
    words: list[int] = values.view(format.word).tolist()
    return words


def _step_data(step: dot.Step) -> dict[str, Any]:
    ending = {"sum": _hex(step.exact), "result": _hex(step.result)}
    if isinstance(step, dot.Addition):
        return {"step": "add", "c": _hex(step.c), **ending}
    terms = [
        {"k": term.k, "value": _hex(term.value), "exponent": term.exponent, "kept": _hex(kept)}
        for term, kept in zip(step.terms, step.kept, strict=True)
    ]
    return {"step": "block", "exponent": step.exponent, "terms": terms, **ending}


def _minus(x: Number, y: Number) -> Number:
    return total([x, y._replace(negative=not y.negative)])


def _hex(x: Number) -> str:
    """Every bit of x, in C's hexadecimal notation."""
    sign = "-" if x.negative else ""
    if not x.significand:
        return sign + ("0" if x.kind == "finite" else x.kind)
    places = x.significand.bit_length() - 1
    digits = f"{x.significand << -places % 4:x}"[1:].rstrip("0")
    return f"{sign}0x1{'.' if digits else ''}{digits}p{places + x.scale:+d}"


def _decimal(x: Number, digits: int = 9) -> str:
    size = math.ldexp(x.significand, x.scale) if x.kind == "finite" else float(x.kind)
    return f"{-size if x.negative else size:.{digits}g}"


def _both(x: Number) -> str:
    return f"{_hex(x)} = {_decimal(x)}" if x.significand else _hex(x)
