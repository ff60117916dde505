"""Steps of AdamW under `invariant`, on padded batches and with dropout wherever a model has it.

On an H100, `python -m tests.hardware.invariant_steps FOLDER` records h100-invariant-steps.json again.
"""

import json
import sys
import warnings
from pathlib import Path

import numpy as np
import torch

import samebits as sb
from tests.hardware.operators import Draw, digest
from tests.torch import architectures

RECORDED = Path(__file__).parent / "data" / "h100-invariant-steps.json"
RUNS = {"llama": torch.float32, "gpt2": torch.float32, "gemma2": torch.bfloat16, "mixtral": torch.bfloat16}
"""The type of each model's weights. Those of float32 train under autocast."""


def build(name, device="cpu"):
    model, draw = architectures.build(name, RUNS[name], use_cache=False).train(), Draw("invariant steps", name, "cpu")
    for own, x in sorted(model.named_parameters()):
        x.data.copy_(draw.normal(x.shape, x.dtype, 1 / 16, float(x.ndim == 1 and own.endswith("weight"))))
    for own, x in model.named_buffers():
        if "inv_freq" in own:  # the host's own power function would decide these
            x.copy_(torch.from_numpy(np.float32(1e4 ** -(np.arange(len(x)) / len(x)))))
    return model.to(device), torch.optim.AdamW(model.parameters(), 3e-3)


def step(model, optimiser, number):
    """Return the hashes of the loss, the gradients and the new weights. Every other batch is padded."""
    tokens = architectures.tokens(3, 140 + number, model.device)
    mask = torch.arange(tokens.shape[1]) >= torch.tensor([[0], [9], [77]]) * (number % 2)
    mask, parameters = mask.to(model.device), [x for _, x in sorted(model.named_parameters())]
    torch.manual_seed(number)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*dropout", sb.torch.InvarianceWarning)
        with torch.autocast("cuda", torch.bfloat16, enabled=model.dtype == torch.float32):
            loss = model(tokens, attention_mask=mask, labels=tokens.masked_fill(mask.cumsum(1) < 2, -100)).loss
    optimiser.zero_grad()
    loss.backward()
    gradients = torch.cat([x.grad.flatten() for x in parameters])
    optimiser.step()
    return " ".join(
        digest([x]) for x in (loss.detach(), gradients, torch.cat([x.detach().flatten() for x in parameters]))
    )


def train(name, device="cpu"):
    model, optimiser = build(name, device)
    with sb.torch.invariant("h100" if device == "cpu" else None):
        return [step(model, optimiser, number) for number in range(2)]


if __name__ == "__main__":
    about = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
    about["hashes"] = {name: train(name, "cuda") for name in RUNS}
    Path(sys.argv[1], RECORDED.name).write_text(json.dumps(about, indent=1) + "\n")
