"""A training step and ResNet-50 under `reproduce`, beside plain float32 PyTorch: `python -m benchmarks.training`.

It needs PyTorch and transformers, and downloads the language model. The two take turns, and each figure is a median.
"""

import argparse
import contextlib
import time

import numpy as np
import torch
from transformers import AutoModelForCausalLM, ResNetConfig, ResNetModel

import samebits as sb

TOKENS = 256


def training_step(name, autocasts):
    """Return a function that takes one AdamW step, with clipping, on float32 weights."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-5)
    tokens = torch.randint(model.config.vocab_size, (1, TOKENS), generator=torch.Generator().manual_seed(0))

    def step():
        with torch.autocast("cuda", torch.bfloat16) if autocasts else contextlib.nullcontext():
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()

    return step


def resnet(dtype, batch):
    torch.manual_seed(0)
    model, images = ResNetModel(ResNetConfig()).eval().to(dtype), torch.randn(batch, 3, 224, 224, dtype=dtype)
    return torch.no_grad()(lambda: model(images))


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def compare(title, plain, reproduced, rounds):
    reproduced = sb.torch.reproduce("h100", strict=True)(reproduced)
    laps = np.array([[seconds(plain), seconds(reproduced)] for _ in range(rounds + 1)])[1:]
    theirs, ours = np.median(laps, 0)
    print(f"{title}: {1e3 * ours:.0f} ms against {1e3 * theirs:.0f} ms, {np.median(laps[:, 1] / laps[:, 0]):.2f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    print(f"on {torch.get_num_threads()} threads")
    for dtype in (torch.bfloat16, torch.float32):
        for batch in (1, 8):
            sides = resnet(torch.float32, batch), resnet(dtype, batch)
            compare(f"ResNet-50 in {dtype}, at batch {batch}", *sides, given.rounds)
    sides = training_step(given.model, autocasts=False), training_step(given.model, autocasts=True)
    compare(f"a step of {given.model} on {TOKENS} tokens, under bf16 autocast", *sides, given.rounds)


if __name__ == "__main__":
    main()
