"""Small seeded models that between them have every feature that `invariant` covers."""

import torch
import transformers

from tests.helpers import seeded

SIZES = {
    "vocab_size": 211,
    "hidden_size": 64,
    "intermediate_size": 88,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "pad_token_id": 1,
    "bos_token_id": 2,
    "eos_token_id": 3,
    "initializer_range": 0.15,
}
SHARED = {"num_key_value_heads": 1}
WINDOW = {"sliding_window": 45, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = SHARED | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 32}
DECODERS = {
    "llama": SHARED | {"head_dim": 128},
    "mistral": SHARED | {"sliding_window": 45},
    "qwen2": SHARED,
    "qwen3": SHARED | {"head_dim": 64},
    "gemma2": SHARED | WINDOW | {"head_dim": 256, "attn_logit_softcapping": 2.0, "attn_implementation": "eager"},
    "gemma3_text": SHARED | WINDOW | {"head_dim": 32},
    "phi": {"hidden_size": 160},
    "phi3": SHARED | {"hidden_size": 192},
    "gpt2": {},
    "gpt_neox": {"attn_implementation": "eager"},
    "opt": {"ffn_dim": 88, "word_embed_proj_dim": 64},
    "olmo2": SHARED,
    "mixtral": SHARED | {"num_local_experts": 4},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 40},
    "qwen3_moe": EXPERTS | {"experts_implementation": "batched_mm"},
    "olmoe": SHARED | {"num_experts": 4, "num_experts_per_tok": 3, "experts_implementation": "eager"},
    "deepseek_v3": LATENT
    | {"num_key_value_heads": 2, "n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
    | {"num_experts_per_tok": 2, "moe_intermediate_size": 40},
}
ENCODERS = {
    "esm": {"position_embedding_type": "rotary"},
    "bert": {},
    "roberta": {},
    "modernbert": {"local_attention": 32, "cls_token_id": 2, "sep_token_id": 3},
}


def build(name, dtype=torch.bfloat16, device="cpu", **changes):
    settings = SIZES | (DECODERS | ENCODERS).get(name, {}) | changes
    chosen = {key: settings.pop(key) for key in list(settings) if key.endswith("_implementation")}
    config = transformers.AutoConfig.for_model(name, **settings)
    kind = transformers.AutoModel if name in ENCODERS else transformers.AutoModelForCausalLM
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return kind.from_config(config, dtype=dtype, **chosen).eval().to(device)


def tokens(rows, length, device="cpu"):
    return torch.from_numpy(seeded("tokens", length).integers(4, SIZES["vocab_size"], (rows, length))).to(device)
