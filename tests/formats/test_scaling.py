import numpy as np
import pytest

import samebits as sb
from samebits.formats.format import SCALED_FORMATS
from samebits.formats.scaling import held
from tests.helpers import assert_same_bits, bits, seeded


def test_mx_scales_come_from_the_largest_exponent():
    x = np.zeros(130)
    x[[0, 1, 32, 33, 96, 128]] = 7.9, -1.3, 2.0**-10, 2.0**-11, np.inf, 2.0**200
    values, scales = sb.quantize(x, "mxfp4")
    assert bits(scales).tolist() == [127, 127 - 12, 0, 255, 254]
    assert sb.cast(values, "fp64")[[0, 1, 32, 33, 128]].tolist() == [6, -1.5, 4, 2, 6]


def test_nvfp4_scales_are_e4m3():
    values, scales = sb.quantize([[10, -5] + [0] * 14 + [1e6]], "nvfp4")
    assert sb.cast(scales, "fp64").tolist() == [[1.625, 448]]
    assert sb.cast(values, "fp64")[0, [0, 1, 16]].tolist() == [6, -3, 6]


@pytest.mark.parametrize("format", SCALED_FORMATS, ids=str)
def test_matmul_quantises_or_takes_scales(format):
    rng = seeded(format.name)
    a, b = rng.standard_normal((2, 5, 150)), rng.standard_normal((150, 7))
    (x, scale_a), (y, scale_b) = sb.quantize(a, format.name), sb.quantize(b, format.name, axis=0)
    d = sb.mma(x, y, unit=sb.unit("b200", format.name), scale_a=scale_a, scale_b=scale_b)
    assert_same_bits(sb.matmul(a, b, gpu="b200", dtype=format.name), d)
    assert_same_bits(sb.matmul(x, y, gpu="rtx5090", scale_a=scale_a, scale_b=scale_b), d)
    assert_same_bits(sb.matmul(a[0, 0], b[:, 0], gpu="b200", dtype=format.name), d[0, 0, 0])
    assert np.abs(held(a, format, -1) - a).max() <= np.abs(a).max() / 4


def test_scales_multiply_their_own_blocks():
    unit, ones = sb.unit("b200", "mxfp8"), [1] * 40
    assert sb.mma(ones, ones, 1, unit=unit, scale_a=[2, 4], scale_b=[0.5, 8]) == 1 + 32 + 8 * 32
    assert sb.mma(ones, ones, unit=sb.unit("b200", "nvfp4"), scale_a=1.5, scale_b=[1, -2, 0]) == 1.5 * 48


def test_tensors(torch):
    values, scales = sb.quantize(torch.ones(2, 64), "mxfp8")
    assert (values.dtype, scales.dtype) == (torch.float8_e4m3fn, torch.float8_e8m0fnu)
    assert sb.matmul(values, values.T, gpu="b200", scale_a=scales, scale_b=scales.T).tolist() == [[64, 64]] * 2


X, S = sb.quantize(np.ones((64, 64)), "mxfp8")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: sb.quantize(X, "e4m3"), "has no scales"),
        (lambda: sb.quantize(X, "mxfp8", axis=2), "no axis 2"),
        (lambda: sb.mma(X, X, unit=sb.unit("b200", "mxfp8"), scale_a=S), "needs both"),
        (lambda: sb.mma(X, X, unit=sb.unit("b200", "e4m3"), scale_a=S, scale_b=S.T), "block-scaled format"),
        (lambda: sb.mma(X, X, unit=sb.unit("b200", "mxfp8"), scale_a=3, scale_b=1), "not a value of e8m0"),
        (lambda: sb.matmul(X, X, gpu="b200", scale_a=S, scale_b=S), r"scale_b has shape \(64, 2\).*\(2, 64\)"),
        (lambda: sb.matmul(X, X, gpu="b200", scale_a=np.ones((64, 2)), scale_b=S.T), "float64 scales"),
        (lambda: sb.matmul(X, X, gpu="h100", scale_a=S, scale_b=S.T), "h100 has no unit for mxfp8"),
    ],
)
def test_bad_arguments(call, words):
    with pytest.raises(sb.SamebitsError, match=words):
        call()
