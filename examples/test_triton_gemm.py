"""A Triton GEMM tested on a CPU with no tolerance, as four GPUs. A variant that takes K's tiles backwards stays within
rounding error, but its bits give it away. Run `pytest examples/test_triton_gemm.py`, with the `triton` extra."""

import os

os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported

import pytest
import torch
import triton
import triton.language as tl

import samebits as sb

pytestmark = pytest.mark.parametrize("gpu", ["a100", "h100", "b200", "mi300x"])


@triton.jit
def kernel(a, b, d, M, N, K: tl.constexpr, TILE: tl.constexpr, BACKWARDS: tl.constexpr):
    i = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    j = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    acc = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, K, TILE):
        k = ((K - 1) // TILE * TILE - start if BACKWARDS else start) + tl.arange(0, TILE)
        x = tl.load(a + i * K + k[None, :], (i < M) & (k[None, :] < K), 0.0)
        y = tl.load(b + k[:, None] * N + j, (k[:, None] < K) & (j < N), 0.0)
        acc = tl.dot(x, y, acc)
    tl.store(d + i * N + j, acc, (i < M) & (j < N))


def run(gpu, kind, backwards=False, m=70, n=90, k=200):
    a, b, _ = sb.testing.hard_inputs(m, n, k, torch.float16, kind=kind)
    d = torch.empty(m, n)
    with sb.testing.triton_interpreter(gpu):
        kernel[triton.cdiv(m, 64), triton.cdiv(n, 64)](a, b, d, m, n, k, TILE=64, BACKWARDS=backwards)
    return d, a, b


@pytest.mark.parametrize("kind", ["normal", "wide range", "cancelling", "inf and nan"])
def test_every_bit_is_right(gpu, kind):
    sb.testing.assert_matmul(*run(gpu, kind), gpu=gpu)


def test_the_wrong_order_is_caught(gpu):
    d, a, b = run(gpu, "normal", backwards=True)
    sb.testing.assert_within_bound(d, a, b, gpu=gpu)  # a tolerance lets it through
    with pytest.raises(AssertionError, match="values differ"):
        sb.testing.assert_matmul(d, a, b, gpu=gpu)
