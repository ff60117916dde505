"""The time of `sb.verify`, beside one pass over as many tokens.

`python -m benchmarks.verify` compares it with a reproduced prefill, for SmolLM2-135M. On an H100 whose host has 80 GB,
`python -m benchmarks.verify FOLDER` writes a checkpoint of Llama 3 8B's shape there. It then compares the command,
start-up included, with one float32 pass of plain PyTorch. With `long` after the folder, it counts how many long
transcripts under cuDNN are verified, for Llama 3.2 1B's shape.
"""

import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM, LlamaConfig

import samebits as sb

SMALL, ROUNDS = "HuggingFaceTB/SmolLM2-135M-Instruct", 5
LARGE = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
MEDIUM = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8}


def seconds(work):
    start = time.perf_counter()
    assert work() is not False
    return time.perf_counter() - start


def small():
    model = AutoModelForCausalLM.from_pretrained(SMALL, dtype=torch.bfloat16)
    prompt, lengths = torch.arange(1000, 1036)[None], {"min_new_tokens": 256, "max_new_tokens": 256}
    with sb.torch.reproduce("h100"):
        torch.manual_seed(0)
        greedy, sampled = (sb.transcribe(model, prompt, do_sample=each, **lengths)[0] for each in (False, True))

    def prefill():
        with torch.no_grad(), sb.torch.reproduce("h100"):
            model(torch.tensor([greedy.prompt + greedy.tokens]))

    works = {"a reproduced prefill": prefill}
    works["verify, greedy"] = lambda: bool(sb.verify(greedy, model=model))
    works["verify, sampled"] = lambda: bool(sb.verify(sampled, model=model))
    rounds = [[seconds(work) for work in works.values()] for _ in range(ROUNDS)]
    medians = list(map(statistics.median, zip(*rounds, strict=True)))
    for name, median in zip(works, medians, strict=True):
        print(f"36 + 256 tokens, {name}: {median:.2f} s, {median / medians[0]:.2f}x")


def command(*arguments):
    """Run `samebits verify`, and return its time and its peak memory in bytes.

    The peak is read while it runs, since the one that Linux reports afterwards starts from this process's own.
    """
    start, peak = time.perf_counter(), 0
    with subprocess.Popen([sys.executable, "-m", "samebits", "verify", *map(str, arguments)]) as program:
        while program.poll() is None:
            status = dict(line.split(":", 1) for line in Path(f"/proc/{program.pid}/status").read_text().splitlines())
            peak = max(peak, 1024 * int(status.get("VmHWM", status.get("VmRSS", "0")).split()[0]))
            time.sleep(0.02)
    return time.perf_counter() - start, peak


def large(folder):
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**LARGE, **HEADS), dtype=torch.bfloat16).eval()
    model.save_pretrained(folder, max_shard_size="5GB")
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        prompt = torch.arange(1000, 1200, device="cuda")[None]
        (transcript,) = sb.transcribe(model, prompt, min_new_tokens=800, max_new_tokens=800)
    transcript.save(folder / "transcript.json")

    model = model.cpu().float()
    with torch.no_grad():
        plain = seconds(lambda: model(torch.tensor([transcript.prompt + transcript.tokens])))
    model.to("meta")
    print(f"200 + 800 tokens on {os.cpu_count()} CPUs, plain float32: {plain:.1f} s", flush=True)
    for engine in ("cpu", "cuda"):
        taken, peak = command(folder / "transcript.json", "--model", folder, "--engine", engine)
        print(f"verify by {engine}: {taken:.1f} s, {taken / plain:.2f}x; peak memory {peak / 1e9:.2f} GB", flush=True)


def long(folder, count=12):
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**MEDIUM, **HEADS), dtype=torch.bfloat16).eval()
    model.save_pretrained(folder)
    paths = [folder / f"{number}.json" for number in range(count)]
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        for path in paths:
            prompt = torch.randint(1000, 100_000, (1, 260), device="cuda")
            sb.transcribe(model, prompt, min_new_tokens=100, max_new_tokens=100)[0].save(path)

    def verdict(path):
        words = [sys.executable, "-m", "samebits", "verify", path, "--model", folder, "--engine", "cuda"]
        start = time.perf_counter()
        done = subprocess.run(words, capture_output=True, text=True, check=False)
        print(f"260 + 100 tokens in {time.perf_counter() - start:.0f} s: {done.stdout or done.stderr}", flush=True)
        return done.returncode

    with ThreadPoolExecutor(count) as pool:
        print(f"{list(pool.map(verdict, paths)).count(0)} of {count} are verified")


if __name__ == "__main__":
    if not sys.argv[1:]:
        small()
    elif sys.argv[2:] == ["long"]:
        long(Path(sys.argv[1]))
    else:
        large(Path(sys.argv[1]))
