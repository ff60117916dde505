"""Hopper's instructions on a real GPU. `python -m tests.hardware.live FILE` records every form."""

import functools
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from samebits.formats.format import FP16
from samebits.units.catalog import architecture
from tests.helpers import KINDS, bits, hard_inputs, seeded

UNITS = [unit for unit in architecture("hopper").units if unit.accumulator != unit.a or unit.a == FP16]
PTX_NAMES = {"fp16": "f16", "fp32": "f32"}


def key(unit):
    return f"{unit.instruction}_k{unit.k}_{unit.a}_{unit.b}_{unit.accumulator}"


def source(unit):
    k_words, d_words = unit.k * unit.a.word.itemsize // 4, unit.accumulator.word.itemsize
    ta, tb, td = (PTX_NAMES.get(f.name, f.name) for f in (unit.a, unit.b, unit.accumulator))
    d, a, b = (
        "{" + ",".join(f"%{first + i}" for i in range(count)) + "}"
        for first, count in ((0, d_words), (4, k_words // 2), (8, k_words // 4))
    )
    if unit.instruction == "mma":
        issue = f"mma.sync.aligned.m16n8k{unit.k}.row.col.{td}.{ta}.{tb}.{td} {d}, {a}, {b}, {d};"
    else:
        transpose = ", 0" if unit.a.word.itemsize == 2 else ""
        issue = (
            "wgmma.fence.sync.aligned; "
            f"wgmma.mma_async.sync.aligned.m64n8k{unit.k}.{td}.{ta}.{tb} {d}, {a}, %10, 1, 1, 1{transpose}; "
            "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
        )
    body = (Path(__file__).parent / "instruction.cu").read_text()
    return f'#define K_WORDS {k_words}\n#define D_WORDS {d_words}\n#define ISSUE "{issue}"\n{body}'


def compile_cubin(unit):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "one.cu").write_text(source(unit))
        target = "-gencode=arch=compute_90a,code=sm_90a"
        subprocess.run(["nvcc", "-cubin", target, "one.cu"], cwd=folder, check=True)
        return Path(folder, "one.cubin").read_bytes()


@functools.cache
def _kernels():
    import cupy

    with ThreadPoolExecutor() as pool:
        cubins = list(pool.map(compile_cubin, UNITS))
    kernels = {}
    for unit, cubin in zip(UNITS, cubins, strict=True):
        module = cupy.cuda.function.Module()
        module.load(cubin)
        kernels[key(unit)] = module.get_function("run")
    return kernels


def run(unit, a, b, c):
    """c + a @ b by one instruction, for a of (tiles, 64, K) and b of (tiles, K, 8)."""
    import cupy

    arrays = [cupy.asarray(np.ascontiguousarray(bits(x))) for x in (a, b.swapaxes(1, 2), c)]
    _kernels()[key(unit)]((len(a),), (128,), arrays)
    return arrays[2].get().view(c.dtype)


def record(path, rows=8):
    """One tile of each kind of hard input for each form, cut to its first rows."""
    arrays = {}
    for unit in UNITS:
        rng = seeded("recording", key(unit))
        tiles = [hard_inputs(kind, rng, unit, 64, unit.k, 8) for kind in KINDS]
        a, b, c = (np.stack(parts) for parts in zip(*tiles, strict=True))
        kept = {"a": a[:, :rows], "b": b, "c": c[:, :rows], "d": run(unit, a, b, c)[:, :rows]}
        arrays |= {f"{key(unit)}.{name}": bits(x) for name, x in kept.items()}
    np.savez_compressed(path, **arrays)


if __name__ == "__main__":
    record(sys.argv[1])
