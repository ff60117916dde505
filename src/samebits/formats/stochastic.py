"""Stochastic rounding from given random bits. The modes are those of gfloat and of IEEE P3109's drafts."""

from collections.abc import Callable

import numpy as np

from samebits.base.checks import check_range, plain
from samebits.base.errors import BadType, BadValue
from samebits.compiled import in_default_fp_state
from samebits.formats.arrays import Array, to_numpy
from samebits.formats.format import Format

_MOST_BITS = 32


def _ties_to_odd(x: Array) -> Array:
    return np.asarray(np.where(x % 1 == 0.5, 2 * np.floor(x / 2) + 1, np.rint(x)))


def _ties_up(x: Array) -> Array:
    return np.asarray(np.floor(x) + (x % 1 >= 0.5))


MODES: dict[str, Callable[[Array], Array]] = {
    "stochastic": np.rint,
    "stochastic_odd": _ties_to_odd,
    "stochastic_fast": _ties_up,
    "stochastic_fastest": np.floor,
}
"""How each mode rounds the discarded bits to as many as there are random ones, before it adds the two."""


def _checked(random_bits: object, width: int | None, shape: tuple[int, ...]) -> tuple[Array, int]:
    bits = None if random_bits is None else to_numpy(random_bits, "random_bits")
    if bits is None or bits.dtype.kind not in "iu":
        raise BadType("stochastic rounding needs random_bits, an integer for each value")
    if width is None and bits.dtype.kind != "u":
        raise BadValue("say with random_width how many bits each random integer has, or give unsigned integers")
    width = 8 * bits.itemsize if width is None else plain(width)
    check_range("random_width", width, 1, _MOST_BITS)
    if bits.size and not 0 <= int(bits.min()) <= int(bits.max()) < 1 << width:
        raise BadValue(f"expected random_bits from 0 to 2^{width} - 1, found {bits.min()} to {bits.max()}")
    try:
        return np.broadcast_to(bits, shape), width
    except ValueError:
        raise BadValue(f"random_bits has shape {bits.shape}, which does not broadcast to x's {shape}") from None


@in_default_fp_state
def rounded(x: Array, format: Format, mode: str, random_bits: object, width: int | None) -> Array:
    """Round float64 values to a format's steps. A magnitude goes up if adding the random bits to it carries."""
    bits, width = _checked(random_bits, width, x.shape)
    with np.errstate(all="ignore"):
        step = np.maximum(np.frexp(x)[1] - 1, format.min_exponent) - format.fraction_bits
        discarded, kept = np.modf(np.ldexp(np.abs(x), -step))
        carries = MODES[mode](np.ldexp(discarded, width)) + bits >= 2.0**width
        return np.asarray(np.where(np.isfinite(x), np.copysign(np.ldexp(kept + carries, step), x), x))
