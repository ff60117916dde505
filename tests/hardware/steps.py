"""Ten steps of AdamW on small models, with float32 weights under autocast, in deterministic mode.

On an H100, `CUBLAS_WORKSPACE_CONFIG=:4096:8 python -m tests.hardware.steps FOLDER` records
h100-steps.json again.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

from tests.hardware.operators import Draw, digest
from tests.hardware.training import deterministic

RECORDED = Path(__file__).parent / "data" / "h100-steps.json"
SIZES = {"vocab_size": 512, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
TOKENS = {"bos_token_id": 1, "eos_token_id": 2}
RUNS = {
    "llama": ("llama", {"intermediate_size": 256, "num_key_value_heads": 1}, {}, torch.bfloat16),
    "gpt2": ("gpt2", {"attn_pdrop": 0.0}, {"fused": True}, torch.bfloat16),
    "gpt2 in fp16": ("gpt2", {"attn_pdrop": 0.0}, {}, torch.float16),
    "llama with checkpoints": ("llama", {"intermediate_size": 256}, {"foreach": False}, torch.bfloat16),
}


def build(name):
    kind, changes, *_ = RUNS[name]
    config = transformers.AutoConfig.for_model(kind, **SIZES, **TOKENS, **changes, use_cache=False)
    model, draw = transformers.AutoModelForCausalLM.from_config(config).train(), Draw("steps", kind, "cpu")
    for own, x in sorted(model.named_parameters()):
        is_gain = x.ndim == 1 and own.endswith("weight")
        x.data.copy_(draw.normal(x.shape, torch.float32, 1 / 16, float(is_gain)))
    for own, x in model.named_buffers():
        if "inv_freq" in own:  # the host's own power function would decide these
            x.copy_(torch.from_numpy(np.float32(1e4 ** -(np.arange(len(x)) / len(x)))))
    if "checkpoints" in name:
        model.gradient_checkpointing_enable()
    return model


def train(name, model, count=10):
    """Return for each step the hashes of its loss, of its clipped gradients, and of the weights after it."""
    *_, options, dtype = RUNS[name]
    parameters, draw, found = [x for _, x in sorted(model.named_parameters())], Draw("tokens", 0, "cpu"), []
    optimiser = torch.optim.AdamW(parameters, 3e-3, **options)
    scaler = torch.amp.GradScaler(model.device.type, growth_interval=3, enabled=dtype == torch.float16)
    torch.manual_seed(0)
    with deterministic():
        for _ in range(count):
            tokens = torch.tensor([draw.size(1, 511) for _ in range(2 * 200)]).view(2, 200).to(model.device)
            with torch.autocast("cuda", dtype):
                loss = model(tokens, labels=tokens).loss
            optimiser.zero_grad()
            scaler.scale(loss).backward()
            scaler.unscale_(optimiser)
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            gradients = torch.cat([x.grad.flatten() for x in parameters])
            scaler.step(optimiser)
            scaler.update()
            weights = torch.cat([x.detach().flatten() for x in parameters])
            found.append(" ".join(digest([x]) for x in (loss.detach(), gradients, weights)))
    return found


if __name__ == "__main__":
    hashes = {name: train(name, build(name).cuda()) for name in RUNS}
    about = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "hashes": hashes}
    Path(sys.argv[1], RECORDED.name).write_text(json.dumps(about, indent=1) + "\n")
