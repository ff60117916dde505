"""`sum` and `mean` against an H100: its recorded hashes, and the live GPU."""

import json
import secrets

import pytest

import samebits as sb
from tests.hardware.test_live_recordings import keep, setups


def reproduced(call):
    with sb.torch.reproduce("h100", strict=True):
        return call()


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_random_calls_have_their_recorded_hashes(torch, first):
    from tests.hardware import reductions

    hashes = json.loads(reductions.RECORDED.read_text())["hashes"]
    for seed in range(first, first + 100):
        call, text = reductions.random_call(seed)
        assert reductions.digest(reproduced(call)) == hashes[seed], text


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("most", [1 << 10, 1 << 14, 1 << 18, 1 << 21, 1 << 24])
@pytest.mark.parametrize("part", range(4))
def test_fresh_calls_on_the_live_gpu(most, part):
    from tests.hardware import reductions

    wrong = []
    for seed in (secrets.randbits(32) for _ in range(250 if most < 1 << 24 else 50)):
        (call, text), (real, _) = (reductions.random_call(seed, device, most) for device in ("cpu", "cuda"))
        if reductions.digest(reproduced(call)) != (expected := reductions.digest(real())):
            wrong.append((seed, text, expected))
    assert not wrong, repr(wrong)


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
def test_a_live_recording_gets_its_recipes(torch, tmp_path):
    torch.manual_seed(0)
    x, w = torch.randn(16, 768, device="cuda"), torch.randn(16, 24, device="cuda").bfloat16()
    with sb.record(path := tmp_path / "version2.safetensors"):
        x.mean(-1, keepdim=True), x[:, 1:].sum(), x.sum(0), (w @ w.T).sum(1, dtype=torch.float32), x[0, :8].exp()
    keep(path)
    assert all(each.kernels and each.recipe.evidence == "recorded" for each in setups(path))
    for found in (sb.replay(path), sb.replay(path, device="cuda")):
        assert (found.same, found.operators) == (True, {"mean": 1, "sum": 3, "mm": 1, "exp": 1})
