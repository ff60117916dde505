"""Identifying plans, with the emulator in the place of a live GPU."""

import dataclasses

import pytest

import samebits as sb
from samebits.recordings.format.recording import Recording
from samebits.recordings.record.identifying import identified


@pytest.mark.parametrize("bias", ["sum", "rounded"])
@pytest.mark.parametrize("shape", [(24,), (20, 24), (20, 1)])
def test_the_order_and_the_place_of_c_are_found(torch, tmp_path, bias, shape):
    plan = sb.Plan((sb.Split(256),), bias=bias)
    with sb.torch.emulate("h100", plan):
        with sb.record(tmp_path / "run.safetensors"):
            torch.addmm(*(torch.ones(each).half() for each in (shape, (20, 512), (512, 24))))
        with Recording(tmp_path / "run.safetensors") as recording:
            (found,) = identified([dataclasses.replace(recording.head.setups[-1], recipe=None)], "cpu")
    assert (found.remark, found.recipe) == ("", plan)
