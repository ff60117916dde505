"""Each rule of the arithmetic by an input small enough to check on paper, on every engine."""

import numpy as np
import pytest

import samebits as sb
from samebits.compiled import BUILDS
from samebits.formats.format import BF16, FORMATS
from samebits.reference.numbers import decode, encode
from tests.helpers import bits, from_hex

INF, NAN = float("inf"), float("nan")
HALF = {"accumulator": "fp16"}
CASES = {
    "volta cuts at 23 bits": ("v100", "fp16", {}, [1] * 3, [1, 2**-24, 2**-24], 0, 0x3F800000),
    "ampere keeps 24": ("a100", "fp16", {}, [1] * 3, [1, 2**-24, 2**-24], 0, 0x3F800001),
    "ampere cuts the 25th": ("a100", "fp16", {}, [1] + [0.5] * 4, [1] + [2**-24] * 4, 0, 0x3F800000),
    "hopper keeps it": ("h100", "fp16", {}, [1] + [0.5] * 4, [1] + [2**-24] * 4, 0, 0x3F800001),
    "the cut is on the magnitude": ("v100", "fp16", {}, [1, 1], [1, -(2**-24)], 0, 0x3F800000),
    "products are not normalised": ("v100", "fp16", {}, [1.5, 1, 1], [1.5, 2**-23, 2**-23], 0, 0x40100001),
    "so 1 * 2.25 differs from 1.5 * 1.5": ("v100", "fp16", {}, [1, 1, 1], [2.25, 2**-23, 2**-23], 0, 0x40100000),
    "zero times huge takes no part": ("h100", "bf16", {}, [0, 1], [2.0**100, 2**-30], 0, 0x30800000),
    "products may pass float32's range": ("h100", "bf16", {}, [2.0**127] * 2, [2.0**127, -(2.0**127)], 1, 0),
    "2^128 is Inf even toward zero": ("h100", "bf16", {}, [2.0**64], [-(2.0**64)], 0, 0xFF800000),
    "just less is finite": ("h100", "bf16", {}, [2.0**103], [1], 2.0**128 - 2.0**104, 0x7F7FFFFF),
    "fp16 overflows at 65520": ("h100", "fp16", HALF, [16], [1], 65504, 0x7C00),
    "an Inf stays for later blocks": ("v100", "fp16", HALF, [256, 0, 0, 0, -256], [256] * 5, 0, 0x7C00),
    "subnormal operands count": ("h100", "bf16", {}, [2.0**-130], [2.0**100], 0, 0x30800000),
    "negative zeros give +0": ("h100", "fp16", {}, [-0.0] * 16, [1] * 16, -0.0, 0),
    "underflow gives +0": ("h100", "bf16", {}, [-(2.0**-80)], [2.0**-70], 0, 0),
    "zero times Inf": ("h100", "fp16", {}, [0], [INF], 0, 0x7FFFFFFF),
    "opposite Infs": ("h100", "fp16", HALF, [1], [INF], -INF, 0x7FFF),
    "a NaN's sign is lost": ("a100", "fp16", {}, [1], [1], -NAN, 0x7FFFFFFF),
    "fp8 cuts c even with no products": ("h100", "e4m3", {}, [0], [0], 1 + 2**-13 + 2**-14, 0x3F800400),
    "but not through mma.sync": ("h100", "e4m3", {"instruction": "mma"}, [0], [0], 1 + 2**-23, 0x3F800001),
    "cdna1 sums exactly": ("mi100", "bf16", {}, [2.0**60, 2.0**-60], [2.0**60, 1], -(2.0**120), 0x21800000),
    "and its exact zero is +0": ("mi100", "bf16", {"k": 2}, [-0.0] * 2, [1] * 2, -0.0, 0),
    "an FMA chain's is not": ("mi100", "fp32", {"k": 1}, [-0.0], [1], -0.0, 0x80000000),
    "cdna2 flushes subnormals": ("mi250", "fp16", {}, [2**-15], [1], 0, 0),
    "cdna3 products overflow": ("mi300x", "bf16", {}, [2.0**64] * 2, [2.0**64, -(2.0**64)], 0, 0xFFC00000),
    "cdna3 underflows to -0": ("mi300x", "bf16", {"k": 4}, [-(2.0**-80)], [2.0**-80], 0, 0x80000000),
    "rdna3 floors a zero fp16 c": ("rdna3", "fp16", HALF, [2**-12, 2**-24], [2**-13, 2**-24], 0, 0),
    "rdna marks a NaN operand": ("rdna4", "fp16", HALF, [NAN], [1], 0, 0xFE3D),
    "the sum needs 33 bits": ("h100", "fp16", {}, [2 - 2**-10] * 16, [2 - 2**-10] * 16, 1.5, 0x4282E002),
    "tensor-cores-numerical-behavior, report 2": ("a100", "fp16", {}, [1] * 4, [2**-24] * 3 + [1], 2**-24, 0x3F800002),
}


@pytest.mark.parametrize("engine", ["reference", *BUILDS])
@pytest.mark.parametrize("case", CASES)
def test_rule(case, engine):
    gpu, dtype, choices, a, b, c, expected = CASES[case]
    assert hex(bits(sb.mma(a, b, c, unit=sb.unit(gpu, dtype, **choices), engine=engine))) == hex(expected)


@pytest.mark.parametrize("engine", ["reference", *BUILDS])
def test_matlab_tensor_core_issue_7(engine):
    a = from_hex("9b94 19f3 9a2e 1a67 9a25 9b4e 9b29 9a33 99e0 1a14 9914 99d1 9ae9 1b1a 9a9c 1b3a", BF16)
    b = from_hex("9aaf 99f3 9acc 1b7c 19ed 1b25 9a1b 9a20 9af7 9a48 1ae1 1b32 1b12 1b0e 9a68 1735", BF16)
    assert bits(sb.mma(a, b, unit=sb.unit("h100", "bf16"), engine=engine)) == 0x0000000B


@pytest.mark.parametrize("format", [f for f in FORMATS if f.word.itemsize <= 2], ids=str)
def test_every_code_decodes_as_numpy_reads_it(format):
    with np.errstate(invalid="ignore"):
        values = np.arange(2 * format.sign_bit).astype(format.word).view(format.dtype).astype(float).tolist()
    for code, value in enumerate(values):
        x = decode(code, format)
        size = x.significand * 2.0**x.scale if x.kind == "finite" else float(x.kind)
        assert repr(-size if x.negative else size) == repr(value)
        assert x.kind == "nan" or encode(x, format) == code
