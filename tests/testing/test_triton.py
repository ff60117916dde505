"""Triton decides at import whether it interprets, so each test has a process of its own."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")

RECORDING = Path(__file__).with_name("triton_on_h100.npz")


def python(*arguments, interpret):
    environment = os.environ | {"TRITON_INTERPRET": str(int(interpret))}
    root = Path(__file__).parents[2]
    return subprocess.run([sys.executable, *arguments], cwd=root, env=environment, capture_output=True, text=True)


def differing(tmp_path, *gpu):
    done = python("-m", "tests.testing.triton_gemm", tmp_path / "d.npz", *gpu, interpret=bool(gpu))
    assert done.returncode == 0, done.stderr
    with np.load(tmp_path / "d.npz") as got, np.load(RECORDING) as recorded:
        assert list(got) == list(recorded)
        return [name for name in recorded if not np.array_equal(got[name], recorded[name])]


def test_the_interpreter_gives_what_an_h100_gave(tmp_path):
    assert differing(tmp_path, "h100") == []


def test_another_gpu_gives_other_bits(tmp_path):
    assert {"bf16 fp32 add 64", "e4m3 fp32 chain 64"} <= set(differing(tmp_path, "ada"))


@pytest.mark.gpu
def test_the_compiled_kernels_give_the_recording(torch, tmp_path):
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("no Hopper GPU")
    assert differing(tmp_path) == []


def test_triton_is_left_as_it_was_and_must_be_interpreting():
    code = """
import samebits as sb
from triton.runtime.interpreter import InterpreterBuilder, interpreter_builder
before = dict(vars(InterpreterBuilder)), dict(vars(interpreter_builder.options))
with sb.testing.triton_interpreter("h100"):
    assert vars(InterpreterBuilder) != before[0]
assert (dict(vars(InterpreterBuilder)), vars(interpreter_builder.options)) == before
"""
    assert python("-c", code, interpret=True).returncode == 0
    assert "set TRITON_INTERPRET=1" in python("-c", code, interpret=False).stderr
