"""Random calls of `torch._scaled_mm` whose fp8 operands have a float32 scale for each 128 terms."""

import random

import torch

import samebits as sb
from samebits.formats.arrays import like
from tests.helpers import seeded


def random_call(seed, device="cpu"):
    """Return the call's arguments, with the strides that PyTorch asks of the scales."""
    r, rng = random.Random(f"block scales {seed}"), seeded("block scales", seed)
    rows, columns = r.choice([(1, 128), (1, 128), (1, 1), (128, 1)])
    m = r.choice([128, 256, 384, 1024] if rows == 128 else [4, 16, 64, 100, 128, 520, 2048])
    n = r.choice([128, 256, 1024, 2048] if columns == 128 else [16, 128, 208, 1024])
    blocks = r.choice([1, 2, 3, 4, 4, 8, 12, 32, 56, 128] if m * n <= 1 << 17 else [4, 8])
    formats = r.choice([("e4m3", "e4m3")] * 4 + [("e5m2", "e4m3"), ("e4m3", "e5m2")])

    def tensor(x, format):
        return like(sb.cast(x, format), torch.zeros(0)).clone().to(device)

    def scales(count, side):
        drawn = tensor(rng.uniform(0.001, 0.02, (count // side, blocks)), "fp32")
        return drawn.T.contiguous().T if side == 1 else torch.nn.functional.pad(drawn, (0, -blocks % 4))[:, :blocks]

    a, b = (
        tensor(rng.uniform(-1, 1, (size, 128 * blocks)) ** 3 * 448, f) for size, f in zip((m, n), formats, strict=True)
    )
    options = {"out_dtype": r.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16])}
    if options["out_dtype"] == torch.bfloat16 and r.random() < 0.5:
        options["bias"] = tensor(rng.uniform(-90, 90, n), "bf16")
    if r.random() < 0.15:
        options["use_fast_accum"] = True
    return (a, b.T, scales(m, rows), scales(n, columns).T), options
