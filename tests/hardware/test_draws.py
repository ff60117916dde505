"""CUDA's random numbers, and whole programs, on the simulated GPU against what an H100 gave."""

import json
import subprocess
import sys

import numpy as np
import pytest

import samebits as sb
from samebits.ops.random.base import Stream
from tests.hardware import scripts

torch = pytest.importorskip("torch")

from tests.hardware import draws  # noqa: E402

RECORDED = json.loads(draws.RECORDED.read_text())
LACKED = ("cauchy_", "geometric_", "rand of fp64", *(f"multinomial with replacement, {x}16" for x in ("fp", "bf")))


def test_philox_gives_the_published_answers():
    """These are two of Random123's known answers for Philox4x32-10."""
    assert Stream(0, 0).words(1).tolist() == [[0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]]
    ones = Stream(2**64 - 1, 0).words(1, 2**64 - 1, 2**64 - 1)
    assert np.array_equal(ones, [[0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]])


@pytest.mark.parametrize("kind", [*draws.OF_FLOATS, *draws.OF_INTEGERS])
def test_a_draw_has_its_recorded_values_and_offset_or_is_refused(kind):
    for name, case in draws.cases().items():
        if name.partition(",")[0] == kind:
            with sb.torch.simulate("h100", strict=True):
                if name.startswith(LACKED):
                    with pytest.raises(sb.SamebitsError, match="cannot be reproduced"):
                        draws.outcome(*case)
                else:
                    assert draws.outcome(*case) == RECORDED[name], name


@pytest.mark.parametrize("name", scripts.SCRIPTS)
def test_a_script_prints_what_it_does_on_the_gpu(name):
    if name == "generate":
        pytest.importorskip("transformers")
        pytest.importorskip("accelerate")
    line = [sys.executable, "-m", "samebits", "run", "--gpu", "h100", "--", sys.executable, scripts.SCRIPTS[name]]
    done = subprocess.run(line, capture_output=True, text=True, check=False)
    assert done.stdout.splitlines() == json.loads(scripts.RECORDED.read_text())[name], done.stderr
    assert done.returncode == 0
    assert "samebits: the bits are those of PyTorch 2.11" in done.stderr
    assert "left to PyTorch" not in done.stderr
