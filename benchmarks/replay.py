"""What recording and replaying cost: `python -m benchmarks.replay`. It needs PyTorch, and room for the trace."""

import argparse
import contextlib
import multiprocessing
import resource
import runpy
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import samebits as sb
from samebits.recordings.flow.values import Pieces
from samebits.recordings.format.recording import Recording
from samebits.recordings.models import emulator_for

GPT2 = Path(__file__).parents[1] / "examples" / "gpt2.py"


def timed(call, *arguments, **keywords):
    start = time.perf_counter()
    return call(*arguments, **keywords), time.perf_counter() - start


def products_alone(path):
    """The seconds in `sb.matmul` on every CPU, with the operands already in memory."""
    with Recording(path) as recording:
        run = Pieces(recording, None)
        products = (entry for entry in run.entries if entry.kind == "product")
        calls = ((emulator_for(recording.setup(entry)).compute, run.piece(entry).inputs) for entry in products)
        return sum(timed(*call)[1] for call in calls)


def hashes_alone(path):
    """The seconds to read and hash every array, on every CPU."""
    with Recording(path) as recording:
        return timed(recording.verify)[1]


def ratio(path, rounds):
    laps = []
    for _ in range(rounds):
        found, seconds = timed(sb.replay, path)
        assert found.same
        laps.append((seconds, products_alone(path), hashes_alone(path)))
    whole, alone, hashes = np.median(laps, 0)
    return (
        f"{path.stat().st_size / 1e9:.2f} GB, replay {whole:.2f} s, its products {alone:.2f} s: {whole / alone:.2f}x; "
        f"reading and hashing {hashes:.2f} s"
    )


def peak():
    return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3:.0f} MB"


def record_gpt2(path, batch):
    with contextlib.redirect_stdout(None), sb.torch.emulate("h100"), sb.record(path):
        runpy.run_path(str(GPT2))["main"](["--batch", str(batch), "--device", "cpu"])


def record_large(path, gigabytes):
    """Layers of 64 x 4096 x 4096, each with new weights."""
    import torch

    x, w = torch.randn(64, 4096).bfloat16(), torch.randn(4096, 4096).bfloat16()
    with sb.torch.emulate("h100"):
        x @ w.T
        before = peak()
        with sb.record(path):
            for layer in range(int(gigabytes * 1e9 / w.nbytes) + 1):
                w.view(torch.int16).numpy()[layer % 4096, 0] += 1  # unseen, so that all of it is stored
                x @ w.T
    return f"recording peaks at {peak()}, and one such layer without it at {before}"


def replay_large(path):
    return f"{ratio(path, 3)}; it peaks at {peak()}"


def fresh(call, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(call, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=10)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "run.safetensors")
        for batch in (1, 8):
            fresh(record_gpt2, path, batch)
            print(f"GPT-2, batch {batch}: {fresh(ratio, path, 9)}", flush=True)
        print(fresh(record_large, path, given.gigabytes), flush=True)
        print(fresh(replay_large, path))
    a, b = np.random.default_rng(0).standard_normal((2, 1024, 1024))
    for dtype in ("fp16", "bf16", "tf32"):
        found, seconds = timed(sb.shrink, a, b, gpu=("a100", "h100"), dtype=dtype)
        print(f"A100 against H100, a 1024 cube of {dtype}: {len(found.terms)} terms in {seconds:.1f} s")


if __name__ == "__main__":
    main()
