"""Small calls of the kernels that training needs, on ragged shapes, which between them take every path."""

import numpy as np

from samebits import tile
from samebits.kernels import epilogue, flash, fused_norm, rotation
from samebits.kernels.gradients import activations, attention, rows
from samebits.kernels.invariant import attention as forward
from tests.helpers import normal, seeded
from tests.tile.programs import Call, empty


def backward(format, size, queries, keys, *, masked=False, **options):
    """Return the calls for the queries and for the keys. The forward pass's results need not be true ones."""
    rng, form = seeded("backward", size, queries, keys), forward.Form(size, size, size**-0.5, **options)
    q, d_out, k, v = (normal(rng, (2, *shape, size), format) for shape in [(2, queries)] * 2 + [(1, keys)] * 2)
    seeds = np.int32([[1, 2], [3, -4]]) if form.dropout else None
    common = [seeds, d_out, normal(rng, (2, 2, queries), "fp32") + 6, normal(rng, (2, 2, queries), "fp32")]
    of_queries = of_keys = [None, None]
    if masked:
        bias = normal(rng, (2, 1, queries, keys), format)
        bias[0, ..., :5], bias[..., 5 : keys - 9] = -np.inf, 0
        of_queries = [bias, np.int32([[[5, 5, keys - 9, keys]], [[0, 5, keys - 9, keys]]]).repeat(9, 1)]
        of_keys = [bias.swapaxes(2, 3), np.int32([[[0, 0, end, queries] for end in [0, queries] + [0] * 9]])]
    results = [np.zeros_like(k), np.zeros_like(v) if size <= 128 else None]
    return (
        Call(attention.query_gradient, [q, k, v, *of_queries, *common, np.zeros_like(q), form], (9,)),
        Call(attention.key_gradients, [q, k, v, *of_keys, *common, *results, 2, form], (9, 10)[: 1 + (size <= 128)]),
    )


def calls(scale=1):
    rng, m = seeded("training calls"), 5 * scale

    def some(format, *shape):
        return normal(rng, shape, format)

    def add_norm(format, width, residual, blocks):
        given = [
            some(format, m, width),
            some(residual, m, width),
            np.int32([7]),
            some(format, width),
            some("fp32", width),
        ]
        results = [empty(residual, m, width), empty(format, m, width)]
        return Call(fused_norm.dropout_add_layer_norm, [*given, *results, 0.3, 1e-5, blocks], (5, 6))

    def rotary(format, half, is_backward):
        x, out = (each(format, 2, 2, m, 2, half).swapaxes(2, 3) for each in (some, empty))
        return Call(rotation.rotary, [x, some(format, 1, m, half), some("fp32", 1, m, half), out, is_backward], (3,))

    def activation(function):
        arrays = [4 * some("fp32", m, 72), some("bf16", m, 72), empty("bf16", m, 72)]
        return Call(activations.activation_gradient, [*arrays, epilogue.written(function)], (2,))

    passes = {
        "causal": backward("bf16", 128, 131 + m, 131 + m, is_causal=True),
        "plain": backward("fp16", 64, 70 + m, 130),
        "masked": backward("fp16", 32, 66 + m, 300, masked=True, cap=3.0),
        "dropout": backward("bf16", 64, 30 + m, 70, dropout=0.2),
        "wide": backward("bf16", 256, 30 + m, 70, is_causal=True),
    }
    masked = passes["masked"][0].arguments
    of_bias = [*masked[:4], *masked[5:9], empty("fp16", 2, 2, 66 + m, 300), masked[-1]]
    heads, tall = [some("bf16", 1, 2, 130 + m, 64) for _ in "qkv"], 600 + m
    kept = [empty("bf16", 1, 2, 1, 130 + m, 64), None, None, forward.Form(64, 64, 0.1, 0.0, True, 0.2)]
    kept += [empty("fp32", 1, 2, 1, 130 + m), np.int32([[5, 6]])]
    sums = [some("fp32", 2, 1, 3, m), abs(some("fp32", 2, 1, 3, m)) + 1, empty("fp32", 2, 1, m), False]
    layer_norm = [
        some("bf16", m, 1208),
        some("bf16", 1208),
        some("fp32", m, 1208),
        some("bf16", m, 1208),
        np.int32([7]),
    ]
    layer_norm += [empty("bf16", m, 1208), empty("fp16", m, 1208), empty("fp32", m), empty("fp32", m), 1e-5, 0.3]
    rms_norm = [some("fp16", m, 77), None, some("fp16", m, 77), None, None, empty("fp16", m, 77), None, None]
    columns = [some("bf16", tall, 40).T, some("bf16", tall, 40).T, some("fp32", tall), some("fp32", tall)]
    segments = [some("bf16", 9, m, 32), np.int32([8, 0, 3, 3, 1]), np.int32([0, 3, 3, 5]), empty("fp32", 3, m, 32)]
    return {
        f"{name} {part}": call for name, pair in passes.items() for part, call in zip(("dq", "dk"), pair, strict=True)
    } | {
        "flash": Call(
            flash.attention, [*heads, np.zeros_like(heads[0]), 64, True, empty("fp32", 1, 2, 130 + m)], (3, 6)
        ),
        "forward": Call(forward.attention, [*heads, None, None, None, *kept], (6, 10)),
        "bias": Call(attention.bias_gradient, of_bias, (8,)),
        "merged": Call(forward.merged_log_sums, sums, (2,)),
        "means": Call(attention.mean_gradients, [*heads[:2], empty("fp32", 1, 2, 130 + m)], (2,)),
        "layer norm": Call(rows.norm_gradient, layer_norm, (5, 6, 7, 8)),
        "rms norm": Call(rows.norm_gradient, [*rms_norm, empty("fp32", m), 1e-6, 0.0], (5, 8)),
        "columns": Call(rows.column_parts, [*columns, empty("fp32", 2, 40)], (4,)),
        "segments": Call(rows.segment_sums, segments, (3,)),
        "add norm": add_norm("bf16", 1208, "bf16", 2),
        "odd add norm": add_norm("fp16", 77, "fp32", 1),
        "rotary": rotary("bf16", 64, False),
        "odd rotary": rotary("fp16", 5, True),
        "gelu": activation("gelu"),
        "own activation": activation(lambda x: tile.where(x > 1, tile.sqrt(x), x * tile.sigmoid(x))),
    }
