"""Stochastic rounding, casts to e8m0, the rules for an MX scale, and packed fp4."""

import numpy as np
import pytest

import samebits as sb
from tests.helpers import assert_same_bits, seeded


@pytest.mark.parametrize("mode", ["stochastic", "stochastic_odd", "stochastic_fast", "stochastic_fastest"])
@pytest.mark.parametrize(
    ("dtype", "theirs"), [("bf16", "bfloat16"), ("fp16", "binary16"), ("e4m3", "ocp_e4m3"), ("e2m1", "ocp_e2m1")]
)
@pytest.mark.parametrize("width", [1, 3, 13])
def test_stochastic_rounding_is_gfloats(mode, dtype, theirs, width):
    gfloat, formats = pytest.importorskip("gfloat"), pytest.importorskip("gfloat.formats")
    rng, info = seeded(mode, dtype, width), getattr(formats, f"format_info_{theirs}")
    x = rng.integers(-(1 << 15), 1 << 15, 4000) * 2.0 ** rng.integers(-35, 3, 4000)
    random, rounding = rng.integers(0, 1 << width, 4000), gfloat.RoundMode[mode.title().replace("_", "")]
    for saturate in (True, False) if dtype != "e2m1" else (True,):
        found = sb.cast(x, dtype, rounding=mode, saturate=saturate, random_bits=random, random_width=width)
        expected = gfloat.round_ndarray(info, x, rounding, saturate, random, width)
        np.testing.assert_array_equal(found.astype(float), expected)


def test_e8m0_to_nearest_is_pytorchs(torch):
    x = torch.from_numpy(seeded("e8m0").integers(1 << 7, 1 << 15, 9000).astype(np.int16)).view(torch.bfloat16).float()
    x = torch.cat([x, -x, torch.tensor([0, 1.5, torch.inf])])
    assert sb.cast(x, torch.float8_e8m0fnu).view(torch.uint8).equal(x.to(torch.float8_e8m0fnu).view(torch.uint8))


def test_e8m0_down_and_up():
    x = [0, 1e-60, 1, 1.125, -5, 1e39, np.inf, np.nan]
    assert sb.cast(x, "e8m0", rounding="up").view(np.uint8).tolist() == [0, 0, 127, 128, 130, 255, 255, 255]
    assert sb.cast(x, "e8m0", rounding="down", saturate=True).view(np.uint8).tolist() == [
        0,
        0,
        127,
        127,
        129,
        254,
        254,
        255,
    ]


@pytest.mark.parametrize(
    ("rule", "exponents"),
    [("floor", [0] * 6), ("even", [0, 0, 0, 0, 1, 1]), ("rceil", [0, 0, 0, 1, 1, 1]), ("ceil", [0, 1, 1, 1, 1, 1])],
)
def test_the_four_rules_for_an_mx_scale(rule, exponents):
    scales = sb.quantize(np.float32([256, 300, 448, 450, 496, 500])[:, None], "mxfp8", scale_rounding=rule)[1]
    assert np.log2(scales.astype(float)).ravel().tolist() == exponents


def test_packed_fp4_goes_out_and_in(torch):
    values, scales = sb.quantize(seeded("fp4").standard_normal((6, 64)), "mxfp4")
    packed = sb.cast(values, torch.float4_e2m1fn_x2)
    found = sb.matmul(packed, packed.T, gpu="b200", scale_a=scales, scale_b=scales.T)
    assert_same_bits(found.numpy(), sb.matmul(values, values.T, gpu="b200", scale_a=scales, scale_b=scales.T))
    assert sb.cast([0.5, -6], torch.float4_e2m1fn_x2).view(torch.uint8).tolist() == [0xF1]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"rounding": "stochastic"}, "needs random_bits"),
        ({"random_bits": np.uint8(1)}, "are for stochastic rounding"),
        ({"rounding": "stochastic", "random_bits": [1, 2]}, "random_width"),
        ({"rounding": "stochastic", "random_bits": [1, 4], "random_width": 2}, r"from 0 to 2\^2 - 1"),
        ({"rounding": "stochastic", "random_bits": np.uint8([1, 2, 3])}, "does not broadcast"),
    ],
)
def test_bad_random_bits_are_named(options, words):
    with pytest.raises(sb.SamebitsError, match=words):
        sb.cast([1.1, 2.2], "bf16", **options)
