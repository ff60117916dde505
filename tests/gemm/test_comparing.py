import hashlib
import math

import numpy as np
import pytest

import samebits as sb
from samebits.gemm.comparing import compare
from samebits.gemm.exact import exact_product
from tests.helpers import KINDS, hard_inputs, seeded


@pytest.mark.parametrize("kind", KINDS)
def test_the_exact_product_is_within_a_float64_step_of_fsum(kind):
    a, b, _ = hard_inputs(kind, seeded(kind), sb.unit("h100", "bf16"), 6, 50, 7)
    got, x, y = exact_product(a, b), sb.cast(a, "fp64"), sb.cast(b, "fp64")
    for i, j in np.ndindex(got.shape):
        if np.isfinite(x[i]).all() and np.isfinite(y[:, j]).all():
            expected = math.fsum(x[i] * y[:, j])
            assert abs(got[i, j] - expected) <= math.ulp(expected)
        else:
            assert np.isnan(got[i, j])


def test_the_exact_product_survives_cancellation():
    a, b = sb.cast([2.0**120, 2.0**-100, -(2.0**120)], "bf16"), sb.cast([2.0**120, -3, 2.0**120], "bf16")
    assert exact_product(a, b) == -3 * 2.0**-100


def test_figures():
    tiny = 2.0**-24
    result, other = np.float16([3, 4, -tiny, np.nan, 0.0]), np.float16([3, 4 + 2**-8, 2 * tiny, 1, -0.0])
    found = compare(result, other, np.array([0, 4, -tiny, 1, 0]))
    assert (found.max_error, found.not_finite, found.differing, found.max_ulps) == (3, 1, 4, 3)
    assert found.relative_error == 3 / math.hypot(4, tiny)
    assert found.sha256 == hashlib.sha256(result.tobytes()).hexdigest()
