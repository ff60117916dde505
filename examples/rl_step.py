"""One step of REINFORCE on SmolLM2, with and without `sb.torch.invariant`. It needs the `models` extra.

On-policy training assumes that the trainer gives each sampled token the log-probability that the sampler gave it. With
no GPU, this shows what an H100 would do.
"""

import contextlib

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import samebits as sb

NAME, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 8
PROMPTS = [
    "Go on counting: " + ", ".join(map(str, range(1, 36))) + ". A story about the last number:",
    "Name a colour:",
]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def logprobs_of(logits, tokens):
    return logits.float().log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


def sample_and_score(model, inputs):
    """Return the sampled tokens, and their log-probabilities by the sampler and by the trainer."""
    torch.manual_seed(0)
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    made = model.generate(**inputs, **lengths, do_sample=True, output_logits=True, return_dict_in_generate=True)
    tokens = made.sequences[:, -NEW_TOKENS:]
    mask = torch.cat([inputs["attention_mask"], torch.ones_like(tokens)], 1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    logits = model(made.sequences, attention_mask=mask, position_ids=positions).logits[:, -NEW_TOKENS - 1 : -1]
    return tokens, logprobs_of(torch.stack(made.logits, 1), tokens), logprobs_of(logits, tokens)


def main():
    tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16).to(DEVICE)
    inputs = tokenizer(PROMPTS, padding=True, return_tensors="pt").to(DEVICE)
    for name, context in (("stock", contextlib.nullcontext), ("invariant", sb.torch.invariant)):
        with sb.torch.reproduce("h100") if DEVICE == "cpu" else contextlib.nullcontext(), context():
            tokens, sampled, trained = sample_and_score(model, inputs)
        gaps = (trained.detach() - sampled).abs()
        print(f"{name}: {gaps.count_nonzero()} of {gaps.numel()} log-probabilities differ, by at most {gaps.max():.3g}")

    rewards = torch.tensor([float(len(text)) for text in tokenizer.batch_decode(tokens)], device=DEVICE)
    ratios = (trained - sampled).exp()
    (-(rewards - rewards.mean())[:, None] * ratios).mean().backward()
    torch.optim.SGD(model.parameters(), lr=1e-4).step()
    print(f"one step taken, with importance ratios from {ratios.min()} to {ratios.max()}")


if __name__ == "__main__":
    main()
