"""`diff` and `shrink` at operators that are not products, and kernels that do not repeat."""

import itertools
import json
import runpy
from pathlib import Path

import numpy as np
import pytest

import samebits as sb
from tests.recordings.runs import rewritten

torch = pytest.importorskip("torch")

from samebits.recordings.record import repeating  # noqa: E402
from samebits.recordings.record.watching import Watched  # noqa: E402
from tests.recordings import programs  # noqa: E402

F = torch.nn.functional
SAMPLE = Path(__file__).with_name("version1.safetensors")


@pytest.fixture
def recorded(tmp_path):
    torch.manual_seed(0)
    paths = (tmp_path / f"{number}.safetensors" for number in itertools.count())

    def record(program, context="reproduce", **options):
        with torch.no_grad(), programs.recording(path := next(paths), context, **options):
            program()
        return path

    return record


def assert_written_cases_hold(found, folder):
    found.save(folder / "case.py")
    names = runpy.run_path(str(folder / "case.py"), run_name="__main__")
    assert names["first"]() != names["second"]()
    found.save(folder / "case.safetensors")
    replayed = sb.replay(folder / "case.safetensors")
    assert (replayed.same, replayed.skipped, bool(json.dumps(found.as_data()))) == (True, {}, True)


@pytest.mark.parametrize(
    ("name", "function", "most"),
    [
        ("tanh", torch.tanh, 1),
        ("_softmax", lambda x: x.softmax(-1), 3),
        ("native_layer_norm", lambda x: F.layer_norm(x, (300,)), 3),
        ("sum", lambda x: x.sum(1), 6),
    ],
)
def test_a_cpu_and_a_gpu_part_at_any_operator(recorded, tmp_path, name, function, most):
    x = torch.randn(6, 300)
    runs = [recorded(lambda: function(x.abs()), context, budget=0) for context in ("reproduce", "cpu")]
    found = sb.diff(*runs).divergence
    assert (found.operator, found.gap.differing > 0) == (name, True)
    assert found.cause == "the operands are the same, and the kernels compute differently; the devices differ"
    for small in (sb.shrink(*runs), sb.shrink(runs[1], gpu="h100")):
        assert (sum(map(np.count_nonzero, small.inputs.values())) <= most, small.is_minimal) == (True, True)
    assert_written_cases_hold(small, tmp_path)


def test_a_sum_that_the_batch_changes_shrinks(run, recorded, tmp_path):
    x = torch.randn(64, 3000)
    runs = [recorded(lambda rows=rows: x[rows].sum(1)) for rows in (slice(8, 12), slice(None))]
    small = sb.shrink(*runs)
    assert (small.inputs["self"].shape, np.count_nonzero(small.inputs["self"])) == ((4, 3000), 3)
    assert run(f"shrink {runs[0]} {runs[1]} --trace") == f"{small}\n"
    assert_written_cases_hold(small, tmp_path)


def test_our_own_kernels_get_a_cause_and_shrink(recorded, tmp_path):
    a, b, _ = sb.testing.hard_inputs(2, 2, 32, torch.float16)
    runs = [
        recorded(lambda gpu=gpu: sb.kernels.gemm(a, b, out_dtype="fp32", gpu=gpu), None) for gpu in ("a100", "h100")
    ]
    assert sb.diff(*runs).divergence.cause == "the operands are the same, and the GPUs differ"
    assert_written_cases_hold(sb.shrink(*runs), tmp_path)


def test_padding_is_named_where_it_changes_attention(recorded):
    model, (tokens, mask) = programs.llama(width=256), programs.prompts(200, padding=70)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    alone = recorded(lambda: model(tokens[:1, 70:], position_ids=positions[:1, 70:]))
    padded = recorded(lambda: model(tokens, mask, position_ids=positions))
    for runs in ((alone, padded), (padded, alone)):
        found = sb.diff(*runs).divergence
        assert (found.module, "attention" in found.operator) == ("model.layers.0.self_attn", True)
        assert ("but for 70 more keys" in found.cause, found.gap.compared) == (True, 130 * 256)


def test_two_back_ends_of_attention_are_paired(recorded):
    q, k, v = torch.randn(3, 1, 2, 300, 64).bfloat16()

    def attend(back_end):
        with torch.nn.attention.sdpa_kernel(back_end):
            F.scaled_dot_product_attention(q, k, v)

    kinds = torch.nn.attention.SDPBackend
    runs = [recorded(lambda x=x: attend(x)) for x in (kinds.CUDNN_ATTENTION, kinds.EFFICIENT_ATTENTION)]
    assert sb.diff(*runs).divergence.cause == "the operands are the same, and PyTorch chose other kernels"


def test_seeds_casts_and_moves_get_causes(recorded):
    def cause(program, *given):
        return sb.diff(*(recorded(lambda x=x: program(x)) for x in given)).divergence.cause

    x = torch.randn(4, 4)
    assert cause(lambda seed: (torch.manual_seed(seed), torch.rand(9)), 1, 2) == "it draws from another seed or offset"
    assert cause(x.to, torch.float16, torch.bfloat16) == "the operands are the same, and dtype differs"
    assert cause(x.tril, 1, 2) == "it rounds nothing, and diagonal differs"


def test_without_the_weights_diff_still_says_why(recorded):
    torch.manual_seed(0)
    model, x = torch.nn.Linear(256, 256), torch.randn(8, 256)
    runs = [recorded(lambda: model(x), context, weights=False) for context in ("reproduce", "cpu")]
    found = sb.diff(*runs).divergence
    assert (found.gap, "the devices differ. No values can be shown, since it names" in found.cause) == (None, True)
    assert sb.diff(*runs, weights=model).divergence.gap.differing > 0
    with pytest.raises(sb.SamebitsError, match="names its weights"):
        sb.shrink(*runs)
    assert len(sb.shrink(*runs, weights=model).terms) <= 4


def test_a_recording_of_version_1_is_not_blamed_for_having_no_casts(tmp_path):
    def add_a_cast(lines, _):
        lines.append({"kind": "operator", "name": "_to_copy", "digests": lines[-1]["digests"]})

    assert sb.diff(SAMPLE, rewritten(SAMPLE, tmp_path / "new.safetensors", add_a_cast)).same


def test_a_sum_by_atomics_is_reported_and_is_no_mismatch(recorded):
    x, index = torch.randn(64, 8), torch.arange(64) % 2
    path = recorded(lambda: torch.zeros(2, 8).index_add(0, index, x))
    assert "a kernel does not repeat: index_add would not repeat on the GPU" in str(sb.replay(path))

    def as_a_gpu_might(lines, writer):
        lines[-1]["outputs"]["out"]["sha256"] = writer.put(x.flip(0).view(32, 2, 8).sum(0).flip(0).numpy())

    with pytest.raises(sb.SamebitsError, match="no more outputs differ than the GPU itself may not repeat"):
        sb.replay(rewritten(path, path.with_stem("gpu"), as_a_gpu_might))


class Unsteady(torch.utils._python_dispatch.TorchDispatchMode):
    """Each sum is a little larger than the last."""

    drift = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.drift += func.overloadpacket is torch.ops.aten.sum
        result = func(*args, **(kwargs or {}))
        return result + self.drift if func.overloadpacket is torch.ops.aten.sum else result


def test_a_call_that_gives_two_results_is_reported(recorded):
    x = torch.randn(64)
    with Unsteady():
        runs = [recorded(lambda: (x.sum(), x.sum()), "cpu") for _ in range(2)]
    found = sb.diff(*runs)
    assert found.divergence.cause == "the operands are the same, and its kernel does not repeat"
    assert "sum gave other bits when it was called again on the same operands" in str(found)


def test_a_call_is_tried_again_on_copies():
    x, aten = torch.ones(4), torch.ops.aten
    with Unsteady():
        assert repeating.repeats(Watched("cumsum_", aten.cumsum_.default, (x, 0), {}, [x]))
        assert not repeating.repeats(Watched("sum", aten.sum.default, (x,), {}, []))
    assert x.tolist() == [1] * 4
    assert not repeating.can_be_tried(Watched("normal_", aten.normal_.default, (x,), {}, [x]), {})
