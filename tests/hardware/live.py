"""Hopper's instructions on a real GPU. `python -m tests.hardware.live FOLDER` makes the recordings that CI replays."""

import sys
from pathlib import Path

import numpy as np

import samebits as sb
from samebits.devices import machines
from samebits.devices.forms import forms, known_layout
from samebits.devices.simulated import formats_of
from samebits.formats.format import FP16
from samebits.probes.card import tried
from samebits.units.catalog import architecture
from tests.helpers import KINDS, bits, hard_inputs, seeded

UNITS = [unit for unit in architecture("hopper").units if unit.accumulator != unit.a or unit.a == FP16]


def key(unit):
    return f"{unit.instruction}_k{unit.k}_{unit.a}_{unit.b}_{unit.accumulator}"


def run(unit, a, b, c):
    """c + a @ b by one instruction, for a of (tiles, 64, K) and b of (tiles, K, 8)."""
    form = next(f for f in forms() if (f.instruction, f.k, f.formats) == (unit.instruction, unit.k, formats_of(unit)))
    return machines.instruction("cuda", form).run(bits(a), bits(b), bits(c)).view(c.dtype)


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


def registers(form):
    """The same random registers on every machine. Where a layout holds an element twice, the two agree."""
    shapes = ((form.m, form.k), (form.k, form.n), (form.m, form.n))
    for operand, fragment, format, shape in zip("abc", known_layout(form)[0], form.formats, shapes, strict=True):
        numbers = np.frombuffer(seeded(form.name, operand).bytes(form.products * np.prod(shape)), np.int8) / 37
        words = bits(sb.cast(numbers.reshape(1, form.products, *shape), format))
        yield np.ascontiguousarray(words[:, *fragment.places.values()])


def record_registers(path):
    """D's registers from each form, as they are."""
    gpu = machines.machine("cuda")
    running = (form for form in gpu.forms() if not tried("cuda", form).problem)
    np.savez_compressed(path, **{form.name: gpu.issue(form, *registers(form)) for form in running})


if __name__ == "__main__":
    record(Path(sys.argv[1], "h100.npz"))
    record_registers(Path(sys.argv[1], "h100-registers.npz"))
