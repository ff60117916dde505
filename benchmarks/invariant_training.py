"""Training under `sb.torch.invariant` against stock transformers on a GPU, with Llama 3.2 1B's shape in bf16.

`python -m benchmarks.invariant_training` times a step of AdamW both ways, in turns within one run. It then runs 100
steps twice in each way, from the same weights, and prints the hash of the weights at each end.
"""

import hashlib

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.invariant import CONTEXTS, compare

SIZES = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8}
TIMED, REPEATED, STEPS = (4, 2048), (2, 1024), 100


def new_run():
    torch.manual_seed(0)
    config = LlamaConfig(**SIZES, **HEADS, tie_word_embeddings=True, use_cache=False)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    return model, torch.optim.AdamW(model.parameters(), 1e-4, fused=True)


def step(model, optimiser, shape):
    """Small token numbers are far commoner than large ones, as in text."""
    tokens = (SIZES["vocab_size"] ** torch.rand(shape, device="cuda")).long() - 1
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimiser.step()
    optimiser.zero_grad()
    return loss.detach()


def repeats():
    for name in [*CONTEXTS] * 2:
        (model, optimiser), digest = new_run(), hashlib.sha256()
        with CONTEXTS[name]():
            losses = [step(model, optimiser, REPEATED) for _ in range(STEPS)]
        for weight in model.parameters():
            digest.update(weight.detach().view(torch.int16).cpu().numpy())
        print(f"{name}: the loss goes from {losses[0]:.4f} to {losses[-1]:.4f}, weights {digest.hexdigest()[:16]}")


def speed():
    run = new_run()
    compare("a step of {} x {} tokens".format(*TIMED), lambda _: lambda: step(*run, TIMED))


if __name__ == "__main__":
    speed()
    repeats()
