"""Small models of many transformers architectures, whose weights and inputs follow from a seed."""

import copy
import math

import torch
import transformers
from transformers.initialization import no_init_weights

from tests.hardware.calls import operand
from tests.hardware.operators import digest

_SIZES = {
    "vocab_size": 4096,
    "hidden_size": 512,
    "intermediate_size": 1408,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_GROUPED = {"num_key_value_heads": 2}
_EXPERTS = _GROUPED | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
_SEQ2SEQ = {"d_model": 512, "encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 1024, "decoder_ffn_dim": 1024}
DECODERS = {
    "mistral": _GROUPED | {"sliding_window": 16},
    "qwen2": _GROUPED,
    "gemma": _GROUPED | {"head_dim": 128},
    "gemma2": _GROUPED | {"head_dim": 64, "sliding_window": 16},
    "gemma3_text": _GROUPED | {"head_dim": 256},
    "phi": {},
    "phi3": _GROUPED,
    "olmo": {},
    "olmo2": _GROUPED,
    "granite": _GROUPED,
    "cohere": _GROUPED,
    "stablelm": _GROUPED,
    "starcoder2": _GROUPED,
    "glm4": _GROUPED | {"head_dim": 64},
    "smollm3": _GROUPED,
    "gpt_neox": {},
    "gptj": {"rotary_dim": 32},
    "gpt_bigcode": {},
    "opt": {"ffn_dim": 1024, "word_embed_proj_dim": 512},
    "bloom": {},
    "falcon": {},
    "qwen2_moe": _EXPERTS | {"shared_expert_intermediate_size": 256},
    "qwen3_moe": _EXPERTS,
    "olmoe": _GROUPED | {"num_experts": 16, "num_experts_per_tok": 4, "intermediate_size": 256},
}
ENCODERS = {"roberta": {}, "distilbert": {"hidden_dim": 1024}, "albert": {}, "electra": {}, "modernbert": {}}
TRANSLATORS = {"bart": _SEQ2SEQ | {"decoder_attention_heads": 8}}
ARCHITECTURES = DECODERS | ENCODERS | TRANSLATORS


def normal(seed, shape):
    count = math.prod(shape)
    return (
        torch.from_numpy(operand(seed % 60000, range(count // 1024 + 1), range(1024)))
        .reshape(-1)[:count]
        .reshape(shape)
    )


def seeded_model(family, name, sizes, dtype, seed):
    config = transformers.AutoConfig.for_model(name, **_SIZES | sizes)
    with no_init_weights():
        model = getattr(transformers, family).from_config(config, dtype=dtype)
    model.tie_weights()
    for number, (key, p) in enumerate(sorted(model.named_parameters())):
        x = normal(seed + 100 * number, p.shape)
        p.data.copy_(x / (2 * math.sqrt(p.shape[-1])) if p.ndim > 1 else x / 8 + key.endswith("weight"))
    return model.eval()


def build(name, seed):
    """Return a model on the CPU, and a padded batch for it."""
    family = (
        "AutoModelForCausalLM" if name in DECODERS else "AutoModel" if name in ENCODERS else "AutoModelForSeq2SeqLM"
    )
    model = seeded_model(family, name, ARCHITECTURES[name], (torch.bfloat16, torch.float16)[seed % 2], seed)
    batch, length = 1 + seed // 2 % 3, 20 + seed % 37
    tokens = (normal(seed, (batch, length)) * 32768).long() % 4000 + 5
    mask = (torch.arange(length) >= 5 * torch.arange(batch)[:, None]).long()
    return model, {"input_ids": tokens, "attention_mask": mask if name in DECODERS else mask.flip(1)}


def logits_digest(model, inputs, device="cpu"):
    """Return the hash of an encoder's output, or of the logits of a prefill and four steps of decoding."""
    if device != "cpu":
        model, inputs = copy.deepcopy(model).to(device), {key: x.to(device) for key, x in inputs.items()}
    with torch.no_grad():
        if not model.can_generate():
            return digest([model(**inputs)[0]])
        how = {"do_sample": False, "num_beams": 1, "output_logits": True, "return_dict_in_generate": True}
        return digest(model.generate(**inputs, min_new_tokens=5, max_new_tokens=5, **how).logits)
