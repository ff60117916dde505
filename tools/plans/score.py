"""How often each kind of plan gives the sampled bits of the recorded H100 calls: `python -m tools.plans.score`."""

from collections import defaultdict

import numpy as np

from samebits.plans.library import assumed_plan, library_plan
from tests.hardware import calls, layers


def score_layers(gpu):
    rows = defaultdict(list)
    for layer, signatures in layers.recorded(gpu).items():
        width = "fp32" if layer.dtype.itemsize == 4 else "16-bit"
        kind = f"{width}, {'biased' if layer.bias else 'plain'}{', N not a multiple of 8' if layer.n % 8 else ''}"
        right = layers.predicted_rightly(layer, signatures, gpu)
        rows["all"] += right
        rows[kind] += right
    for kind, right in sorted(rows.items()):
        print(f"{gpu}, layers of unseen models, {kind}: {np.mean(right):.2%} of {len(right):,} calls")


def main():
    for file in sorted(layers.DATA.glob("*-layers.jsonl")):
        score_layers(file.name.partition("-")[0])
    rows = defaultdict(list)
    for name in ("listed", "fresh"):
        for case in calls.recorded(name):
            plans = [assumed_plan(case.call, "h100").replace(splits=()), library_plan(case.call, "h100")]
            right = [each == case.sample for each in calls.sample_hashes(case, plans + [case.plan] * bool(case.plan))]
            kinds = ["ragged" if case.id % 2 else "layers", case.call.dtype.name] if name == "fresh" else []
            for row in (name, *(f"fresh, {kind}" for kind in kinds)):
                rows[row].append([*right, False][:3])
    print(f"{'calls':20}{'one chain':>11}{'plan_for':>11}{'captured':>11}")
    for row, right in sorted(rows.items()):
        print(f"{f'{len(right)} {row}':20}" + "".join(f"{share:11.1%}" for share in np.mean(right, 0)))


if __name__ == "__main__":
    main()
