"""Products that PyTorch does not run as a plain `mm` or `addmm`, as an H100 gave them.

On an H100, `python -m tests.hardware.variants FOLDER` records h100-variants.json again. It has the captured plans of
the nearest plain calls, and a hash of each result.
"""

import json
import sys
from pathlib import Path

import torch

import samebits as sb
from samebits.base.schema import to_data
from samebits.formats.arrays import to_numpy
from samebits.formats.compare import sha256
from tests.hardware.calls import operand

RECORDED = Path(__file__).parent / "data" / "h100-variants.json"
SHAPES = [(8, 768, 3072), (127, 255, 1001), (64, 1000, 768), (128, 256, 768), (2, 256, 1001), (33, 1001, 768)]
SHAPES += [(1, 200, 64), (1, 64, 200), (37, 37, 64), (256, 256, 128), (1, 333, 128), (50, 64, 50)]  # as in attention
CASES = [(shape, (torch.bfloat16, torch.float16)[number % 2]) for number, shape in enumerate(SHAPES)]
CASES += [(shape, torch.float32) for shape in SHAPES]


def column_major(x, w):
    return x.new_empty(len(w), len(x)).T if len(x) > 1 else None  # PyTorch 2.11 fails on one such row


def batch_of(x):
    return torch.stack([x, x.flip(0), x.flip(1), -x])


VARIANTS = {
    "a row as the bias": lambda x, w, c: torch.addmm(c[:1], x, w.T),
    "a matrix as the bias": lambda x, w, c: torch.addmm(c, x, w.T),
    "a strided bias": lambda x, w, c: torch.addmm(c[0].repeat_interleave(2)[::2], x, w.T),
    "in place": lambda x, w, c: c.clone().addmm_(x, w.T),
    "alpha": lambda x, w, c: torch.addmm(c, x, w.T, alpha=0.25),
    "beta": lambda x, w, c: torch.addmm(c, x, w.T, beta=0.5),
    "baddbmm of one": lambda x, w, c: torch.baddbmm(c[0], x[None], w.T[None]),
    "baddbmm of rows": lambda x, w, c: torch.baddbmm(batch_of(c[:1]), batch_of(x), batch_of(w).mT, alpha=0.3),
    "baddbmm of matrices": lambda x, w, c: torch.baddbmm(batch_of(c), batch_of(x), batch_of(w.T)),
    "baddbmm with beta": lambda x, w, c: torch.baddbmm(batch_of(c), batch_of(x), batch_of(w.T), alpha=0.3, beta=0.7),
    "baddbmm that only scales": lambda x, w, c: torch.baddbmm(c, batch_of(x), batch_of(w).mT, alpha=0.3, beta=0),
    "mm into a column-major result": lambda x, w, c: torch.mm(x, w.T, out=column_major(x, w)),
    "addmm into a column-major result": lambda x, w, c: torch.addmm(c[0], x, w.T, out=column_major(x, w)),
    "mv": lambda x, w, c: w @ x[0],
    "addmv": lambda x, w, c: torch.addmv(c[0], w, x[0]),
    "dot": lambda x, w, c: x[0] @ w[0],
}


def hashes(number, case, device="cpu", names=VARIANTS):
    (m, n, k), dtype = case
    made = (
        operand(3 * number + i, range(rows), range(columns))
        for i, (rows, columns) in enumerate([(m, k), (n, k), (m, n)])
    )
    x, w, c = (torch.from_numpy(each).to(device, dtype) for each in made)
    return {name: sha256(to_numpy(VARIANTS[name](x, w, c), name))[:16] for name in names}


def captured(number, case):
    with sb.torch.emulate("h100") as run:
        hashes(number, case, "cuda")
    return sb.capture_plans(run.calls)


def misses(number, case, plans, real):
    """Return the variants whose bits are not the real ones. Their plans must be labelled as assumed."""
    names = []
    for name, expected in real.items():
        with sb.torch.emulate("h100", plans) as run:
            found = hashes(number, case, names=[name])[name]
        if found != expected:
            assert {plan.evidence for _, plan in run.products} == {"assumed"}, (name, case)
            names.append(name)
    return names


if __name__ == "__main__":
    cases = []
    for number, case in enumerate(CASES):
        plans = [[to_data(call), to_data(plan)] for call, plan in captured(number, case).items()]
        cases.append(json.dumps({"plans": plans, "hashes": hashes(number, case, "cuda")}))
    Path(sys.argv[1], RECORDED.name).write_text("[\n" + ",\n".join(cases) + "\n]\n")
