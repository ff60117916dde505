"""Comparing bits, and inputs that are hard for a matrix unit."""

import zlib

import numpy as np

import samebits as sb
from samebits.units.catalog import architectures

ALL_UNITS = [unit for each in architectures() for unit in each.units]
DISTINCT_UNITS = list(dict.fromkeys(ALL_UNITS))


def label(unit):
    return f"{unit.architecture}-{unit.instruction}-k{unit.k}-{unit.a}-{unit.b}-{unit.accumulator}"


def seeded(*keys):
    return np.random.default_rng(zlib.crc32(repr(keys).encode()))


def bits(x):
    x = np.asarray(x)
    return x.view(f"u{x.itemsize}")


def from_hex(text, format):
    return np.array([int(word, 16) for word in text.split()], format.word).view(format.dtype)


def assert_same_bits(got, expected, context=""):
    got, expected = np.asarray(got), np.asarray(expected)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), context
    wrong = np.argwhere(bits(got) != bits(expected))
    if len(wrong):
        at = tuple(wrong[0].tolist())
        found = f"{bits(got)[at]:#x}, not {bits(expected)[at]:#x}"
        raise AssertionError(f"{context}: {len(wrong)} of {got.size} differ; the first, at {at}, is {found}")


def normal(rng, shape, format):
    return sb.cast(rng.standard_normal(shape), format)


def _top(format):
    return (format.max_code >> format.fraction_bits) - format.bias


def _near(rng, shape, format, low, high):
    """Random signs and significands, with exponents from low to high."""
    x = rng.choice([-1, 1], shape) * rng.uniform(1, 2, shape) * 2.0 ** rng.integers(low, high + 1, shape)
    return sb.cast(x, format, saturate=True)


def _sprinkle(rng, x, format, values, share):
    chosen = rng.random(x.shape) < share
    x[chosen] = sb.cast(rng.choice(values, x.shape), format)[chosen]
    return x


def _operand(kind, rng, shape, f, k, is_c):
    least = f.min_exponent - f.fraction_bits
    root = 1 if is_c else 2  # an operand's exponent is half of its product's
    match kind:
        case "normal" | "cancelling":
            return normal(rng, shape, f)
        case "wide range":
            return _near(rng, shape, f, max(least, -24), min(_top(f), 6))
        case "random bits":
            return rng.integers(0, 1 << 8 * f.word.itemsize, shape, f.word).view(f.dtype)
        case "tiny" | "tiny with c = 0":
            middle = -140 // root if f.exponent_bits == 8 else least + 3
            return _near(rng, shape, f, middle - 5, middle + 5)
        case "huge":
            top = 127 // root if f.exponent_bits == 8 else _top(f)
            return _near(rng, shape, f, top - (3 if f.exponent_bits == 8 else 10), top)
        case "sparse":
            return _sprinkle(rng, _near(rng, shape, f, max(least, -40), min(_top(f), 40)), f, [0.0, -0.0], 0.7)
        case "inf and nan":
            return _sprinkle(
                rng, normal(rng, shape, f), f, [np.inf, -np.inf, np.inf, np.nan, 0], 0.3 if is_c else 0.5 / k
            )
        case "same sign":  # significands near 2 fill the adder
            return sb.cast(2 - 0.1 * rng.random(shape) ** 8, f, rounding="toward_zero")
        case "signed zeros":
            return _sprinkle(rng, _near(rng, shape, f, least, least + 1), f, [0.0, -0.0], 0.9)
        case "ties":  # short significands put sums half way between results, or just beside that
            x = rng.choice([-1.5, -1, 0, 1, 1.5], shape) * 2.0 ** rng.choice([0, 0, -5, -6, -11, -12, -13], shape)
            return sb.cast(x, f)


KINDS = (
    "normal",
    "wide range",
    "random bits",
    "tiny",
    "huge",
    "cancelling",
    "sparse",
    "inf and nan",
    "same sign",
    "tiny with c = 0",
    "signed zeros",
    "ties",
)


def hard_inputs(kind, rng, unit, m, k, n, batch=()):
    """a, b and c of one of the KINDS."""
    a = _operand(kind, rng, (*batch, m, k), unit.a, k, is_c=False)
    b = _operand(kind, rng, (*batch, k, n), unit.b, k, is_c=False)
    c = _operand(kind, rng, (*batch, m, n), unit.accumulator, k, is_c=True)
    if kind == "tiny with c = 0":
        c[...] = 0
    if kind == "cancelling":
        c = sb.cast(-(a.astype(np.float64) @ b.astype(np.float64)), unit.accumulator)
    return a, b, c
