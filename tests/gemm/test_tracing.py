import numpy as np
import pytest

import samebits as sb
from tests.helpers import DISTINCT_UNITS, KINDS, assert_same_bits, hard_case, label, seeded


@pytest.mark.parametrize("unit", DISTINCT_UNITS, ids=label)
def test_a_trace_ends_where_mma_does(unit):
    for kind in KINDS:
        case = hard_case(kind, seeded(kind), unit, 1, unit.k + 3, 1)
        trace = sb.trace(**case)
        assert_same_bits(trace.result, sb.mma(**case)[0, 0], kind)
        assert f"bits {unit.accumulator.hex(trace.bits)}" in str(trace)
        assert repr(float.fromhex(trace.as_data()["result"])) == repr(float(trace.result))


def test_the_text_shows_what_was_lost():
    assert str(sb.trace([1, 1, 0], [1, 3 * 2**-24, 5], unit=sb.unit("v100", "fp16"))) == (
        "volta mma fp16 x fp16 + fp32, k=4 (published)\n"
        "\n"
        "block 1: exponent 0, so terms are cut to multiples of 2^-23\n"
        "  term        a  b               value      exponent  kept     lost\n"
        "  sum so far                     0                    0\n"
        "  k=0         1  1               0x1p+0     0         0x1p+0\n"
        "  k=1         1  1.78813934e-07  0x1.8p-23  -14       0x1p-23  0x1p-24\n"
        "  k=2         0  5               0                    0\n"
        "  the kept parts add up to 0x1.000002p+0\n"
        "  rounded toward zero (23 fraction bits): 0x1.000002p+0 = 1.00000012\n"
        "\n"
        "result  0x1.000002p+0 = 1.00000012  bits 0x3f800001\n"
        "exact   0x1.000003p+0 = 1.00000018\n"
        "error   -5.96046448e-08 = -0.5 ulp"
    )


def test_the_steps_of_an_instruction_built_from_two():
    steps = sb.trace(np.ones(32), np.ones(32), 1, unit=sb.unit("h100", "e4m3", instruction="mma")).as_data()["steps"]
    assert [step["result"] for step in steps] == ["0x1p+4", "0x1p+5", "0x1.08p+5"]
    assert [term["term"] for term in steps[1]["terms"][:5]] == ["sum so far", 2, 3, 6, 7]


def test_no_terms():
    assert sb.trace([], [], -0.0, unit=sb.unit("h100", "fp16")).bits == 0x80000000


@pytest.mark.parametrize(
    ("a", "b", "c", "words"),
    [
        ([1, 2], [1], 0, "K does not match"),
        (np.ones((2, 2)), [1, 1], 0, "pick a row or column"),
        ([1], [1], [1, 2], "one number"),
        (np.array([0.1]), [1], 0, "not a value of fp16"),
    ],
)
def test_bad_arguments(a, b, c, words):
    with pytest.raises(sb.SamebitsError, match=words):
        sb.trace(a, b, c, unit=sb.unit("h100", "fp16"))
