"""`capture`, on a card that `reproduce` plays the part of, and on a live GPU."""

import base64
import dataclasses
import json
import warnings
from pathlib import Path

import numpy as np
import pytest

import samebits as sb
from samebits import cli
from samebits.base.schema import to_data
from samebits.ops.base.captured import AttentionBackends, Finding
from samebits.plans.layers import RowRange
from samebits.scalar import approximate
from tests.helpers import seeded

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

from samebits.torch.capturing import card, checks  # noqa: E402

SAMPLE = Path(__file__).with_name("data") / "capture-1.json"
LAYER = sb.Call("linear", 1, 64, 512, "bf16")
FLASH = "_scaled_dot_product_flash_attention bf16 1x2/2x64/64"
BARE = sb.torch.Capture("NVIDIA L4", "NVIDIA L4", "PyTorch 2.12.0", "sm_89", 58, AttentionBackends(128, 256))
CARD = dataclasses.replace(
    BARE,
    layers=(
        RowRange(LAYER, 5, sb.Plan([sb.Split(128)])),
        RowRange(dataclasses.replace(LAYER, m=6), 11, sb.Plan([sb.Split(256)])),
    ),
    findings=(Finding(FLASH, 200, {"block": 32}),),
)


def normal(*shape, device="cpu"):
    return torch.from_numpy(seeded(shape).standard_normal(shape)).to(torch.bfloat16).to(device)


def work(rows=3, device="cpu"):
    w, x = normal(64, 512, device=device), normal(1, 2, 200, 64, device=device)
    big = normal(rows, 512, device=device) * 4096
    big[:, 256:] = -big[:, :256]  # so that the result is rounding error, and shows the plan
    layer = torch.nn.functional.linear(big, torch.cat([w[:, :256]] * 2, 1))
    return [layer, torch.nn.functional.scaled_dot_product_attention(x, x.flip(1), x)]


def same(xs, ys):
    return [torch.equal(x.cpu(), y.cpu()) for x, y in zip(xs, ys, strict=True)]


def under(gpu, *args, **how):
    with sb.torch.reproduce(gpu, strict=True, **how) as run:
        return work(*args), run


@pytest.fixture
def played(monkeypatch):
    """Make the CPU act as CARD."""
    monkeypatch.setattr(card, "described", lambda live, gpu: BARE)
    monkeypatch.delitem(checks.SAMPLES, "a transformer block in fp32")
    monkeypatch.delitem(checks.SAMPLES, "a transformer block in fp16")
    with warnings.catch_warnings(action="ignore", category=sb.torch.NotEmulatedWarning), sb.torch.reproduce(CARD):
        yield


def test_a_capture_finds_each_plan_and_kernel(played, tmp_path):
    found = sb.torch.capture(work, rows=16, device="cpu")
    assert found.is_complete, found
    assert [(x.call.m, x.last, x.plan) for x in found.layers] == [
        *((x.call.m, x.last, x.plan) for x in CARD.layers),
        (12, 16, sb.Plan()),
    ]
    found.save(tmp_path / "l4.json")
    for rows in (1, 7, 16):
        results, run = under(tmp_path / "l4.json", rows)
        assert same(results, under(CARD, rows)[0]) == [True, True]
        assert "PyTorch 2.12.0" in str(run)
        assert run.is_certain, run
    assert same(under("l4", 7)[0], under(CARD, 7)[0]) == [False, False]
    assert not under("l4")[1].is_certain
    assert not under(found, 17)[1].is_certain


def test_a_batched_product_with_a_bias_is_settled(played):
    def scores():
        return torch.baddbmm(normal(2, 1, 40), normal(2, 3, 64), normal(2, 64, 40), alpha=0.125)

    with sb.torch.reproduce(sb.torch.capture(scores, rows=1, device="cpu"), strict=True) as run:
        scores()
    assert run.is_certain, run


def test_a_trial_vouches_only_for_the_kernel_that_it_ran(played):
    found = sb.torch.capture(lambda: (normal(4, 10).softmax(-1), normal(4, 10).sum(-1)), rows=1, device="cpu")
    for shape, operator, is_certain in [
        ((4, 10), torch.sum, True),
        ((9, 12), torch.softmax, True),
        ((4, 3000), torch.sum, False),
        ((4, 3000), torch.softmax, False),
    ]:
        with sb.torch.reproduce(found) as run:
            operator(normal(*shape), -1)
        assert run.is_certain == is_certain, (shape, operator)


def test_a_kernel_that_no_recipe_fits_is_named_and_never_guessed(played, monkeypatch):
    from samebits.ops.attention.base import Attention

    monkeypatch.setattr(Attention, "alternatives", lambda *_: iter(()))
    found = sb.torch.capture(work, rows=1, device="cpu")
    assert not found.is_complete
    assert f"undetermined: {FLASH}" in str(found)
    with pytest.raises(sb.SamebitsError, match="the capture found no recipe"):
        under(found)


def test_the_command_captures_a_model_and_checks_it(played, tmp_path, capsys):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=128, **sizes)).save_pretrained(tmp_path / "m")
    line = ["capture", str(tmp_path / "m"), "3x64x512", "--dtype", "bf16", "--rows", "32", "--device", "cpu", "--json"]
    assert cli.run([*line, "-o", str(tmp_path / "l4.json")]) == 0
    assert json.loads(capsys.readouterr().out)["checks"]["the model at a batch of 2"]
    assert sb.torch.Capture.load(tmp_path / "l4.json").layer_plans.get(LAYER) == CARD.layers[0].plan
    assert cli.run([*line, "-o", str(tmp_path / "m" / "config.json")]) == 2
    assert "one of the inputs" in capsys.readouterr().err


def test_another_cards_table_is_used():
    values = approximate.ONE + approximate.steps("rsqrt").cumsum(dtype=np.int32)
    assert approximate.file_of("rsqrt", values) is None
    values[1 << 22] += 1  # at 1.5
    file = base64.b64encode(approximate.file_of("rsqrt", values)).decode()
    results = []
    for gpu in (dataclasses.replace(BARE, tables={"rsqrt": file}), BARE):
        with sb.torch.reproduce(gpu):
            results.append(torch.tensor([1.25, 1.5, 6]).rsqrt().view(torch.int32))
    assert (results[0] - results[1]).tolist() == [0, 1, 1]


def test_a_failed_check_is_told_at_every_use():
    failed = checks.checked(BARE, "sums", [torch.tensor(1.0)], lambda: [torch.ones(2).sum()])
    assert "FAILED: sums" in str(failed)
    with pytest.warns(sb.torch.NotEmulatedWarning, match="sums"), sb.torch.reproduce(failed) as run:
        pass
    assert "the capture failed its check on sums" in str(run)
    assert not run.is_certain


def test_a_capture_may_be_given_as_plans(tmp_path):
    CARD.save(file := tmp_path / "l4.json")
    assert same(under("l4", plans=file)[0], under(CARD)[0]) == [True, True]
    with pytest.raises(sb.SamebitsError, match="expected a capture of h100, found one of NVIDIA L4"):
        under("h100", plans=file)


def test_the_sample_file_of_an_h200_opens_and_settles_the_work_that_it_saw():
    found = sb.torch.Capture.load(SAMPLE)
    assert (found.device, found.multiprocessors, found.is_complete) == ("NVIDIA H100 80GB HBM3", 132, True)
    assert found.layer_plans.get(sb.Call("linear", 2048, 576, 1536, "bf16")).evidence == "recorded"
    with sb.torch.reproduce(SAMPLE, strict=True) as run:
        checks.SAMPLES["a transformer block in bf16"]("cpu")
    assert run.is_certain, run


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kind": "plans"}, "not a file that `samebits capture` wrote"),
        ({"version": 2}, "version"),
        ({"multiprocessors": 0}, "multiprocessors must be"),
        ({"gpu": "/etc/units.toml"}, "expected a GPU's name"),
        ({"tables": {"rcp": "AAAA"}}, "the table rcp"),
        ({"tables": {"rcp": "?"}}, "not base64"),
        ({"layers": [{}]}, "call"),
        ({"layers": [to_data(CARD.layers[0])] * 2}, "two ranges of rows"),
        ({"findings": [{"form": "exp"}, {"form": "exp", "remark": "no"}]}, "two findings"),
        ({"architecture": "sm_70"}, "not a GPU of the architecture"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, change, message):
    BARE.save(file := tmp_path / "l4.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(sb.SamebitsError, match=message):
        under(file)


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
def test_on_the_live_gpu():
    found = sb.torch.capture(lambda: work(device="cuda"), rows=300)
    assert found.is_complete, found
    assert not found.tables
    for rows in (1, 37, 300):
        results, run = under(found, rows)
        assert same(results, work(rows, "cuda")) == [True, True]
        assert run.is_certain, run


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("name", ["qwen2", "roberta", "bloom"])
def test_the_command_on_the_live_gpu(name, tmp_path):
    pytest.importorskip("transformers")
    from tests.hardware import architectures

    architectures.build(name, 0)[0].save_pretrained(tmp_path / name)
    assert cli.run(["capture", str(tmp_path / name), "--rows", "512", "-o", str(tmp_path / "card.json")]) == 0
