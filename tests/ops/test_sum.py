"""`sum` and `mean`: under `reproduce`, and in recordings, replays, diffs and reports."""

import json
from pathlib import Path

import numpy as np
import pytest

import samebits as sb
from samebits.testing import assert_bits_equal
from tests.cli.conftest import run  # noqa: F401
from tests.recordings.runs import entries, flipped, rewritten

torch = pytest.importorskip("torch")


@pytest.fixture
def x():
    return torch.randn(64, 3000, generator=torch.Generator().manual_seed(0))


def recorded(path, function, gpu="h100", **filters):
    with sb.torch.reproduce(gpu, strict=True), sb.record(path, **filters):
        function()
    return path


def test_four_running_sums_and_then_halving():
    """Six inputs get four threads. Thread 0 adds inputs 0 and 4, and its sum then meets that of thread 2."""
    big = 2.0**24
    with sb.torch.reproduce("h100"):
        assert torch.tensor([big, 1, -big, 1, 1, 0]).sum().item() == 2
        assert torch.tensor([big, 1, 1, 1, -big, 0]).sum().item() == 3


def test_the_mean_multiplies_by_a_rounded_reciprocal():
    with sb.torch.reproduce("h100"):
        mean = torch.tensor([5.0, 0, 0]).mean().item()
    assert mean == np.float32(5) * (np.float32(1) / np.float32(3)) != np.float32(5) / np.float32(3)


@pytest.mark.parametrize("name", ["sum", "mean"])
@pytest.mark.parametrize("dim", [None, 0, -1, (0, 2), (), (2, 1, 0)])
@pytest.mark.parametrize("keepdim", [False, True])
def test_results_have_the_shapes_and_strides_of_pytorchs(name, dim, keepdim):
    x = torch.arange(64.0).reshape(2, 8, 4).permute(1, 2, 0)  # whose sums and means are exact
    before, expected = x.clone(), getattr(x, name)(dim, keepdim)
    with sb.torch.reproduce("h100", strict=True):
        found = getattr(x, name)(dim, keepdim)
        out = getattr(torch, name)(x, dim, keepdim, out=torch.empty(0))
    for each in (found, out):
        assert (each.shape, each.stride(), each._base) == (expected.shape, expected.stride(), None)
        assert torch.equal(each, expected)
    assert torch.equal(x, before)
    found.resize_(100)


def test_a_gradient_is_summed_too(x):
    bias = torch.zeros(3000, requires_grad=True)
    y = torch.zeros(64, 3000) + bias
    with sb.torch.reproduce("h100", strict=True):
        y.backward(x)
        assert_bits_equal(bias.grad, x.sum(0))
    assert not torch.equal(bias.grad, x.sum(0))


def test_integers_and_empty_tensors_need_no_emulation():
    with sb.torch.reproduce("h100", strict=True) as emulation:
        assert (torch.arange(5).sum().item(), torch.ones(3, dtype=torch.bool).sum().item()) == (10, 3)
        assert (torch.ones(0, 2).sum(0).tolist(), torch.ones(0, 2).mean(1).tolist()) == ([0, 0], [])
        assert (torch.tensor(2.5).sum(0).item(), torch.arange(5).sum(dtype=torch.float32).item()) == (2.5, 10)
    assert str(emulation).startswith("2 sum calls emulated as h100 (recipes: 2 predicted)\n")


@pytest.mark.parametrize(
    ("gpu", "call", "reason"),
    [
        ("h100", lambda: torch.ones(3).double().sum(), "sum, since its result is float64"),
        ("h100", lambda: torch.ones(0).mean(), "mean, since it is the mean of no values"),
        ("h100", lambda: torch.sum(torch.ones(3, 2), 1, out=torch.ones(6)[::2]), "out is not contiguous"),
        ("NVIDIA H100 PCIe", lambda: torch.ones(1 << 20).sum(), "depends on the number of SMs"),
        ("h100", lambda: torch.ones([1] * 40).sum(3), "more than 32 dimensions"),
        ("h100", lambda: torch.ones(3).lgamma(), "lgamma"),
    ],
)
def test_what_is_not_reproduced_is_named(gpu, call, reason):
    with pytest.warns(sb.torch.NotEmulatedWarning, match=reason), sb.torch.reproduce(gpu):
        call()
    with pytest.raises(sb.SamebitsError, match="cannot be reproduced"), sb.torch.reproduce(gpu, strict=True):
        call()


def test_bad_arguments_get_pytorchs_errors():
    with sb.torch.reproduce("h100", strict=True):
        with pytest.raises(IndexError, match="out of range"):
            torch.ones(3).sum(1)
        with pytest.raises(RuntimeError, match="multiple times"):
            torch.ones(3, 3).sum((0, -2))
        with pytest.raises(RuntimeError, match="floating point"):
            torch.arange(3).mean()
        with pytest.raises(RuntimeError, match="floating point"):
            torch.mean(torch.arange(3), 0, out=torch.empty(()))


def test_other_gpus(x):
    with sb.torch.reproduce("a100") as emulation:
        x.sum()
    assert str(emulation).startswith("1 sum call emulated as a100 (recipes: 1 assumed)\n")
    for gpu in ("mi300x", sb.unit("h100", "fp16")):
        with pytest.warns(sb.torch.NotEmulatedWarning, match="sum, since"), sb.torch.reproduce(gpu):
            x.sum()
        with pytest.raises(sb.SamebitsError, match="cannot be reproduced"), sb.torch.reproduce(gpu, strict=True):
            x.sum()


def test_emulate_leaves_them_to_pytorch(x, tmp_path):
    with sb.torch.emulate("h100") as emulation, sb.record(path := tmp_path / "run.safetensors"):
        total = x.sum()
    assert (total, emulation.others) == (x.sum(), {"sum": 1})
    assert sb.replay(path).replayed_on[0].startswith("the live cpu")


def test_replay(x, tmp_path):
    path = recorded(tmp_path / "run.safetensors", lambda: (x.T.sum(-1), x[:, 1:].mean(), x[:4] @ x[:4].T))
    found = sb.replay(path)
    assert (found.same, found.operators, found.outputs) == (True, {"sum": 1, "mean": 1, "mm": 1}, 3017)
    assert (sb.replay(path, samples=30, seed=0).outputs, sb.replay(path, gpu="mi300x").calls) == (30, 1)
    on_cpu = sb.replay(path, device="cpu").mismatches[0]
    assert (on_cpu.title, on_cpu.number, on_cpu.call, on_cpu.plan, on_cpu.recipe) == ("sum", None, None, None, None)

    (wrong,) = sb.replay(flipped(path, tmp_path / "x.safetensors", entries(path)[0].outputs["out"], 4 * 7)).mismatches
    assert (wrong.gap.first, wrong.gap.differing, wrong.altered) == ((7,), 1, True)
    assert str(wrong).startswith("sum: sum of fp32 3000x64, dim=[1]\n")


def test_a_cpus_sums_replay_on_it_and_differ_from_a_gpus(x, tmp_path):
    with sb.record(path := tmp_path / "run.safetensors"):
        x[:, 1::2].sum(-1), x[:1].expand(5, -1).mean(0), torch.sum(x, 1, out=torch.empty(64))
        x[0, 0].expand(1 << 24).sum()  # which is kept by its hash
    assert (sb.replay(path).same, sb.replay(path).calls) == (True, 3)
    assert sb.replay(path, gpu="h100").mismatches[0].recipe.evidence == "predicted"


def test_a_sampled_recording_keeps_only_their_hashes(x, tmp_path):
    assert recorded(tmp_path / "run.safetensors", x.sum, lines=4).stat().st_size < 4000


class Norm(torch.nn.Module):
    def forward(self, x):
        return x.mean(-1, keepdim=True)


def test_diff_says_that_the_batch_changed_the_recipe(x, run):  # noqa: F811
    row = next(i for i in range(64) if differs_alone(x, i))
    one = recorded("one.safetensors", lambda: Norm()(x[row : row + 1].clone()))
    batch = recorded("batch.safetensors", lambda: Norm()(x))
    found = sb.diff(batch, one).divergence
    assert (found.operator, found.cause) == ("mean", "the operands are the same, and the recipes differ")
    assert (found.gap.compared, found.gap.first, [each.plan_holds for each in found.runs]) == (1, (row, 0), [True] * 2)
    assert "recipe: 32 x 1 threads an output, loading vectors of 4 (predicted)" in str(sb.diff(batch, one))

    for name, command in {"diff": f"diff {one} {batch}", "replay": f"replay {batch} --device cpu"}.items():
        Path(f"{name}.json").write_text(json.dumps(run(f"{command} --json", 1)))
    run("report diff.json replay.json")
    page = Path("report.html").read_text()
    assert all(text in page for text in ("mean of fp32 1x3000", "512 x 1 threads an output", "Checked: 1 x mean."))


def differs_alone(x, row):
    with sb.torch.reproduce("h100"):
        return not torch.equal(x[row : row + 1].clone().mean(-1), x.mean(-1)[row : row + 1])


def test_diff_tells_other_inputs_from_other_arguments(x, tmp_path):
    y, square = x + 1, x[:, :64]
    calls = [lambda: x.sum(1), lambda: y.sum(1), lambda: square.sum(0), lambda: square.sum(1)]
    paths = [recorded(tmp_path / f"{i}.safetensors", call) for i, call in enumerate(calls)]
    assert sb.diff(*paths[:2]).divergence.cause == "its operands differ already (self), so the cause lies before it"
    found = sb.diff(*paths[2:]).divergence
    assert (found.cause, found.settings) == (
        "the operands are the same, and dim differs",
        {"dim": ([0], [1])},
    )
    assert json.dumps(sb.diff(*paths[2:]).as_data())


def test_diff_is_not_misled_by_one_shared_row_or_by_the_spelling_of_an_axis(x, tmp_path):
    few, many, columns = x[:4].clone(), x[4:].clone(), x.T.contiguous().T
    few[0] = many[0] = 0
    calls = [lambda: few.sum(1), lambda: many.sum(1), lambda: x.sum(-1), lambda: columns.sum(1)]
    paths = [recorded(tmp_path / f"{i}.safetensors", call) for i, call in enumerate(calls)]
    with pytest.raises(sb.SamebitsError, match="no operator in common"):
        sb.diff(*paths[:2])
    found = sb.diff(*paths[2:]).divergence
    assert (found.cause, found.settings) == ("the operands are the same, and the recipes differ", {})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda setup: setup["call"]["scalars"].update(dim=[5]), "distinct axes from -2 to 1, found"),
        (lambda setup: setup["call"]["scalars"].update(dim="x"), "expected dim to be integers"),
        (lambda setup: setup["call"]["scalars"].update(keepdim=True), "expected fp32 64x1, found fp32 64"),
        (
            lambda setup: setup["call"]["tensors"]["self"].update(shape=[64, 2]),
            "expected fp32 64x2, found fp32 64x3000",
        ),
        (lambda setup: setup["recipe"]["tree"].update(width=48), "width"),
        (lambda setup: setup["recipe"]["tree"].update(blocks=60000), "at most one thread for each"),
    ],
)
def test_a_setup_that_makes_no_sense_is_refused(x, tmp_path, change, words):
    path = recorded(tmp_path / "run.safetensors", lambda: x.sum(1))
    with pytest.raises(sb.SamebitsError, match=words):
        sb.replay(rewritten(path, tmp_path / "x.safetensors", lambda lines, _: change(lines[0]["setups"][0])))
