"""Run distilgpt2 in bf16 as three GPUs would, and show where their logits part.

    pip install ".[torch]" transformers && python examples/distilgpt2.py

The matrix products are each GPU's. Layer norm, softmax and the like are this machine's in all three runs.
"""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import samebits as sb

TEXT = """Floating-point addition is not associative, so the order in which a computer adds a list of numbers changes
the answer. A matrix product is nothing but such lists, and every generation of graphics processor adds them in its
own way: some keep a few more bits, some round toward zero, and some cut a long sum into slices. Each difference is
tiny. A language model, however, feeds the result of one product into the next, layer after layer, and at the end it
picks the word with the highest score. When two words are nearly tied, the last bit of one sum can decide which of them
is written, and from then on the two machines tell different stories."""


def run(model, tokens, gpu):
    """The output of each module that has no others inside it, in order; the logits are the last."""
    outputs = {}
    leaves = [(name, module) for name, module in model.named_modules() if not list(module.children())]
    hooks = [
        module.register_forward_hook(lambda _, x, y, name=name: outputs.update({name: y})) for name, module in leaves
    ]
    start = time.perf_counter()
    with torch.no_grad(), sb.torch.emulate(gpu) as emulation:
        model(tokens)
    print(f"{str(emulation).splitlines()[0]} in {time.perf_counter() - start:.1f} s")
    for hook in hooks:
        hook.remove()
    return outputs


def compare(name, outputs, other_name, others, tokenizer):
    print(f"\n{name} against {other_name}")
    first = next((module for module, y in outputs.items() if not torch.equal(y, others[module])), None)
    if first is None:
        print("  every bit is the same")
        return
    print(
        f"  they part in {first}, at {(outputs[first] != others[first]).sum():,} of {outputs[first].numel():,} values"
    )
    x, y = (list(each.values())[-1][0].float() for each in (outputs, others))
    print(f"  {(x != y).float().mean():.1%} of the logits differ, by at most {(x - y).abs().max():g}")
    places = (x.argmax(-1) != y.argmax(-1)).nonzero()[:, 0].tolist()
    print(f"  the likeliest next token differs at {len(places)} of {len(x)} positions")
    for i in places[:3]:
        print(f"    position {i}: {tokenizer.decode(x[i].argmax())!r} against {tokenizer.decode(y[i].argmax())!r}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
    parser.add_argument("--gpus", nargs="+", default=["h100", "a100", "mi300x"])
    parser.add_argument("--tokens", type=int, default=128)
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16).eval()
    tokens = tokenizer(
        " ".join(TEXT.split() * 8), return_tensors="pt", truncation=True, max_length=options.tokens
    ).input_ids
    print(f"{options.model} in bf16, {tokens.numel()} tokens")
    (first, reference), *rest = [(gpu, run(model, tokens, gpu)) for gpu in options.gpus]
    for gpu, outputs in rest:
        compare(gpu, outputs, first, reference, tokenizer)


if __name__ == "__main__":
    main()
