"""The CUDA engine's speed: whole calls on N(0,1) tensors, each checked against the CPU engine first.

pip install ".[cuda,torch]" && python benchmarks/gpu.py
"""

import statistics
from functools import partial

import torch

import samebits as sb

CASES = [
    ("h100", "bf16", 4096),
    ("h100", "fp16", 4096),
    ("a100", "bf16", 4096),
    ("v100", "fp16", 4096),
    ("h100", "e4m3", 4096),
    ("mi300x", "bf16", 2048),
    ("mi250", "fp16", 2048),
    ("mi100", "fp16", 2048),
    ("rdna3", "fp16", 2048),
]


def seconds(call):
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def main():
    print(f"samebits {sb.__version__} on {torch.cuda.get_device_name()}")
    calls = {}
    for gpu, dtype, n in CASES:
        a, b = (sb.cast(torch.randn(n, n), dtype).cuda() for _ in range(2))
        calls[gpu, dtype, n] = call = partial(sb.matmul, a, b, gpu=gpu, out_dtype="fp32")
        assert torch.equal(call()[::61], sb.matmul(a[::61], b, gpu=gpu, out_dtype="fp32", engine="cpu")), (gpu, dtype)
    rounds = [{case: seconds(call) for case, call in calls.items()} for _ in range(9)]
    for gpu, dtype, n in CASES:
        median = statistics.median(each[gpu, dtype, n] for each in rounds)
        print(f"  as {gpu}, {dtype}, {n} cubed: {median * 1e3:.1f} ms, {n**3 / median / 1e12:.2f} T multiply-adds/s")


if __name__ == "__main__":
    main()
