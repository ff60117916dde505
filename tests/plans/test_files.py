"""Plans as data: their checks, their JSON and their files."""

import json
from pathlib import Path

import numpy as np
import pytest

import samebits as sb
from tests.plans.random_plans import random_case

SAMPLE = Path(__file__).with_name("version1.json")


def test_version_1_opens_whole(tmp_path):
    plans = sb.Plans.load(SAMPLE)
    assert dict(plans) == {
        sb.Call("linear", 127, 255, 1001, "bf16", bias=True): sb.Plan(
            [sb.Split(144, partial="bf16")], "mma", 8, k_tile=32, bias="rounded"
        ),
        sb.Call("scaled_mm", 1, 16, 512, "e4m3", out_dtype="bf16", fast_accum=True, row_scales=True): sb.Plan(
            scaling="b_first", out_dtype="bf16"
        ),
        sb.Call("mm", 2, 3, 4096, "tf32", batch=5, transposed_a=True): sb.Plan(
            [sb.Split(32, 6, True, (3,), "last_first", running="fp16")], conversion="nearest_away"
        ),
    }
    plans.save(tmp_path / "again.json")
    again = sb.Plans.load(tmp_path / "again.json")
    assert [vars(plan) for plan in again.values()] == [vars(plan) for plan in plans.values()]
    assert [plan.evidence for plan in again.values()] == ["recorded", "assumed", "predicted"]
    assert next(iter(again.values())).library == "PyTorch 2.11.0, cuBLAS 13.1.0.3"


def test_version_1_of_one_plan_opens_whole():
    plan = sb.Plan.from_json(SAMPLE.with_name("version1-one-plan.json").read_bytes())
    assert (plan, plan.evidence, plan.kernel) == (sb.Plan([sb.Split(128)], scaling="joint"), "predicted", "nvjet")


@pytest.mark.parametrize("seed", range(40))
def test_json_keeps_every_field(seed):
    plan = random_case(seed, "normal", 1, 1, 1)[2]["plan"]
    assert vars(sb.Plan.from_json(plan.to_json())) == vars(plan)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_a_file_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "p.json").write_bytes(SAMPLE.read_text().replace("\n", "\r\n").encode(encoding))
    assert sb.Plans.load(tmp_path / "p.json") == sb.Plans.load(SAMPLE)


def entry(plan=None, **call):
    call = {"op": "mm", "m": 1, "n": 1, "k": 1, "dtype": "fp16"} | call
    return json.dumps({"version": 1, "plans": [{"call": call, "plan": plan or {}}]})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "not valid JSON"),
        ("[" * 100_000, "nested too deeply"),
        ("[]", "must be a JSON object"),
        ('{"version": 2, "plans": []}', "upgrade samebits"),
        ('{"plans": []}', "version must be 1"),
        ('{"version": 1, "plans": 3}', "must be a list"),
        ('{"version": 1, "plans": [3]}', "entry 1 must have"),
        ('{"version": 1, "k_tile": 32}', "one plan and no calls"),
        (entry({"tiles": 3}), r"no key 'tiles' \(did you mean k_tile"),
        (entry({"splits": [{"ways": 3}]}), "lacks the key 'size'"),
        (entry({"splits": [{"size": 0}]}), "size must be a whole number"),
        (entry({"splits": [{"size": 1}] * 25}), "at most 24"),
        (entry({"splits": [{"size": 1, "partial": "e4m3"}]}), "partial must be"),
        (entry({"splits": [{"size": 1, "balanced": True}]}), "balanced must be"),
        (entry({"library": "a\x1b[31m"}), "one line of text"),
        (entry({"instruction": "fma", "k": 4}), "one at a time"),
        (entry(m=True), "m must be a whole number"),
        (entry(dtype=[]), "a format is"),
    ],
    ids=lambda x: x[:30],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, text, words):
    (tmp_path / "p.json").write_text(text)
    with pytest.raises(sb.SamebitsError, match=rf"p\.json: .*{words}"):
        sb.Plans.load(tmp_path / "p.json")


def test_a_changed_plan_claims_no_evidence():
    plan = sb.plan_for("linear", 1, 768, 3072, "bf16", gpu="h100")
    changed = plan.replace(splits=[sb.Split(np.int64(64))], bias="rounded")
    assert (plan.evidence, changed.evidence, changed.library) == ("recorded", "assumed", "")
    assert changed == sb.Plan([sb.Split(64)], bias="rounded")
