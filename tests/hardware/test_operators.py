"""Every operator under `reproduce`, against what an H100 gave."""

import json
import secrets
import warnings

import numpy as np
import pytest

import samebits as sb
from samebits.compiled import BUILDS
from samebits.scalar import threads
from tests.helpers import seeded

torch = pytest.importorskip("torch")

from tests.hardware import functions, operators  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom is <= 0")
RECORDED = json.loads(operators.RECORDED.read_text())["hashes"]
with np.load(functions.RECORDED) as file:
    CHECKSUMS = dict(file)


def outcome(family, seed, expected):
    """Say whether the result is right, refused, wrong where the report gave a reason to doubt it, or just wrong."""
    call, text = operators.random_call(family, seed)
    try:
        with sb.torch.reproduce("h100", strict=True) as run:
            results = call()
    except sb.SamebitsError:
        return "refused", text
    if operators.digest(results) == expected:
        return "right", text
    is_guessed = any(plan.evidence != "recorded" for _, plan in run.products)
    return "doubted" if run.uncertain or is_guessed else "wrong", text


@pytest.mark.parametrize("family", RECORDED)
def test_random_calls_have_their_recorded_hashes(family):
    outcomes = [outcome(family, seed, expected) for seed, expected in enumerate(RECORDED[family]) if expected]
    assert [text for verdict, text in outcomes if verdict == "wrong"] == []
    verdicts = [verdict for verdict, _ in outcomes]
    assert "refused" not in verdicts
    assert verdicts.count("doubted") <= (2 if family == "attention" else 0)  # the math back end's batched products


@pytest.mark.parametrize("family", operators.FAMILIES)
def test_a_call_gives_the_same_bits_when_it_is_repeated(family):
    """The third call may take a shortcut."""
    for seed in range(80 if family == "arithmetic" else 15):
        repeats = [operators.random_call(family, seed)[0] for _ in range(3)]
        with warnings.catch_warnings(action="ignore"), sb.torch.reproduce("h100"):
            results = [call() for call in repeats]
        assert len(set(map(operators.digest, results))) == 1, seed


@pytest.mark.parametrize("name", functions.FUNCTIONS)
def test_a_function_gives_the_same_bits_when_it_is_repeated(name):
    x = torch.linspace(-3, 3, 50)
    with sb.torch.reproduce("h100", strict=True):
        results = [functions.FUNCTIONS[name](x) for _ in range(3)]
    assert len({operators.digest([y]) for y in results}) == 1


@pytest.mark.parametrize("build", BUILDS[1:])
def test_every_build_gives_the_same_bits(build):
    token = threads.build.set(build)
    try:
        for family in ("arithmetic", "reduction", "softmax", "norm"):
            assert {outcome(family, seed, RECORDED[family][seed])[0] for seed in range(40)} == {"right"}
        for name in functions.FUNCTIONS:
            assert functions.reproduced(name, functions.every_value(torch.float16)) == CHECKSUMS[f"{name}.fp16"], name
    finally:
        threads.build.reset(token)


@pytest.mark.parametrize("name", functions.FUNCTIONS)
def test_functions_on_every_16_bit_value_and_on_chunks_of_float32(name):
    for key, dtype in (("fp16", torch.float16), ("bf16", torch.bfloat16)):
        assert functions.reproduced(name, functions.every_value(dtype)) == CHECKSUMS[f"{name}.{key}"]
    near_one = 0x3F800000 // functions.CHUNK + functions.CHUNKS // 2
    for number in (near_one + int(seeded(name).integers(-6, 12)), int(seeded(name, 1).integers(functions.CHUNKS))):
        assert functions.reproduced(name, functions.chunk(number)) == CHECKSUMS[f"{name}.fp32"][number]


def test_every_further_recording(recordings, monkeypatch):
    monkeypatch.syspath_prepend(recordings)
    import workloads

    cases = json.loads((recordings / "h100-operators.json").read_text())["cases"]
    assert len(cases) > 300
    for case in cases:
        job = workloads.operator_job(case)
        with sb.torch.reproduce("h100", strict=True):
            assert {name: workloads.digest(x) for name, x in job().items()} == case["sha256"], case


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("part", range(4))
@pytest.mark.parametrize("family", operators.FAMILIES)
def test_fresh_calls_on_the_live_gpu(family, part):
    seeds = [secrets.randbits(32) for _ in range(50)]
    real = {seed: operators.real_digest(family, seed) for seed in seeds}
    outcomes = [(seed, *outcome(family, seed, expected), expected) for seed, expected in real.items() if expected]
    print("outcomes:", *(verdict for _, verdict, *_ in outcomes))
    wrong = [each for each in outcomes if each[1] == "wrong"]
    assert not wrong, repr(wrong)
