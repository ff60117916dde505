"""The kernels behind `sb.torch.invariant`, on each target that needs no GPU."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from samebits import tile
from samebits.kernels.invariant import VERSION
from samebits.tile.language.program import Misuse
from tests.helpers import assert_same_bits
from tests.kernels.invariant_calls import calls, digest, held_calls
from tests.tile.test_cuda import machine_code  # noqa: F401

CALLS, HELD = calls(), held_calls()
ALL = CALLS | HELD
ON_METAL = [name for name in CALLS if name not in ("experts", "causal", "groups", "wide heads")]  # bf16, or too large


def test_the_orders_are_those_of_their_version():
    """Transcripts name the version, so a change to any bit here needs a new one, with the old one kept."""
    assert {VERSION: digest(x for call in CALLS.values() for x in call.interpreted())} == {1: "17cbdaa248d192cd"}


def test_the_interpreter_gives_an_h100s_bits():
    recorded = json.loads((Path(__file__).parents[1] / "hardware/data/h100-invariant.json").read_text())
    assert {name: digest(call.interpreted()) for name, call in ALL.items()} == recorded


@pytest.mark.parametrize("name", HELD)
def test_holding_a_row_changes_no_bit(name):
    call = HELD[name]
    assert_same_bits(call.interpreted()[0], call._replace(arguments=[*call.arguments[:-1], 0]).interpreted()[0])


@pytest.mark.skipif(not shutil.which("c++"), reason="there is no C++ compiler")
@pytest.mark.parametrize(
    ("name", "target", "gpu"),
    [(name, "gfx942", "mi300x") for name in ALL] + [(name, "metal", "m4") for name in ON_METAL],
)
def test_the_sources_give_the_interpreters_bits(name, target, gpu):
    for got, expected in zip(ALL[name].simulated(target, gpu=gpu), ALL[name].interpreted(gpu), strict=True):
        assert_same_bits(got, expected)


@pytest.mark.parametrize("name", ["experts", "float32", "layer norm", "log softmax", "masked", "wide heads", "merge"])
def test_they_compile_for_hopper_with_no_spills(machine_code, name):  # noqa: F811
    code = machine_code(CALLS[name].kernel, *CALLS[name].arguments)
    assert not re.search(r"\b(STL|LDL)\b", code)
    assert ("LDG.E.128" in code) == (name in ("layer norm", "log softmax", "merge"))


def test_a_read_index_is_clamped_and_moves_a_block():
    @tile.kernel
    def shifted(x, starts, out):
        batch, rows = tile.grid(out.shape[0], rows=out.shape[1])
        span = tile.block(0, 16, tile.read(starts[batch], -3, 20))
        tile.store(out[batch, rows, tile.block(0, 16)], tile.load(x[rows, span]))

    x, out = np.arange(1, 31, dtype=np.float32)[None], np.zeros((4, 1, 16), np.float32)
    shifted(x, np.int32([-(2**31), 5, 2**31 - 1]), out, gpu="h100")
    padded = np.pad(x[0], (3, 16))
    assert out[:, 0].tolist() == [padded[start + 3 : start + 19].tolist() for start in (-3, 5, 20, 0)]


def grid_from_memory(x, index, out):
    tile.grid(rows=tile.read(index[0], 0, 4))


def read_of_floats(x, index, out):
    tile.grid(rows=1)
    tile.read(x[0, 0], 0, 4)


def load_of_integers(x, index, out):
    (rows,) = tile.grid(rows=1)
    tile.load(index[rows])


def store_with_a_start(x, index, out):
    (rows,) = tile.grid(rows=1)
    tile.store(out[rows, tile.block(0, 16, 1)], tile.load(x[rows, tile.block(0, 16)]))


def long_and_short_blocks(x, index, out):
    (rows,) = tile.grid(rows=1)
    tile.store(
        out[rows, tile.block(0, 16)],
        tile.load(x[rows, tile.block(0, 16)]) + tile.load(x[rows, tile.block(0, 512)]).sum(),
    )


@pytest.mark.parametrize(
    ("program", "words"),
    [
        (grid_from_memory, "cannot come from tile.read"),
        (read_of_floats, "one element of an int32 array"),
        (load_of_integers, "not int32"),
        (store_with_a_start, "must begin at 0"),
        (long_and_short_blocks, "no short ones"),
    ],
)
def test_misuses(program, words):
    x = np.zeros((1, 16), np.float32)
    with pytest.raises(Misuse, match=words):
        tile.kernel(program)(x, np.int32([1]), x.copy(), gpu="h100")
