import tempfile

import torch
from transformers import AutoModelForCausalLM, Qwen2Config, set_seed

set_seed(11)
sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
with torch.device("cuda"):
    made = AutoModelForCausalLM.from_config(Qwen2Config(vocab_size=2048, num_hidden_layers=2, **sizes))
with tempfile.TemporaryDirectory() as folder:
    made.save_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, device_map="cuda")
print(model.device, model.dtype)

prompts = torch.tensor([[0, 0, 17, 5, 900], [44, 3, 8, 1200, 7]]).to(model.device)
how = {"attention_mask": prompts != 0, "max_new_tokens": 10, "pad_token_id": 0}
print(model.generate(prompts, **how))
print(model.generate(prompts, do_sample=True, temperature=0.7, top_p=0.9, **how).tolist())
with torch.no_grad():
    print(model(prompts[1:], labels=prompts[1:]).loss.item())
