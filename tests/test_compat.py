from types import SimpleNamespace

import numpy as np
import pytest

import samebits as sb
from samebits import compat
from tests.helpers import assert_same_bits, seeded

A, B, C = (seeded(shape).standard_normal(shape) for shape in [(9, 64), (64, 8), (9, 8)])
LATE = {"neab": 1, "frmode": "rne", "late_partial_sum": 1, "prd_limit": 1, "c_min_exp_limit": 1}


@pytest.mark.parametrize(
    ("name", "gpu", "informat", "dtype"),
    [
        ("A100TC", "a100", "bfloat16", "bf16"),
        ("A2TC", "a2", "half", "fp16"),
        ("A30TC", "a30", "tensorfloat32", "tf32"),
        ("AdaTC", "ada", "fp8-e4m3", "e4m3"),
        ("L40STC", "l40s", "e5m2", "e5m2"),
        ("H100TC", "h100", "FP8-E5M2", "e5m2"),
        ("H200TC", "h200", "binary16", "fp16"),
        ("B200TC", "b200", "e4m3", "e4m3"),
        ("RTXPRO6000TC", "rtx5090", "tf32", "tf32"),
        ("MI100MC", "mi100", "bf16", "bf16"),
        ("MI210MC", "mi210", "bf16", "bf16"),
        ("MI250MC", "mi250", "fp16", "fp16"),
        ("MI300AMC", "mi300x", "xf32", "tf32"),
        ("MI300XMC", "mi300x", "fp8", "e4m3fnuz"),
        ("MI300XMC", "mi300x", "bf8", "e5m2fnuz"),
    ],
)
def test_alpha_scales_a_before_it_is_rounded(name, gpu, informat, dtype):
    a, b = (sb.cast(x, dtype, rounding="toward_zero" if dtype == "tf32" else "nearest_even") for x in (0.3 * A, B))
    expected = sb.mma(a, b, sb.cast(-1.7 * C, "fp32", rounding="toward_zero"), unit=sb.unit(gpu, dtype))
    assert_same_bits(getattr(compat, name)(0.3, A, B, -1.7, C, informat), np.float64(expected))


def test_an_fp16_output_an_empty_c_and_scalars():
    expected = sb.mma(np.float16(A), np.float16(B), np.float16(C), unit=sb.unit("v100", "fp16", accumulator="fp16"))
    assert_same_bits(compat.V100TC(1, A, B, 1, C, "binary16"), np.float64(expected))
    for c in (0, [], None):
        assert compat.H100TC(2, 3, 4, 5, c, "fp16", "single").tolist() == [[24]]


@pytest.mark.parametrize(
    ("model", "informat", "params"),
    [
        ("A100TC", "fp16", {"fma": 8.0, "neab": 1, "frmode": "rz", "min_exp_limit": -132}),
        ("AdaTC", "e4m3", {"fma": 16, "neab": -10}),
        ("B200TCRN", "bf16", SimpleNamespace(fma=16, neab=2, frmode="RNE")),
        ("MI100MC", "fp16", {"fma": 4, "correct_rounding": 1, "frmode": "rne"}),
        ("MI250MC", "fp16", {"fma": 4, "pair_wise_sum": 1, "frmode": "rne", "in_subnormals": 0, "out_subnormals": 0}),
        ("MI300XMC", "fp16", {"fma": 8, **LATE}),
        ("MI300XMC", "bf8", {"fma": 16, **LATE, "global_alignment": 0, "odd_even_grouping": 1, "fp8_fnuz": 1}),
    ],
)
def test_the_toolboxs_parameters_give_its_gpus(model, informat, params):
    wide = A * 2.0 ** seeded().integers(-12, 4, A.shape)
    expected = getattr(compat, model)(1, wide, B, 1, C, informat, "fp32")
    assert_same_bits(compat.CustomTC(1, wide, B, 1, C, informat, "fp32", params), expected)


def test_the_sticky_bit_and_normalised_products():
    def block(a, b, **params):
        widths = {"NoExpBitsIn": 5, "NoManBitsIn": 10, "NoExpBitsOut": 8, "NoManBitsOut": 23}
        return compat.Generic_BFMA_TC(a, b, 0, widths | params)

    tiny = [1, 2.0**-15, 2.0**-15]
    assert [block(tiny, tiny, stkbitenabled=on) for on in (0, 1)] == [1, 1 + 2.0**-23]
    a, b = [1.5, 1, 1], [1.5, 2.0**-23, 2.0**-23]
    assert [block(a, b, denorm_prd=on) for on in (0, 1)] == [2.25, 2.25 + 2.0**-22]


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"fma": 4, "naeb": 1}, "did you mean neab"),
        ({"neab": 1}, "needs fma"),
        ({"fma": 0}, "fma is the block"),
        ({"fma": 4.5}, "fma must be a whole number"),
        ({"fma": 4, "frmode": "up"}, "frmode must be .*'up'$"),
        ({"fma": 4, "late_partial_sum": 1, "armode": "rz"}, "need armode 'rd'"),
        ({"fma": 4, "global_alignment": 0}, "structure flags"),
        (4, "params must be"),
    ],
)
def test_bad_parameters(params, words):
    with pytest.raises(sb.SamebitsError, match=words):
        compat.CustomTC(1, A, B, 0, 0, "fp16", "fp32", params)


@pytest.mark.parametrize("how", [{}, {"squeeze_me": True}, {"struct_as_record": False}, {"simplify_cells": True}])
def test_a_workspace_however_scipy_loads_it(how, tmp_path):
    io, params = pytest.importorskip("scipy.io"), {"fma": 8.0, "neab": 1.0, "frmode": "rne"}
    io.savemat(tmp_path / "w.mat", {"params": params, "informat": "binary16"})
    saved = io.loadmat(tmp_path / "w.mat", **how)
    expected = compat.CustomTC(1, A, B, 1, C, "fp16", "fp32", params)
    assert_same_bits(compat.CustomTC(1, A, B, 1, C, saved["informat"], "fp32", saved["params"]), expected)


def test_both_ways_to_name_a_format_work_in_both_places():
    expected = compat.H100TC(1, A, B, 0, 0, "binary16", "binary32")
    assert_same_bits(compat.H100TC(1, A, B, 0, 0, np.float16, "float32"), expected)
    assert_same_bits(sb.matmul(A, B, gpu="h100", dtype="binary16", out_dtype="binary32").astype(float), expected)
