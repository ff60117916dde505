"""The tile programs that training needs, on each target that needs no GPU."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from samebits.compiled import core
from samebits.kernels.gradients import attention
from samebits.kernels.invariant.attention import Form
from samebits.scalar.maths import uniform
from samebits.tile.targets.target import Target
from tests.helpers import assert_same_bits
from tests.kernels.invariant_calls import digest
from tests.kernels.training_calls import calls
from tests.tile.programs import unset
from tests.tile.test_cuda import machine_code  # noqa: F401

CALLS = calls()
MAIN = ["causal dq", "causal dk", "layer norm", "columns", "segments", "add norm", "rotary", "gelu"]


def test_the_interpreter_gives_an_h100s_bits():
    recorded = json.loads((Path(__file__).parents[1] / "hardware/data/h100-training-kernels.json").read_text())
    assert {name: digest(call.interpreted()) for name, call in CALLS.items()} == recorded


@pytest.mark.skipif(not shutil.which("c++"), reason="there is no C++ compiler")
@pytest.mark.parametrize(
    ("name", "target", "gpu"),
    [(name, "gfx942", "mi300x") for name in [*MAIN, "dropout dk"]] + [("odd add norm", "metal", "m4")],
)
def test_the_sources_give_the_interpreters_bits(name, target, gpu):
    for got, expected in zip(CALLS[name].simulated(target, gpu=gpu), CALLS[name].interpreted(gpu), strict=True):
        assert_same_bits(got, expected)


@pytest.mark.parametrize("name", MAIN)
def test_they_compile_for_amd_and_say_that_they_never_ran(name):
    pytest.importorskip("ziglang")
    source = CALLS[name].kernel.source(*CALLS[name].arguments, target="gfx950")
    assert "never run on hardware" in source.partition("\n")[0]
    assert Target.named("gfx950").compile(source).startswith(b"\x7fELF")


@pytest.mark.parametrize("name", ["rotary", "segments", "gelu", "add norm"])
def test_streaming_kernels_load_16_bytes_at_once(machine_code, name):  # noqa: F811
    code = machine_code(CALLS[name].kernel, *CALLS[name].arguments)
    assert "LDG.E.128" in code
    assert "LDG.E.U16" not in code
    assert code.count("IMAD.WIDE") < 400, "four columns do not share their random number generator"


def test_attentions_products_run_on_with_no_spills(machine_code):  # noqa: F811
    x, sums, form = unset("bf16", 4, 16, 4096, 128), unset("fp32", 4, 16, 4096), Form(128, 128, 0.1, is_causal=True)
    common = x, x, x, None, None, None, x, sums, sums
    for kernel, *rest in [(attention.query_gradient, x, form), (attention.key_gradients, x, x, 1, form)]:
        assert kernel.schedules(*common, *rest)[0].warps == 8
        code = machine_code(kernel, *common, *rest)
        assert not re.search(r"\b(STL|LDL|HMMA)\b", code)
        assert 4 * code.count("WARPGROUP.DEPBAR") <= code.count("GMMA.")


def test_random_numbers_are_those_of_the_generator_that_reproduces_curand():
    core.random_words(12345, 77, 1000, words := np.empty((3, 4), np.uint32))
    found = uniform(np.int32(12345), np.arange(1000, 1003)[:, None], 4 * 77 + np.arange(4))
    assert (found * 2**24).tolist() == (words >> 8).tolist()
