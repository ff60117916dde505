"""Programs that the tests of recordings run both on an emulated GPU and on a live one."""

import contextlib
import warnings

import torch

import samebits as sb
from tests.hardware import draws, operators

GENERATING = {
    "greedy": {"do_sample": False},
    "sampled": {"do_sample": True, "top_k": 20, "top_p": 0.9, "temperature": 0.8},
    "static cache": {"do_sample": False, "cache_implementation": "static", "disable_compile": True},
}


@contextlib.contextmanager
def recording(path, context="reproduce", **options):
    """Record under `reproduce` or `emulate` of an H100, or else as the tensors' own device computes."""
    emulation = getattr(sb.torch, context)("h100") if context in ("reproduce", "emulate") else contextlib.nullcontext()
    with warnings.catch_warnings(action="ignore"), emulation, sb.record(path, **options):
        yield


def llama(attention="sdpa", width=128):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 96, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = LlamaConfig(vocab_size=96, num_hidden_layers=2, attn_implementation=attention, **sizes)
    return LlamaForCausalLM(config).bfloat16().eval()


def prompts(length=9, padding=0, device="cpu"):
    """Two rows, the first of them padded on the left."""
    tokens = torch.randint(3, 96, (2, length), generator=torch.Generator().manual_seed(1)).to(device)
    mask = torch.ones_like(tokens)
    mask[0, :padding] = 0
    return tokens, mask


def generate(model, tokens, mask, how="greedy", count=3):
    torch.manual_seed(2)
    lengths = {"min_new_tokens": count, "max_new_tokens": count}
    return model.generate(tokens, attention_mask=mask, pad_token_id=0, **lengths, **GENERATING[how])


def random_calls(family, count, device="cpu"):
    return [operators.random_call(family, seed, device)[0] for seed in range(count)]


def draw_everything(device="cpu"):
    torch.manual_seed(3)
    for draw in draws.OF_FLOATS.values():
        draw(torch.ones(4, 250, device=device))
