"""Backward passes, optimisers and whole training steps under `reproduce`, against what an H100 gave."""

import json
import os
import secrets
from collections import Counter

import pytest

import samebits as sb
from tests.helpers import seeded

torch = pytest.importorskip("torch")

from torch.utils.checkpoint import checkpoint  # noqa: E402

from tests.hardware import fused_optimisers, training  # noqa: E402
from tests.hardware.operators import digest  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom is <= 0")
RECORDED = json.loads(training.RECORDED.read_text())
CALLS = training.RECORDED_CALLS if os.environ.get("SAMEBITS_WHOLE") else 50
PARTLY_MODELLED = ("batch_norm", "resampling")


def outcome(family, seed, expected, is_deterministic=False):
    """Say whether the results are right, refused, wrong where the report gave a reason to doubt them, or just wrong."""
    call, text = training.random_call(family, seed)
    try:
        with sb.torch.reproduce("h100", strict=True) as run, training.deterministic(is_deterministic):
            results = call()
    except sb.SamebitsError:
        return "refused", text
    if digest(results) == expected:
        return "right", text
    is_a_race = any("atomics" in reason or "depends on timing" in reason for reason in run.uncertain)
    return "doubted" if is_a_race else "wrong", text


def verdicts(family, hashes, is_deterministic=False):
    outcomes = [(*outcome(family, seed, each, is_deterministic), seed, each) for seed, each in hashes if each]
    wrong = [each for each in outcomes if each[0] == "wrong"]
    assert not wrong, repr(wrong)
    return Counter(verdict for verdict, *_ in outcomes)


@pytest.mark.parametrize("family", training.FAMILIES)
def test_random_calls_have_their_recorded_hashes(family):
    found = verdicts(family, enumerate(RECORDED["hashes"][family][:CALLS]))
    assert not found["refused"] or family in PARTLY_MODELLED
    assert not found["doubted"] or family in (*training.WITH_ATOMICS, "cudnn")


@pytest.mark.parametrize("family", training.WITH_ATOMICS)
def test_deterministic_algorithms_leave_no_doubt(family):
    assert verdicts(family, enumerate(RECORDED["deterministic"][family][:CALLS]), True) == {"right": CALLS}


def test_the_fused_optimisers_with_every_option():
    with sb.torch.reproduce("h100", strict=True):
        assert fused_optimisers.hashes() == json.loads(fused_optimisers.RECORDED.read_text())["hashes"]


@pytest.mark.parametrize("name", ["llama", "gpt2", "gpt2 in fp16", "llama with checkpoints"])
def test_ten_steps_end_with_the_gpus_weights(name):
    pytest.importorskip("transformers")
    from tests.hardware import steps

    model = steps.build(name)
    with sb.torch.reproduce("h100", strict=True) as run:
        assert steps.train(name, model) == json.loads(steps.RECORDED.read_text())["hashes"][name]
    assert not run.uncertain


def test_a_recorded_step_replays(tmp_path):
    pytest.importorskip("transformers")
    from tests.hardware import steps

    model = steps.build("gpt2")
    with sb.torch.reproduce("h100"), sb.record(tmp_path / "step.safetensors"):
        steps.train("gpt2", model, 1)
    assert str(sb.replay(tmp_path / "step.safetensors")).startswith("same: every bit")


def test_a_race_is_named_with_its_remedy():
    weight = torch.ones(2, 4, requires_grad=True)
    with sb.torch.reproduce("h100") as run:
        torch.nn.functional.embedding(torch.zeros(4000, dtype=torch.long), weight).sum().backward()
    assert "embedding_dense_backward adds" in str(run)
    assert "torch.use_deterministic_algorithms(True)" in str(run)


def test_deterministic_bilinear_interpolation_is_built_as_pytorch_builds_it_for_a_gpu():
    x = torch.linspace(-3, 3, 70).view(1, 2, 5, 7).requires_grad_()
    with sb.torch.reproduce("h100", strict=True) as run, training.deterministic():
        y = torch.nn.functional.interpolate(x, (8, 9), mode="bilinear")
        y.sum().backward()
    assert ("upsample_bilinear2d" in run.operators, run.is_certain) == (False, True)
    torch.testing.assert_close(y, torch.nn.functional.interpolate(x, (8, 9), mode="bilinear"))


def test_the_gradient_of_cumprod_is_one_scan_in_every_release_of_pytorch():
    x = torch.linspace(1, 2, 40).view(5, 8).requires_grad_()
    with sb.torch.reproduce("h100", strict=True) as run:
        x.cumprod(1).backward(torch.ones(5, 8))
    assert run.operators == {"cumprod": 1, "mul": 1, "cumsum": 1, "div": 1}
    with pytest.raises(sb.SamebitsError, match="its input has a zero"), sb.torch.reproduce("h100", strict=True):
        (x - 1).cumprod(1)


def test_optimisers_take_the_foreach_kernels_only_inside_the_context():
    from torch.optim.optimizer import _default_to_fused_or_foreach as chosen

    parameters = [torch.ones(3)]
    with sb.torch.reproduce("h100"):
        assert chosen(parameters, False) == (False, True)
    assert chosen(parameters, False) == (False, False)


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("family", training.FAMILIES)
def test_fresh_calls_on_the_live_gpu(family):
    seeds = [secrets.randbits(32) for _ in range(60)]
    print(verdicts(family, [(seed, training.real_digest(family, seed)) for seed in seeds]))


def indexed(x):
    places = torch.tensor([1, 1, 0, 4, 1, 1], device=x.device)
    return x[:, places, :, places] * 3 + x[:, :, places].sum(2).mean()


def resized(x):
    return torch.nn.functional.interpolate(x, (13, 17), mode="bilinear")


def checkpointed(x):
    def layer(x):
        return torch.nn.functional.dropout(x.sin(), 0.3) * x

    return checkpoint(layer, checkpoint(layer, x, use_reentrant=True), use_reentrant=False)


def normalised(x):
    """The layout of batch norm's gradient decides the order in which the scale's gradient is summed."""
    x = x.contiguous(memory_format=torch.channels_last) * x[:1, :, :1, :1]
    return torch.batch_norm(x, None, None, None, None, True, 0.1, 1e-5, False)


def convolved(x):
    """A small network, each of whose layers has a gradient."""
    for shape, options in [((64, 6, 3, 3), {"padding": 1}), ((32, 64, 3, 3), {"stride": 2}), ((32, 32, 1, 1), {})]:
        weight = torch.from_numpy(seeded("filters").standard_normal(shape, "float32")).to(x.device) * x[0, 0, 0, 0]
        x = torch.nn.functional.conv2d(x, weight, weight[:, 0, 0, 0], **options)
        x = torch.nn.functional.group_norm(x, 4).relu()
    return x


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("function", [indexed, resized, checkpointed, normalised, convolved])
def test_programs_of_several_operators_on_the_live_gpu(function):
    given = torch.randn(5, 6, 27, 28)

    def work(device="cuda"):
        x = given.to(device, copy=True).requires_grad_()
        torch.manual_seed(0)
        with training.deterministic():
            (y := function(x)).square().sum().backward()
        return digest([y.detach(), x.grad])

    with sb.torch.reproduce(sb.torch.capture(work, rows=1) if function is convolved else "h100", strict=True):
        predicted = work("cpu")
    assert work() == predicted
