"""A Triton GEMM in several forms. `python -m tests.testing.triton_gemm FILE [GPU]` saves their results: from
the real device, or with a GPU named, from the interpreter. triton_on_h100.npz is the first kind, from an H100."""

import contextlib
import sys

import numpy as np
import torch
import triton
import triton.language as tl

import samebits as sb
from samebits.formats.arrays import like
from tests.hardware.calls import operand

M, N, K = 64, 32, 256


@triton.jit
def gemm(a, b, d, n: tl.constexpr, k: tl.constexpr, rows: tl.constexpr, depth: tl.constexpr, form: tl.constexpr):
    i, j, ks = tl.program_id(0) * rows + tl.arange(0, rows), tl.arange(0, n), tl.arange(0, depth)
    total = tl.zeros((rows, n), tl.float16 if form == "half" else tl.float32)
    for first in range(0, k, depth):
        x, y = tl.load(a + i[:, None] * k + first + ks), tl.load(b + j * k + first + ks[:, None])
        if form == "add":
            total += tl.dot(x, y)
        elif form == "ieee":
            total = tl.dot(x, y, total, input_precision="ieee")
        elif form == "half":
            total = tl.dot(x, y, total, out_dtype=tl.float16)
        elif form == "promote":
            total = tl.dot(x, y, total, max_num_imprecise_acc=64)
        else:
            total = tl.dot(x, y, total)
    tl.store(d + i[:, None] * n + j, total.to(d.dtype.element_ty))


FORMS = [(dtype, "fp32", form) for dtype in ("bf16", "fp16", "fp32", "e4m3", "e5m2") for form in ("chain", "add")]
FORMS += [("bf16", "bf16", "add"), ("fp16", "fp16", "chain"), ("fp16", "fp16", "half"), ("fp16", "e4m3", "chain")]
FORMS += [("fp32", "fp32", "ieee"), ("e4m3", "fp32", "promote")]


def values(seed, rows):
    """Of so wide a range that even fp8's sums are rounded."""
    x, y = (operand(each, range(rows), range(K)) for each in (seed, seed + 2))
    return x * 2.0 ** np.floor(2 * y)


def results(device, forms=FORMS):
    anchor, found = torch.zeros(1, device=device), {}
    for dtype, out, form in forms:
        a, b = (like(sb.cast(values(seed, size), dtype), anchor) for seed, size in ((1, M), (2, N)))
        for rows in (64, 16):
            d = like(sb.cast(np.zeros((M, N)), out), anchor)
            gemm[(M // rows,)](a, b, d, N, K, rows, 64 if dtype == "fp32" else 128, form)
            found[f"{dtype} {out} {form} {rows}"] = d.view(torch.uint8).cpu().numpy()[::4]
    return found


if __name__ == "__main__":
    _, path, *gpu = sys.argv
    with sb.testing.triton_interpreter(*gpu) if gpu else contextlib.nullcontext():
        np.savez_compressed(path, **results("cpu" if gpu else "cuda"))
