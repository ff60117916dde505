"""The size of a recording of SmolLM2's generation, and the time to make and replay it.

`python -m benchmarks.recording` takes the contexts to run in: `reproduce` by default, `emulate`, `cpu` or `cuda`.
"""

import contextlib
import sys
import tempfile
import warnings
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import samebits as sb
from benchmarks.replay import timed

MODEL, PROMPT, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 36, 64


def generate(model, context, recording):
    emulation = getattr(sb.torch, context)("h100") if context in ("reproduce", "emulate") else contextlib.nullcontext()
    prompt = torch.arange(1000, 1000 + PROMPT, device=model.device)[None]
    with warnings.catch_warnings(action="ignore"), emulation, recording:
        return model.generate(prompt, min_new_tokens=TOKENS, max_new_tokens=TOKENS, do_sample=False)


def measure(model, context, path):
    model.to("cuda" if context == "cuda" else "cpu")
    expected, plain = timed(generate, model, context, contextlib.nullcontext())
    size = sum(x.nbytes for x in model.parameters())
    print(f"{context}: {PROMPT} + {TOKENS} tokens take {plain:.1f} s, and the weights {size / 1e6:.1f} MB")
    for weights in (True, False):
        tokens, recording = timed(generate, model, context, sb.record(path, weights=weights))
        found, replaying = timed(sb.replay, path, weights=None if weights else model)
        assert torch.equal(tokens, expected)
        times = f"made in {recording:.0f} s and replayed in {replaying:.0f} s"
        print(f"weights={weights}: {path.stat().st_size / 1e6:.1f} MB, {times}")
        print(found, flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[1:] or ["reproduce"]:
            measure(
                AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16), name, Path(folder, "run.safetensors")
            )
