"""Tile programs on a live GPU.

`python -m tests.hardware.kernels record FILE` writes data/h100-kernels.npz, `invariant FILE` writes
data/h100-invariant.json, and `training FILE` data/h100-training-kernels.json. compute-sanitizer runs `ragged`.
"""

import contextlib
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from samebits.formats.arrays import to_numpy
from samebits.formats.format import type_name
from samebits.tile import Chiplet, Hilbert, Schedule
from samebits.tile.compiler.schedule import Unfit
from samebits.tile.targets.target import Target
from tests.helpers import bits
from tests.kernels import invariant_calls, training_calls
from tests.tile import programs

INSTRUCTIONS = ("wgmma", "mma")
SCHEDULES = {
    "wgmma": [
        Schedule(64, 16, 1, 4, swizzle=32, order="row-major"),
        Schedule(128, 256, 4, 8, (2, 1)),
        Schedule(128, 128, 2, 8, order=Hilbert()),
        Schedule(256, 128, 3, 8, (1, 2), 64, Chiplet(2, 1, 2)),
        Schedule(192, 96, 3, 12, persistent=False),
        Schedule(64, 64, 5, 4, (2, 2)),
        Schedule(64, 64, 2, 4, (2, 1), 64),
        Schedule(128, 48, 2, 4, (1, 4)),
    ],
    "mma": [
        Schedule(16, 16, 1, 1, swizzle=32),
        Schedule(128, 128, 2, 8, swizzle=64, persistent=False),
        Schedule(64, 96, 3, 4, order=Chiplet(3, 2, 4)),
        Schedule(128, 64, 6, 4),
    ],
}


def on_gpu(x):
    """With the same strides."""
    import torch

    if not isinstance(x, np.ndarray):
        return x
    words = torch.from_numpy(x.view(f"i{x.itemsize}"))
    copy = torch.empty_strided(words.shape, words.stride(), dtype=words.dtype, device="cuda").copy_(words)
    return copy.view(getattr(torch, type_name(x.dtype)))


def fitting(call, instruction):
    """The default, and those of SCHEDULES that fit, each compiled."""
    found = {None: call.kernel.source(*call.arguments, instruction=instruction)}
    for schedule in SCHEDULES[instruction]:
        with contextlib.suppress(Unfit):
            found[schedule] = call.kernel.source(*call.arguments, schedule=schedule, instruction=instruction)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(Target.named("sm_90a", instruction).compile, found.values()))
    return list(found)


def launched(call, **options):
    given = list(map(on_gpu, call.arguments))
    for place in call.outputs:
        given[place].fill_(77)
    call.kernel(*given, **options)
    return [to_numpy(given[place], "an output") for place in call.outputs]


def record(path):
    arrays = {}
    for name, call in programs.calls().items():
        for place, x in enumerate(call.arguments):
            if isinstance(x, np.ndarray) and place not in call.outputs:
                arrays[f"{name}/{place}"] = bits(x)
        for instruction in INSTRUCTIONS:
            outputs = launched(call, instruction=instruction)
            arrays |= {f"{name}/{place}/{instruction}": bits(x) for place, x in zip(call.outputs, outputs, strict=True)}
    np.savez_compressed(path, **arrays)


def hashes(calls, path):
    found = {name: invariant_calls.digest(launched(call)) for name, call in calls.items()}
    Path(path).write_text(json.dumps(found, indent=1) + "\n")


def ragged():
    few_rows = {"few rows": programs.product(3, 136, 272, "bf16", "bf16", turn="b")}
    for name, call in (training_calls.calls(7) | invariant_calls.all_calls(7) | few_rows | programs.calls(7)).items():
        for instruction in INSTRUCTIONS:
            for schedule in fitting(call, instruction)[:4]:
                launched(call, instruction=instruction, schedule=schedule)
        print(name, flush=True)


if __name__ == "__main__":
    commands = {
        "record": record,
        "invariant": lambda path: hashes(invariant_calls.all_calls(), path),
        "training": lambda path: hashes(training_calls.calls(), path),
        "ragged": ragged,
    }
    commands[sys.argv[1]](*sys.argv[2:])
