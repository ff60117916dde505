"""How often, and how fast, the prober recovers a unit that it cannot see: `python -m benchmarks.probe`."""

import argparse
import time
from collections import Counter

import numpy as np

import samebits as sb
from samebits.devices.machines import workers
from samebits.probes.shipped import alike
from tests.helpers import EVERY_DISTINCT_UNIT, unit_to_probe


def trial(unit, as_callable):
    """A verified unit is then held against the true one on a million more inputs, aimed at both."""
    box = (lambda a, b, c: sb.mma(a, b, c, unit=unit, threads=1)) if as_callable else unit
    start = time.process_time()
    found = sb.probe(box, unit.a, b_dtype=unit.b, accumulator=unit.accumulator)
    seconds = time.process_time() - start
    return found.verdict if not found.unit else "recovered" if alike(unit, found.unit, effort=32) else "WRONG", seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--random", type=int, default=300, help="how many random units")
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--shipped", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--callable", action="store_true", help="hide K too, behind a Python function")
    parser.add_argument("--workers", type=int, default=1)
    given = parser.parse_args()
    groups = {
        "shipped": {unit.name: unit for unit in EVERY_DISTINCT_UNIT if given.shipped and not unit.a.scale},
        "random": {seed: unit_to_probe(seed) for seed in range(given.first_seed, given.first_seed + given.random)},
    }
    with workers(given.workers) as pool:
        for group, units in filter(lambda item: item[1], groups.items()):
            results = list(pool.map(trial, units.values(), [given.callable] * len(units)))
            verdicts, seconds = zip(*results, strict=True)
            counts = ", ".join(f"{count} {verdict}" for verdict, count in Counter(verdicts).items())
            print(
                f"{len(units)} {group}: {counts}; CPU seconds: median {np.median(seconds):.1f}, most {max(seconds):.1f}"
            )
            for name, (verdict, spent) in zip(units, results, strict=True):
                if verdict != "recovered" or spent > 10:
                    print(f"  {name}: {verdict} in {spent:.1f} s", flush=True)


if __name__ == "__main__":
    main()
