"""A unit's arithmetic, in plain words and as data."""

from typing import Any

from samebits.formats.format import Rounding
from samebits.units.arithmetic import Widened
from samebits.units.unit import EVIDENCE, Unit

ROUNDING_WORDS: dict[Rounding, str] = {
    "nearest_even": "to nearest, ties to even",
    "nearest_away": "to nearest, ties away from zero",
    "toward_zero": "toward zero",
    "up": "up",
    "down": "down",
}


def steps(unit: Unit) -> list[str]:
    """What one instruction does, in order."""
    rule, total = unit.sum, unit.accumulator
    blocks = unit.k // rule.block
    first, last = [], []
    if padding := unit.a.padding or unit.b.padding:
        first.append(f"The low {padding} bits of each float32 operand are dropped, with no rounding.")
    if isinstance(unit.arithmetic, Widened):
        first.append(
            f"The operands are widened to {unit.arithmetic.format}. The {unit.k} products are dealt, "
            f"{unit.arithmetic.run} at a time, to {blocks} blocks of {rule.block}. The running sum starts at zero."
        )
        last.append(f"After the last block, c is added by an ordinary {total} addition, to nearest, ties to even.")
    else:
        taken = "form one block" if blocks == 1 else f"are taken in order, in {blocks} blocks of {rule.block}"
        first.append(f"The {unit.k} products {taken}. The running sum starts at c.")
    width = total.name if rule.result_bits == total.fraction_bits else f"{rule.result_bits} fraction bits of {total}"
    return [
        *first,
        "Each product is exact and is not normalised: its exponent is the sum of its operands' exponents.",
        "A block's exponent E is the largest among its nonzero products and the running sum, "
        f"and at least {rule.exponent_floor}.",
        f"Each of those terms is cut toward zero to a multiple of 2^(E-{rule.alignment_bits}). They are added exactly.",
        f"The total is rounded {ROUNDING_WORDS[rule.rounding]} to {width}, and becomes the running sum.",
        *last,
    ]


def edges(unit: Unit) -> str:
    nan = unit.accumulator.hex(unit.accumulator.sign_bit - 1)
    return f"Subnormals are kept. Overflow gives Inf. A zero result is +0. Every NaN is {nan}."


def evidence(unit: Unit) -> str:
    return f"{unit.evidence} ({EVIDENCE[unit.evidence]}). Source: {unit.source}."


def as_data(unit: Unit) -> dict[str, Any]:
    """The unit as JSON values."""
    arithmetic: dict[str, Any] = {"kind": "aligned_sum", **vars(unit.sum)}
    if isinstance(unit.arithmetic, Widened):
        wider = unit.arithmetic
        arithmetic = {"kind": "widened", "format": wider.format.name, "run": wider.run, "sum": arithmetic}
    formats = {"a": unit.a.name, "b": unit.b.name, "accumulator": unit.accumulator.name}
    return vars(unit) | formats | {"arithmetic": arithmetic}
