"""`sb.torch.invariant` against stock transformers on a GPU, in turns within one run.

`python -m benchmarks.invariant` times Llama 3 8B's shape with random weights, and the host's work for one product.
`python -m benchmarks.invariant batches` counts the completions that one prompt to SmolLM2 gets in 1,000 batches.
"""

import collections
import contextlib
import multiprocessing
import random
import statistics
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, LlamaConfig, StaticCache

import samebits as sb
from benchmarks.verify import HEADS, LARGE, SMALL

CONTEXTS = {"stock": contextlib.nullcontext, "invariant": sb.torch.invariant}
ROUNDS, STEPS, PROMPT = 17, 6, 1024
BATCHES, WORKERS, NEW_TOKENS = 1000, 14, 32
QUESTION = "Tell me about Richard Feynman."


def seconds(work):
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def compare(title, prepare, count=1):
    """Print the median times of the work that `prepare` returns in each context, which does `count` things."""
    works, times = {}, collections.defaultdict(list)
    for turn in range(ROUNDS + 1):
        for name in list(CONTEXTS)[:: 1 if turn % 2 else -1]:
            with CONTEXTS[name]():
                works[name] = works.get(name) or prepare(name)
                times[name].append(1e3 * seconds(works[name]) / count)
    stock, ours = (times[name][1:] for name in CONTEXTS)
    ratio = statistics.median(x / y for x, y in zip(ours, stock, strict=True))
    print(f"{title}: stock {statistics.median(stock):.4g} ms, ours {statistics.median(ours):.4g} ms, {ratio:.3f}x")


def tokens(batch, length):
    return torch.randint(1000, (batch, length), device="cuda")


def eager_decoding(model, batch, is_padded=False, repeats=True):
    """Return work that takes `STEPS` steps. If it `repeats`, they are the same each time, and meet no new length."""
    cache, token, mask = DynamicCache(), tokens(batch, 1), torch.ones(batch, 2 * PROMPT, device="cuda").long()
    for row in range(batch if is_padded else 0):
        mask[row, : 7 * row] = 0
    model(tokens(batch, PROMPT), attention_mask=mask[:, :PROMPT], past_key_values=cache, logits_to_keep=1)

    def work():
        for _ in range(STEPS):
            model(token, attention_mask=mask[:, : cache.get_seq_length() + 1], past_key_values=cache)
        if repeats:
            cache.crop(-STEPS)

    return work


def graphed_decoding(model, batch):
    cache, token, graph = StaticCache(model.config, PROMPT + 128), tokens(batch, 1), torch.cuda.CUDAGraph()
    model(tokens(batch, PROMPT), past_key_values=cache, logits_to_keep=1)
    model(token, past_key_values=cache)
    with torch.cuda.graph(graph):
        model(token, past_key_values=cache)
    return lambda kept=(cache, token): [graph.replay() for _ in range(STEPS)]


def launches(count=2000):
    x, layer = (
        torch.ones(64, 64, device="cuda").bfloat16(),
        torch.nn.Linear(64, 64, bias=False).to("cuda", torch.bfloat16),
    )
    weight, batch = layer.weight, x[None]

    def repeated(function, *arguments):
        return lambda: collections.deque((function(*arguments) for _ in range(count)), 0)

    compare("torch.mm", lambda _: repeated(torch.mm, x, weight), count)
    compare("a linear layer", lambda _: repeated(layer, batch), count)
    compare("mean", lambda _: repeated(torch.mean, batch, -1, True), count)


def llama():
    with torch.device("cuda"):
        config = LlamaConfig(**LARGE, **HEADS, max_position_embeddings=8192)
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def speeds(model):
    prompt = tokens(1, 4096)
    compare("a prefill of 4,096 tokens", lambda _: lambda: model(prompt, logits_to_keep=1))
    for batch in (1, 32):
        compare(f"decoding, batch {batch}", lambda _, n=batch: eager_decoding(model, n), STEPS)
        compare(f"decoding, batch {batch}, CUDA graphs", lambda _, n=batch: graphed_decoding(model, n), STEPS)
    compare("decoding, batch 32, padded", lambda _: eager_decoding(model, 32, is_padded=True), STEPS)
    compare("decoding, batch 1, at new lengths", lambda _: eager_decoding(model, 1, repeats=False), STEPS)


def completions(name, seeds):
    """Put the question at a random place among up to 31 random prompts, once for each seed."""
    tokenizer = AutoTokenizer.from_pretrained(SMALL, padding_side="left")
    model, found = AutoModelForCausalLM.from_pretrained(SMALL, dtype=torch.bfloat16).cuda(), collections.Counter()
    chat = [{"role": "user", "content": QUESTION}]
    question = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    with CONTEXTS[name]():
        for rng in map(random.Random, seeds):
            prompts = [rng.choices(range(100, 40000), k=rng.randint(1, 80)) for _ in range(rng.randrange(32))]
            prompts.insert(place := rng.randint(0, len(prompts)), question)
            inputs = tokenizer.pad({"input_ids": prompts}, return_tensors="pt").to("cuda")
            made = model.generate(**inputs, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, do_sample=False)
            found[tokenizer.decode(made[place, -NEW_TOKENS:])] += 1
    return found


def batches():
    # cuDNN builds a plan for each new shape, so each worker gets batches of only a few sizes.
    seeds = sorted(range(BATCHES), key=lambda seed: random.Random(seed).randrange(32))
    with multiprocessing.get_context("spawn").Pool(WORKERS) as pool:
        for name in reversed(CONTEXTS):
            shares = [(name, seeds[n * BATCHES // WORKERS : (n + 1) * BATCHES // WORKERS]) for n in range(WORKERS)]
            found = sum(pool.starmap(completions, shares), collections.Counter())
            print(f"{name}: {len(found)} different completions of {NEW_TOKENS} tokens in {BATCHES} batches")
            print(*(f"  {count:4} x {text!r}" for text, count in found.most_common()), sep="\n", flush=True)


if __name__ == "__main__":
    if sys.argv[1:] == ["batches"]:
        batches()
    else:
        with torch.no_grad():
            launches()
            speeds(llama())
