"""Record on a GPU what `plan_for` knows.

`python -m tools.plans.record table FILE` captures the calls of shapes.py that the table in FILE lacks, or all of
them if it is for another GPU or library. `python -m tools.plans.record survey FILE SECONDS [batched]` notes the kernels
of as many random calls as there is time for, which is what fit.py learns from.
"""

import collections
import contextlib
import functools
import multiprocessing
import os
import re
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from samebits.capture.identify import Undetermined, identify
from samebits.capture.kernels import recipes_for
from samebits.capture.live import CallRefused, Live
from samebits.capture.session import captured
from samebits.plans import table
from samebits.plans.kernels import plan_of
from tools.plans.shapes import batched_call, random_call, table_calls

WORKERS = 14
LOGS = Path(tempfile.gettempdir())


class Logged(Live):
    """Also keeps the settings that cuBLASLt logs for each call, which saves the survey most of its probes."""

    def __init__(self):
        os.environ |= {"CUBLASLT_LOG_LEVEL": "2", "CUBLASLT_LOG_FILE": str(LOGS / f"cublaslt-{os.getpid()}.log")}
        super().__init__()
        self.log, self.settings = None, {}

    def product(self, call, *operands):
        d = super().product(call, *operands)
        self.log = self.log or (LOGS / f"cublaslt-{os.getpid()}.log").open()
        self.settings[call] = dict(re.findall(r"(numSplitsK|customOption)=(\d+)", self.log.read()))
        return d


_logged = functools.cache(Logged)


def confirm(calls):
    live = Live()
    outcomes = list(captured(calls, live))
    live.torch.cuda.empty_cache()
    return live.name, live.library, [outcome._replace(launches=[]) for outcome in outcomes]


def settle(call, recipes, live):
    slices, option = (int(live.settings[call].get(name, 0)) for name in ("numSplitsK", "customOption"))
    match recipes[0].family:
        case "nvjet":
            return recipes[0]._replace(slices=max(slices, 1))
        case "gemvx" if len(recipes) > 1:
            return recipes[1 - option % 2]
        case "xmma" if len(recipes) > 1:
            return recipes[option == 1]
        case "stream-k":
            return identify(call, live.name, live.run, recipes, search=False).recipe
    return recipes[0]


def profiled_kernels(calls):
    """Return each call's kernel, or None where it cannot be told."""
    live, kernels = _logged(), dict.fromkeys(calls)
    for call, launches in zip(calls, live.launches(calls) if calls else [], strict=True):
        if recipes := recipes_for(call, launches):
            with contextlib.suppress(Undetermined, CallRefused):
                kernels[call] = settle(call, recipes, live)
    live.torch.cuda.empty_cache()
    return live.name, live.library, [kernels[call] for call in calls]


def survey(seed, deadline, is_batched):
    live, rng, rows = Logged(), np.random.default_rng(seed), []
    while time.time() < deadline:
        calls = [batched_call(rng) if is_batched else random_call(rng, ragged=i % 5 < 3) for i in range(1000)]
        for call, launches in zip(calls, live.launches(calls), strict=True):
            if call in live.settings and (recipes := recipes_for(call, launches)):
                try:
                    recipe = settle(call, recipes, live)
                except (Undetermined, CallRefused):
                    continue
                kernel = re.search(r"(?:cutlass|xmma)\w*?(\d+x\d+(?:[_x]\d+(?:x\d+)?)?)_", str(launches))
                rows.append((table.key(call), recipe, kernel[1] if kernel else ""))
        live.torch.cuda.empty_cache()
    return rows


def record_table(pool, path):
    gpu, library, _ = pool.apply(confirm, [[]])
    old = table.KernelTable(path) if path.exists() else None
    found = dict(old.items()) if old and (old.gpu, old.library) == (gpu, library) else {}
    calls, reasons = [call for call in table_calls() if call not in found], collections.Counter()
    order = np.random.default_rng(0).permutation(len(calls))  # so that the large calls do not meet
    groups = ([calls[i] for i in order[first : first + 50]] for first in range(0, len(calls), 50))
    for *_, outcomes in pool.imap_unordered(confirm, groups):
        for call, _, plan, recipe, reason in outcomes:
            if plan and plan == plan_of(recipe, call):
                found[call] = recipe
            else:
                reasons[f"{call.dtype}: {reason or 'a variant of its recipe'}"[:90]] += 1
    table.write(path, gpu, library, found)
    print(f"{len(found)} calls confirmed", *reasons.most_common(), sep="\n", flush=True)


def record_survey(pool, path, seconds, kind=""):
    jobs = [(seed, time.time() + float(seconds), kind == "batched") for seed in range(WORKERS)]
    keys, recipes, tiles = zip(*(row for rows in pool.starmap(survey, jobs, 1) for row in rows), strict=True)
    kinds = {}
    kind = [
        kinds.setdefault(repr((*r[:2], r.merge, r.bias, t)), len(kinds)) for r, t in zip(recipes, tiles, strict=True)
    ]
    columns = {
        "keys": np.array(keys, np.int32).T,
        "kind": np.int16(kind),
        "slices": np.int16([r.slices for r in recipes]),
    }
    np.savez_compressed(path, kinds=list(kinds), **columns)
    print(f"{len(keys)} calls surveyed, of {len(kinds)} kinds", flush=True)


if __name__ == "__main__":
    os.environ |= {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    _, what, path, *rest = sys.argv
    with multiprocessing.get_context("spawn").Pool(WORKERS) as pool:
        {"table": record_table, "survey": record_survey}[what](pool, Path(path), *rest)
