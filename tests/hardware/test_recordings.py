"""Every engine against the outputs of real GPUs."""

from pathlib import Path

import numpy as np
import pytest

import samebits as sb
from samebits.compiled import BUILDS
from samebits.units.catalog import architecture
from tests.hardware.live import key
from tests.helpers import ALL_UNITS, assert_same_bits

OURS = Path(__file__).parent / "data" / "h100.npz"
ENGINES = ["reference", *BUILDS]


def sets(path):
    with np.load(path) as archive:
        return {name[:-2]: [archive[name[:-1] + part] for part in "abcd"] for name in archive if name.endswith(".a")}


def assert_reproduces(unit, a, b, c, d, engine, context):
    got = sb.mma(a.view(unit.a.dtype), b.view(unit.b.dtype), c.view(unit.accumulator.dtype), unit=unit, engine=engine)
    assert_same_bits(got.view(d.dtype), d, context)


def assert_reproduces_h100(path, engine):
    units = {key(unit): unit for unit in architecture("h100").units}
    found = sets(path)
    for name, arrays in found.items():
        assert_reproduces(units[name], *arrays, engine, name)
    return len(found)


def published(recordings):
    for name, (a, b, c, d) in sets(recordings / "published-nvidia.npz").items():
        gpu, instruction, dtype, accumulator = name.split("_")
        unit = sb.unit(gpu, dtype, accumulator=accumulator, instruction=instruction)
        yield name, unit, (a[:, None, :], b[:, :, None], c[:, None, None], d[:, None, None])


@pytest.mark.parametrize("engine", ENGINES)
def test_our_h100_recording(engine):
    assert assert_reproduces_h100(OURS, engine) == 36


@pytest.mark.parametrize("engine", ENGINES)
def test_the_larger_h100_recording(recordings, engine):
    assert assert_reproduces_h100(recordings / "h100-instructions.npz", engine) >= 22


@pytest.mark.parametrize("engine", ENGINES)
def test_khattak_and_mikaitis(recordings, engine):
    cases = list(published(recordings))
    assert len(cases) >= 48
    for name, unit, arrays in cases:
        assert_reproduces(unit, *arrays, engine, name)


def test_units_called_recorded_have_a_recording():
    recorded = {(u.architecture, key(u)) for u in ALL_UNITS if u.evidence == "recorded"}
    assert recorded == {("hopper", name) for name in sets(OURS)}


def test_units_called_published_reproduce_a_set_that_fills_their_block(recordings):
    def form(u):
        return u.architecture, u.instruction, u.a, u.b, u.accumulator

    data = {form(unit): arrays for _, unit, arrays in published(recordings)}
    for unit in (u for u in ALL_UNITS if u.evidence == "published" and u.instruction == "mma"):
        assert data[form(unit)][0].shape[-1] >= unit.sum.block, unit
        assert_reproduces(unit, *data[form(unit)], "auto", unit.name)
