"""Inputs that show the softmax's sum in cuDNN's long decoding, and each output that an H100 gave for them.

Only the last three keys have values, and they have the highest score. Those values add up to the expected sum times a
rounding boundary, give or take a few ulps that rise along the features. So the output shows every bit of the real sum.

On an H100, `python -m tests.hardware.decoding FOLDER` records h100-decoding.npz again.
"""

import math
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

RECORDED = Path(__file__).parent / "data" / "h100-decoding.npz"
CASES = [(32, 300, 64), (32, 512, 128), (16, 400, 256), (16, 600, 192), (24, 640, 96), (8, 2100, 32), (72, 1500, 32)]
"""The numbers of heads, keys and features."""


def inputs(case, seed):
    (heads, keys, size), rng = case, np.random.default_rng([seed, *case])
    dtype, bits = ((torch.float16, 10), (torch.bfloat16, 7))[keys % 3 == 0]
    q, (k, v) = torch.zeros(1, heads, 1, size, dtype=dtype), torch.zeros(2, 1, heads, keys, size, dtype=dtype)
    scores = (rng.integers(-120, 0, (heads, keys)) + np.arange(keys) * 24 // keys - 24) / 32
    scores[:, -3:] = 0
    q[..., 0], k[0, ..., 0] = 1, torch.from_numpy(scores)
    sums = np.float32([[math.fsum(map(math.exp, row))] for row in scores])
    boundaries = 8 + (rng.integers(1 << bits, size=(heads, size)) + 0.5) / (1 << bits - 3)
    rest = torch.from_numpy(boundaries * sums * (1 + (np.arange(size) % 32 - 16) * 2.0**-26))
    for key in (-3, -2, -1):
        v[0, :, key] = rest
        rest = rest - v[0, :, key].double()
    return q, k, v


def attend(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, scale=1.0)


def seen(case, seed):
    """Return the bits of each distinct output of 40 runs on the GPU."""
    tensors = [x.cuda() for x in inputs(case, seed)]
    return np.unique(torch.cat([attend(*tensors) for _ in range(40)]).view(torch.int16).cpu().numpy()[:, :, 0], axis=0)


if __name__ == "__main__":
    np.savez_compressed(Path(sys.argv[1], RECORDED.name), *(seen(case, 0) for case in CASES))
