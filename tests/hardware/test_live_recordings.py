"""Recordings on a live H100. With SAMEBITS_KEEP=FOLDER, those that CI replays are copied there."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import samebits as sb
from samebits import ops
from samebits.ops.matmul import Matmul
from samebits.recordings.format.recording import Recording
from tests.helpers import assert_same_bits
from tests.recordings.test_launches import INDEX, SOURCE, TABLE
from tests.recordings.test_reducing import assert_written_cases_hold, operands

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]
GPT2 = Path(__file__).parents[2] / "examples" / "gpt2.py"


def keep(*paths):
    for path in paths if "SAMEBITS_KEEP" in os.environ else ():
        shutil.copy(path, os.environ["SAMEBITS_KEEP"])


def setups(path):
    with Recording(path) as recording:
        return recording.head.setups


def products_in(replayed):
    return sum(count for name, count in replayed.operators.items() if ops.find(name) is Matmul)


def test_gpt2_replays_on_the_cpu_and_its_batches_part(tmp_path):
    def start(*command):
        return subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE)

    paths = [tmp_path / f"{batch}.safetensors" for batch in (1, 8)]
    runs = [start("-m", "samebits", "record", "-o", x, "--", sys.executable, GPT2, "--batch", x.stem) for x in paths]
    plain, *recorded = [each.communicate()[0] for each in (start(GPT2), *runs)]
    assert (plain, [each.returncode for each in runs]) == (recorded[0], [0, 0])
    for path in paths:
        on_gpu = [each for each in setups(path) if each.device.startswith("NVIDIA")]
        assert all(each.kernels and each.recipe.evidence == "recorded" for each in on_gpu)
        for found in (sb.replay(path), sb.replay(path, device="cuda")):
            print(found)
            assert (found.same, products_in(found), found.skipped) == (True, 73, {})
    print(found := sb.diff(*paths))
    assert (found.weights.same, found.inputs.same) == (True, True)
    assert found.divergence.cause == "the operands are the same, and the plans differ"
    print(small := sb.shrink(*paths))
    assert len(small.terms) <= 4


def test_small_recordings(tmp_path):
    for batch in (1, 8):
        with sb.record(path := tmp_path / f"h100-gpt2-batch{batch}.safetensors", lines=4, modules="?*"):
            runpy.run_path(str(GPT2))["main"](["--layers", "1", "--batch", str(batch)])
        keep(path)
        assert sb.replay(path).same
        assert sb.replay(path, device="cuda").same


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_training_is_unchanged_and_replays(torch, tmp_path, dtype):
    from tests.torch.models import step, transformer

    model = transformer(getattr(torch, dtype), "cuda")
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = step(model, 2, 19)
        with sb.record(path := tmp_path / "run.safetensors"):
            found = step(model, 2, 19)
    assert all(torch.equal(x.view(torch.int16), y.view(torch.int16)) for x, y in zip(found, expected, strict=True))
    print(replayed := sb.replay(path))
    assert (replayed.same, replayed.calls > 20) == (True, True)
    assert sb.replay(path, device="cuda").same


def test_an_optimizers_step_is_seen(torch, tmp_path):
    for rate in (1, 2):
        weight = torch.ones(8, device="cuda")
        weight.grad = torch.ones_like(weight)
        with sb.record(tmp_path / f"{rate}.safetensors"):
            torch.optim.SGD([weight], rate).step()
    assert sb.diff(tmp_path / "1.safetensors", tmp_path / "2.safetensors").divergence.operator == "_foreach_add_"


def test_unusual_calls_replay(torch, tmp_path, monkeypatch):
    torch.manual_seed(0)
    a, b, c = (torch.randn(*s, device="cuda").half() for s in ((3, 48, 2048), (3, 2048, 64), (3, 48, 64)))
    x, y, one = a[0].to(torch.float8_e4m3fn), a[1].to(torch.float8_e5m2).T, torch.tensor(0.3, device="cuda")
    with sb.record(path := tmp_path / "run.safetensors"):
        torch.mm(a[0, :, 1:], b[0, 1:]), torch.mv(a[0], b[0, :, 0]), torch.baddbmm(c, a, b, alpha=0.5, beta=2)
        torch.mm(a[0], b[0], out=c.new_empty(64, 48).T), c[1].addmm_(a[1], b[1]), torch.mm(a[0], b[0], torch.float32)
        torch._scaled_mm(x, y, one, one, out_dtype=torch.bfloat16)
        with torch.autocast("cuda", torch.bfloat16):
            a[0].float() @ b[0].float()
        monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
        a[0].float() / 3 @ b[0].float()
        monkeypatch.undo()
    for found in (sb.replay(path, device="cuda"), sb.replay(path)):
        print(found)
        assert (found.same, products_in(found)) == (True, 9)


def test_a_model_against_the_device(tmp_path):
    a, b = operands("bf16", 1024, 1024, 1024)
    assert sb.shrink(a, b, gpu="h100", device="cuda") is None
    print(found := sb.shrink(a, b, gpu="a100", device="cuda"))
    assert len(found.terms) <= 4
    assert_written_cases_hold(found, tmp_path)


def test_a_kernel_that_only_one_shape_gets(tmp_path):
    a, b = operands("bf16", 16, 4096, 4096)
    print(found := sb.shrink(a, b.T.copy().T, gpu="h100", plan=sb.Plan(), device="cuda"))
    assert len(found.terms) <= 4
    assert_written_cases_hold(found, tmp_path)


def gather(fault, convert=lambda x: x):
    """Its faults stay within the guards."""
    arrays = map(convert, (TABLE, INDEX, np.zeros(4, np.float32)))
    return sb.launch(SOURCE, "gather", *arrays, np.int32(4), np.int32(fault), grid=1, block=32, outputs=2)[2]


def test_launches(torch, tmp_path):
    assert gather(0, lambda x: torch.tensor(x, device="cuda")).is_cuda
    with sb.record(path := tmp_path / "version1-launch.safetensors"):
        assert_same_bits(gather(0), 2 * TABLE[INDEX])
        gather(1), gather(3)
        with pytest.warns(RuntimeWarning, match="4 bytes outside"):
            gather(2)
    keep(path)
    print(found := sb.replay(path, run_code=True, pages=True))
    assert [each.same for each in found.launches] == [True, False, False, False]
    assert found.launches[0].buffers[0].needed == ((0, 4096), (8192, 16384), (28672, 32768))
    _, short, reads, strays = (each.buffers[2] for each in found.launches)
    assert (short.unwritten, reads.unsteady, strays.strays) == (1, 4, 4)


@pytest.mark.parametrize(
    ("name", "count", "block", "words"),
    [
        ("gather", np.int64(4), 32, "takes arguments of"),
        ("scatter", np.int32(4), 32, "no kernel"),
        ("gather", np.int32(4), 2048, "cannot start"),
    ],
)
def test_launches_that_cannot_start(name, count, block, words):
    with pytest.raises(sb.SamebitsError, match=words):
        sb.launch(SOURCE, name, TABLE, INDEX, np.zeros(4, np.float32), count, np.int32(0), grid=1, block=block)
