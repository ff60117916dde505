"""Every build of the CPU engine equals the reference."""

import dataclasses

import numpy as np
import pytest

import samebits as sb
from samebits.compiled import BUILDS
from samebits.formats.format import FORMATS, FP16, FP32, ROUNDINGS, TF32
from samebits.units.arithmetic import AlignedSum
from tests.helpers import DISTINCT_UNITS, KINDS, assert_same_bits, hard_inputs, label, normal, seeded

A_FEW = [
    sb.unit("h100", "bf16"),
    sb.unit("v100", "fp16", accumulator="fp16"),
    sb.unit("a100", "tf32"),
    sb.unit("b200", "e4m3", b_dtype="e5m2"),
    sb.unit("h100", "e5m2", b_dtype="e4m3", instruction="mma"),
]


def assert_builds_agree(a, b, c, unit, context=""):
    expected = sb.mma(a, b, c, unit=unit, engine="reference")
    for build in BUILDS:
        assert_same_bits(sb.mma(a, b, c, unit=unit, engine=build), expected, f"{build} {context}")


def on_the_general_path(a, b, c, unit):
    """The same product as a batch of dot products, which never takes the fast path."""
    return sb.mma(a[:, None, None, :], b.T[None, :, :, None], c[:, :, None, None], unit=unit)[:, :, 0, 0]


@pytest.mark.parametrize("unit", DISTINCT_UNITS, ids=label)
def test_hard_inputs_with_ragged_k(unit):
    for kind in KINDS:
        rng = seeded(kind, label(unit))
        m, n, k = rng.integers(1, 5), rng.integers(1, 20), rng.integers(1, 3 * unit.k)
        assert_builds_agree(*hard_inputs(kind, rng, unit, m, k, n), unit, kind)
        assert_builds_agree(*hard_inputs(kind, rng, unit, 1, k, 2, (3, 2)), unit, f"{kind}, batched")


@pytest.mark.parametrize("unit", DISTINCT_UNITS, ids=label)
def test_the_two_paths_agree_on_many_outputs(unit):
    for kind in KINDS:
        a, b, c = hard_inputs(kind, seeded(kind), unit, 37, 2 * unit.k, 150)
        expected = on_the_general_path(a, b, c, unit)
        for build in BUILDS:
            assert_same_bits(sb.mma(a, b, c, unit=unit, engine=build), expected, f"{build} {kind}")


@pytest.mark.parametrize("unit", A_FEW, ids=label)
@pytest.mark.parametrize("kind", KINDS)
def test_long_k(unit, kind):
    rng = seeded(kind)
    assert_builds_agree(*hard_inputs(kind, rng, unit, 2, 1031, 3), unit)
    assert_builds_agree(*hard_inputs(kind, rng, unit, 1, 523, 1, (5,)), unit)


@pytest.mark.parametrize("dtype", ["bf16", "tf32"])
def test_every_scale_across_the_edge_of_the_fast_path(dtype):
    unit, rng = sb.unit("h100", dtype), seeded(dtype)
    for _ in range(400):
        ea, eb = rng.integers(-75, 75, 2)
        ec = rng.choice([np.clip(ea + eb, -149, 125), rng.integers(-149, 126)])
        a, b, c = (
            sb.cast(
                rng.uniform(1, 2, shape) * rng.choice([-1, 0, 1], shape) * 2.0 ** (e - rng.integers(0, 3, shape)), f
            )
            for shape, e, f in [((2, 35), ea, dtype), ((35, 5), eb, dtype), ((2, 5), ec, "fp32")]
        )
        a[0, :16] = 0  # a block that only passes c on
        assert_builds_agree(a, b, c, unit, f"{ea} {eb} {ec}")


@pytest.mark.parametrize("seed", range(150))
def test_parameters_that_no_gpu_has(seed):
    rng = seeded(seed)
    operands = [f for f in FORMATS if TF32.holds(f)]
    total, block = [FP32, FP32, FP16][seed % 3], int(rng.choice([1, 2, 3, 4, 7, 8, 16, 24, 64, 300]))
    rule = AlignedSum(
        block,
        alignment_bits=int(rng.choice([rng.integers(0, 41), rng.integers(20, 31)])),
        exponent_floor=int(rng.choice([-300, -133, -21, 0])),
        result_bits=int(rng.choice([total.fraction_bits, rng.integers(1, total.fraction_bits + 1)])),
        rounding=ROUNDINGS[seed % 5],
    )
    a, b = (operands[i] for i in rng.integers(len(operands), size=2))
    unit = dataclasses.replace(A_FEW[0], a=a, b=b, accumulator=total, k=block * (1 + seed % 2), arithmetic=rule)
    for kind in KINDS:
        assert_builds_agree(*hard_inputs(kind, rng, unit, 1, unit.k + 3, 3), unit, f"{kind} {rule}")
        x, y, c = hard_inputs(kind, rng, unit, 8, unit.k + 3, 70)
        assert_same_bits(sb.mma(x, y, c, unit=unit), on_the_general_path(x, y, c, unit), f"{kind} {rule}")


@pytest.mark.parametrize("unit", A_FEW, ids=label)
@pytest.mark.parametrize(("m", "k", "n"), [(300, 530, 600), (1, 700, 9000), (5000, 300, 3), (13, 40_000, 7)])
def test_any_thread_count_and_tiling(unit, m, k, n):
    rng = seeded(m, k, n)
    a, b, c = normal(rng, (m, k), unit.a), normal(rng, (k, n), unit.b), normal(rng, (m, n), unit.accumulator)
    a[-1, k // 2], b[k // 3, -1] = np.nan, np.inf
    first = sb.mma(a, b, c, unit=unit, threads=1)
    rows, columns = [rng.integers(m), m - 1], [rng.integers(n)]
    sample = np.ix_(rows, columns)
    assert_same_bits(first[sample], sb.mma(a[rows], b[:, columns], c[sample], unit=unit, engine="reference"))
    assert_same_bits(first, on_the_general_path(a, b, c, unit))
    for build, threads in zip(BUILDS * 4, (2, 3, 7, 64), strict=False):
        assert_same_bits(sb.mma(a, b, c, unit=unit, engine=build, threads=threads), first)
        assert_same_bits(sb.mma(a, np.asfortranarray(b), c, unit=unit, engine=build, threads=threads), first)
