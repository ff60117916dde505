"""Comparing bits, and inputs that are hard for a matrix unit."""

import zlib

import numpy as np

from samebits.formats.casting import round_to
from samebits.formats.format import BF16, E8M0, FORMATS, FP16, FP32, ROUNDINGS, as_format
from samebits.units.arithmetic import CUTS, AlignedSum, ComplementSum, Edges, FusedSum, GroupedSum, RoundedTree
from samebits.units.catalog import architectures
from samebits.units.unit import Unit

ALL_UNITS = [unit for each in architectures() for unit in each.units]
EVERY_DISTINCT_UNIT = list(dict.fromkeys(ALL_UNITS))
# Units that differ only in a mixed pair of formats, or only in K, share their code: a few stand for the rest.
DISTINCT_UNITS = list(
    {
        (u.arithmetic, u.edges, u.order, u.accumulator, u.a if u.a == u.b else u.a.fraction_bits > u.b.fraction_bits): u
        for u in EVERY_DISTINCT_UNIT
    }.values()
)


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


def _cast(x, format, **how):
    format = as_format(format)
    return round_to(np.nan_to_num(x) if format.specials == "none" else x, format, **how)


def normal(rng, shape, format):
    return _cast(rng.standard_normal(shape), format)


def _top(format):
    return (format.max_code >> format.fraction_bits) - format.bias


def _near(rng, shape, format, low, high):
    """Random signs and significands, with exponents from low to high."""
    x = rng.choice([-1, 1], shape) * rng.uniform(1, 2, shape) * 2.0 ** rng.integers(low, high + 1, shape)
    return _cast(x, format, saturate=True)


def _sprinkle(rng, x, format, values, share):
    chosen = rng.random(x.shape) < share
    x[chosen] = _cast(rng.choice(values, x.shape), format)[chosen]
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
            return rng.integers(0, 2 * f.sign_bit << f.padding, shape, f.word).view(f.dtype)
        case "tiny" | "tiny with c = 0":
            middle = (f.min_exponent - 14) // root if f.exponent_bits >= 8 else least + 3
            return _near(rng, shape, f, middle - 5, middle + 5)
        case "huge":
            top = _top(f) // root if f.exponent_bits >= 8 else _top(f)
            return _near(rng, shape, f, top - (3 if f.exponent_bits >= 8 else 10), top)
        case "sparse":
            return _sprinkle(rng, _near(rng, shape, f, max(least, -40), min(_top(f), 40)), f, [0.0, -0.0], 0.7)
        case "inf and nan":
            return _sprinkle(
                rng, normal(rng, shape, f), f, [np.inf, -np.inf, np.inf, np.nan, 0], 0.3 if is_c else 0.5 / k
            )
        case "same sign":  # significands near 2 fill the adder
            return _cast(2 - 0.1 * rng.random(shape) ** 8, f, rounding="toward_zero")
        case "signed zeros":
            return _sprinkle(rng, _near(rng, shape, f, least, least + 1), f, [0.0, -0.0], 0.9)
        case "ties":  # short significands put sums half way between results, or just beside that
            x = rng.choice([-1.5, -1, 0, 1, 1.5], shape) * 2.0 ** rng.choice([0, 0, -5, -6, -11, -12, -13], shape)
            return _cast(x, f)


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
        c = _cast(-(a.astype(np.float64) @ b.astype(np.float64)), unit.accumulator)
    return a, b, c


def hard_scales(kind, rng, unit, a, b):
    """scale_a and scale_b as keyword arguments, if the unit takes them."""
    f = unit.a.scale
    if not f:
        return {}
    blocks = -(-a.shape[-1] // unit.a.scale_block)
    usual = (124, 130) if f == E8M0 else (40, 70)
    ranges = {"random bits": (0, 256), "sparse": (0, 127), "wide range": (100, 150) if f == E8M0 else (0, 127)}
    ranges |= dict.fromkeys(["tiny", "tiny with c = 0"], (50, 62) if f == E8M0 else (0, 12))
    ranges["huge"] = (182, 192) if f == E8M0 else (115, 127)
    shapes = {"scale_a": (*a.shape[:-1], blocks), "scale_b": (*b.shape[:-2], blocks, b.shape[-1])}
    return {
        name: rng.integers(*ranges.get(kind, usual), shape, np.uint8).view(f.dtype) for name, shape in shapes.items()
    }


def hard_case(kind, rng, unit, m, k, n, batch=()):
    """All the arguments of `mma`."""
    a, b, c = hard_inputs(kind, rng, unit, m, k, n, batch)
    return {"a": a, "b": b, "c": c, "unit": unit, **hard_scales(kind, rng, unit, a, b)}


def random_unit(seed):
    """A unit of any kind, with parameters that no GPU has."""
    rng = seeded("unit", seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def between(low, high):
        return int(rng.integers(low, high + 1))

    total, block = pick(FP32, FP32, FP32, FP16, BF16), pick(1, 2, 2, 3, 4, 4, 7, 8, 16, 24, 32, 64, 300)
    rounding, bits = pick("nearest_even", pick(*ROUNDINGS)), pick(between(0, 40), between(20, 30), 24)
    match seed % 8:
        case 0 | 1 | 2:
            kept = pick(None, between(1, total.fraction_bits))
            rule = AlignedSum(block, bits, pick(-300, -133, -21, 0), ROUNDINGS[seed % 5], kept)
        case 3:
            rule = AlignedSum(block, pick(bits, 48, 200), -133, rounding, None, pick(*CUTS), pick(False, True))
        case 4:
            group = pick(*(g for g in (1, block // 2, block // 2, block) if g and block % g == 0))
            sum_bits, total_bits = pick((32, 31), (between(20, 29), None), (between(0, 50), between(1, 50)))
            cut, reach = pick("toward_zero", "down", pick(*ROUNDINGS)), pick(None, between(1, 50))
            rule = GroupedSum(block, group, bits, sum_bits, cut, pick(False, True), total_bits, reach, rounding)
        case 5:
            rule = ComplementSum(block, bits, pick(26, between(0, 50)), rounding)
        case 6:
            rule = FusedSum(min(block, 24), rounding)
        case 7:
            rule, total = RoundedTree(pick(1, 2, 4, 8, 32)), FP32
    switches = [pick(False, False, True) if seed % 8 else False for _ in range(4)]
    edges = Edges(pick(0x7FFFFFFF, 0xFFC00000), pick(None, None, 0x7FE12345) if seed % 8 else None, *switches)
    k, formats = rule.block * pick(1, 2), [f for f in FORMATS if FP32.holds(f)] + [FP16, BF16] * 3
    order = pick((), (), tuple(rng.permutation(k).tolist()))
    return Unit(pick(*formats), pick(*formats), total, k, rule, edges, order)
