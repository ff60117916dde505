"""The calls that the table records, and the random ones that the model learns from."""

import itertools
import tomllib
from pathlib import Path

import numpy as np

from samebits import Call, Plans

_EXPERT_SIZES = (64, 30000), (64, 15000), (2, 512)  # the ranges of outputs, inputs and batches
BATCHES = [*range(1, 17), 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 2048, 4096]


def layers(hidden, intermediate, query, key):
    """Each layer's N and K, with the projections both apart and fused."""
    widths = {query, key, query + 2 * key, intermediate, 2 * intermediate}
    return {(n, hidden) for n in widths} | {(hidden, query), (hidden, intermediate)}


def table_calls():
    kinds = set()
    for group, models in tomllib.loads(Path(__file__).with_name("models.toml").read_text()).items():
        for *sizes, vocabulary in models.values():
            hidden = sizes[0]
            dtypes = ["bf16", "fp16", *(["tf32", "fp32"] if hidden <= 1024 else [])]
            kinds |= {("linear", vocabulary, hidden, dtype, False, False) for dtype in dtypes}
            for n, k in layers(*sizes):
                forms = {"plain": [False], "biased": [False, True], "gpt2": [True]}[group]
                kinds |= {("mm" if group == "gpt2" else "linear", n, k, d, b, False) for d in dtypes for b in forms}
                if hidden >= 2048:
                    kinds |= {("scaled_mm", n, k, "e4m3", False, fast) for fast in (False, True)}
    recorded = Plans.load(Path(__file__).parents[2] / "tests/hardware/data/h100-plans.json")
    return list(dict.fromkeys([*recorded, *cubes(), *layer_calls(kinds)]))


def cubes():
    for size in (1 << power for power in range(6, 14)):
        for op, dtype in itertools.product(("mm", "linear"), ("bf16", "fp16", "tf32", "fp32")):
            yield Call(op, size, size, size, dtype)
        for out, fast in itertools.product(("fp32", "bf16"), (False, True)):
            yield Call("scaled_mm", size, size, size, "e4m3", out_dtype=out, fast_accum=fast)


def layer_calls(kinds):
    return [
        Call(op, m, n, k, dtype, bias=bias, fast_accum=fast, out_dtype="bf16" if op == "scaled_mm" else None)
        for op, n, k, dtype, bias, fast in sorted(kinds)
        for m in BATCHES
        if m * n <= 1 << 27
    ]


def random_call(rng: np.random.Generator, ragged: bool) -> Call:
    """Sizes of any alignment, or those of a layer at any batch size."""

    def size(low, high):
        return int(np.exp(rng.uniform(np.log(low), np.log(high + 1))))

    def chance(p):
        return rng.random() < p

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def loose():
        return int(rng.integers(1, 4097)) if chance(0.3) else size(1, 64) if chance(0.06) else size(32, 20000)

    dtype = pick(*["bf16"] * 8, *["fp16"] * 4, *["tf32"] * 3, *["fp32"] * 2, *["e4m3"] * 3)
    while True:
        m = pick(1, 1 << size(1, 14) - 1, int(rng.integers(1, 2049)), size(1, 300), *[size(2, 8192)] * 4)
        if ragged:
            n, k, grain = loose(), loose() if chance(0.95) else size(20000, 70000), pick(1, 1, 1, 1, 1, 2, 4, 8)
        else:
            n, k, grain = size(128, 40000), size(256, 32768), pick(32, 64, 128, 128, 256, 256, 512, 1024)
        grain = max(grain, 16) if dtype == "e4m3" else grain
        n, k = n + -n % grain, k + -k % grain
        if not ragged and dtype != "e4m3" and chance(0.1):
            n = size(30000, 270000) // (vocabulary_grain := pick(1, 1, 8, 128)) * vocabulary_grain
        if m * n * k <= (2e10 if dtype == "fp32" else 2e11) and n * k <= 6e8 and m * n <= 1e8:
            break
    if dtype == "e4m3":
        out = pick("fp32", "bf16")
        how = {"fast_accum": chance(0.5), "row_scales": chance(0.2), "bias": out == "bf16" and chance(0.3)}
        return Call("scaled_mm", m, n, k, dtype, out_dtype=out, **how)
    how = {"bias": chance(0.3), "transposed_a": chance(0.08)}
    if not how["bias"] and max(m * n, n * k, m * k) < 4e6 and chance(0.1):
        how["batch"] = size(2, 128)
    elif not how["bias"] and chance(0.2):
        how["out_dtype"] = "fp32"
    return Call(pick("mm", "linear"), m, n, k, dtype, **how)


def batched_call(rng: np.random.Generator) -> Call:
    """Mostly the products of eager attention and of experts, but one call in five has any sizes."""
    if rng.random() < 0.2:
        m, n, k, batch = (int(np.exp(rng.uniform(0, np.log(most)))) for most in (2048, 4096, 4096, 512))
        grain, dtype = int(rng.choice([1, 8, 64])), str(rng.choice(["bf16", "fp16", "fp32", "tf32"]))
        n, k, op = n + -n % grain, k + -k % grain, ("mm", "linear")[rng.integers(2)]
        if (batch + 1) * max(m * n, n * k, m * k) < 1e8:
            return Call(op, m, n, k, dtype, batch=batch + 1, transposed_a=bool(rng.random() < 0.1))
    return expert_call(rng) if rng.random() < 0.2 else attention_call(rng)


def expert_call(rng: np.random.Generator) -> Call:
    """In a step of decoding, each token's chosen experts make a batch of matrices, each of which takes one vector."""
    outputs, inputs, batch = (int(np.exp(rng.uniform(np.log(a), np.log(b)))) for a, b in _EXPERT_SIZES)
    grain, dtype = int(rng.choice([32, 64, 128, 256])), str(rng.choice(["bf16", "bf16", "fp16", "fp32"]))
    outputs, inputs = outputs + -outputs % grain, inputs + -inputs % grain
    batch = min(batch, max(2, 300_000_000 // (outputs * inputs)))
    m, n = (outputs, 1) if rng.random() < 0.75 else (1, outputs)
    return Call("mm", m, n, inputs, dtype, batch=batch)


def attention_call(rng: np.random.Generator) -> Call:
    """One of the two batched products of eager attention, in a step of decoding or in a prefill."""

    def size(low, high):
        return int(np.exp(rng.uniform(np.log(low), np.log(high + 1))))

    head, keys = int(rng.choice([16, 32, 48, 64, 64, 64, 80, 96, 128, 128, 256])), size(2, 4096)
    queries = (1, 1, keys, size(1, keys))[rng.integers(4)]
    batch = int(rng.choice([2, 3, 4, 6, 8, 9, 12, 14, 16, 20, 24, 28, 32, 40, 64])) * size(1, 16)
    batch = min(batch, max(2, 20_000_000 // (keys * max(queries, head))))
    dtype = ("bf16", "fp16", "fp32")[rng.integers(3)]
    if rng.integers(2):
        return Call("mm", queries, head, keys, dtype, batch=batch)
    return Call(("linear", "mm")[rng.integers(2)], queries, keys, head, dtype, batch=batch)
