import numpy as np
import pytest

import samebits as sb
from tests.helpers import assert_same_bits, seeded

UNIT = sb.unit("h100", "fp16")


def test_two_words_keep_the_cross_terms_and_drop_the_smallest():
    x = [1 + 2.0**-15]
    assert [sb.multiword_matmul(x, x, words=words, unit=UNIT) for words in (1, 2)] == [1, 1 + 2.0**-14]
    assert sb.multiword_matmul(x, [1], words=1, unit=UNIT, rounding="up") == 1 + 2.0**-10


def test_rows_and_columns_are_scaled_apart():
    rng = seeded()
    a, b = rng.standard_normal((2, 4, 50)), rng.standard_normal((50, 3))
    rows, columns = 2.0 ** np.array([[-500], [0], [300], [7]]), 2.0 ** np.array([400, -400, 0])
    a[0, 1] = 0
    expected = sb.multiword_matmul(a, b, words=3, unit=UNIT) * rows * columns
    assert_same_bits(sb.multiword_matmul(a * rows, b * columns, words=3, unit=UNIT), expected)


@pytest.mark.parametrize(("dtype", "k"), [("bf16", 1), ("bf16", 16), ("tf32", 4)])
def test_words_that_round_up_do_not_overflow(dtype, k):
    x = np.full(k, 1 - 2.0**-13)
    assert sb.multiword_matmul(x, x, words=1, unit=sb.unit("h100", dtype)) == k


def test_no_terms():
    assert_same_bits(sb.multiword_matmul(np.ones((2, 0)), np.ones((0, 3)), words=2, unit=UNIT), np.zeros((2, 3)))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"words": 0}, "words must be"),
        ({"a": [np.inf]}, "a holds Inf or NaN"),
        ({"b": [1, 2]}, "K does not match"),
        ({"rounding": "rz"}, "unknown rounding"),
        ({"unit": sb.unit("b200", "nvfp4")}, "unscaled operands"),
    ],
)
def test_bad_arguments(change, words):
    with pytest.raises(sb.SamebitsError, match=words):
        sb.multiword_matmul(**{"a": [1], "b": [1], "words": 2, "unit": UNIT} | change)
