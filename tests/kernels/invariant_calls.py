"""Small calls of the invariant kernels, on ragged shapes, which between them take every path."""

import hashlib

import numpy as np

from samebits.kernels.invariant import attention, products, rows
from tests.helpers import normal, seeded
from tests.tile.programs import Call, empty


def digest(outputs):
    return hashlib.sha256(b"".join(x.tobytes() for x in outputs)).hexdigest()[:16]


def attending(format, size, queries, keys, *, causal=False, masked=False, groups=1, cap=0.0):
    rng = seeded("invariant attention", size, queries, keys)
    q, (k, v) = normal(rng, (2, 2, queries, size), format), (normal(rng, (2, 1, keys, size), format) for _ in "kv")
    described = [None, None, None]
    if masked:  # the first sequence has 5 keys of padding, and a cache has dropped some of the second's
        bias = normal(rng, (2, 1, queries, keys), format)
        bias[0, ..., :5], bias[..., 5 : keys - 9] = -np.inf, 0
        ranges = np.int32([[5, 5, keys - 9, keys], [0, 5, keys - 9, keys]])[:, None].repeat(-(-queries // 128), 1)
        described = [bias, ranges, np.int32([5, -4000 if groups > 1 else 0])]
    form = attention.Form(size, size, size**-0.5, cap, causal)
    if groups == 1:
        return Call(
            attention.attention, [q, k, v, *described, empty(format, 2, 2, 1, queries, size), None, None, form], (6,)
        )
    parts = [empty("fp32", 2, 2, groups, queries, *more) for more in ((size,), (), ())]
    return Call(attention.attention, [q, k, v, *described, *parts, form], (6, 7, 8))


def calls(scale=1):
    rng, m = seeded("invariant calls"), 5 * scale

    def some(format, *shape):
        return normal(rng, shape, format)

    experts = [some("bf16", 192, 72), some("bf16", 2, 40, 72).transpose(0, 2, 1), np.int32([1, 0, 2])]
    parts = [some("fp32", 2, 1, 3, m, 24), some("fp32", 2, 1, 3, m), abs(some("fp32", 2, 1, 3, m))]
    scales = [some("bf16", 1208), some("bf16", 1208)]
    return {
        "experts": Call(products.grouped_gemm, [*experts, empty("bf16", 192, 40)], (3,)),
        "float32": Call(
            products.float32_gemm, [some("fp32", 2, 9, m), some("fp32", 2, 9, 21), empty("fp32", 2, m, 21)], (2,)
        ),
        "mean": Call(rows.row_sums, [some("fp32", m, 2100), empty("fp32", m), True], (1,)),
        "layers": Call(rows.layer_sums, [some("bf16", 3, m, 40), empty("bf16", m, 40), False], (1,)),
        "layer norm": Call(rows.norm, [some("bf16", m, 1208), empty("bf16", m, 1208), *scales, 1e-5, True], (1,)),
        "rms norm": Call(rows.norm, [some("fp16", m, 77), empty("fp16", m, 77), None, None, 1e-6, False], (1,)),
        "softmax": Call(rows.softmax, [some("bf16", m, 1031), empty("fp32", m, 1031), False], (1,)),
        "log softmax": Call(rows.softmax, [some("fp32", m, 1032), empty("fp32", m, 1032), True], (1,)),
        "causal": attending("bf16", 64, 130 + m, 130 + m, causal=True),
        "masked": attending("fp16", 32, m, 300, masked=True, cap=3.0),
        "groups": attending("bf16", 128, m, 150, masked=True, groups=2),
        "wide heads": attending("bf16", 256, m, 70),
        "merge": Call(attention.merge, [*parts, empty("bf16", 2, 1, m, 24)], (3,)),
    }


def held_calls(scale=1):
    """The calls whose kernels are compiled for a number of blocks."""
    rng, m = seeded("held calls"), 5 * scale
    x, weight, wide = normal(rng, (m, 4088), "bf16"), normal(rng, 4088, "bf16"), normal(rng, (m, 7201), "fp32")
    return {
        "held norm": Call(
            rows.norm, [x, empty("bf16", m, 4088), weight, None, 1e-5, False, rows.held_blocks(4088, 2)], (1,)
        ),
        "unrolled sum": Call(rows.row_sums, [wide, empty("fp32", m), False, rows.unrolled_blocks(7201)], (1,)),
    }


def all_calls(scale=1):
    return calls(scale) | held_calls(scale)
