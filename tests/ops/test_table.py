"""The table of operators, and what an operator gets for being in it."""

import dataclasses
import subprocess
import sys

import numpy as np
import pytest

import samebits as sb
from samebits import ops
from samebits.ops.base.call import Unsupported
from samebits.ops.base.operator import Operator, Recipe
from samebits.recordings.format.recording import Recording
from samebits.recordings.record.identifying import identified


def test_operators_need_no_pytorch():
    program = "import sys; sys.modules['torch'] = None; from samebits import ops; print(*ops.table())"
    names = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert {"mm", "sum", "mean"} <= set(names)


def test_every_name_is_pytorchs(torch):
    assert [name for name in ops.table() if not hasattr(torch.ops.aten, name)] in ([], ["_scaled_mm_v2"])


class Frexp(Operator):
    """An operator with two outputs, which defines only what it must."""

    names = ("frexp",)

    def __init__(self, call):
        super().__init__(call)
        x = call.tensor("self")
        self.results = {"mantissa": x, "exponent": dataclasses.replace(x, dtype="int32")}

    def choose(self, target):
        return Recipe()

    def compute(self, inputs, recipe, target):
        return dict(zip(self.results, np.frexp(inputs["self"]), strict=True))


def test_a_new_operator_is_reproduced_recorded_replayed_and_diffed(torch, tmp_path, monkeypatch):
    monkeypatch.setitem(ops.table(), "frexp", Frexp)
    paths = [tmp_path / f"{name}.safetensors" for name in ("one", "two")]
    for path, x in zip(paths, torch.tensor([[3.0, 5], [3, 6]]), strict=True):
        with sb.torch.reproduce("h100", strict=True) as run, sb.record(path):
            assert x.frexp().exponent.tolist() == [2, 3]
    assert str(run).startswith("1 frexp call emulated as h100 (recipes: 1 assumed)\n")
    for how in ({}, {"device": "cpu"}, {"gpu": "a100"}):
        assert str(sb.replay(paths[0], **how)).startswith("same: every bit of 4 outputs, in 1 call")
    assert sb.replay(paths[0], samples=3).outputs == 3
    assert "operands differ already (self)" in sb.diff(*paths).divergence.cause

    with Recording(paths[0]) as recording:
        (setup,) = recording.head.setups
    assert identified([setup], "cpu")[0].recipe.evidence == "recorded"
    monkeypatch.setattr(
        Frexp, "compute", lambda _, inputs, *__: {"mantissa": inputs["self"], "exponent": np.int32([0, 0])}
    )
    assert "does not follow the expected recipe" in identified([setup], "cpu")[0].remark

    def declined(*_):
        raise Unsupported("it does not like these values")

    monkeypatch.setattr(Frexp, "compute", declined)
    with pytest.raises(sb.SamebitsError, match="can be replayed: it does not like these values"):
        sb.replay(paths[0])
    monkeypatch.setattr(Frexp, "compute", lambda *_: {"mantissa": np.zeros(2)})
    with pytest.raises(TypeError, match="as fp32 2, but computed fp64 2"), sb.torch.reproduce("h100"):
        x.frexp()

    monkeypatch.undo()  # which is as if an earlier release read the files
    assert "later release" in sb.diff(*paths).divergence.cause
    with pytest.raises(sb.SamebitsError, match="cannot compute that call of frexp"):
        sb.replay(paths[0])
