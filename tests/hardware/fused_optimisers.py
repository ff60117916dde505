"""One step of each fused optimiser in float32, with every combination of options, for aligned sizes and others.

On an H100, `python -m tests.hardware.fused_optimisers FOLDER` records h100-fused-optimisers.json again.
"""

import itertools
import json
import sys
from pathlib import Path

import torch

from tests.hardware.operators import Draw, digest

RECORDED = Path(__file__).parent / "data" / "h100-fused-optimisers.json"
_KINDS = [*itertools.product(("_fused_adam_", "_fused_adamw_"), (False, True))]
_KINDS += [("_fused_sgd_", momentum) for momentum in ("none", "plain", "nesterov")]


def step(name, size, variant, maximises, decays, is_scaled, device):
    draw = Draw("fu", 0, device)
    parameter, gradient, mean, square, largest = (draw.normal([size], torch.float32) for _ in range(5))
    square, largest, scale = square.abs(), largest.abs(), torch.tensor(1.7, device=device) if is_scaled else None
    options = {"lr": 0.173, "weight_decay": 0.13 * decays, "maximize": maximises, "grad_scale": scale}
    if name == "_fused_sgd_":
        states = [[] if variant == "none" else [mean]]
        options |= {"momentum": 0.83 * (variant != "none"), "dampening": 0.1 * (variant == "plain")}
        options |= {"nesterov": variant == "nesterov", "is_first_step": False}
    else:
        states = [[mean], [square], [largest] if variant else [], [torch.tensor(3.0, device=device)]]
        options |= {"beta1": 0.83, "beta2": 0.95, "eps": 1e-3, "amsgrad": variant}
    getattr(torch, name)([parameter], [gradient], *states, **options)
    return digest([parameter, mean, square])


def hashes(device="cpu"):
    choices = itertools.product(_KINDS, (2048, 2051), *[(False, True)] * 3)
    cases = [(name, size, variant, *flags) for (name, variant), size, *flags in choices]
    return {repr(case): step(*case, device) for case in cases}


if __name__ == "__main__":
    about = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "hashes": hashes("cuda")}
    Path(sys.argv[1], RECORDED.name).write_text(json.dumps(about, indent=0) + "\n")
