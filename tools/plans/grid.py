"""Ask cuBLASLt about a grid of layers, on a GPU: `python -m tools.plans.grid FILE [PATTERN]`.

PATTERN is a regular expression that selects sheets by their names, such as `linear-bf16-plain-8`. Each is added to
FILE as soon as it is done, so the work can be spread over several runs.
"""

import dataclasses
import functools
import itertools
import multiprocessing
import os
import re
import sys
import time
from pathlib import Path

from samebits.plans import grid
from samebits.plans.call import Call
from samebits.plans.kernels import GemmKernel, plan_of
from tools.plans import record
from tools.plans.heuristic import NVJET, Choice, Heuristic

_TILE_ROWS = 8  # the fewest rows of an nvjet tile; a multiple often gets another kernel than its neighbours
_MOST_ROWS = 1 << 13
_LANES_BY_SIZE = 10  # the option of gemvNSP, whose number of lanes depends on N
_VOCABULARIES = [
    *(28996, 30522, 32001, 32100, 49155, 50257, 50265, 50277, 51865, 51866, 58101, 64001, 65001, 92553, 100277),
    *(105879, 119547, 122753, 128100, 128257, 151646, 151665, 151669, 200019, 250002, 250027, 256001, 256206, 262145),
]
"""Common sizes of vocabulary that are not multiples of 8. Each stands for its whole block of 64."""


def sizes(*stretches):
    """Given pairs of a step and a last size, return the multiples of each step up to its last size."""
    found = [0]
    for step, last in stretches:
        found += range(found[-1] // step * step + step, last + 1, step)
    return found[1:]


def sheets():
    """Yield a call of each sheet, with the sheet's Ns and Ks. Aligned fp16 calls use the sheets of bf16."""
    wide = sizes((8, 32), (64, 8192), (128, 16384), (256, 32768), (1024, 65536))
    deep = sizes((512, 2048), (64, 8192), (128, 16384), (256, 32768), (1024, 65536))
    small = sizes((8, 64), (64, 3072), (128, 5120), (256, 8192), (1024, 65536))
    hidden = sizes((64, 1024), (128, 2048), (256, 5120), (1024, 8192))
    ends = sorted({*sizes((8, 64), (64, 1024)), *(n + -n % grid.NARROWEST_TILE for n in _VOCABULARIES)})
    for bias, dtype in itertools.product((False, True), ("bf16", "fp32", "fp16")):
        if dtype != "fp16":
            ns, ks = (small, [k for k in small if 64 <= k <= 8192]) if dtype == "fp32" else (wide, deep)
            if bias:  # the largest models have none
                ns, ks = ([size for size in each if size <= 32768] for each in (ns, ks))
            yield Call("linear", 1, ns[0], ks[0], dtype, bias=bias), ns, ks
            if bias:  # GPT-2 and its kin store their weights the other way
                ns, ks = ([size for size in each if size % 64 == 0 and size <= 8192] for each in (ns, ks))
            elif dtype == "bf16":
                ns, ks = ([size for size in each if size % 128 == 0] for each in (ns, ks))
            yield Call("mm", 1, ns[0], ks[0], dtype, bias=bias), ns, ks
        for short, fewest in ((1, [1, 3, 5]), (2, [2]), (4, [])):
            ns = [*fewest, *(end - short for end in ends)]
            yield Call("linear", 1, ns[0], grid.ALIGNMENT, dtype, bias=bias), ns, hidden


@functools.cache
def _heuristic():
    return Heuristic()


def scan(layer, choose):
    """Return a layer's runs of choices. Some numbers of rows are tried, and then more where the answers differ."""

    @functools.cache
    def at(m):
        choice = choose(m)
        return Choice(NVJET, 0, choice.slices, 0, 0, 0) if choice and choice.algo == NVJET else choice

    def narrow(low, high):
        if at(low) != at(high) and high - low > 1:
            middle = (low + high) // 2
            if middle % _TILE_ROWS == 0 and middle - low > 1:
                middle -= 1
            tried.add(middle)
            narrow(low, middle)
            narrow(middle, high)

    one_chain, tried, edge, last_other = Choice(NVJET, 0, 1, 0, 0, 0), {1, 2}, 0, 0
    while edge < _MOST_ROWS and edge <= 2 * last_other + 64:  # once nvjet has stopped splitting, it does not resume
        before = max(edge, 2)
        is_nvjet = at(before) is not None and at(before).algo == NVJET
        edge += _TILE_ROWS << (edge // (512 if is_nvjet else 128)).bit_length()
        points = [before, before + 1, edge - 1, edge] if is_nvjet else [before, edge]
        tried.update(points)
        for low, high in itertools.pairwise(points):
            narrow(low, high)
        if any(at(m) != one_chain for m in points):
            last_other = edge
    return [(max(run), choice) for choice, run in itertools.groupby(sorted(tried), at)]


def scan_layer(layer):
    return scan(layer, _heuristic().by_rows(layer))


def kind(call, choice):
    """Return what decides the kernel, apart from its number of slices."""
    by_size = call.n if choice.option == _LANES_BY_SIZE or call.n == 1 else 0
    return call.op, call.dtype, call.bias, by_size, choice._replace(slices=min(choice.slices, 3))


def kernels_of(layers, scanned, profiler):
    """Find each kind's kernel by profiling one real call of it, the one with the largest K."""
    examples = {}
    for layer, runs in sorted(zip(layers, scanned, strict=True), key=lambda each: (each[0].k, -each[0].n)):
        examples |= {kind(layer, x): (layer, m, x) for m, x in runs if x and x.algo != NVJET}
    calls = [dataclasses.replace(layer, m=m) for layer, m, _ in examples.values()]
    gpu, library, kernels = profiler.apply(record.profiled_kernels, [calls])
    found = {}
    for (key, (*_, choice)), call, kernel in zip(examples.items(), calls, kernels, strict=True):
        agrees = kernel and plan_of(kernel, call) == plan_of(kernel._replace(slices=max(choice.slices, 1)), call)
        found[key] = kernel if agrees else None
    return gpu, library, found


def as_kernels(layer, runs, kernels):
    def kernel(choice):
        if not choice:
            return None
        found = GemmKernel("nvjet", (64, 0)) if choice.algo == NVJET else kernels[kind(layer, choice)]
        return found and found._replace(slices=max(choice.slices, 1))

    return [(max(last for last, _ in run), each) for each, run in itertools.groupby(runs, lambda x: kernel(x[1]))]


def main(path, pattern=""):
    chosen = {name: sheet for sheet in sheets() if re.search(pattern, name := grid.sheet_name(sheet[0]))}
    if not chosen:
        sys.exit(f"no sheet's name matches {pattern}")
    processes = multiprocessing.get_context("spawn")
    with processes.Pool(record.WORKERS) as pool, processes.Pool(1) as profiler:  # cuBLASLt logs in the profiler's
        for name, (call, ns, ks) in chosen.items():
            start, layers = time.time(), [dataclasses.replace(call, n=n, k=k) for n in ns for k in ks]
            scanned = pool.map(scan_layer, layers, 16)
            gpu, library, kernels = kernels_of(layers, scanned, profiler)
            runs = [as_kernels(*each, kernels) for each in zip(layers, scanned, strict=True)]
            grid.add_sheet(Path(path), gpu, library, name, grid.Sheet(ns, ks, runs))
            unknown = f"{list(kernels.values()).count(None)} of {len(kernels)} other kernels than nvjet are unknown"
            print(f"{name}: {len(layers):,} layers in {time.time() - start:.0f} s; {unknown}", flush=True)


if __name__ == "__main__":
    os.environ |= {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    main(*sys.argv[1:])
