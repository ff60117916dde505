import json
from pathlib import Path

import numpy as np
import pytest

import samebits as sb
from tests.cli.test_commands import A, B
from tests.helpers import assert_same_bits, normal, seeded


def test_matmul_follows_pytorch_a_captured_plan_or_one_plan(run):
    x, w = normal(seeded(1), (127, 1001), "fp16"), normal(seeded(2), (255, 1001), "fp16")
    np.savez("big.npz", x=x, w=w)
    own = sb.Plan([sb.Split(9, running="fp16")])
    sb.Plans({sb.Call("linear", 127, 255, 1001, "fp16"): own}).save("calls.json")
    Path("one.json").write_text(own.to_json())
    library = sb.plan_for("linear", 127, 255, 1001, "fp16", gpu="h100")
    for spec, plan in (("pytorch", library), ("calls.json", own), ("one.json", own)):
        out = run(f"matmul big.npz:x big.npz:w --transpose-b --gpu h100 --plan {spec} -o d.npy --json")
        assert sb.Plan.from_json(json.dumps(out["plan"])) == plan
        assert_same_bits(np.load("d.npy"), sb.matmul(x, w.T, gpu="h100", plan=plan))
    run("matmul a.npy b.npy --gpu h100 --plan calls.json", 2)
    assert "none of its 1 calls is mm fp16 6x5x70" in run.err
    assert "on the ordinary cores" in run("matmul a.npy b.npy --gpu t4 --dtype fp32 --plan pytorch")


def test_show(run):
    rows = run("plans show 1,8x768x3072 100X100X100 --bias --json")["plans"]
    assert [(row["call"]["m"], row["call"]["bias"]) for row in rows] == [(1, True), (8, True), (100, True)]
    assert sb.Plan.from_json(json.dumps(rows[0]["plan"])) == sb.plan_for(
        "linear", 1, 768, 3072, "bf16", gpu="h100", bias=True
    )
    assert len(run(f"plans show --plans {Path(__file__).parents[1] / 'plans/version1.json'}").splitlines()) == 4


def test_explain_exits_with_1_only_for_the_impossible(run):
    d = sb.matmul(A, B, gpu="a100", bias=B[0])
    np.save("d.npy", d)
    np.savetxt("d.csv", d, "%.5g", ",")
    np.save("short.npy", sb.matmul(A[:, :64], B[:64], gpu="a100"))
    assert run("explain a.npy layer.npz:weight d.npy --transpose-b --bias bias.txt --json")["verdict"] == "reproduced"
    assert run("explain a.npy b.npy d.csv --bias bias.txt --out-dtype fp16 --gpu a100").startswith("reproduced")
    assert "6 of the 70 terms along K are missing" in run("explain a.npy b.npy short.npy --gpu a100", 1)
    run("explain a.npy b.npy d.csv", 2)
    assert "--out-dtype" in run.err
    run("explain a.npy b.npy d.csv --dtype fp32", 2)
    assert "at most 5 digits" in run.err


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("plans show", "at least one shape"),
        ("plans show 8x8", "write MxNxK"),
        ("plans show 8x0x8", "n must be"),
        ("plans show 8x8x8 --op bmm", "op must be"),
        ("plans show --plans a.npy", "a.npy: it is not valid JSON"),
        ("plans capture 8x8x8 -o a.npy", "a.npy: it is not valid JSON"),
        ("plans capture 8x8x8 -o none/p.json", "no folder"),
        ("matmul a.npy b.npy --gpu h100 --plan none.json", "none.json: No such file"),
        ("matmul a.npy b.npy --gpu h100 --plan pytorch --k 16", "chooses the instruction itself"),
        ("explain a.npy b.npy a.npy", "observed has shape (6, 70)"),
    ],
)
def test_errors(run, line, words):
    run(line, 2)
    assert words in run.err


def test_one_plan_says_what_becomes_of_float32(run):
    np.save("x.npy", np.float32([[1024.5]]))
    np.save("one.npy", np.float32([[1]]))
    for plan, value in ((sb.Plan(conversion="nearest_away"), 1025), (sb.Plan(instruction="fma"), 1024.5)):
        Path("p.json").write_text(plan.to_json())
        assert run("matmul x.npy one.npy --gpu h100 --plan p.json --json")["values"] == [[value]]


@pytest.mark.parametrize("shape", [(255,), (1, 255), (127, 255), (127, 1)])
def test_a_bias_of_any_shape_is_added_as_by_pytorch(run, torch, shape):
    x, y, c = (normal(seeded(i), each, "fp16") for i, each in enumerate([(127, 1001), (1001, 255), shape]))
    np.savez("big.npz", x=x, y=y, c=c)
    run("matmul big.npz:x big.npz:y --bias big.npz:c --gpu h100 --plan pytorch -o d.npy")
    with sb.torch.emulate("h100"):
        expected = torch.addmm(*map(torch.from_numpy, (c, x, y)))
    assert_same_bits(np.load("d.npy"), expected.numpy())


def test_a_bias_in_one_line_of_text_is_a_vector(run):
    x, y, c = (normal(seeded(i), each, "fp16") for i, each in enumerate([(127, 1001), (1001, 255), 255]))
    np.savez("big.npz", x=x, y=y)
    np.savetxt("c.csv", c[None].astype(np.float64), delimiter=",")
    run("matmul big.npz:x big.npz:y --bias c.csv --dtype fp16 --gpu h100 --plan pytorch -o d.npy")
    plan = sb.plan_for("mm", 127, 255, 1001, "fp16", gpu="h100", bias=True)
    assert_same_bits(np.load("d.npy"), sb.matmul(x, y, gpu="h100", bias=c, plan=plan))


def test_a_files_gpu_is_the_default_for_shapes_that_it_lacks(run):
    sb.Plans({sb.Call("linear", 1, 2, 3, "bf16"): sb.Plan(gpu="NVIDIA A100-SXM4-80GB")}).save("a100.json")
    assert run("plans show --plans a100.json 8x768x3072") == run("plans show --gpu a100 8x768x3072")
