"""Recordings of every operator on a live H100. With SAMEBITS_KEEP=FOLDER, the one that CI replays is copied there."""

import pytest

import samebits as sb
from tests.hardware.test_live_recordings import keep, setups

torch = pytest.importorskip("torch")

from tests.hardware import operators  # noqa: E402
from tests.recordings import programs  # noqa: E402
from tests.recordings.programs import recording  # noqa: E402

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]
F = torch.nn.functional


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def assert_replays(path, repeats=True, **how):
    """Where the GPU does not repeat, the emulator excuses a call and the live device cannot."""
    print(found := sb.replay(path, **how), [each.remark for each in setups(path) if each.remark])
    assert (found.mismatches, found.origins.changed) == ((), ())
    assert [reason for reason in found.skipped if repeats or "may not repeat" not in reason] == []
    assert not any("stopped" in note for note in found.notes)
    if repeats:
        print(live := sb.replay(path, device="cuda", **how))
        assert (live.same, live.calls) == (True, found.calls)
    return found


@pytest.mark.filterwarnings("ignore:.*degrees of freedom is <= 0")
@pytest.mark.parametrize("family", operators.FAMILIES)
def test_random_calls_replay(path, family):
    calls = programs.random_calls(family, 25, "cuda")
    with recording(path, None, budget=0):
        for call in calls:
            call()
    assert assert_replays(path, repeats=family not in ("scan", "attention", "cudnn", "decoding", "rarer")).calls >= 20


def test_random_numbers_replay_and_are_unchanged(path):
    programs.draw_everything("cuda")
    expected = torch.cuda.get_rng_state()
    with recording(path, None, budget=0):
        programs.draw_everything("cuda")
    assert {"normal_", "uniform_", "native_dropout", "multinomial"} <= set(assert_replays(path).operators)
    assert torch.equal(torch.cuda.get_rng_state(), expected)


@pytest.mark.parametrize(("how", "attention"), [*((how, "sdpa") for how in programs.GENERATING), ("greedy", "eager")])
def test_a_generation_replays_from_its_weights(path, how, attention):
    model, given = programs.llama(attention).cuda(), programs.prompts(padding=3, device="cuda")
    expected = programs.generate(model, *given, how)
    with recording(path, None, weights=False, budget=0):
        assert torch.equal(programs.generate(model, *given, how), expected)
    assert assert_replays(path, weights=model).origins.unchecked == {}
    assert path.stat().st_size < 100_000


def test_a_live_run_is_the_same_as_a_reproduced_one(path):
    model, other = programs.llama(), path.with_stem("reproduced")
    with recording(other):
        programs.generate(model, *programs.prompts(), "sampled")
    model, given = model.cuda(), programs.prompts(device="cuda")
    with recording(path := path.with_stem("h100-generation"), None, budget=0):
        programs.generate(model, *given, "sampled")
    keep(path)
    print(found := sb.diff(path, other))
    assert (found.same, found.agreeing > 300) == (True, True)


def test_kernels_that_do_not_repeat_are_reported(path):
    torch.manual_seed(0)
    x, index = torch.randn(1 << 16, 8, device="cuda"), torch.arange(1 << 16, device="cuda") % 2
    q, k = (torch.randn(4, 8, length, 64, device="cuda").bfloat16() for length in (1, 2000))
    with recording(path, None), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
        x[:2].index_add(0, index, x).exp()
        torch.bincount(index, x[:, 0])
        F.scaled_dot_product_attention(q, k, k)
    notes = [note for note in assert_replays(path, repeats=False).notes if "repeat" in note]
    assert [sum(name in note for note in notes) for name in ("index_add", "bincount", "attention")] == [1, 1, 1]


def test_our_own_kernels_replay(path):
    q, k, v = torch.randn(3, 1, 2, 70, 64, device="cuda").half()
    with recording(path, None, budget=0):
        sb.kernels.gemm(sb.kernels.attention(q, k, v, causal=True), k.mT, activation="gelu")
    assert assert_replays(path).operators == {"sb.kernels.attention": 1, "sb.kernels.gemm": 1}


def test_a_softmax_shrinks_against_the_device(path, tmp_path):
    from tests.recordings.test_any_operator import assert_written_cases_hold

    x = torch.randn(4, 300, generator=torch.Generator().manual_seed(0))
    with recording(path, None):
        x.softmax(-1)
    assert sb.shrink(path, gpu="h100", device="cuda") is None
    print(found := sb.shrink(path, device="cuda"))
    assert_written_cases_hold(found, tmp_path)
