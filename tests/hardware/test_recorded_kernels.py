"""The interpreter gives what tile programs gave on an H100, by wgmma and by mma.sync."""

from pathlib import Path

import numpy as np
import pytest

from tests.helpers import assert_same_bits
from tests.tile import programs

CALLS = programs.calls()


@pytest.fixture(scope="module")
def recorded():
    return dict(np.load(Path(__file__).parent / "data" / "h100-kernels.npz"))


@pytest.mark.parametrize("instruction", ["wgmma", "mma"])
@pytest.mark.parametrize("name", CALLS)
def test_the_interpreter_replays_an_h100(recorded, name, instruction):
    call = CALLS[name]
    arguments = [
        recorded[f"{name}/{place}"].view(x.dtype) if isinstance(x, np.ndarray) and place not in call.outputs else x
        for place, x in enumerate(call.arguments)
    ]
    outputs = call._replace(arguments=arguments).interpreted(instruction=instruction)
    for place, got in zip(call.outputs, outputs, strict=True):
        assert_same_bits(got, recorded[f"{name}/{place}/{instruction}"].view(got.dtype))


def test_only_fp8_tells_the_instructions_apart(recorded):
    pairs = {
        key.partition("/")[0]: (x, recorded[key.replace("/mma", "/wgmma")])
        for key, x in recorded.items()
        if key.endswith("/mma")
    }
    assert {name for name, pair in pairs.items() if not np.array_equal(*pair)} == {"fp8", "fp8 mixed", "scaled"}
