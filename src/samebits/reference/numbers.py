"""Exact binary numbers, and their rounding into a format."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from samebits.formats.format import Format, Rounding


class Number(NamedTuple):
    """±significand * 2^scale, or a signed Inf, or NaN."""

    negative: bool
    significand: int
    scale: int
    kind: Literal["finite", "inf", "nan"] = "finite"

    @property
    def is_zero(self) -> bool:
        return self.kind == "finite" and self.significand == 0

    @property
    def signed(self) -> int:
        return -self.significand if self.negative else self.significand

    def exponent(self, format: Format) -> int:
        """floor(log2 |x|), except that the format's subnormals all have its least exponent."""
        return max(self.significand.bit_length() - 1 + self.scale, format.min_exponent)


ZERO = Number(False, 0, 0)
NAN = Number(False, 0, 0, "nan")


def infinity(negative: bool) -> Number:
    return Number(negative, 0, 0, "inf")


def multiply(x: Number, y: Number) -> Number:
    negative = x.negative != y.negative
    if x.kind == y.kind == "finite":
        return Number(negative, x.significand * y.significand, x.scale + y.scale)
    return NAN if "nan" in (x.kind, y.kind) or x.is_zero or y.is_zero else infinity(negative)


def total(terms: Sequence[Number]) -> Number:
    """The exact sum. As in IEEE 754, it is -0 only if every term is."""
    if special := {term for term in terms if term.kind != "finite"}:
        return special.pop() if len(special) == 1 else NAN
    scale = min(term.scale for term in terms)
    significand = sum(term.signed << (term.scale - scale) for term in terms)
    return Number(significand < 0 or all(term.negative for term in terms), abs(significand), scale)


def to_multiple(x: Number, scale: int, rounding: Rounding) -> Number:
    """x rounded to a multiple of 2^scale."""
    if x.kind != "finite" or x.scale >= scale:
        return x
    step = 1 << (scale - x.scale)
    significand, rest = divmod(x.significand, step)
    match rounding:
        case "toward_zero":
            outward = False
        case "nearest_even":
            outward = 2 * rest > step or (2 * rest == step and significand % 2 == 1)
        case "nearest_away":
            outward = 2 * rest >= step
        case "up" | "down":
            outward = rest > 0 and x.negative == (rounding == "down")
    return Number(x.negative, significand + outward, scale)


def round_into(x: Number, format: Format, rounding: Rounding, fraction_bits: int | None = None) -> Number:
    """x rounded as if the format had no largest exponent; what then lies past its range is Inf."""
    bits = format.fraction_bits if fraction_bits is None else fraction_bits
    x = to_multiple(x, x.exponent(format) - bits, rounding)
    return infinity(x.negative) if x.kind == "finite" and _size_code(x, format) > format.max_code else x


def decode(word: int, format: Format) -> Number:
    """The number that a word holds. Padding bits are ignored."""
    negative, size = divmod(word >> format.padding, format.sign_bit)
    field, fraction = divmod(size, 1 << format.fraction_bits)
    if size > format.max_code:
        return infinity(bool(negative)) if format.specials == "ieee" and fraction == 0 else NAN
    if format.specials == "fnuz" and negative and size == 0:
        return NAN
    significand = fraction + (1 << format.fraction_bits if field else 0)
    return Number(bool(negative), significand, max(field, 1) - format.bias - format.fraction_bits)


def encode(x: Number, format: Format, saturate: bool = False) -> int:
    """The word for one of the format's values. Inf must saturate where the format has none."""
    fnuz = format.specials == "fnuz"
    if x.kind == "nan":
        return (format.sign_bit if fnuz else format.sign_bit - 1) << format.padding
    size = _size_code(x, format) if x.kind == "finite" else format.max_code + (not saturate)
    negative = x.negative and not (fnuz and size == 0)
    return (size + negative * format.sign_bit) << format.padding


def _size_code(x: Number, format: Format) -> int:
    if x.significand == 0:
        return 0
    exponent = x.exponent(format)
    shift = x.scale - (exponent - format.fraction_bits)
    significand = x.significand << shift if shift >= 0 else x.significand >> -shift
    return ((exponent - format.min_exponent) << format.fraction_bits) + significand
