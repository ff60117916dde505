"""What the kernels cost on the host: a process's first call, with an empty cache and a full one.

python benchmarks/first_call.py
"""

import os
import subprocess
import sys
import tempfile
import time

import torch

import samebits as sb

CALLS = {
    "gemm": lambda x: sb.kernels.gemm(x, x),
    "gemm, bias and gelu": lambda x: sb.kernels.gemm(x, x, bias=x[0], activation="gelu"),
    "attention": lambda x: sb.kernels.attention(*[x.view(1, 8, -1, 128)] * 3, causal=True),
}


def seconds(call, x):
    torch.cuda.synchronize()
    start = time.perf_counter()
    call(x)
    torch.cuda.synchronize()
    return time.perf_counter() - start


if len(sys.argv) > 1:
    print(seconds(CALLS[sys.argv[1]], torch.randn(4096, 4096, device="cuda").bfloat16()))
else:
    for name in CALLS:
        with tempfile.TemporaryDirectory() as cache:
            line, environment = (
                [sys.executable, __file__, name],
                os.environ | {"SAMEBITS_CACHE": cache, "CUDA_CACHE_DISABLE": "1"},
            )
            cold, warm = (float(subprocess.check_output(line, env=environment)) for _ in "12")
        print(f"{name}: first call {cold:.2f} s, from the cache {warm:.2f} s")
