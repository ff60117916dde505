"""Triton decides at import whether it interprets, so each test has a process of its own."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import samebits as sb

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


def test_tritons_own_interpreter_names_what_it_cannot_reproduce():
    done = python("-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/testing/triton_interpreted.py", interpret=True)
    assert done.returncode == 0, done.stdout


def test_another_gpu_gives_other_bits():
    from tests.testing import triton_gemm

    with sb.testing.triton_interpreter("ada"), np.load(RECORDING) as recorded:
        found = triton_gemm.results("cpu", [("bf16", "fp32", "add"), ("e4m3", "fp32", "chain")])
        assert not any(np.array_equal(found[name], recorded[name]) for name in found if name.endswith(" 64"))


@pytest.mark.gpu
def test_the_compiled_kernels_give_the_recording(torch, tmp_path):
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("no Hopper GPU")
    assert differing(tmp_path) == []


def test_triton_is_left_as_it_was_and_must_be_interpreting_for_other_vendors():
    code = """
import samebits as sb, torch, triton
from tests.testing import triton_gemm
from triton.runtime.interpreter import InterpreterBuilder, interpreter_builder
before = dict(vars(InterpreterBuilder)), dict(vars(interpreter_builder.options))
run = triton.JITFunction.run
with sb.testing.triton_interpreter("mi300x"):
    assert triton.JITFunction.run is not run
    triton_gemm.gemm[1,](x := torch.ones(16, 16).half(), x, torch.empty(16, 16), 16, 16, 16, 16, "chain")
assert (dict(vars(InterpreterBuilder)), vars(interpreter_builder.options), run) == (*before, triton.JITFunction.run)
"""
    assert python("-c", code, interpret=True).returncode == 0
    assert "set TRITON_INTERPRET=1" in python("-c", code, interpret=False).stderr
