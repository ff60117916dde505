"""The harness with the CPU standing in for a GPU, and results from an H100."""

import json
from pathlib import Path

import numpy as np
import pytest

import samebits as sb
from samebits import cli
from samebits.base.errors import BadFile
from samebits.bench import harness, suites
from samebits.bench.results import Benchmark, Median
from tests.helpers import seeded

SAMPLE = Path(__file__).parent / "version1.json"


class Host:
    """Runs each job as it is asked to, and gives the n-th n seconds."""

    gpu, device, card = "h100", "cpu", None

    def __init__(self):
        self.torch = pytest.importorskip("torch")

    def copies(self, size):
        return 3

    def graphed(self, job):
        job()
        return job

    def wait(self):
        pass

    def interleaved(self, jobs, rounds, rng, meanwhile=None):
        for job in jobs:
            job()
        return np.tile(np.arange(1.0, len(jobs) + 1), (rounds, 1))

    def kernels(self, jobs):
        return [("a kernel",)] * len(jobs)

    def provenance(self):
        return {"device": "a host"}


def measured(suite, shape, function, which=0, graphs=True):
    problem = suites.problems(suite, [shape])[which]
    host, contenders = Host(), suites.contenders(problem, "h100", "cpu", function)
    return harness.measure(host, suite, problem, contenders, rounds=3, seed=1, graphs=graphs)


def test_a_known_plan_passes_by_bits_and_another_by_the_bound():
    found = measured("layers", (70, 40, 512), lambda a, b: sb.matmul(a, b, gpu="h100"))
    assert [(x.contender, x.check) for x in found.timings[:2]] == [("yours", "bits"), ("samebits", "bits")]
    assert (found.ratio(found.timings[1]).median, found.timings[0].seconds) == (pytest.approx(2, 1e-4), (0.33333,) * 3)
    assert (
        measured("gemm", (300, 300, 512), lambda a, b: (a.double() @ b.double()).to(a.dtype), 2).timings[0].check
        == "bound"
    )


@pytest.mark.parametrize(
    ("suite", "shape", "which"),
    [
        ("prefill", (1, 3, 200, 64), 0),
        ("prefill", (1, 3, 200, 64), 1),
        ("decoding", (2, 8, 4200, 64), 0),
        ("norm", (40, 1100), 0),
    ],
)
def test_the_invariant_kernels_pass_by_bits_and_exact_arithmetic_by_the_bound(torch, suite, shape, which):
    def exact(x, *others, causal=None):
        wide = [each.double() for each in (x, *others)]
        if causal is None:
            return torch.nn.functional.rms_norm(wide[0], shape[1:], wide[1], 1e-5).to(x.dtype)
        return torch.nn.functional.scaled_dot_product_attention(*wide, is_causal=causal, enable_gqa=True).to(x.dtype)

    from samebits.torch.invariance.run import Invariance, opened

    with opened(Invariance("h100")):
        right = measured(suite, shape, exact, which)
        wrong = measured(suite, shape, lambda *x, **how: exact(*x, **how) * 0.97, which)
    assert right.timings[0].check != "failed"
    assert [x.check for x in wrong.timings[:2]] == ["failed", "bits"]


def exact_backward(q, k, v, out, log_sums, d_out, causal):
    weights = (q @ k.mT * q.shape[3] ** -0.5 - log_sums[..., None]).exp()
    weights = weights.tril() if causal else weights
    d_scores = weights * (d_out @ v.mT - (out * d_out).sum(-1, keepdim=True)) * q.shape[3] ** -0.5
    return d_scores @ k, d_scores.mT @ q, weights.mT @ d_out


def exact_rotary(x, cos, sin):
    return [x * cos.repeat(1, 2) + x.roll(cos.shape[1], -1) * sin.repeat(1, 2) * sin.new([-1] * 32 + [1] * 32)]


def exact_add_norm(x, residual, weight, bias):
    sums = (x + residual).bfloat16().double()
    return (sums - sums.mean(1, True)) * (sums.var(1, False, True) + 1e-5).rsqrt() * weight + bias, sums


@pytest.mark.parametrize(
    ("suite", "shape", "which", "exact"),
    [
        ("backward", (1, 3, 200, 64), 0, exact_backward),
        ("backward", (1, 3, 200, 64), 1, exact_backward),
        ("rotary", (2, 3, 50, 64), 0, exact_rotary),
        ("add-norm", (40, 1100), 0, exact_add_norm),
    ],
)
def test_trainings_kernels_pass_by_bits_and_each_wrong_result_fails(torch, suite, shape, which, exact):
    def scaling(place):
        def function(*inputs, **how):
            found = exact(*(x.double() for x in inputs), **how)
            found = [(x * (0.95 if n == place else 1)).bfloat16() for n, x in enumerate(found)]
            return found if len(found) > 1 else found[0]

        return function

    assert measured(suite, shape, scaling(None), which).timings[0].check != "failed"
    for place in range(len(suites.problems(suite, [shape])[which].results)):
        assert [x.check for x in measured(suite, shape, scaling(place), which).timings[:2]] == ["failed", "bits"]


def test_with_dropout_only_our_fused_norm_can_be_checked(torch):
    found = measured("add-norm", (40, 1100), exact_add_norm, 1)
    assert [(x.contender, x.check) for x in found.timings] == [("samebits", "bits")]
    assert "1 result, not 2" in measured("add-norm", (40, 1100), lambda x, *_: x).timings[0].detail


def stale():
    kept = []

    def function(a, b):
        kept.append(a @ b) if not kept else None
        return kept[0]

    return function


def memoised():
    """Right at first, and then it does no work."""
    kept = {}
    return lambda a, b: kept[id(a)] if id(a) in kept else kept.setdefault(id(a), a @ b)


def last_row_unwritten(a, b):
    (out := a @ b)[-1] = 0
    return out


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda a, b: a[:, :-1] @ b[:-1], "outside the rounding bound"),
        (last_row_unwritten, "outside the rounding bound"),
        (stale(), "outside the rounding bound"),
        (memoised(), "outside the rounding bound"),
        (lambda a, b: a.mul_(2) @ b, "outside the rounding bound"),
        (lambda a, b: (a @ b).float(), "of float32, not"),
        (lambda a, b: None, "it gave NoneType"),
        (lambda a: a, "it raised TypeError"),
    ],
)
def test_a_wrong_output_has_no_time(function, words):
    found = measured("layers", (300, 40, 128), function)
    yours, ours, _ = found.timings
    assert (yours.check, yours.seconds, found.rate(yours), found.ratio(ours), ours.check) == (
        "failed",
        (),
        None,
        None,
        "bits",
    )
    assert words in yours.detail


def test_a_wide_bound_lets_nothing_wrong_through(torch):
    def short(a, b):
        return (a[:, 4:].float() @ b[4:].float()).bfloat16()

    def dimmed(q, k, v, causal):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v) * 0.97

    for suite, shape, function in [
        ("fp8", (32, 32, 8192), lambda a, b: torch.zeros(32, 32, dtype=torch.bfloat16)),
        ("fp8", (32, 32, 4096), short),
        ("layers", (32, 32, 14336), short),
        ("attention", (1, 1, 1024, 64), dimmed),
    ]:
        assert "outside the rounding bound" in measured(suite, shape, function).timings[0].detail
    assert measured("fp8", (32, 32, 8192), lambda a, b: (a.float() @ b.float()).bfloat16()).timings[0].check == "bound"


def test_a_function_may_reuse_its_output(torch):
    out = torch.empty(32, 32, dtype=torch.bfloat16)
    assert measured("layers", (32, 32, 64), lambda a, b: torch.mm(a, b, out=out)).timings[0].check != "failed"


@pytest.mark.parametrize(("graphs", "good_calls"), [(True, 4), (False, 4), (False, 7), (False, 11)])
def test_a_function_may_fail_late(graphs, good_calls):
    """A graph's replay calls no Python, so with graphs the last chance to fail is the capture."""
    calls = iter(range(good_calls))

    def function(a, b):
        next(calls)
        return sb.matmul(a, b, gpu="h100")

    yours, ours, _ = measured("layers", (32, 32, 64), function, graphs=graphs).timings
    assert (yours.check, "StopIteration" in yours.detail, yours.seconds, len(ours.seconds)) == ("failed", True, (), 3)


def test_our_own_kernel_must_match_in_every_bit(monkeypatch):
    monkeypatch.setattr(suites, "gemm", lambda a, b, **_: (a.double() @ b.double()).to(a.dtype))
    ours = measured("gemm", (300, 300, 512), None, 2).timings[0]
    assert (ours.check, "differ from the interpreter" in ours.detail) == ("failed", True)


def test_the_bounds_for_gelu_and_attention_pass_only_those(torch):
    functional = torch.nn.functional
    for function, check in [
        (functional.gelu, "bound"),
        (lambda x: functional.gelu(x, approximate="tanh"), "bound"),
        (functional.silu, "failed"),
    ]:
        assert (
            measured("fused", (64, 64, 256), lambda a, b, bias, f=function: f(a @ b + bias)).timings[0].check == check
        )
    for changes, check in [({}, "bound"), ({"is_causal": False}, "failed"), ({"scale": 0.12}, "failed")]:

        def attend(q, k, v, causal, changes=changes):
            return functional.scaled_dot_product_attention(q, k, v, **{"is_causal": causal} | changes)

        assert [x.check for x in measured("attention", (1, 3, 200, 64), attend, 1).timings[:2]] == [check, "bits"]


def test_an_interval_holds_the_true_median_about_95_times_in_100():
    rng = seeded("bootstrap")
    estimates = [Median.of(rng.lognormal(size=41)) for _ in range(200)]
    assert 0.9 <= np.mean([each.low <= 1 <= each.high for each in estimates]) < 1


def test_the_command_saves_what_it_prints(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(harness, "BenchGpu", Host)
    path = tmp_path / "result.json"
    assert (
        cli.run(["bench", "layers", "--shape", "8x16x32,8x16x64", "--rounds", "3", "--seed", "5", "-o", str(path)]) == 0
    )
    printed = capsys.readouterr().out
    assert "layers: samebits is 2.000x cuBLAS in geometric mean over 2 problems" in printed
    assert (cli.run(["bench", "--read", str(path)]), capsys.readouterr().out) == (0, printed)
    assert Benchmark.load(path).seed == 5
    assert cli.run(["bench", "layers", "--shape", "8x16x32", "--function", "torch:add"]) == 1
    assert "yours on 8x16x32 bf16 b.T: it raised RuntimeError" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("gem", "no suite 'gem'"),
        ("gemm --shape 4x4", "must be MxNxK, not 4x4"),
        ("attention --shape 4x4x4", "BATCHxHEADSxLENGTHxD"),
        ("attention --shape 1x1x4x96", "64 or 128"),
        ("fp8 --dtype bf16", "takes e4m3"),
        ("--function torch:mm", "need a suite"),
        ("gemm --function math:pi", "not a function"),
        ("gemm -o nowhere/x.json", "there is no folder"),
        ("--read x.json --tune", "takes no flags"),
        (f"--read {SAMPLE} attention", "has no attention suite"),
        ("--read nowhere.json", "No such file"),
    ],
)
def test_bad_command_lines(line, words, capsys):
    assert cli.run(["bench", *line.split()]) == 2
    assert words in capsys.readouterr().err


def test_with_no_gpu_it_says_so(torch, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert (cli.run(["bench"]), "needs an NVIDIA GPU" in capsys.readouterr().err) == (2, True)


def test_version_1_opens_whole():
    result = Benchmark.load(SAMPLE)
    assert result.document() == json.loads(SAMPLE.read_text())
    assert (result.provenance["architecture"], result.passed) == ("sm_90", True)
    assert all(timing.kernels and each.clocks for each in result.measurements for timing in each.timings)


def test_whole_numbers_may_lose_their_point(tmp_path):
    (path := tmp_path / "result.json").write_text(SAMPLE.read_text().replace('.0, "', ', "'))
    assert Benchmark.load(path) == Benchmark.load(SAMPLE)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"version": 1', '"version": 2', "upgrade samebits"),
        ('"benchmark"', '"plan"', "not a result"),
        ('"seconds": [', '"seconds": [NaN, ', "must be between 1e-12 and 1e6"),
        ('"seconds": [', '"seconds": [0.0, ', "must be between 1e-12 and 1e6"),
        ('"check": "bits"', '"check": "fine"', "check"),
        ('"check": "bits"', '"check": "failed"', "cannot have seconds"),
        ('"seed": 0', '"seed": "0"', "seed"),
        ('"measurements": [', '"measurements": [' + "[" * 10**5, "nested too deeply"),
        ("{", " " * (1 << 22) + "{", "longer than 4 MiB"),
    ],
    ids=range(9),
)
def test_a_damaged_result_says_why(tmp_path, old, new, words):
    (path := tmp_path / "result.json").write_text(SAMPLE.read_text().replace(old, new))
    with pytest.raises(BadFile, match=words):
        Benchmark.load(path)
