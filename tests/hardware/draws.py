"""Random draws on a CUDA device, and what an H100 gave for them.

On an H100, `python -m tests.hardware.draws FOLDER` records h100-draws.json again.
"""

import itertools
import json
import sys
from pathlib import Path

import torch
import torch.nn.functional as F

from tests.hardware.operators import digest

RECORDED = Path(__file__).parent / "data" / "h100-draws.json"
FLOATS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
SHAPES = [(3, 5), (4, 250), (6, 331), (8, 128), (1027, 1100)]  # the last needs two rounds of all the GPU's threads


def ramp(x):
    """Return fixed values in (0, 1) with the shape, type and device of x."""
    return ((torch.arange(x.numel()) * 37 % 251 + 1) / 256).view(x.shape).to(x)


def own_generator(x):
    generator = torch.Generator(x.device).manual_seed(2**63 + 5)
    return torch.cat([torch.randn(x.shape, generator=generator, dtype=x.dtype, device=x.device) for _ in range(2)])


OF_FLOATS = {
    "rand": lambda x: torch.rand(x.shape, dtype=x.dtype, device=x.device),
    "rand_like": lambda x: torch.rand_like(x.T),
    "uniform_": lambda x: x.uniform_(-0.3, 1.7),
    "uniform_ with gaps": lambda x: x[:, ::2].T.uniform_(),
    "randn": lambda x: torch.randn(x.shape, dtype=x.dtype, device=x.device),
    "randn_like": torch.randn_like,
    "normal_": lambda x: x.normal_(0.1, 0.02),
    "normal about a tensor": lambda x: torch.normal(ramp(x), 0.3),
    "normal of tensors": lambda x: torch.normal(ramp(x), ramp(x).flip(0)),
    "normal with a tensor of deviations": lambda x: torch.normal(0.7, ramp(x)),
    "own generator": own_generator,
    "exponential_": lambda x: x.exponential_(),
    "exponential_ at a rate": lambda x: x.exponential_(0.3),
    "log_normal_": lambda x: x.log_normal_(0.1, 0.7),
    "cauchy_": lambda x: x.cauchy_(0.1, 0.7),
    "geometric_": lambda x: x.geometric_(0.3),
    "bernoulli_": lambda x: x.bernoulli_(0.3),
    "bernoulli": lambda x: torch.bernoulli(ramp(x)),
    "bernoulli of a transpose": lambda x: torch.bernoulli(ramp(x).T),
    "random_": lambda x: x.random_(),
    "random_ in a range": lambda x: x.random_(-5, 100),
    "dropout": lambda x: F.dropout(ramp(x), 0.1),
    "dropout of a transpose": lambda x: F.dropout(ramp(x).T, 0.3),
    "dropout with gaps": lambda x: F.dropout(ramp(x)[:, 1:], 0.3),
    "dropout off the alignment": lambda x: F.dropout(ramp(x)[1:], 0.3),
    "dropout in place": lambda x: F.dropout(ramp(x), 0.1, inplace=True),
    "dropout of channels": lambda x: F.dropout1d(ramp(x), 0.4),
    "multinomial": lambda x: torch.multinomial(ramp(x), 1),
    "multinomial of three": lambda x: torch.multinomial(ramp(x), 3),
    "multinomial with replacement": lambda x: torch.multinomial(ramp(x), 7, replacement=True),
}
OF_INTEGERS = {
    "randint": lambda x: torch.randint(1000, x.shape, device=x.device),
    "randint of int32": lambda x: torch.randint(-7, 2**30, x.shape, device=x.device, dtype=torch.int32),
    "randint below 2^28": lambda x: torch.randint(2**28 - 1, x.shape, device=x.device),
    "randint from 2^28": lambda x: torch.randint(2**28 + 1, x.shape, device=x.device),
    "randint past 2^32": lambda x: torch.randint(-(2**40), 2**50, x.shape, device=x.device),
    "random_ of int64": lambda x: x.long().random_(),
    "random_ of all int64": lambda x: x.long().random_(-(2**63), None),
    "random_ of int32": lambda x: x.int().random_(),
    "random_ of uint8": lambda x: x.byte().random_(),
    "random_ of bool": lambda x: x.bool().random_(),
    "bernoulli_ of bool": lambda x: x.bool().bernoulli_(0.6),
    "randperm": lambda x: torch.randperm(x.numel(), device=x.device),
    "rand of fp64": lambda x: torch.rand(x.shape, dtype=torch.float64, device=x.device),
}


def cases():
    """Map each case's name to its function, shape and type."""
    typed = [(*each, key) for each in OF_FLOATS.items() for key in FLOATS] + [(*x, "fp32") for x in OF_INTEGERS.items()]
    return {
        f"{name}, {key}, {shape[0]}x{shape[1]}": (draw, shape, FLOATS[key])
        for (name, draw, key), shape in itertools.product(typed, SHAPES)
    }


def drawn(draw, shape, dtype):
    """Return a draw that is not the generator's first, and the generator's offset after it."""
    torch.manual_seed(shape[1])
    torch.rand(1, device="cuda")
    result = draw(torch.zeros(shape, dtype=dtype, device="cuda"))
    return result.cpu(), torch.cuda.get_rng_state().view(torch.int64)[1].item()


def outcome(*case):
    result, offset = drawn(*case)
    return [digest([result]), offset]


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(outcome(*case))}" for name, case in cases().items())
    Path(sys.argv[1], RECORDED.name).write_text("{\n" + ",\n".join(lines) + "\n}\n")
