"""One dot product through a unit, one step at a time."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from samebits.reference.numbers import ZERO, Number, multiply, round_into, to_multiple, total
from samebits.units.arithmetic import AlignedSum, Widened
from samebits.units.unit import Unit


class Term(NamedTuple):
    """Product number `k`, or the running sum if `k` is None. A zero, Inf or NaN has no exponent."""

    k: int | None
    value: Number
    exponent: int | None


class Block(NamedTuple):
    """One aligned sum: what was kept of each term, their exact sum, and its rounding."""

    terms: list[Term]
    exponent: int
    kept: list[Number]
    exact: Number
    result: Number


class Addition(NamedTuple):
    """An ordinary addition of c to the sum of an instruction's blocks."""

    c: Number
    exact: Number
    result: Number


Step = Block | Addition


def dot(a: Sequence[Number], b: Sequence[Number], c: Number, unit: Unit) -> Number:
    for step in steps(a, b, c, unit):
        c = step.result
    return c


def steps(a: Sequence[Number], b: Sequence[Number], c: Number, unit: Unit) -> Iterator[Step]:
    """The steps of as many instructions as it takes, the last one padded with zeros."""
    for first in range(0, len(a), unit.k):
        products = [_product(k, a, b, unit) for k in range(first, first + unit.k)]
        for step in _instruction(products, c, unit):
            yield step
        c = step.result


def _instruction(products: list[Term], c: Number, unit: Unit) -> Iterator[Step]:
    match unit.arithmetic:
        case AlignedSum(block=size):
            for first in range(0, unit.k, size):
                block = _block(products[first : first + size], c, unit)
                c = block.result
                yield block
        case Widened(run=run, sum=AlignedSum(block=size)):
            blocks, running = unit.k // size, ZERO
            for turn in range(blocks):
                block = _block([p for i, p in enumerate(products) if i // run % blocks == turn], running, unit)
                running = block.result
                yield block
            exact = total([c, running])
            yield Addition(c, exact, round_into(exact, unit.accumulator, "nearest_even"))


def _product(k: int, a: Sequence[Number], b: Sequence[Number], unit: Unit) -> Term:
    if k >= len(a):
        return Term(k, ZERO, None)
    value = multiply(a[k], b[k])
    a_format, b_format = unit.adder_formats
    return Term(k, value, a[k].exponent(a_format) + b[k].exponent(b_format) if value.significand else None)


def _block(products: list[Term], c: Number, unit: Unit) -> Block:
    rule = unit.sum
    terms = [Term(None, c, c.exponent(unit.accumulator) if c.significand else None), *products]
    exponent = max([rule.exponent_floor, *(term.exponent for term in terms if term.exponent is not None)])
    kept = [to_multiple(term.value, exponent - rule.alignment_bits, "toward_zero") for term in terms]
    exact = total(kept)
    result = round_into(exact, unit.accumulator, rule.rounding, rule.result_bits)
    return Block(terms, exponent, kept, exact, ZERO if result.is_zero else result)
