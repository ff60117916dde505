"""`matmul` with integers, sparsity and float32 block scales."""

import numpy as np
import pytest

import samebits as sb
from tests.helpers import assert_same_bits, seeded


@pytest.mark.parametrize(
    ("left", "right"), [((700,), (700,)), ((3, 5, 700), (700,)), ((700,), (2, 700, 4)), ((5, 0), (0, 2))]
)
def test_integers_give_the_exact_product(left, right):
    a, b = seeded("a").integers(0, 256, left, np.uint8), seeded("b").integers(-128, 128, right, np.int8)
    assert_same_bits(sb.matmul(a, b, gpu="a100", bias=7), (a.astype(np.int64) @ b + 7).astype(np.int32))


def test_a_long_sum_wraps_or_is_clamped_on_the_way():
    a = np.full(140_032, -128, np.int8)
    b = np.concatenate([a[:-32], np.ones(32, np.int8)])
    assert sb.matmul(a, b, gpu="h100") == 140_000 * 2**14 - 32 * 128 - 2**32
    assert sb.matmul(a, b, gpu="h100", saturate=True) == 2**31 - 1 - 32 * 128


def test_a_sparse_instruction_adds_twice_as_many_columns_at_once():
    a, b, _ = sb.testing.hard_inputs(8, 8, 64, "bf16")
    a[:, 1::2] = 0
    found = sb.matmul(a, b, gpu="h100", out_dtype="fp32", sparse=True)
    assert_same_bits(found, sb.matmul(a[:, ::2], b[::2], gpu="h100", out_dtype="fp32"))
    assert (found != sb.matmul(a, b, gpu="h100", out_dtype="fp32")).any()


def test_a_checkpoints_scales_are_taken_as_they_are():
    rng = seeded("checkpoint")
    x, weight = (sb.cast(rng.uniform(-448, 448, (rows, 300)), "e4m3") for rows in (5, 200))
    of_x, weight_scale_inv = rng.random((5, 3), np.float32), rng.random((2, 3), np.float32)
    found = sb.matmul(x, weight.T, gpu="h100", scale_a=of_x, scale_b=weight_scale_inv.T)
    by_column = weight_scale_inv.T.repeat(128, 1)[:, :200]
    assert_same_bits(
        found, sb.matmul(x, weight.T, gpu="h100", scale_a=of_x, scale_b=by_column, plan=sb.Plan(scaling="joint"))
    )
    exact = (x.astype(float) * of_x.repeat(128, 1)[:, :300]) @ (weight.T.astype(float) * by_column.repeat(128, 0)[:300])
    assert np.abs(found - exact).max() < np.abs(exact).max() / 500


BYTES, HALVES, FP8 = np.ones((4, 4), np.int8), np.ones((4, 4), np.float16), sb.cast(np.ones((256, 256)), "e4m3")
SCALES = {"scale_a": np.ones((256, 2), np.float32), "scale_b": np.ones((2, 2), np.float32)}


@pytest.mark.parametrize(
    ("a", "b", "options", "words"),
    [
        (BYTES, BYTES, {"bias": 0.5}, "int32 bias"),
        (BYTES, BYTES, {"bias": 2**31}, "int32 bias"),
        (BYTES, BYTES, {"out_dtype": "fp32"}, "is int32"),
        (BYTES, BYTES, {"scale_a": 2}, "no plan, scales"),
        (BYTES, BYTES, {"gpu": "a100", "saturate": True}, "not known"),
        (HALVES, HALVES, {"saturate": True}, "for int8"),
        (HALVES, HALVES, {"sparse": True}, r"at most 2 nonzero values in each 4 of a's row, found 4 from \[0, 0\] on"),
        (HALVES * 0, HALVES, {"sparse": True, "gpu": "mi300x"}, "no sparse form"),
        (HALVES * 0, HALVES * np.inf, {"sparse": True}, "undetermined"),
        (FP8, FP8, SCALES | {"scale_a": np.ones((3, 2), np.float32)}, "for each of 256 rows"),
        (FP8, FP8, SCALES | {"scale_a": np.ones((3, 2, 2), np.float32)}, "batch"),
        (FP8, FP8, SCALES | {"plan": sb.Plan([sb.Split(64)])}, "whole blocks"),
        (FP8, FP8, SCALES | {"dtype": "fp16"}, "need fp8"),
    ],
)
def test_bad_arguments_are_named(a, b, options, words):
    with pytest.raises(sb.SamebitsError, match=words):
        sb.matmul(a, b, **{"gpu": "h100"} | options)
