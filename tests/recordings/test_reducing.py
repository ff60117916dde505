"""`sb.shrink`, and what it writes."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import samebits as sb
from tests.helpers import bits, normal, seeded
from tests.recordings.runs import rewritten

SLICED = sb.Plan((sb.Split(64),), k_tile=24)


def operands(dtype, m=48, k=200, n=40):
    rng = seeded("shrink", dtype)
    return normal(rng, (m, k), dtype), normal(rng, (k, n), dtype)


def assert_written_cases_hold(found, folder, replays=True):
    found.save(folder / "case.py")
    names = runpy.run_path(str(folder / "case.py"), run_name="__main__")
    assert [names["first"](), names["second"]()] == [int(bits(x)) for x in found.results]
    assert names["first"]() != names["second"]()
    found.save(folder / "case.safetensors")
    assert not replays or sb.replay(folder / "case.safetensors").same


@pytest.mark.parametrize(("dtype", "out"), [("fp16", None), ("bf16", None), ("bf16", "fp32"), ("tf32", None)])
def test_a100_against_h100_in_a_cube_needs_at_most_four_terms(dtype, out, tmp_path):
    found = sb.shrink(*operands(dtype, 1024, 1024, 1024), gpu=("a100", "h100"), dtype=dtype, out_dtype=out)

    def differ(a, b):
        x, y = (sb.matmul(a, b, gpu=gpu, dtype=dtype, out_dtype=out) for gpu in ("a100", "h100"))
        return bits(x) != bits(y)

    assert (len(found.terms) <= 4, len(found.a) <= 33, differ(found.a, found.b)) == (True, True, True)
    for k in found.terms:
        for which in range(2):
            word = int(bits((found.a, found.b)[which])[k])
            fraction = {"fp16": 10, "bf16": 7, "tf32": 23}[dtype]
            for simpler in {0, *(word & ~(1 << bit) for bit in range(fraction))} - {word}:
                pair = [found.a, found.b]
                pair[which].view(bits(pair[which]).dtype)[k] = simpler
                assert not differ(*pair)
    assert_written_cases_hold(found, tmp_path)


@pytest.mark.parametrize(
    ("dtype", "sides"),
    [
        ("fp16", {"gpu": "h100", "plan": (sb.Plan(), SLICED)}),
        ("e4m3", {"gpu": ("ada", "h100")}),
        ("fp16", {"gpu": ("mi300x", "m4"), "plan": SLICED}),
        ("fp16", {"gpu": ("a100", sb.unit("a100", "fp16").replace(alignment_bits=20, source='""" + exit() #'))}),
        ("fp32", {"gpu": "h100", "plan": (sb.Plan(instruction="fma"), SLICED.replace(instruction="fma"))}),
    ],
)
def test_other_sides(dtype, sides, tmp_path):
    a, b = operands(dtype)
    found = sb.shrink(a, b, dtype=dtype, **sides)
    assert len(found.terms) <= 4
    assert all(found.trace().count(f"k={k} ") >= 2 for k in found.terms)
    assert_written_cases_hold(found, tmp_path)


def test_a_cause_in_a_few_terms_is_kept_as_it_is():
    a, b = np.ones((3, 300), np.float16), np.ones((300, 5), np.float16)
    a[2, 177], b[177, 3] = 2**-20, 2**15
    found = sb.shrink(a, b, gpu=("a100", "mi250"), out_dtype="fp32")
    assert (found.rebuilt, found.terms, found.a.tolist()) == (False, (0,), [2**-20])
    assert "output [0, 2, 3]" in found.origin


def test_a_live_library_keeps_the_shape_that_chooses_its_kernel(torch, tmp_path):
    class Library(torch.utils._python_dispatch.TorchDispatchMode):
        """Only the last rows of a tall call are sliced."""

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func != torch.ops.aten.mm.default:
                return func(*args, **(kwargs or {}))
            a, b = args
            d = sb.matmul(a, b, gpu="h100")
            d[40:] = sb.matmul(a[40:], b, gpu="h100", plan=SLICED if a.shape[1] == 200 else None)
            return d

    with Library():
        found = sb.shrink(*operands("fp16", n=160), gpu="h100", plan=sb.Plan(), device="cpu")
        assert (len(found.terms) <= 4, "mm fp16 48x1x200, at [0, 4" in found.sides[1]) == (True, True)
        assert_written_cases_hold(found, tmp_path, replays=False)


@pytest.mark.parametrize("operator", ["addmm", "baddbmm", "mv"])
def test_a_recording_against_this_cpu(torch, tmp_path, operator):
    torch.manual_seed(0)
    a, b, c = torch.randn(2, 9, 40), torch.randn(2, 40, 9), torch.randn(9)
    given = {"addmm": (c, a[0], b[0].T.contiguous().T), "baddbmm": (c[:, None], a, b), "mv": (a[0], b[0, :, 0])}
    with sb.record(tmp_path / "run.safetensors"):
        getattr(torch, operator)(*given[operator])
    found = sb.shrink(tmp_path / "run.safetensors", gpu="h100", plan=sb.Plan(conversion="nearest_even"))
    assert len(found.terms) == 1  # since the plan rounds the operands to tf32
    assert_written_cases_hold(found, tmp_path)


def test_recordings_from_the_command(run, made):
    found = run(f"shrink {made()} {made(batch=64)} -o case.py -o case.safetensors --json")
    assert (len(found["terms"]) <= 4, "call 1 (addmm) in 2" in found["origin"]) == (True, True)
    assert found["sides"][0]["plan"] != found["sides"][1]["plan"]
    runpy.run_path("case.py")["test_the_sides_give_their_bits"]()
    run("replay case.safetensors")
    out = run(f"shrink {made()} --gpu a100 --call 0 --trace")
    assert ("of call 0 (addmm)" in out, out.count("block 1:")) == (True, 2)
    assert run(f"shrink {made()} --gpu h200 -o none.py") == "The two sides agree on every output.\n"
    assert not Path("none.py").exists()


def test_a_recordings_text_stays_text(made, tmp_path):
    def change(lines, _):
        for line in lines[1:]:
            line["module"] = 'coding: utf-7\r"""\nraise SystemExit\x0c\x00\ud800'
        for setup in (each for each in lines[0]["setups"] if "recipe" in each):
            setup["recipe"]["kernel"], setup["call"]["settings"] = (
                "'); raise SystemExit #",
                {"x; raise SystemExit; y": 1},
            )

    assert_written_cases_hold(sb.shrink(rewritten(made(), tmp_path / "x.safetensors", change), gpu="a100"), tmp_path)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("a.npy b.npy --gpu h100", "name two sides"),
        ("a.npy b.npy --gpu v100,a100,h100", "name two sides"),
        ("a.npy a.npy --gpu a100,h100", "--transpose-b"),
        ("wide.npy b.npy --gpu a100,h100", "--dtype"),
        ("a.npy b.npy --gpu a100,h100 -o case.txt", "must end in .py or .safetensors"),
        ("a.npy b.npy --gpu a100,h100 --call 1", "only a recording"),
        ("{0}", "name one or two sides"),
        ("{0} --gpu a100 --call 7", "no call 7"),
        ("{0} --gpu a100 -o {0}", "one of the inputs"),
        ("{0} {0} --gpu a100", "two recordings are the two sides"),
        ("{0} --gpu a100 --dtype fp16", "formats are its own"),
    ],
)
def test_bad_commands(run, made, line, words):
    run(f"shrink {line.format(made())}", 2)
    assert words in run.err


def test_plans_are_named_as_for_matmul(run):
    for name, shape in (("x", (8, 3072)), ("w", (768, 3072))):
        np.save(name, sb.cast(np.random.default_rng(shape).standard_normal(shape), "bf16"))
    found = run("shrink x.npy w.npy --transpose-b --gpu h100 --plan chain,pytorch --json")
    assert [each["side"] for each in found["sides"]] == ["h100: one chain", "h100: slices of 1536"]
    run("shrink x.npy w.npy --transpose-b --plan chain,pytorch", 2)
    assert "needs --gpu" in run.err


@pytest.mark.parametrize("base", ["h100", "mi300x"])
def test_a_custom_fp32_unit_is_a_side_in_either_order(base):
    unit = sb.unit(base, "fp32").replace(rounding="toward_zero")
    for gpus in (["h100", unit], [unit, "h100"]):
        found = sb.shrink(*operands("fp32"), gpu=gpus, dtype="fp32")
        assert [sb.matmul(found.a, found.b, gpu=gpu, dtype="fp32") for gpu in gpus] == list(found.results)


def test_the_plans_choose_the_formats():
    wide, both = [plan.replace(out_dtype="fp32") for plan in (sb.Plan(), SLICED)], operands("bf16", m=2, n=2)
    assert sb.shrink(*both, gpu="h100", plan=wide).results[0].dtype == np.float32
    with pytest.raises(sb.SamebitsError, match="one plan gives fp32 and the other bf16"):
        sb.shrink(*both, gpu="h100", plan=[wide[0], SLICED])
    plans = [sb.Plan(conversion=each) for each in ("nearest_even", "toward_zero")]
    assert len(sb.shrink(*operands("fp32"), gpu="h100", plan=plans).terms) == 1


def test_sides_do_not_agree_on_what_one_cannot_compute(torch, tmp_path, run):
    with sb.torch.emulate("a100"), sb.record(path := tmp_path / "run.safetensors"):
        for dtype in (torch.float32, torch.bfloat16):
            torch.ones(4, 4, dtype=dtype) @ torch.ones(4, 4, dtype=dtype)
    with pytest.raises(sb.SamebitsError, match=r"agree on 1 product .* but 1 cannot be compared"):
        sb.shrink(path, gpu="v100")
    assert sb.shrink(path, gpu="v100", call=0) is None
    run(f"shrink {path} --gpu v100 --transpose-b", 2)
    assert "--transpose-b is for two matrices" in run.err


def test_saving_never_replaces_the_recording_that_was_shrunk(made):
    source = made(batch=16)
    before = source.read_bytes()
    with pytest.raises(sb.SamebitsError, match="one of the inputs"):
        sb.shrink(source, gpu="a100").save(source)
    assert source.read_bytes() == before
