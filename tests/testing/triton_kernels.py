"""Triton kernels of the kinds that its tutorials teach. Each case launches one on a device, and returns its results."""

import functools

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor

import samebits as sb
from samebits.formats.arrays import like
from tests.hardware.calls import operand

CASES = {}


def case(*variants, warps=(4, 8)):
    """Register a function once for each of its variants and each number of warps."""

    def register(function):
        for variant in variants or [()]:
            given = variant if isinstance(variant, tuple) else (variant,)
            for count in warps:
                name = " ".join(map(str, [function.__name__, *given, count]))
                CASES[name] = functools.partial(function, *given, num_warps=count)
        return function

    return register


def normal(seed, shape, dtype, device, scale=1.0):
    count = int(np.prod(shape))
    values = operand(seed, range(count // 1024 + 1), range(1024)).reshape(-1)[:count].reshape(shape)
    return like(sb.cast(values * np.float32(scale), dtype), torch.zeros(0)).clone().to(device)


def zeros(shape, dtype, device):
    return normal(0, shape, dtype, device, 0.0).view(torch.uint8).zero_().view(normal(0, [1], dtype, "cpu").dtype)


@triton.jit
def activated(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.70710678))
    elif ACTIVATION == "silu":
        x = x * tl.sigmoid(x)
    elif ACTIVATION == "tanh":
        x = libdevice.tanh(x * 0.1)
    else:
        x = tl.where(x < 0, 0.01 * x, x)
    return x


@triton.jit
def linear_kernel(
    a, b, bias, out, m, n, k, b_row, b_column,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, ACTIVATION: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    i = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    j = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, k, DEPTH):
        terms = first + tl.arange(0, DEPTH)
        x = tl.load(a + i[:, None] * k + terms, (i[:, None] < m) & (terms < k), 0.0)
        y = tl.load(b + terms[:, None] * b_row + j * b_column, (terms[:, None] < k) & (j < n), 0.0)
        total = tl.dot(x, y, total, input_precision=PRECISION)
    total = activated(total * 0.125 + tl.load(bias + j, j < n), ACTIVATION)
    tl.store(out + i[:, None] * n + j, total, (i[:, None] < m) & (j < n))


@case(
    ("fp16", "leaky", None, 128), ("bf16", "gelu", None, 64), ("e4m3", "silu", None, 128), ("fp16", "tanh", None, 32),
    ("e5m2", "leaky", None, 16), ("fp32", "silu", "tf32", 64), ("fp32", "leaky", "tf32x3", 64),
    ("fp32", "leaky", "bf16x3", 64), ("fp32", "leaky", "bf16x6", 32), ("fp32", "gelu", "ieee", 32),
)  # fmt: skip
def linear(dtype, activation, precision, rows, *, device, num_warps):
    m, n, k = 150, 80, 208
    a, bias = normal(1, (m, k), dtype, device), normal(3, [n], "fp32", device)
    b = normal(2, (k, n), dtype, device) if dtype == "fp16" else normal(2, (n, k), dtype, device).T
    out, depth = zeros((m, n), "bf16" if dtype == "bf16" else "fp32", device), 32 if dtype == "fp32" else 64
    grid, blocks = (triton.cdiv(m, rows), triton.cdiv(n, 64)), (rows, 64, depth)
    linear_kernel[grid](a, b, bias, out, m, n, k, *b.stride(), *blocks, activation, precision, num_warps=num_warps)
    return [out]


@triton.jit
def softmax_kernel(x, out, rows, length, WIDTH: tl.constexpr):
    places = tl.arange(0, WIDTH)
    for row in tl.range(tl.program_id(0), rows, tl.num_programs(0), num_stages=2):
        values = tl.load(x + row * length + places, places < length, -float("inf")).to(tl.float32)
        powers = tl.exp(values - values.max())
        tl.store(out + row * length + places, powers / powers.sum(), places < length)


@case(("fp32", 781), ("fp32", 1024), ("bf16", 4000), warps=(1, 4, 16))
def softmax(dtype, length, *, device, num_warps):
    x, out = normal(4, (11, length), dtype, device, 3), zeros((11, length), dtype, device)
    softmax_kernel[4,](x, out, 11, length, triton.next_power_of_2(length), num_warps=num_warps)
    return [out]


@triton.jit
def norm_kernel(x, weight, bias, out, means, factors, length, eps, WIDTH: tl.constexpr):
    row = tl.program_id(0)
    sums, squares = tl.zeros([WIDTH], tl.float32), tl.zeros([WIDTH], tl.float32)
    for first in range(0, length, WIDTH):
        places = first + tl.arange(0, WIDTH)
        sums += tl.load(x + row * length + places, places < length, 0.0).to(tl.float32)
    mean = tl.sum(sums) / length
    for first in range(0, length, WIDTH):
        places = first + tl.arange(0, WIDTH)
        deviation = tl.where(places < length, tl.load(x + row * length + places, places < length) - mean, 0.0)
        squares += deviation * deviation
    factor = 1 / tl.sqrt(tl.sum(squares) / length + eps)
    tl.store(means + row, mean)
    tl.store(factors + row, factor)
    for first in range(0, length, WIDTH):
        places = first + tl.arange(0, WIDTH)
        inside = places < length
        scaled = (tl.load(x + row * length + places, inside) - mean) * factor
        result = scaled * tl.load(weight + places, inside) + tl.load(bias + places, inside)
        tl.store(out + row * length + places, result, inside)


@triton.jit
def norm_gradient_kernel(x, upstream, weight, means, factors, out, length, WIDTH: tl.constexpr):
    row, places = tl.program_id(0), tl.arange(0, WIDTH)
    inside, factor = places < length, tl.load(factors + row)
    scaled = tl.where(inside, (tl.load(x + row * length + places, inside) - tl.load(means + row)) * factor, 0.0)
    weighted = tl.load(upstream + row * length + places, inside, 0.0).to(tl.float32) * tl.load(
        weight + places, inside, 0.0
    )
    correction = scaled * (tl.sum(scaled * weighted) / length) + tl.sum(weighted) / length
    tl.store(out + row * length + places, (weighted - correction) * factor, inside)


@case(("fp32", 1000), ("fp16", 2048), ("bf16", 777))
def layer_norm(dtype, length, *, device, num_warps):
    x, upstream = (normal(seed, (9, length), dtype, device) for seed in (5, 6))
    weight, bias = (normal(seed, [length], dtype, device) for seed in (7, 8))
    out, gradient, moments = torch.zeros_like(x), torch.zeros_like(x), [zeros([9], "fp32", device) for _ in range(2)]
    norm_kernel[9,](x, weight, bias, out, *moments, length, 1e-5, 512, num_warps=num_warps)
    norm_gradient_kernel[9,](x, upstream, weight, *moments, gradient, length, 2048, num_warps=num_warps)
    return [out, gradient, *moments]


@triton.jit
def attention_kernel(
    q, k, v, out, logs, length, scale,
    SIZE: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, CAUSAL: tl.constexpr,
):  # fmt: skip
    head, features = tl.program_id(1) * length * SIZE, tl.arange(0, SIZE)
    i = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)
    queries = tl.load(q + head + i[:, None] * SIZE + features)
    largest, total = tl.full([QUERIES], -float("inf"), tl.float32), tl.zeros([QUERIES], tl.float32)
    mixed = tl.zeros([QUERIES, SIZE], tl.float32)
    for first in range(0, (tl.program_id(0) + 1) * QUERIES if CAUSAL else length, KEYS):
        j = first + tl.arange(0, KEYS)
        scores = tl.dot(queries, tl.load(k + head + j[:, None] * SIZE + features).T) * (scale * 1.44269504)
        if CAUSAL:
            scores += tl.where(i[:, None] < j, -1.0e6, 0.0)
        raised = tl.maximum(largest, tl.max(scores, 1))
        powers, rescale = tl.exp2(scores - raised[:, None]), tl.exp2(largest - raised)
        total, largest = total * rescale + tl.sum(powers, 1), raised
        values = tl.load(v + head + j[:, None] * SIZE + features)
        mixed = tl.dot(powers.to(values.dtype), values, mixed * rescale[:, None])
    tl.store(logs + tl.program_id(1) * length + i, largest + tl.log2(total))
    tl.store(out + head + i[:, None] * SIZE + features, mixed / total[:, None])


@case(("fp16", 64, 128, True), ("bf16", 128, 64, False), ("bf16", 32, 32, True), ("e5m2", 64, 64, False))
def attention(dtype, size, queries, is_causal, *, device, num_warps):
    q, k, v = (normal(seed, (2, 256, size), dtype, device) for seed in (9, 10, 11))
    out, logs = zeros(q.shape, "fp32" if size == 64 else dtype, device), zeros((2, 256), "fp32", device)
    blocks = size, queries, min(queries, 64), is_causal
    attention_kernel[256 // queries, 2](q, k, v, out, logs, 256, size**-0.5, *blocks, num_warps=num_warps)
    return [out, logs]


@triton.jit
def grouped_kernel(pointers, sizes, groups, TILE: tl.constexpr):
    """Each program takes every so many of all the groups' tiles."""
    tile, before, along = tl.program_id(0), 0, tl.arange(0, TILE)
    for group in range(groups):
        m, n, k = tl.load(sizes + 3 * group), tl.load(sizes + 3 * group + 1), tl.load(sizes + 3 * group + 2)
        a = tl.load(pointers + 3 * group).to(tl.pointer_type(tl.float16))
        b = tl.load(pointers + 3 * group + 1).to(tl.pointer_type(tl.float16))
        out = tl.load(pointers + 3 * group + 2).to(tl.pointer_type(tl.float16))
        across = n // TILE
        while tile < before + m // TILE * across:
            i, j = (tile - before) // across * TILE + along, (tile - before) % across * TILE + along
            total = tl.zeros((TILE, TILE), tl.float32)
            for first in range(0, k, TILE):
                total += tl.dot(
                    tl.load(a + i[:, None] * k + first + along), tl.load(b + (first + along)[:, None] * n + j)
                )
            tl.store(out + i[:, None] * n + j, total.to(tl.float16))
            tile += tl.num_programs(0)
        before += m // TILE * across


@case()
def grouped(*, device, num_warps):
    sizes = [(128, 64, 192), (64, 192, 64), (192, 128, 128)]
    groups = [[normal(m + s[0], s, "fp16", device) for s in ((m, k), (k, n), (m, n))] for m, n, k in sizes]
    pointers = torch.tensor([[x.data_ptr() for x in group] for group in groups], device=device)
    grouped_kernel[4,](pointers, torch.tensor(sizes, dtype=torch.int32, device=device), 3, 64, num_warps=num_warps)
    return [group[2] for group in groups]


@triton.jit
def mx_kernel(a, b, a_scales, b_scales, out, n, k, A: tl.constexpr, B: tl.constexpr, TILE: tl.constexpr):
    i, j = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.program_id(1) * TILE + tl.arange(0, TILE)
    PACKED: tl.constexpr = 2 if B == "e2m1" else 1
    total = tl.zeros((TILE, TILE), tl.float32)
    for first in range(0, k, 128):
        x = tl.load(a + i[:, None] * k + first + tl.arange(0, 128))
        y = tl.load(b + j * (k // PACKED) + first // PACKED + tl.arange(0, 128 // PACKED)[:, None])
        blocks = first // 32 + tl.arange(0, 4)
        of_x, of_y = (
            tl.load(a_scales + i[:, None] * (k // 32) + blocks),
            tl.load(b_scales + j[:, None] * (k // 32) + blocks),
        )
        total = tl.dot_scaled(x, of_x, A, y, of_y, B, total)
    tl.store(out + i[:, None] * n + j, total)


@case(("e4m3", "e4m3"), ("e5m2", "e2m1"))
def block_scaled(of_a, of_b, *, device, num_warps):
    a, b = normal(12, (128, 256), of_a, device), normal(13, (128, 256), "e4m3", device)
    b = b.view(torch.uint8)[:, ::2].contiguous() if of_b == "e2m1" else b
    scales = [(normal(seed, (128, 8), "fp32", "cpu", 3) + 127).to(torch.uint8).to(device) for seed in (14, 15)]
    out = zeros((128, 128), "fp32", device)
    mx_kernel[2, 2](a, b, *scales, out, 128, 256, of_a, of_b, 64, num_warps=num_warps)
    return [out]


@triton.jit
def fp8_blocks_kernel(a, b, a_scales, b_scales, out, n, k):
    i, j = tl.program_id(0) * 64 + tl.arange(0, 64), tl.program_id(1) * 128 + tl.arange(0, 128)
    total = tl.zeros((64, 128), tl.float32)
    for block in range(k // 128):
        terms = block * 128 + tl.arange(0, 128)
        part = tl.dot(tl.load(a + i[:, None] * k + terms), tl.load(b + j * k + terms[:, None]))
        scale = tl.load(a_scales + i * (k // 128) + block) * tl.load(b_scales + tl.program_id(1) * (k // 128) + block)
        total += part * scale[:, None]
    tl.store(out + i[:, None] * n + j, total)


@case()
def fp8_blocks(*, device, num_warps):
    a, b = normal(16, (64, 512), "e4m3", device, 50), normal(17, (256, 512), "e4m3", device, 50)
    scales, out = (
        [normal(18, (64, 4), "fp32", device), normal(19, (2, 4), "fp32", device)],
        zeros((64, 256), "fp32", device),
    )
    fp8_blocks_kernel[1, 2](a, b, *scales, out, 256, 512, num_warps=num_warps)
    return [out]


@triton.jit
def int8_kernel(a, b, scales, out, ROWS: tl.constexpr):
    i, j = tl.arange(0, ROWS), tl.arange(0, 64)
    total = tl.dot(tl.load(a + i[:, None] * 64 + j), tl.load(b + j * 64 + j[:, None]))
    tl.store(out + i[:, None] * 64 + j, total * tl.load(scales + j))


@case(16, 64)
def int8(rows, *, device, num_warps):
    a, b = (normal(seed, (64, 64), "fp32", "cpu", 40).clamp(-128, 127).to(torch.int8).to(device) for seed in (20, 21))
    out = zeros((rows, 64), "fp32", device)
    int8_kernel[1,](a, b, normal(22, [64], "fp32", device), out, rows, num_warps=num_warps)
    return [out]


@triton.jit
def dropout_kernel(x, out, count, chance, seed, WIDTH: tl.constexpr):
    places = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    values = tl.load(x + places, places < count) + 0.1 * tl.randn(seed + 1, places)
    tl.store(out + places, tl.where(tl.rand(seed, places) > chance, values / (1 - chance), 0.0), places < count)


@case()
def dropout(*, device, num_warps):
    out = zeros([3000], "fp32", device)
    dropout_kernel[3,](normal(23, [3000], "fp32", device), out, 3000, 0.3, 123, 1024, num_warps=num_warps)
    return [out]


@triton.jit
def described_kernel(a, b, out, k, TILE: tl.constexpr):
    i, j, total = tl.program_id(0) * TILE, tl.program_id(1) * TILE, tl.zeros((TILE, TILE), tl.float32)
    for first in range(0, k, 64):
        total = tl.dot(a.load([i, first]), b.load([j, first]).T, total)
    out.store([i, j], total.to(out.dtype))


@triton.jit
def describing_kernel(a, b, out, m, n, k, TILE: tl.constexpr):
    of_a = tl.make_tensor_descriptor(a, [m, k], [k, 1], [TILE, 64])
    of_b = tl.make_tensor_descriptor(b, [n, k], [k, 1], [TILE, 64])
    described_kernel(of_a, of_b, tl.make_tensor_descriptor(out, [m, n], [n, 1], [TILE, TILE]), k, TILE)


@case(("host", "fp16"), ("device", "bf16"), ("host", "e4m3"), ("device", "fp32"))
def descriptors(made_on, dtype, *, device, num_warps):
    a, b = normal(24, (150, 208), dtype, device), normal(25, (80, 208), dtype, device)
    out = zeros((150, 80), "fp32" if dtype == "e4m3" else dtype, device)
    if made_on == "host":
        described_kernel[3, 2](
            *(TensorDescriptor.from_tensor(x, [64, 64]) for x in (a, b, out)), 208, 64, num_warps=num_warps
        )
    else:
        triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device=device))
        describing_kernel[3, 2](a, b, out, 150, 80, 208, 64, num_warps=num_warps)
    return [out]
