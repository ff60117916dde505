"""Plans on the engines."""

import numpy as np
import pytest

import samebits as sb
from samebits.compiled import BUILDS
from samebits.gemm.products import planned_unit
from tests.helpers import KINDS, assert_same_bits, normal, seeded
from tests.plans.random_plans import by_the_book, random_case


@pytest.mark.parametrize("seed", range(120))
def test_a_plan_means_what_its_fields_say(seed):
    a, b, how = random_case(seed, "wide range", 5, 7, int(seeded(seed).integers(1, 400)))
    unit = planned_unit(a, b, how["gpu"], None, how["plan"])
    with np.errstate(all="ignore"):
        expected = by_the_book(a, b, unit, **{name: x for name, x in how.items() if name != "gpu"})
    got = sb.matmul(a, b, **how)
    numbers = expected == expected
    assert np.array_equal(got == got, numbers)
    assert_same_bits(got[numbers], expected[numbers], how["plan"].to_json())


@pytest.mark.parametrize("seed", range(60))
def test_every_build_equals_the_reference(seed):
    for kind in (KINDS[seed % len(KINDS)], "inf and nan"):
        for shape in [(2, 3, 70), (1, 2, 45, (5,)), (1, 1, 0)]:
            a, b, how = random_case(seed, kind, *shape)
            expected = sb.matmul(a, b, engine="reference", **how)
            for build in BUILDS:
                assert_same_bits(sb.matmul(a, b, engine=build, **how), expected, f"{build} {kind} {how['plan']}")


@pytest.mark.parametrize("seed", range(30))
def test_any_rows_and_columns_of_any_layout_have_the_same_bits(seed):
    a, b, how = random_case(seed, "normal", 270, 150, 700)
    whole = sb.matmul(a, b, **how)
    for rows, columns in [
        (slice(3, 4), slice(None)),
        (slice(None), slice(9, 11)),
        (slice(None, None, -7), slice(5, 99)),
    ]:
        part = {name: np.broadcast_to(x, whole.shape)[rows, columns] for name, x in how.items() if np.ndim(x)}
        part |= {
            name: part[name][cut] for name, cut in (("scale_a", np.s_[:, :1]), ("scale_b", np.s_[:1])) if name in part
        }
        x, y = np.asfortranarray(a)[rows], np.asfortranarray(b)[:, columns]
        assert_same_bits(sb.matmul(x, y, threads=3, **how | part), whole[rows, columns], how["plan"])


def test_the_remainder_goes_first():
    """K = 168 in tiles of 128 is taken as 16, 16, 8 and then eight 16s."""
    a, b, unit = normal(seeded(1), (9, 168), "fp16"), normal(seeded(2), (168, 9), "fp16"), sb.unit("h100", "fp16")
    expected = sb.mma(a[:, 40:], b[40:], sb.mma(a[:, :40], b[:40], unit=unit), unit=unit)
    assert_same_bits(sb.matmul(a, b, gpu="h100", out_dtype="fp32", plan=sb.Plan(k_tile=128)), expected)
    assert not np.array_equal(expected, sb.mma(a, b, unit=unit))


def test_an_empty_plan_is_no_plan():
    a, b = normal(seeded(1), (9, 100), "bf16"), normal(seeded(2), (100, 9), "bf16")
    assert_same_bits(sb.matmul(a, b, gpu="a100", plan=sb.Plan(), bias=b[0]), sb.matmul(a, b, gpu="a100", bias=b[0]))


@pytest.mark.parametrize(
    ("conversion", "value"), [("nearest_even", 1024), ("nearest_away", 1025), ("toward_zero", 1024)]
)
def test_a_plan_converts_float32(conversion, value):
    how = {"gpu": "a100", "plan": sb.Plan(conversion=conversion)}
    for dtype in (None, "tf32", "fp32"):
        assert sb.matmul(np.float32([[1024.5]]), np.float32([[1]]), dtype=dtype, **how) == value
    assert sb.matmul(np.float64([[1024.5 + 2**-20]]), np.float64([[1]]), dtype="fp32", **how) == value


def test_the_ordinary_cores_keep_what_would_be_tf32():
    assert sb.matmul([1024.5], [1], gpu="h100", dtype="tf32", plan=sb.Plan(instruction="fma")) == 1024.5


def test_scales_multiply_the_sum_as_cublas_does():
    a, b, rng = normal(seeded(1), (3, 4, 64), "e4m3"), normal(seeded(2), (64, 50), "e4m3"), seeded(3)
    x, rows, columns = sb.matmul(a, b, gpu="h100"), rng.random((3, 4, 1), np.float32), rng.random(50, np.float32)
    assert_same_bits(sb.matmul(a, b, gpu="h100", scale_a=0.3, scale_b=0.7), x * (np.float32(0.3) * np.float32(0.7)))
    assert_same_bits(sb.matmul(a, b, gpu="h100", scale_a=rows, scale_b=columns), x * columns * rows)
    assert_same_bits(sb.matmul(a, b, gpu="h100", scale_b=columns, bias=1), x * columns + 1)


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ({"plan": "split"}, "must be a Plan"),
        ({"plan": sb.Plan(k=5)}, "k=5"),
        ({"plan": sb.Plan(k_tile=8), "dtype": "fp64"}, "only as one ascending chain"),
        ({"plan": sb.Plan(k_tile=8), "dtype": "mxfp8", "gpu": "b200"}, "only as one ascending chain"),
        ({"plan": sb.Plan(instruction="fma"), "dtype": "fp64"}, "no wider than fp32"),
        ({"plan": sb.Plan(bias="start"), "bias": 1, "scale_a": 2}, "scales cannot follow"),
        ({"scale_a": np.ones(3, np.float32)}, "one for each row"),
        ({"scale_b": np.ones(3)}, "are float32"),
    ],
)
def test_what_cannot_run_is_named(how, words):
    with pytest.raises(sb.SamebitsError, match=words):
        sb.matmul(np.ones((3, 32), np.float16), np.ones((32, 3), np.float16), **{"gpu": "h100"} | how)


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("narrow", ["bf16", "fp16"])
def test_a_partial_sum_is_rounded_as_a_cast_rounds(narrow, build):
    """Every sign and exponent, with fractions at and around each place where a tie can lie."""
    fractions = [0, 0x7FFFFF, *(x for i in range(12, 23) for d in (-1, 0, 1) for x in ((1 << i) + d, (3 << i) + d))]
    words = np.arange(512, dtype=np.uint32)[:, None] << 23 | np.uint32(fractions) & 0x7FFFFF
    x = words[np.isfinite(words.view(np.float32)) & (words != 1 << 31)].view(np.float32)
    plan = sb.Plan([sb.Split(1, partial=narrow)], "fma")
    got = sb.matmul(np.float32([[1]]), x[None], gpu="h100", plan=plan, engine=build)[0]
    assert_same_bits(got, sb.cast(x, narrow).astype(np.float32))


def test_a_plan_for_the_ordinary_cores_takes_the_gpus_own_fma():
    a, b, plan = np.float32([1, 3 * 2**-25]), np.float32([1, 1]), sb.Plan(instruction="fma")
    cutting = sb.unit("h100", "fp32").replace(rounding="toward_zero")
    assert [sb.matmul(a, b, gpu=gpu, plan=plan) for gpu in ("h100", cutting)] == [1 + 2**-23, 1]
    assert sb.matmul(a, b, gpu="t4", dtype="fp64", plan=plan).item() == 1 + 3 * 2**-25


def test_a_sum_cannot_be_rounded_to_8_bits_before_its_bias():
    a = sb.cast([1, 2], "e4m3")
    with pytest.raises(sb.SamebitsError, match="cannot be rounded to e4m3"):
        sb.matmul(a, a, gpu="h100", bias=1, out_dtype="e4m3", plan=sb.Plan(bias="rounded"))
