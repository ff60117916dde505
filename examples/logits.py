"""Why one prompt has other logits alone than in a batch, on an emulated H100. It records both runs, names the module
where they part and the cause, shrinks the difference to a few terms, and then makes the logits equal with
batch-invariant products. Run `python examples/logits.py`; it needs the `torch` extra, and no GPU.
"""

import os
import tempfile
from collections import OrderedDict
from pathlib import Path

import torch
from torch import nn

import samebits as sb

torch.manual_seed(0)
layers = OrderedDict(embed=nn.Embedding(1000, 768), up=nn.Linear(768, 3072), relu=nn.ReLU())
layers.update(down=nn.Linear(3072, 768), head=nn.Linear(768, 1000))
model = nn.Sequential(layers).bfloat16().eval()
prompts = torch.randint(1000, (8, 32))


def first_logits(tokens, path, batch_invariant=False):
    """The first prompt's logits on an H100, with the run recorded in `path`."""
    with torch.no_grad(), sb.torch.emulate("h100", batch_invariant=batch_invariant), sb.record(path):
        return model(tokens)[0]


with tempfile.TemporaryDirectory() as folder:
    one, eight = Path(folder, "one.safetensors"), Path(folder, "eight.safetensors")
    alone, batched = first_logits(prompts[:1], one), first_logits(prompts, eight)
    print(f"{int((alone != batched).sum()):,} of {alone.numel():,} logits differ.")
    print("\nWhere and why:", str(sb.diff(one, eight)).replace(folder + os.sep, ""), sep="\n")
    print("\nA reproducer:", sb.shrink(one, eight), sep="\n")  # its .save("test_case.py") writes a pytest test

    alone = first_logits(prompts[:1], one, batch_invariant=True)
    batched = first_logits(prompts, eight, batch_invariant=True)
    sb.testing.assert_bits_equal(alone, batched)
    print("\nWith batch_invariant=True, which sums in one chain at any batch size, the logits are equal.")
