"""Small random Triton kernels: arithmetic in several formats, functions, reductions, scans, products and loops."""

import linecache
import random

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tests.testing.triton_kernels import normal, zeros

TYPES = {"fp32": "tl.float32", "fp16": "tl.float16", "bf16": "tl.bfloat16"}
ARITHMETIC = """
    {x} + {y}; {x} - {y}; {x} * {y}; {x} * {y} + {z}; {z} - {x} * {y}; {x} * {y} + {z} * {z}; {x} * {c} + {y};
    {x} + {c}; {x} / {y}; {x} / {y} + {z}; {x} / {c}; -{x}; tl.abs({x}); tl.maximum({x}, {y}); tl.minimum({x}, {c});
    {x} * s; tl.where({x} > {y}, {x} * {z}, {y}); tl.fma({x}, {y}, {z}); tl.clamp({x}, -1.0, 2.0);
    ({x} * {y}) * ({x} * {y} - {z})
"""
FUNCTIONS = """
    tl.exp({x}); tl.exp2({x}); tl.log(tl.abs({x})); tl.log2(tl.abs({x})); tl.sqrt(tl.abs({x})); tl.rsqrt(tl.abs({x}));
    tl.sin({x}); tl.cos({x} * 1e5); tl.sigmoid({x}); tl.erf({x}); tl.floor({x} * 3); tl.ceil({x}); tl.exp({x} * 40);
    tl.sqrt_rn(tl.abs({x})); tl.div_rn({x}, {y}); tl.fdiv({x}, {y}); libdevice.tanh({x}); libdevice.log1p(tl.abs({x}));
    libdevice.pow(tl.abs({x}), {y}); libdevice.expm1({x}); libdevice.atan({x}); {x} % {y}; {x} * tl.rand(7, at);
    ({x} * 9).to(tl.int32).to(tl.float32); {x}.to(tl.float8e4nv).to(tl.float32); {x}.to(tl.float8e5).to(tl.float32);
    {x}.to(tl.bfloat16, fp_downcast_rounding='rtz').to(tl.float32); ({x}.to(tl.float64) * 1.1 / {y}).to(tl.float32)
"""
ACROSS = """
    {y} + tl.sum({x}, {axis}, keep_dims=True); {y} * tl.sum({x} * {z}, {axis}, keep_dims=True); {y} + tl.sum({x});
    {x} - tl.max({x}, {axis}, keep_dims=True); {y} / tl.sum(tl.abs({x}), {axis}, keep_dims=True);
    tl.cumsum({x}, {axis}); {y} + tl.argmin({x}, {axis}, keep_dims=True); tl.cumprod({x}, {axis});
    tl.cumsum({x}, {axis}, reverse=True)
"""
PRODUCTS = "{dot}; {dot} + {y}; {y} + {dot}; {y} - {dot}; {dot} * {c} + {y}; {dot} + {other}"


def choice(r, texts):
    return r.choice(texts.split(";")).strip()


def product(r, x):
    dtype = r.choice(["float16", "bfloat16", "float8e4nv", "float32", "float32"])
    precision = r.choice(["tf32", "ieee", "tf32x3", "bf16x3", "bf16x6"]) if dtype == "float32" else None
    return f"tl.dot({x}.to(tl.{dtype}), w.to(tl.{dtype}), input_precision={precision!r})"


def statement(r, names, has_products):
    """Return an expression in some of the names, which have any of the three float types."""
    kind = r.choice([ARITHMETIC] * 4 + [FUNCTIONS] * 2 + [ACROSS] * 2 + [PRODUCTS] * 3 * has_products)
    type = r.choice(list(TYPES.values())) if kind in (ARITHMETIC, ACROSS) and r.random() < 0.5 else "tl.float32"
    x, y, z = (f"{name}.to({type})" for name in (names[-1], r.choice(names), r.choice(names)))
    wide = f"{names[-1]}.to(tl.float32)", f"{r.choice(names)}.to(tl.float32)"
    numbers = {"c": round(r.uniform(0.1, 3), 3), "axis": r.randrange(2)}
    return choice(r, kind).format(x=x, y=y, z=z, dot=product(r, wide[0]), other=product(r, wide[1]), **numbers)


def source(seed):
    """Return a kernel's text, and the size of its tile."""
    r = random.Random(f"triton {seed}")
    has_products = r.random() < 0.3
    rows = r.choice([16, 32, 64] if has_products else [1, 2, 8, 32])
    columns = 32 if has_products else r.choice([size for size in (4, 16, 64, 256, 1024) if size * rows <= 2048])
    lines = [
        f"i, j = tl.program_id(0) * {rows} + tl.arange(0, {rows}), tl.arange(0, {columns})",
        "at, inside = i[:, None] * width + j, j[None, :] < width",
        *(f"v{place} = tl.load({name} + at, inside, 1.0)" for place, name in enumerate("abc")),
        *[f"w = tl.load(d + j[:, None] * {columns} + j)"] * has_products,
    ]
    names = ["v0", "v1", "v2"]
    for _ in range(r.randint(2, 5)):
        name = f"v{len(names)}"
        if r.random() < 0.15:
            lines += [f"{name} = {names[-1]}.to(tl.float32)", "for _ in range(turns):"]
            lines += [f"    {name} = ({statement(r, [*names, name], has_products)}).to(tl.float32)"]
        else:
            lines += [f"{name} = {statement(r, names, has_products)}"]
        names.append(name)
    lines += [f"tl.store(out + at, {names[-1]}, inside)", f"tl.store(other + at, {r.choice(names[3:])}, inside)"][
        : r.randint(1, 2)
    ]
    return "\n    ".join(["def kernel(a, b, c, d, out, other, width, s, turns):", *lines]) + "\n", rows, columns


def run(seed, *, device):
    text, rows, columns = source(seed)
    r, name = random.Random(f"launch {seed}"), f"<random kernel {seed}>"
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    exec(compile(text, name, "exec"), scope := {"tl": tl, "libdevice": libdevice, "__name__": "random_kernels"})
    width, skipped = columns - r.choice([0, 0, 1]), r.choice([0, 0, 0, 1])
    size = 2 * rows * width
    inputs = [normal(3 * seed + each, [size + 1], r.choice(["fp32", *TYPES]), device)[skipped:] for each in range(3)]
    if r.random() < 0.2:
        special = torch.tensor([0.0, -0.0, float("inf"), -float("inf"), float("nan"), 1e-39, 3e38, 6e-8])
        inputs[r.choice([0, 2, 2])][: min(size, 8)] = special[:size].to(device)
    outputs = [zeros([size], dtype, device) for dtype in (r.choice(["fp32", "fp32", *TYPES]), "fp32")]
    options = {"num_warps": r.choice([1, 2, 4, 4, 8]), "enable_fp_fusion": r.random() < 0.9}
    weight = normal(seed, [32, 32], "fp32", device, 0.2)
    triton.jit(scope["kernel"])[2,](*inputs, weight, *outputs, width, 0.3, r.randint(2, 5), **options)
    return outputs
