"""Programs that between them use every primitive and every path of the targets, and small calls of them."""

import math
import random
from typing import Any, NamedTuple

import numpy as np

from samebits import testing, tile
from samebits.formats.format import as_format
from samebits.kernels.flash import attention
from samebits.kernels.products import gemm
from tests.helpers import normal, seeded


@tile.kernel
def maths(x, y, z, out, narrow):
    rows, columns = tile.grid(rows=x.shape[0], columns=x.shape[1])
    a, b, c = (tile.load(each[rows, columns]) for each in (x, y, z))
    i, j = tile.arange(rows), tile.arange(columns)
    results = [a, a + b, a - b, a * b, a / b, a * b + c, tile.fma(a, b, c), tile.sqrt(a), tile.exp2(a), -a, abs(a)]
    results += [tile.maximum(a, b), tile.minimum(a, b), a.to("fp16").to("fp32"), a.to("bf16") * 1, a + 0, a * 0, a - a]
    results += [tile.where((a < b) | (a == c), a, c), a.masked_fill(~(a >= b) & (b != c), -0.0), (a <= b).to("fp32")]
    results += [(abs(i - j * 3) + tile.maximum(-i, j) - x.shape[0] % 7).to("fp32"), a / 3, a / 4, 1 / a, tile.relu(a)]
    results += [tile.exp2(tile.full(rows, columns, value=value)) for value in (0.3, -0.3, -7.77, 1e-9, -130)]
    results += [tile.maximum(tile.full(rows, columns, value=-0.0), 0.0), tile.minimum(a, math.nan)]
    results += [
        tile.exp2(tile.where(a < b, -7.77, c)),
        tile.exp2((i - i).to("fp32") - 7.77),
        tile.exp2((a < b).to("fp32") - 7.77),
    ]
    results += [tile.gelu(a), tile.gelu_tanh(a), tile.silu(a), tile.sigmoid(a)]
    for place, result in enumerate(results):
        tile.store(out[place, rows, columns], result)
    tile.store(narrow[rows, columns], a.to(narrow.dtype))


MATHS = 40


@tile.kernel
def softmax(x, out, tops):
    (rows,) = tile.grid(rows=x.shape[0])
    top, total, steps = tile.full(rows, value=-math.inf), tile.zeros(rows), tile.cdiv(x.shape[1], 48)
    for step in tile.range(steps):
        span = tile.block(step, 48)
        values = tile.load(x[rows, span]).masked_fill(tile.arange(span) >= x.shape[1], -math.inf)
        higher = tile.maximum(top, values.amax())
        top, total = higher, total * tile.exp2(top - higher) + tile.exp2(values - higher).sum()
    for step in tile.range(steps):
        span = tile.block(step, 48)
        tile.store(out[rows, span], (tile.exp2(tile.load(x[rows, span]) - top) / total).to(out.dtype))
    tile.store(tops[rows], top)


@tile.kernel
def scaled(a, b, row_scales, column_scales, one, residual, out):
    rows, columns = tile.grid(rows=out.shape[0], columns=out.shape[1])
    total = tile.zeros(rows, columns)
    for step in tile.range(tile.cdiv(a.shape[1], 96)):
        k = tile.block(step, 96)
        total = tile.mma(tile.stage(a[rows, k]), tile.stage(b[k, columns]), total)
    total = total * tile.load(row_scales[rows]) * tile.load(column_scales[0, columns]) * tile.load(one[()])
    tile.store(out[rows, columns], (total + tile.load(residual[rows, columns])).to(out.dtype))


@tile.kernel
def gated(x, gate, up, out):
    rows, columns = tile.grid(rows=out.shape[0], columns=out.shape[1])
    first = second = tile.zeros(rows, columns)
    for step in tile.range(tile.cdiv(x.shape[1], 32)):
        k = tile.block(step, 32)
        inputs = tile.stage(x[rows, k])
        first = tile.mma(inputs, tile.stage(gate[columns, k]).T, first)
        second = tile.mma(inputs, tile.stage(up[columns, k]).T, second)
    tile.store(out[rows, columns], (tile.silu(first) * second).to(out.dtype))


@tile.kernel
def shuffled(a, b, out):
    """Carried tiles change places, one ring serves fetches in and out of loops, and one loop has no steps."""
    rows, columns = tile.grid(rows=out.shape[0], columns=out.shape[1])

    def product(block, total=None):
        k = tile.block(block, 16)
        return tile.mma(tile.stage(a[rows, k]), tile.stage(b[k, columns]), total)

    x, y = product(0), product(1)
    for block in (2, 3, -1):
        x = product(block, x)
    for step in tile.range(a.shape[1] // 16):
        x, y = product(step, y), product(step + 1, x)
    for step in tile.range(-a.shape[1]):
        y = product(step, y)
    tile.store(out[rows, columns], (x - y * 3).to(out.dtype))


@tile.kernel
def running(a, b, start, sums, out):
    """A product has two names, narrow tiles are carried and added to products, and a loop stores."""
    rows, columns = tile.grid(rows=out.shape[0], columns=out.shape[1])
    narrow = tile.load(start[rows, columns])
    total, before = tile.zeros(rows, columns), narrow.to("fp32")
    for step in tile.range(sums.shape[0]):
        k = tile.block(step, 32)
        tile.store(sums[step, rows, columns], before.to(sums.dtype))
        before = total = tile.mma(tile.stage(a[rows, k]), tile.stage(b[k, columns]), total)
    total = tile.zeros(rows, columns)
    for step in tile.range(2):
        k = tile.block(step, 16)
        wide = narrow + tile.mma(tile.stage(a[rows, k]), tile.stage(b[k, columns]))
        narrow, total = wide.to(narrow.dtype), total + wide / a.shape[1]
    tile.store(out[rows, columns], total + narrow)


@tile.kernel
def drawn(x, w, out, seed):
    """A random program."""
    rng = random.Random(seed)
    batch, rows = tile.grid(x.shape[0], rows=x.shape[1])
    whole, held = tile.block(0, 32), tile.stage(w[tile.block(1, 32), tile.block(0, 32)])

    def step(p, q, index):
        k = tile.block(index + rng.randrange(2), 32)
        right = held if rng.random() < 0.3 else tile.stage(w[k, whole])
        right = right.T if rng.random() < 0.5 else right
        left = tile.stage(x[batch, rows, k]) if rng.random() < 0.6 else (q / (1 + abs(q))).to(x.dtype)
        made = [
            lambda: tile.mma(left, right, p),
            lambda: tile.mma(left, right, p),
            lambda: p + tile.mma(left, right),
            lambda: tile.mma(left, right) * 0.25 - p,
            lambda: p - q.amax(),
            lambda: tile.fma(p.sum(), 0.03, q),
            lambda: tile.where(tile.arange(k) > tile.arange(rows), p, q.to("bf16")) + 1,
            lambda: p * 0.5 + tile.load(x[batch, rows, k]) * tile.load(w[index, whole]),
        ]
        return rng.choice(made)()

    def steps(tiles, index, count):
        tiles = list(tiles)
        for _ in range(count):
            tiles[rng.randrange(3)] = step(rng.choice(tiles), rng.choice(tiles), index)
        return tiles

    def looped(tiles):
        state = rng.getstate()
        for index in tile.range(x.shape[2] // 32 - batch * 2):
            rng.setstate(state)
            for place in rng.choices(range(3), k=rng.randint(1, 4)):
                tiles[place] = step(tiles[place], rng.choice(tiles), index)
        return tiles

    tiles = steps([tile.load(x[batch, rows, tile.block(n, 32)]).to("fp32") for n in range(3)], 0, rng.randrange(4))
    tiles = steps(looped(tiles), 1, rng.randrange(4))
    for place, each in enumerate(tiles):
        tile.store(out[batch, rows, tile.block(place, 32)], each.to(out.dtype))


class Call(NamedTuple):
    kernel: tile.Kernel
    arguments: list[Any]
    outputs: tuple[int, ...]

    def interpreted(self, gpu="h100", **options):
        return self.results(self.kernel, gpu=gpu, **options)

    def simulated(self, target, **options):
        return self.results(self.kernel.simulate, target=target, **options)

    def results(self, run, **options):
        given = [np.zeros_like(x) if place in self.outputs else x for place, x in enumerate(self.arguments)]
        run(*given, **options)
        return [given[place] for place in self.outputs]


def empty(format, *shape):
    return np.zeros(shape, as_format(format).dtype)


def product(m, n, k, format, out=None, *, kind="normal", turn="", bias=None, activation=None, b_format=None):
    rng = seeded("product", m, n, k, format, kind)
    a = testing.hard_inputs(m, n, k, format, kind=kind, seed=rng)[0]
    b = testing.hard_inputs(m, n, k, b_format or format, kind=kind, seed=rng)[1]
    if activation:
        b = (b.astype(np.float32) * k**-0.5).astype(b.dtype)
    a, b = (np.asfortranarray(x) if name in turn else np.ascontiguousarray(x) for name, x in (("a", a), ("b", b)))
    return Call(gemm, [a, b, empty(out or format, m, n), bias and normal(rng, n, bias), activation], (2,))


def attending(heads, shared, length, keys, size, format, causal, spread=1, batch=1):
    rng = seeded("attention", length, keys, size, format)
    q = (spread * rng.standard_normal((batch, heads, length, size))).astype(as_format(format).dtype)
    k, v = (normal(rng, (batch, shared, keys, size), format) for _ in "kv")
    return Call(attention, [q, k, v, np.zeros_like(q), size, causal], (3,))


def floats(rng, rows, columns):
    """Any bits, special values, and ordinary ones, a third of the rows each."""
    special = np.float32([0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 1e-45, -1e-40, 3e38, 65520, 6e-8, -126, -126.5, 128])
    x = (rng.standard_normal((rows, columns)) * 4).astype(np.float32)
    x[::3] = rng.integers(0, 1 << 32, x[::3].shape, np.uint32).view(np.float32)
    x[1::3] = rng.choice(special, x[1::3].shape)
    return x


def calls(scale=1):
    """By name. With a scale of 1 they are small enough to store."""
    rng, (m, n) = seeded("calls"), (19 * scale, 40 * scale)

    def some(format, *shape):
        return normal(rng, shape, format)

    scales = [some("fp32", m), some("bf16", 1, 2 * n)[:, ::2], some("fp32", 1).reshape(()), some("fp16", n, m).T]
    xyz = [floats(rng, 9 * scale, 40) for _ in "xyz"]
    found = {
        "bf16": product(m, n, 200, "bf16", "fp32", kind="wide range", turn="b"),
        "fp16 turned": product(24 * scale, n, 72, "fp16", turn="a", bias="fp32", kind="inf and nan"),
        "odd": product(m, n + 1, 67, "bf16", bias="bf16", kind="signed zeros"),
        "gelu": product(m, n, 136, "bf16", bias="bf16", activation=tile.gelu),
        "gelu in fp32": product(m, n, 136, "fp16", "fp32", bias="fp16", activation=tile.gelu, turn="ab"),
        "fp8": product(m, n, 400, "e4m3", "fp32", turn="b"),
        "fp8 mixed": product(m, n, 131, "e5m2", "bf16", b_format="e4m3", turn="a", bias="bf16", activation=tile.silu),
        "attention": attending(2, 1, 9 * scale, 270, 64, "bf16", False),
        "causal": attending(1, 1, 130 + 30 * scale, 140 * scale, 64, "fp16", True, spread=4),
        "attention 128": attending(1, 1, 9 * scale, 131, 128, "bf16", False, spread=8),
        "maths": Call(maths, [*xyz, empty("fp32", MATHS, 9 * scale, 40), empty("fp16", 9 * scale, 40)], (3, 4)),
        "softmax": Call(softmax, [some("fp32", m, 104), empty("bf16", m, 104), empty("fp32", m)], (1, 2)),
        "scaled": Call(scaled, [some("e4m3", m, 200), some("e4m3", 200, n), *scales, empty("fp16", n, m).T], (6,)),
        "gated": Call(gated, [*(some("bf16", size, 104) for size in (m, n, n)), empty("bf16", m, n)], (3,)),
        "shuffled": Call(shuffled, [some("fp16", m, 80), some("fp16", 80, n), empty("fp16", m, n)], (2,)),
        "running": Call(
            running,
            [*(some("fp16", *x) for x in ((m, 96), (96, n), (m, n))), empty("bf16", 3, m, n), empty("fp32", m, n)],
            (3, 4),
        ),
    }
    return found | {f"drawn {seed}": random_call(seed, 5 * scale) for seed in range(3)}


def random_call(seed, rows):
    rng, format = seeded("drawn", seed), ("bf16", "fp16")[seed % 2]
    x, w = normal(rng, (3, rows, 128), format), normal(rng, (160, 32), format)
    return Call(drawn, [x, w, empty((format, "fp32")[seed % 3 == 0], 3, rows, 96), seed], (2,))


def unset(format, *shape):
    return np.empty(shape, as_format(format).dtype)


def cube(format, out=None, *more, n=4096):
    return gemm, unset(format, n, n), unset(format, n, n).T, unset(out or format, n, n), *more


def heads(format, size, causal):
    return attention, *(unset(format, 2, 16, 4096, size) for _ in "qkvo"), size, causal


KERNELS = {
    "bf16": lambda: cube("bf16"),
    "fp16 gelu": lambda: cube("fp16", "fp16", unset("fp16", 4096), tile.gelu),
    "fp8": lambda: cube("e4m3", "bf16"),
    "causal 128": lambda: heads("bf16", 128, True),
    "attention 64": lambda: heads("fp16", 64, False),
}
