"""Random convolutions of the kinds that vision and speech models have, which follow from a seed.

On an H100, `python -m tests.hardware.convolutions FOLDER` records their hashes and captures their kernels again.
"""

import json
import math
import sys
from pathlib import Path

import torch
import torch.nn.functional as F

import samebits as sb
from tests.hardware.operators import Draw, digest
from tests.hardware.training import deterministic

DATA = Path(__file__).parent / "data"
RECORDED, CAPTURED = DATA / "h100-convolutions.json", DATA / "h100-convolutions-capture.json"
HELD_OUT = 200
"""The calls with seeds below this are kept out of the shipped table."""
_MOST_WORK = 3e8  # multiply-adds


def _sizes(r):
    axes, kind = r.choice([1, 2, 2, 2]), r.choice(["plain"] * 6 + ["stem", "patches", "depthwise", "grouped"])
    channels = [r.choice([16, 24, 32, 48, 64, 64, 80, 96, 128, 128, 192, 256, 256, 384, 512, 768, 1024]) for _ in "io"]
    window, stride, groups = r.choice([1, 1, 3, 3, 3, 5]), r.choice([1, 1, 1, 2]), 1
    dilation = r.choice([1] * 9 + [2]) if window > 1 else 1
    if kind == "stem":
        channels[0], window = r.choice([1, 3, 3]), r.choice([3, 7])
    elif kind == "patches":
        channels[0], window, stride, dilation = 3, *[r.choice([4, 14, 16])] * 2, 1
    elif kind == "depthwise":
        channels[1], groups, window = channels[0], channels[0], r.choice([3, 3, 5, 7])
    elif kind == "grouped":
        groups = r.choice([2, 4, 8])
    side = r.choice([7, 14, 28, 32, 56, 64, 112, 224]) if axes == 2 else r.size(20, 3000)
    padding = 0 if kind == "patches" else window // 2 * dilation
    x = [r.choice([1, 1, 2, 4, 8, 16]), channels[0], *[max(side, window)] * axes]
    weight = [channels[1], channels[0] // groups, *[window] * axes]
    return x, weight, {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}


def random_sizes(r):
    """Return the shapes of an input and a weight, and the other arguments."""
    while True:
        shape, weight_shape, options = _sizes(r)
        places = shape[0] * math.prod(shape[2:]) / options["stride"] ** (len(shape) - 2)
        is_small = max(math.prod(shape), places * weight_shape[0]) < 1 << 21
        if is_small and places * math.prod(weight_shape) < _MOST_WORK:
            return shape, weight_shape, options


def random_call(seed, device="cpu"):
    """Return a function that gives a convolution's result, and its gradients if asked, and the call in words."""
    r = Draw("convolution", seed, device)
    shape, weight_shape, options = random_sizes(r)
    x, weight = r.normal(shape), r.normal(weight_shape, scale=math.prod(weight_shape[1:]) ** -0.5)
    bias = r.normal(weight_shape[:1]) if r.random() < 0.5 else None
    if len(shape) == 4 and r.random() < 0.35:
        x, weight = (each.contiguous(memory_format=torch.channels_last) for each in (x, weight))
    function = F.conv2d if len(shape) == 4 else F.conv1d

    def call(with_gradients=False):
        if not with_gradients:
            return [function(x, weight, bias, **options)]
        leaves = [each.detach().requires_grad_() for each in (x, weight, bias) if each is not None]
        out = function(*leaves, **options)
        return list(torch.autograd.grad(out, leaves, Draw("upstream", seed, device).normal(out.shape, out.dtype)))

    return call, f"{x.dtype} {shape} {x.stride()} by {weight_shape}, {'no ' * (bias is None)}bias, {options}"


if __name__ == "__main__":
    calls = [random_call(seed, "cuda")[0] for seed in range(HELD_OUT)]
    about = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "hashes": [digest(x()) for x in calls]}
    with deterministic():
        about["gradients"] = [digest(call(True)) for call in calls]
    Path(sys.argv[1], RECORDED.name).write_text(json.dumps(about) + "\n")

    def work():
        for call in calls:
            call()
            with deterministic():
                call(True)

    sb.torch.capture(work, rows=1).save(Path(sys.argv[1], CAPTURED.name))
