"""Whole calls against a live H100."""

import json

import pytest

import samebits as sb
from samebits.cli import run
from tests.hardware import calls

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def h100(torch):
    if not torch.cuda.is_available() or "H100" not in torch.cuda.get_device_name():
        pytest.skip("no H100")


def test_captured_plans_give_every_bit():
    listed = {case.id: case.whole for case in calls.recorded("listed")}
    found = calls.run_all(calls.recorded("listed") + calls.fresh_cases())
    assert sum(same and listed.get(case.id) == case.whole for case, same in found) >= 284
    assert sum(same and case.id not in listed for case, same in found) >= 490


def test_the_command_captures_a_file_and_adds_to_it(tmp_path, capsys):
    path = tmp_path / "plans.json"
    assert run(["plans", "capture", "1,8x768x3072", "127x255x1001", "--bias", "-o", str(path)]) == 0
    capsys.readouterr()
    assert run(["plans", "capture", "16x4096x14336", "--dtype", "e4m3", "--row-scales", "-o", str(path), "--json"]) == 0
    assert "nvjet" in json.loads(capsys.readouterr().out)["plans"][0]["kernels"][0]["name"]
    plans = sb.Plans.load(path)
    assert len(plans) == 4
    assert {(plan.evidence, "H100" in plan.gpu, "cuBLAS" in plan.library) for plan in plans.values()} == {
        ("recorded", True, True)
    }


def test_a_call_whose_order_depends_on_the_place_is_undetermined():
    with pytest.warns(UserWarning, match="depends on an output's place"):
        assert not sb.capture_plans([sb.Call("linear", 333, 32256, 1536, "tf32")])


def test_the_settings_of_the_program_are_captured(torch, request):
    call = sb.Call("mm", 127, 255, 1001, "fp16")
    assert sb.capture_plans([call])[call].splits[0].partial.name == "fp16"
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_fp16_reduced_precision_reduction", True))
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    assert {x.name for split in sb.capture_plans([call])[call].splits for x in (split.partial, split.running)} <= {
        "fp32"
    }


@pytest.mark.filterwarnings("ignore:Attempting to run cuBLAS")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize(("batch", "length"), [(1, 1), (2, 3), (1, 127)])
def test_an_emulated_model_has_the_real_ones_bits_forward_and_backward(torch, dtype, batch, length):
    from samebits.torch.attention import unfused_attention
    from tests.torch.models import step, transformer

    model = transformer(getattr(torch, dtype), "cuda")
    with unfused_attention():
        real = step(model, batch, length)
    with sb.torch.emulate("h100") as first:
        step(model, batch, length)
    with sb.torch.emulate("h100", sb.capture_plans(first.calls)):
        emulated = step(model, batch, length)
    for got, expected in zip(emulated, real, strict=True):
        sb.testing.assert_bits_equal(got, expected)
