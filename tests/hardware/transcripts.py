"""Transcripts of seeded models, as a GPU generates them.

On an H100, `python -m tests.hardware.transcripts record FILE FIRST END` writes those of a range of seeds. Anywhere,
`python -m tests.hardware.transcripts check FILE` verifies them.
"""

import collections
import contextlib
import copy
import dataclasses
import functools
import json
import random
import sys
from pathlib import Path

import torch
from torch.nn.attention import sdpa_kernel

import samebits as sb
from samebits.verifying.passes import BACKENDS
from tests.hardware import architectures

RECORDED = Path(__file__).parent / "data" / "h100-transcripts.jsonl"
_GROUPED = {"num_key_value_heads": 2}
MODELS = {
    "llama": _GROUPED | {"num_hidden_layers": 6},
    "qwen2": _GROUPED | {"intermediate_size": 4864},
    "qwen3": _GROUPED | {"head_dim": 128, "vocab_size": 20000},
    "gpt2": {"vocab_size": 50257},
    "phi3": {},
    "gemma2": _GROUPED | {"head_dim": 256, "sliding_window": 280},
    "mistral": _GROUPED | {"sliding_window": 40},
    "gpt_neox": {},
    "olmo2": _GROUPED,
    "qwen3_moe": architectures.DECODERS["qwen3_moe"],
    "bloom": {},
}
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@functools.lru_cache(maxsize=4)
def model_of(name, dtype):
    model = architectures.seeded_model("AutoModelForCausalLM", name, MODELS[name], DTYPES[dtype], 7)
    model.name_or_path, model.generation_config.eos_token_id = name, None
    return model


def made(seed, device):
    """Return up to two transcripts of one random call of `generate`."""
    r, name = random.Random(seed), list(MODELS)[seed % len(MODELS)]
    dtype = r.choice(["bf16"] * 5 + ["fp16"] * 2 + ["fp32"])
    is_long = r.random() < 0.4 and name not in ("qwen3_moe", "bloom")
    batch, width = r.choice([1, 1, 2, 3, 16]), r.randint(200, 560) if is_long else r.randint(1, 60)
    paddings = [r.randrange(width) if batch > 1 and seed % 3 and row else 0 for row in range(batch)]
    prompts = torch.tensor([[r.randrange(5, 4000) for _ in range(width)] for _ in range(batch)], device=device)
    mask = (torch.arange(width) >= torch.tensor(paddings)[:, None]).long().to(device)
    sampled = {"do_sample": True, "temperature": r.choice([0.7, 1.0]), "top_k": r.choice([0, 50])}
    how = r.choice([{}, {}, {"repetition_penalty": 1.1}, sampled, sampled | {"top_p": 0.9}, sampled | {"min_p": 0.05}])
    how["max_new_tokens"] = r.randint(60, 160) if is_long else r.randint(2, 40)

    model = copy.deepcopy(model_of(name, dtype)).to(device)
    backend = r.choice([None] * 4 + ["eager", "flash"] * (name != "bloom"))
    if backend == "eager":
        model.set_attn_implementation("eager")
    flash_first = [BACKENDS[each] for each in ("flash", "efficient", "math")]
    torch.manual_seed(seed)
    with sdpa_kernel(flash_first) if backend == "flash" else contextlib.nullcontext():
        transcripts = sb.transcribe(model, prompts * mask, mask, **how)
    return [transcripts[row] for row in sorted({0, r.randrange(batch)})]


def recorded(path=RECORDED):
    return [sb.Transcript.from_data(json.loads(line)) for line in Path(path).read_text().splitlines()]


def verified(transcript, **changes):
    return sb.verify(dataclasses.replace(transcript, **changes), model=model_of(transcript.model, transcript.dtype))


def is_long_cudnn(transcript):
    by_cudnn = not transcript.attention and transcript.dtype != "fp32" and transcript.model not in ("bloom", "mistral")
    return by_cudnn and transcript.length > 257


def check(path):
    counts = collections.Counter()
    for number, each in sorted(enumerate(recorded(path)), key=lambda pair: (pair[1].model, pair[1].dtype)):
        found = verified(each)
        counts["long, by cuDNN" if is_long_cudnn(each) else "repeatable", found.verdict] += 1
        if not found or found.notes:
            print(f"line {number + 1}: {found}", flush=True)
    print(*(f"{kind}: {count} {verdict}" for (kind, verdict), count in sorted(counts.items())), sep="\n")


if __name__ == "__main__":
    if sys.argv[1] == "check":
        check(sys.argv[2])
    else:
        with Path(sys.argv[2]).open("w") as file:
            for seed in range(*map(int, sys.argv[3:])):
                file.writelines(json.dumps(each.as_data(), separators=(",", ":")) + "\n" for each in made(seed, "cuda"))
                file.flush()
