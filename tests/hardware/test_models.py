"""Whole models under `reproduce`, against an H100's recorded logits."""

import json
import secrets

import numpy as np
import pytest

import samebits as sb
from samebits.capture.live import Live
from samebits.capture.session import captured
from tests.test_examples import download

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
QUICK = """llama-eager llama-padded llama-fp32 llama-generate-padded qwen3-generate gpt2-generate bert bert-fp32 mixtral
    t5 smollm2 vit resnet llama-train llama-train-eager gpt2-train-autocast"""


@pytest.fixture
def workloads(torch, recordings, monkeypatch):
    transformers = pytest.importorskip("transformers")
    recorded_with = json.loads((recordings / "h100-models.json").read_text())["transformers"]
    if transformers.__version__ != recorded_with:
        pytest.skip(f"the models were recorded with transformers {recorded_with}")
    monkeypatch.syspath_prepend(recordings)
    return pytest.importorskip("workloads")


@pytest.mark.parametrize("name", QUICK.split())
def test_every_logit(workloads, recordings, name):
    case = recorded_case(recordings, name)
    with np.load(recordings / "h100-models.npz") as arrays:
        buffers = {key.partition("/buffer/")[2]: arrays[key] for key in arrays if key.startswith(f"{name}/buffer/")}
    job = workloads.model_job(case, buffers)
    with sb.torch.reproduce("h100", recordings / "h100-models-plans.json", strict=True) as run:
        results = job()
    assert run.is_certain or name != "smollm2"
    assert {key: workloads.digest(x) for key, x in results.items()} == case["sha256"]


def recorded_case(recordings, name):
    (case,) = (x for x in json.loads((recordings / "h100-models.json").read_text())["cases"] if x["name"] == name)
    if "pretrained" in case:
        download(case["pretrained"])
    return case


@pytest.mark.parametrize("loaded_inside", [False, True])
def test_the_real_smollm2_needs_no_recorded_tables(workloads, recordings, loaded_inside):
    case = recorded_case(recordings, "smollm2")
    job = None if loaded_inside else workloads.model_job(case)
    with sb.torch.reproduce("h100", recordings / "h100-models-plans.json", strict=True):
        logits = (job or workloads.model_job(case))()["out"]
    assert workloads.digest(logits) == case["sha256"]["out"]


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("number", range(30))
def test_fresh_models_on_the_live_gpu(number):
    pytest.importorskip("transformers")
    from tests.hardware import architectures

    name, seed = list(architectures.ARCHITECTURES)[number], secrets.randbits(15)
    model, inputs = architectures.build(name, seed)
    real, plans, verdicts = architectures.logits_digest(model, inputs, "cuda"), {}, []
    for _ in range(4):  # an expert's shapes depend on the bits before it, so more calls may turn up
        with sb.torch.reproduce("h100", plans, strict=True) as run:
            verdicts.append(architectures.logits_digest(model, inputs) == real)
        if not (missing := [call for call in run.calls if call not in plans]):
            break
        plans |= {each.call: each.plan for each in captured(missing, Live("cuda")) if each.plan}
    is_certain = all(plan.evidence == "recorded" for _, plan in run.products) and not run.uncertain
    print(f"{name}, seed {seed}: right with no plans: {verdicts[0]}; with them: {verdicts[-1]}; certain: {is_certain}")
    assert verdicts[-1] or not is_certain
