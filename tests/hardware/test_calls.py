"""Plans, `plan_for` and `explain` against whole PyTorch calls that an H100 made."""

import json
import os

import numpy as np
import pytest

import samebits as sb
from samebits.base.schema import build
from samebits.capture.kernels import recipes_for
from samebits.formats.compare import sha256
from samebits.plans import library
from samebits.plans.kernels import plan_of
from samebits.plans.plan import plan_from
from tests.hardware import calls
from tests.helpers import assert_same_bits

LISTED, FRESH = calls.recorded("listed"), calls.recorded("fresh")


def test_the_kernels_name_the_plan_that_was_captured():
    unplanned = [case for case in LISTED + FRESH if not case.plan]
    assert len(unplanned) == 2
    assert all("segment_k_on" in case.launches[0].name for case in unplanned)
    for case in LISTED + FRESH:
        suggested = [plan_of(recipe, case.call) for recipe in recipes_for(case.call, case.launches)]
        assert case.plan in suggested or not case.plan, case


def test_the_listed_calls_are_recorded_in_the_table_and_the_file():
    stored = sb.Plans.load(calls.PLANS)
    assert len(stored) == len(LISTED) == 287
    for case in LISTED:
        plan = library.library_plan(case.call, "h100")
        assert (plan, plan.evidence) == (case.plan, "recorded") == (stored[case.call], stored[case.call].evidence)


def test_captured_plans_give_all_samples_and_predicted_ones_most():
    model, right = library._model(library._DATA / "h100" / "model.npz", "h100"), 0
    for case in FRESH:
        predicted, *captured = calls.sample_hashes(case, [model.predict(case.call), *[case.plan] * bool(case.plan)])
        assert captured in ([case.sample], []), case
        right += predicted == case.sample
    assert right >= 0.85 * len(FRESH)


@pytest.mark.parametrize("case", LISTED, ids=lambda case: str(case.id))
def test_whole_results(case):
    """The largest are compared in a sample, unless SAMEBITS_WHOLE is set."""
    m, n, k = case.call.m, case.call.n, case.call.k
    if (m * n * k > 2**31 or n * k > 2**22) and not os.environ.get("SAMEBITS_WHOLE"):
        assert calls.sample_hashes(case, [case.plan]) == [case.sample]
        return
    a, b, extras = calls.arguments(case, range(m), range(n))
    assert sha256(sb.matmul(a, b, gpu="h100", plan=case.plan, **extras)) == case.whole


@pytest.fixture(scope="module")
def samples(recordings):
    """Another recording of the listed calls, which has sampled outputs themselves."""
    hashes = [case["sha256"] for case in json.loads((recordings / "h100-torch.json").read_text())["cases"]]
    assert hashes == [case.whole for case in LISTED]
    with np.load(recordings / "h100-torch.npz") as archive:
        yield lambda case: (
            *calls.arguments(case, archive[f"{case.id}.rows"], archive[f"{case.id}.cols"]),
            archive[f"{case.id}.d"].view(case.call.out_dtype.dtype),
        )


def test_sampled_outputs(samples):
    for case in LISTED:
        a, b, extras, d = samples(case)
        assert_same_bits(sb.matmul(a, b, gpu="h100", plan=case.plan, **extras), d, case.id)


# One call for each way of summing.
KINDS = {
    (c.call.dtype, c.call.bias, p.kernel, p.k, p.k_tile, p.bias, *((s.partial, s.running) for s in p.splits)): c
    for c in LISTED
    for p in [c.plan]
}


@pytest.mark.parametrize(
    "case", LISTED if os.environ.get("SAMEBITS_WHOLE") else KINDS.values(), ids=lambda c: str(c.id)
)
def test_explain_reproduces_them(samples, case):
    a, b, extras, d = samples(case)
    found = sb.explain(a, b, d, bias=extras["bias"], dtype=case.call.dtype)
    assert found.verdict == "reproduced"
    fit = found.fits[0]
    again = sb.matmul(a, b, gpu=fit.gpus[0], plan=fit.plan, dtype=fit.dtype, bias=extras["bias"], out_dtype=d.dtype)
    assert_same_bits(again, d)


def test_no_real_output_is_impossible_even_with_no_plan_to_try(monkeypatch):
    monkeypatch.setattr("samebits.explaining.explain.suspects", lambda *_: ())
    for case in (case for case in (LISTED + FRESH)[::2] if case.plan):
        rows, columns = calls.sampled(case.call)
        a, b, extras = calls.arguments(case, rows[::4], columns[::4])
        d = sb.matmul(a, b, gpu="h100", plan=case.plan, **extras)
        found = sb.explain(a, b, d, dtype=case.call.dtype, gpu="h100", **extras)
        assert found.verdict == "plausible", (case, found)


@pytest.mark.parametrize("number", range(24))
def test_other_ways_to_issue_a_product(torch, number):
    from tests.hardware import variants

    case = json.loads(variants.RECORDED.read_text())[number]
    plans = {build(sb.Call, call): plan_from(plan) for call, plan in case["plans"]}
    assumed = variants.misses(number, variants.CASES[number], plans, case["hashes"])
    is_float32 = variants.CASES[number][1] == torch.float32
    assert all(name.startswith("baddbmm") or (name == "dot" and is_float32) for name in assumed)
    assert len(assumed) <= {1: 2, 5: 2, 12: 4}.get(number, is_float32)
