from decimal import Decimal
from fractions import Fraction

import gfloat
import gfloat.formats
import ml_dtypes
import numpy as np
import pytest

import samebits as sb
from samebits.compiled import BUILDS
from samebits.formats.casting import round_to
from samebits.formats.format import BF16, E4M3, E5M2, FORMATS, FP16, FP32, ROUNDINGS, TF32
from tests.helpers import assert_same_bits, bits, seeded

SMALL = [f for f in FORMATS if f.word.itemsize <= 2]
GFLOAT_MODES = dict(
    zip(ROUNDINGS, ["TiesToEven", "TiesToAway", "TowardZero", "TowardPositive", "TowardNegative"], strict=True)
)


def values(x):
    with np.errstate(invalid="ignore"):
        return np.asarray(x).astype(np.float64)


def every_code(format):
    return np.arange(2 * format.sign_bit).astype(format.word).view(format.dtype)


def takeable(x, format):
    return x[~np.isnan(values(x))] if format.specials == "none" else x


def by_table(x, format, rounding, saturate):
    """Rounds by finding each value's neighbours in a list of all the format's values."""
    table = values((np.arange(format.max_code + 1) << format.padding).astype(format.word).view(format.dtype))
    table = np.append(table, 2 * table[-1] - table[-2])
    size = np.minimum(np.nan_to_num(np.abs(x)), table[-1])
    below = np.minimum(np.searchsorted(table, size, "right") - 1, format.max_code)
    middle = (table[below] + table[below + 1]) / 2
    outward = {
        "nearest_even": (size > middle) | ((size == middle) & (below % 2 == 1)),
        "nearest_away": size >= middle,
        "toward_zero": False,
        "up": (size > table[below]) & (x > 0),
        "down": (size > table[below]) & (x < 0),
    }[rounding]
    index = below + (outward | np.isinf(x))
    table[-1] = table[-2] if saturate or format.specials == "none" else np.inf if format.specials == "ieee" else np.nan
    result = np.where(np.isnan(x), np.nan, np.copysign(table[index], x))
    return result + 0.0 if format.specials == "fnuz" else result


def assert_same_values(got, expected):
    got = values(got)
    assert_same_bits(np.where(np.isnan(got), np.nan, got), np.where(np.isnan(expected), np.nan, expected))


def around_every_value(format, source):
    """Each value, each midpoint, their neighbours in the source type, and the extremes."""
    table = values((np.arange(format.max_code + 1) << format.padding).astype(format.word).view(format.dtype))
    table = np.append(table, 2 * table[-1] - table[-2])
    with np.errstate(over="ignore"):
        x = np.concatenate([table, (table[1:] + table[:-1]) / 2, [np.inf, np.nan]]).astype(source)
    x = np.concatenate([x, np.nextafter(x, source(0)), np.nextafter(x, source(np.inf))])
    return np.concatenate([x, -x])


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("target", [*SMALL, TF32], ids=str)
def test_every_value_and_midpoint(target, rounding):
    for source, saturate in [(np.float64, False), (np.float32, False), (np.float32, True)]:
        x = takeable(around_every_value(target, source), target)
        expected = by_table(values(x), target, rounding, saturate)
        for build in BUILDS:
            assert_same_values(round_to(x, target, rounding, saturate, build), expected)


@pytest.mark.parametrize("source", SMALL, ids=str)
@pytest.mark.parametrize("target", SMALL, ids=str)
def test_every_code_of_every_small_format(source, target):
    x = takeable(every_code(source), target)
    for rounding in ROUNDINGS:
        for saturate in (False, True):
            got = sb.cast(x, target.name, rounding=rounding, saturate=saturate)
            assert got.dtype == target.dtype
            assert_same_values(got, by_table(values(x), target, rounding, saturate))


@pytest.mark.parametrize("source", SMALL, ids=str)
def test_widening_is_exact(source):
    for target in ("tf32", "fp32", "fp64"):
        assert_same_values(sb.cast(every_code(source), target), values(every_code(source)))


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize(
    ("target", "name"),
    [(FP32, "binary32"), (FP16, "binary16"), (BF16, "bfloat16"), (E4M3, "ocp_e4m3"), (E5M2, "ocp_e5m2")],
)
def test_agrees_with_gfloat(target, name, rounding):
    rng = seeded(name)
    top = 2 ** (target.exponent_bits - 1) + 2
    x = rng.integers(-(2**25), 2**25, 50_000) * 2.0 ** rng.integers(-top - 55, top - 23, 50_000)
    info, mode = getattr(gfloat.formats, f"format_info_{name}"), gfloat.RoundMode[GFLOAT_MODES[rounding]]
    for saturate in (False, True):
        assert_same_values(
            sb.cast(x, target, rounding=rounding, saturate=saturate), gfloat.round_ndarray(info, x, mode, saturate)
        )


def test_465_is_nan_in_e4m3_unless_it_saturates():
    """ml_dtypes issue 260."""
    assert bits(sb.cast(465.0, "e4m3")) == 0x7F
    assert float(sb.cast(465.0, "e4m3", saturate=True)) == float(sb.cast(464.0, "e4m3")) == 448


def test_nan_stays_nan_with_its_sign_and_top_payload():
    x = np.array([0x7F800001, 0xFFA00000, 0x7FFFFFFF], np.uint32).view(np.float32)
    assert bits(sb.cast(x, "tf32")).tolist() == [0x7FC00000, 0xFFE00000, 0x7FFFE000]
    assert bits(sb.cast(x, "fp16")).tolist() == [0x7E00, 0xFF00, 0x7FFF]
    assert bits(sb.cast(x, "e4m3")).tolist() == [0x7F, 0xFF, 0x7F]
    assert bits(sb.cast(x, "e4m3fnuz", saturate=True)).tolist() == [0x80] * 3


def rounded_integer(n, precision, rounding):
    step = 1 << max(abs(n).bit_length() - precision, 0)
    down, up = n // step * step, -(-n // step) * step
    inward, outward = sorted((down, up), key=abs)
    if rounding.startswith("nearest") and n - down != up - n:
        return down if n - down < up - n else up
    even = up if down // step % 2 else down
    return {"nearest_even": even, "nearest_away": outward, "toward_zero": inward, "up": up, "down": down}[rounding]


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("source", [np.int64, np.uint64, np.longdouble, object])
def test_sources_wider_than_float64_are_rounded_once(source, rounding):
    if source is np.longdouble and np.finfo(source).nmant < 63:
        pytest.skip("long double is float64 here")
    for target, precision in [("bf16", 8), ("fp32", 24), ("fp64", 53)]:
        half = 1 << (62 - precision)
        numbers = [2**62 + halves * half + nudge for halves in range(-2, 5) for nudge in (-1, 0, 1)] + [2**63 - 1, 0, 5]
        numbers += [2**64 - 1] if source is np.uint64 else [-n for n in numbers] + [-(2**63)]
        got = sb.cast(np.array(numbers, source), target, rounding=rounding)
        assert [int(x) for x in values(got)] == [rounded_integer(n, precision, rounding) for n in numbers]


def test_python_numbers():
    assert values(sb.cast([2**60 + 2**52 + 1, 0.5], "bf16")).tolist() == [2**60 + 2**53, 0.5]
    assert values(sb.cast([np.int64(2**60 + 2**52 + 1), 0.5], "bf16")).tolist() == [2**60 + 2**53, 0.5]
    assert np.isnan(sb.cast(Decimal("sNaN"), "fp16"))
    assert sb.cast(10**400, "fp32") == np.inf
    assert sb.cast(-(10**400), "fp64", rounding="toward_zero") == np.finfo(np.float64).min
    assert sb.cast(Fraction(1, 10**400), "fp16", rounding="up") == 2.0**-24
    assert sb.cast(Decimal("1.00048828125000000000000001"), "fp16") == 1 + 2.0**-10
    assert isinstance(sb.cast(True, "fp16"), np.float16)


@pytest.mark.parametrize(
    "source", [bool, np.int8, np.uint32, ml_dtypes.int4, ml_dtypes.float8_e3m4, ">f4", ">i8", ">f2"]
)
def test_other_sources(source):
    assert_same_bits(sb.cast(np.array([0, 1]).astype(source), "fp16"), np.array([0, 1], np.float16))


def test_any_layout_and_the_input_is_left_alone():
    x = seeded().standard_normal((300, 301))
    before = x.copy()
    for view in (x.T, x[::-2, ::3], np.broadcast_to(x[0], (4, 301)), x[:0], x[0, 0]):
        assert_same_bits(sb.cast(view, np.float16), view.astype(np.float16))
    assert_same_bits(x, before)
    assert not np.shares_memory(sb.cast(x, "fp64"), x)


def test_torch(torch):
    x = torch.randn(5, 7, generator=torch.Generator().manual_seed(0), requires_grad=True).T
    for dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2fnuz, torch.float16):
        got = sb.cast(x, dtype)
        assert got.dtype == dtype
        assert torch.equal(got.float(), x.to(dtype).float())
        assert torch.equal(sb.cast(got, "fp32"), got.float())
    assert sb.cast(torch.tensor(3), "bf16").shape == ()


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: sb.cast([1j], "fp16"), TypeError, "real numbers, not complex128"),
        (lambda: sb.cast(np.nan, "e2m1"), ValueError, "e2m1 has no NaN"),
        (lambda: sb.cast(1, "nvfp4"), ValueError, "sb.quantize"),
        (lambda: sb.cast(np.ones((1,) * 40), "fp16"), ValueError, "40 dimensions"),
        (lambda: sb.cast("1", "fp16"), TypeError, "real numbers"),
        (lambda: sb.cast(None, "fp16"), TypeError, "not NoneType"),
        (lambda: sb.cast([[1], [1, 2]], "fp16"), ValueError, "rectangular"),
        (lambda: sb.cast(np.ma.array([1.0], mask=[True]), "fp16"), ValueError, "masked"),
        (lambda: sb.cast(1, "bfloat"), ValueError, "did you mean bfloat16"),
        (lambda: sb.cast(1, np.int8), ValueError, "unknown format 'int8'"),
        (lambda: sb.cast(1, np.floating), ValueError, "unknown format"),
        (lambda: sb.cast(1, None), TypeError, "a format is"),
        (lambda: sb.cast(1, "fp16", rounding="rz"), ValueError, "toward_zero"),
    ],
)
def test_bad_arguments(call, kind, words):
    with pytest.raises(kind, match=words) as caught:
        call()
    assert isinstance(caught.value, sb.SamebitsError)
