"""A Unit: what one matrix instruction computes, and how that is known."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from samebits.errors import BadValue, listed
from samebits.formats.format import FP16, FP32, TF32, Format
from samebits.units.arithmetic import MAX_K, AlignedSum, Arithmetic, Widened, check_range

Evidence: TypeAlias = Literal["recorded", "published", "described"]
EVIDENCE: dict[Evidence, str] = {
    "recorded": "checked against hardware outputs that this project recorded",
    "published": "checked against hardware outputs that others recorded",
    "described": "follows a description, and was not checked against hardware outputs",
}


@dataclass(frozen=True, repr=False)
class Unit:
    """What one instruction computes: d = c + the dot product of `k` values of A and of B.

    Units are equal when their formats, K and arithmetic are, whichever GPU they come from.
    """

    a: Format
    b: Format
    accumulator: Format
    k: int
    arithmetic: Arithmetic
    architecture: str = field(compare=False)
    instruction: str = field(compare=False)
    evidence: Evidence = field(compare=False)
    source: str = field(compare=False)

    def __post_init__(self) -> None:
        check_range("k", self.k, 1, MAX_K)
        if self.evidence not in EVIDENCE:
            raise BadValue(f"evidence must be {listed(EVIDENCE)}, not {self.evidence!r}")
        if self.accumulator not in (FP32, FP16):
            raise BadValue(f"accumulator must be fp32 or fp16, not {self.accumulator}")
        if self.k % self.sum.block:
            raise BadValue(f"block must divide k, but {self.sum.block} does not divide {self.k}")
        check_range("result_bits", self.sum.result_bits, 1, self.accumulator.fraction_bits)
        for given, seen in zip((self.a, self.b), self.adder_formats, strict=True):
            if not TF32.holds(seen):
                raise BadValue(f"an aligned sum takes operands no wider than tf32, not {seen}")
            if not seen.holds(given):
                raise BadValue(f"{given} cannot be widened to {seen}")

    @property
    def sum(self) -> AlignedSum:
        """The block sum at the heart of the arithmetic."""
        return self.arithmetic.sum if isinstance(self.arithmetic, Widened) else self.arithmetic

    @property
    def adder_formats(self) -> tuple[Format, Format]:
        """The formats in which A and B reach the adder."""
        if isinstance(self.arithmetic, Widened):
            return self.arithmetic.format, self.arithmetic.format
        return self.a, self.b

    @property
    def name(self) -> str:
        return f"{self.architecture} {self.instruction} {self.a} x {self.b} + {self.accumulator}, k={self.k}"

    def __repr__(self) -> str:
        return f"<Unit {self.name} ({self.evidence})>"
