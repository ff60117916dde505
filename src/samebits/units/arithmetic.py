"""The kinds of arithmetic that a unit can have."""

from dataclasses import dataclass
from typing import TypeAlias

from samebits.errors import BadValue
from samebits.formats.format import Format, Rounding, as_rounding


def check_range(name: str, value: object, low: int, high: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or not low <= value <= high:
        raise BadValue(f"{name} must be a whole number from {low} to {high}, not {value!r}")


MAX_K = 1024


@dataclass(frozen=True)
class AlignedSum:
    """Blocks of exact products are aligned with c, cut toward zero, summed exactly and rounded once.

    Attributes:
        block: Products in a block. Each block's result is the next one's c.
        alignment_bits: Bits kept below the block's exponent, the largest among its nonzero terms.
        exponent_floor: The least that a block's exponent can be.
        result_bits: Fraction bits that the rounding keeps.
        rounding: How the sum is rounded.
    """

    block: int
    alignment_bits: int
    exponent_floor: int
    result_bits: int
    rounding: Rounding

    def __post_init__(self) -> None:
        check_range("block", self.block, 1, MAX_K)
        check_range("alignment_bits", self.alignment_bits, 0, 40)  # the engine sums in float64
        check_range("exponent_floor", self.exponent_floor, -300, 127)
        check_range("result_bits", self.result_bits, 1, 23)
        as_rounding(self.rounding)


@dataclass(frozen=True)
class Widened:
    """An instruction that the compiler builds from those of a wider format.

    The operands are widened exactly. Runs of products are dealt to the blocks in turn, the blocks
    are chained from zero, and c is added last by an ordinary addition, to nearest even.

    Attributes:
        format: What the operands are widened to.
        run: Neighbouring products that go to the same block.
        sum: The wider instruction's arithmetic.
    """

    format: Format
    run: int
    sum: AlignedSum

    def __post_init__(self) -> None:
        check_range("run", self.run, 1, self.sum.block)
        if self.sum.block % self.run:
            raise BadValue(f"run must divide block, but {self.run} does not divide {self.sum.block}")


Arithmetic: TypeAlias = AlignedSum | Widened
