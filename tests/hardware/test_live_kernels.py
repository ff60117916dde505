"""Tile kernels on a live GPU give the interpreter's bits, under every schedule."""

import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import samebits as sb
from samebits import cli, tile
from samebits.base.errors import BadValue
from samebits.kernels import flash, products
from samebits.scalar import approximate
from samebits.tile.launches import tuner
from tests.hardware.kernels import INSTRUCTIONS, fitting, launched
from tests.helpers import KINDS, assert_same_bits
from tests.tile import programs

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]
ROOT = Path(__file__).parents[2]
same = sb.testing.assert_bits_equal


def check(call, instruction, schedules):
    expected = call.interpreted(instruction=instruction)
    for schedule in schedules:
        for got, wanted in zip(launched(call, instruction=instruction, schedule=schedule), expected, strict=True):
            assert_same_bits(got, wanted, schedule)


@pytest.fixture
def randn(torch):
    generator = torch.Generator("cuda").manual_seed(0)
    return lambda *shape, dtype=torch.bfloat16: torch.randn(shape, device="cuda", generator=generator).to(dtype)


@pytest.mark.parametrize("instruction", INSTRUCTIONS)
@pytest.mark.parametrize("name", programs.calls())
def test_every_schedule_gives_the_interpreters_bits(name, instruction):
    call = programs.calls(21)[name]
    schedules = fitting(call, instruction)
    assert len(schedules) > 2
    check(call, instruction, schedules)


@pytest.mark.parametrize("seed", range(3, 35))
def test_random_programs(seed):
    call = programs.random_call(seed, 6000)
    check(call, "wgmma", [tile.Schedule(64, 16, 1, 4), tile.Schedule(128, 16, 2, 8, (2, 1))])
    check(call, "mma", [tile.Schedule(64, 16, 1 + seed % 3, 2)])


@pytest.mark.parametrize("format", ["fp16", "bf16", "e4m3", "e5m2"])
def test_hard_inputs(format):
    for kind in KINDS:
        for instruction in INSTRUCTIONS:
            check(programs.product(130, 136, 272, format, "fp32", kind=kind, turn="b"), instruction, [None])


@pytest.mark.parametrize("rows", [1, 7, 8, 33, 63, 65])
def test_a_grid_that_is_lower_than_a_tile(rows):
    """Only its own rows are fetched, and the others keep what an earlier kernel left."""
    for format, turn in [("bf16", "b"), ("fp16", "a"), ("e4m3", "b")]:
        call = programs.product(rows, 136, 272, format, "fp32", turn=turn)
        check(call, "wgmma", fitting(call, "wgmma"))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("size", "format"), [(64, "bf16"), (128, "bf16"), (64, "fp16"), (128, "fp16")])
def test_attention_of_any_length(size, format, causal):
    for length, keys in [(1, 1), (1, 700), (127, 129), (128, 128), (700, 3), (641, 641), (385, 1000)]:
        call = programs.attending(6, 2, length, keys, size, format, causal, spread=3, batch=2)
        check(call, "wgmma", [None, tile.Schedule(128, 128, 2, 8)])
    call.arguments[0][0, 0, 5], call.arguments[1][1, 0, 300, 1], call.arguments[2][0, 1, 200, 2] = 6e4, np.inf, np.nan
    check(call, "wgmma", [None])
    check(call, "mma", [None])


def test_exp2_across_all_floats(torch):
    """The interpreter's rule, on every 251st word and on all of [0, 1) that the table holds."""

    @tile.kernel
    def power(x, out):
        rows, columns = tile.grid(rows=x.shape[0], columns=x.shape[1])
        tile.store(out[rows, columns], tile.exp2(tile.load(x[rows, columns])))

    words = (np.arange(4176 * 4096, dtype=np.uint64) * 251).astype(np.uint32).view(np.float32)
    x = np.concatenate([np.arange(1 << 23, dtype=np.float32) / (1 << 23), words]).reshape(-1, 4096)
    check(programs.Call(power, [x, np.zeros_like(x)], (1,)), "wgmma", [None])
    assert len(approximate.exp2_table()[1]) == 1 << 23


@pytest.mark.parametrize("format", ["bfloat16", "float8_e4m3fn"])
def test_large_products_have_one_hash_and_rows_that_ignore_the_batch(torch, randn, format):
    dtype = getattr(torch, format)
    a, w, bias = randn(4100, 2048, dtype=dtype), (randn(3000, 2048) / 40).to(dtype), randn(3000)
    whole = sb.kernels.gemm(a, w.T, bias=bias, activation="gelu", out_dtype="bf16")
    for schedule in products.gemm.schedules(a, w.T, whole, bias, tile.gelu)[:40:4]:
        for _ in range(5):
            products.gemm(a, w.T, again := torch.zeros_like(whole), bias, tile.gelu, schedule=schedule)
            assert torch.equal(again.view(torch.int16), whole.view(torch.int16)), schedule
    options = {"activation": "gelu", "out_dtype": "bf16"}
    for rows in (slice(0, 1), slice(7, 23), slice(4000, 4100), slice(1000, 1513)):
        same(sb.kernels.gemm(a[rows], w.T, bias=bias, **options), whole[rows])
    same(sb.kernels.gemm(a[::41].cpu(), w.T.cpu(), bias=bias.cpu(), gpu="h100", **options), whole[::41])


@pytest.mark.parametrize("causal", [False, True])
def test_long_attention_has_one_hash_and_rows_that_ignore_the_batch(torch, randn, causal):
    q, k, v = (randn(3, 2100, heads, 128).transpose(1, 2) for heads in (16, 4, 4))
    whole = sb.kernels.attention(q, k, v, causal=causal)
    for schedule in flash.attention.schedules(q, k, v, whole, 128, causal):
        flash.attention(q, k, v, again := torch.zeros_like(whole), 128, causal, schedule=schedule)
        assert torch.equal(again.view(torch.int16), whole.view(torch.int16)), schedule
    same(sb.kernels.attention(q[2:, 5:6, :300], k[2:, 1:2], v[2:, 1:2], causal=causal), whole[2:, 5:6, :300])
    one = [x[1:2, -1:].cpu() for x in (q, k, v)]
    same(sb.kernels.attention(*one, causal=causal, gpu="h100"), whole[1:2, -1:])


def test_views_and_empty_shapes(torch, randn):
    room = torch.full((3, 90, 208), torch.nan, dtype=torch.bfloat16, device="cuda")
    room[:, :80, :196] = randn(3, 80, 196)
    b = randn(200, 72)
    pairs = [(room[0, :80, :196], b[:196]), (room[1, :80, :192], b[:192]), (room[:, 3:80:2, 1:101], b[::2, 1:])]
    pairs += [(room[:, :80, :64], randn(2, 1, 64, 24)), (room[0, 0, :64], b[:64, 0]), (b[:1].expand(70, 72), b.T)]
    pairs += [(randn(4, 2, 1, 64), randn(2, 64, 40)), (randn(2, 1, 3, 9, 64), randn(5, 1, 64, 40))]
    pairs += [(b[:0], b.T), (b[:, :0], b[:0]), (b, b.T[:, :0]), (b[:1, :1], b[:1, :1]), (b[:, :8], b[:8, :8])]
    for x, y in pairs:
        same(sb.kernels.gemm(x, y), sb.matmul(x.cpu(), y.cpu(), gpu="h100"), message=f"{x.shape} {y.shape}")
    for columns in (100, 104):
        room.fill_(5)
        products.gemm(b[:70], b[:columns].T, room[1, :70, :columns])
        same(room[1, :70, :columns], sb.kernels.gemm(b[:70], b[:columns].T))
        room[1, :70, :columns] = 5
        assert (room == 5).all()


def test_more_elements_than_31_bits_count(torch, randn):
    a, b = randn(128, 64).repeat(2**15 + 1, 1), randn(64, 520)
    for instruction in INSTRUCTIONS:
        out = torch.zeros(len(a), 520, dtype=torch.bfloat16, device="cuda")
        products.gemm(a, b, out, instruction=instruction)
        assert out.numel() > 2**31
        same(out[-128:], sb.matmul(a[:128].cpu(), b.cpu(), gpu="h100"))


def test_graphs_streams_and_threads(torch, randn):
    x, w, q = randn(256, 128), randn(128, 128) / 8, randn(1, 2, 256, 128)

    def chain():
        y = x
        for _ in range(20):  # each reads what the one before has just written
            y = sb.kernels.gemm(y, w, activation=lambda t: t * 0.75 + 0.125)
        return sb.kernels.attention(q, y[None, None], y[None, None], causal=True)

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # its first call, so it also compiles
        captured = chain()
    x.copy_(randn(256, 128))
    graph.replay()
    y = x.cpu()
    for _ in range(20):
        y = sb.kernels.gemm(y, w.cpu(), activation=lambda t: t * 0.75 + 0.125, gpu="h100")
    same(captured, sb.kernels.attention(q.cpu(), y[None, None], y[None, None], causal=True, gpu="h100"))
    results = []

    def elsewhere():
        with torch.cuda.stream(torch.cuda.Stream()):
            results.append(chain().cpu())

    threads = [threading.Thread(target=elsewhere) for _ in range(3)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert len(results) == 3
    for result in results:
        same(result, captured)


@pytest.mark.filterwarnings("ignore")
def test_torch_compile(torch, randn):
    def layer(x, w, bias):
        y = sb.kernels.gemm(x, w.T, bias=bias, activation="gelu").view(1, -1, 2, 64).transpose(1, 2)
        return sb.kernels.attention(y, y, y, causal=True)

    arguments = randn(200, 96), randn(128, 96), randn(128)
    same(torch.compile(layer, fullgraph=True)(*arguments), layer(*arguments))


def test_the_tuner_keeps_its_choice(torch, randn, tmp_path, monkeypatch):
    monkeypatch.setenv("SAMEBITS_CACHE", str(tmp_path))
    a, b = randn(333, 512), randn(512, 640)
    before = sb.kernels.gemm(a, b)
    with tile.tuning(4):
        same(sb.kernels.gemm(a, b), before)
    (path,) = (tmp_path / "schedules").iterdir()
    chosen = tile.Schedule(**json.loads(path.read_text())["schedule"])
    assert chosen in products.gemm.schedules(a, b, before)[:4]
    monkeypatch.setattr(tuner, "fastest", None)
    fresh = tile.kernel(products.gemm.__wrapped__)
    with tile.tuning():
        fresh(a, b, out := torch.empty_like(before))
    same(out, before)
    assert [each.launch.schedule for each in fresh._ready.values()] == [chosen]


def test_what_cannot_run_is_refused(torch, randn):
    a = randn(64, 64)
    for call, words in [
        (lambda: sb.kernels.gemm(a, a.cpu()), "one device"),
        (lambda: sb.kernels.gemm(a, a, gpu="a100"), "move them to the CPU"),
        (
            lambda: products.gemm(a, a, a.clone(), torch.ones(64, dtype=torch.cfloat, device="cuda").conj().imag),
            "negated",
        ),
        (lambda: products.gemm(a, a, a), "must not overlap a"),
        (lambda: products.gemm(a, a, a.clone(), schedule=tile.Schedule(256, 256, 4)), "shared memory"),
        (lambda: products.gemm(a, a, a.clone(), instruction="tcgen05"), "wgmma or mma"),
    ]:
        with pytest.raises(BadValue, match=words):
            call()
    same(sb.kernels.gemm(a, a, gpu="h100"), sb.kernels.gemm(a, a))


def test_the_example():
    done = subprocess.run([sys.executable, ROOT / "examples/swiglu.py"], capture_output=True, text=True, check=True)
    assert "and so does this GPU" in done.stdout


def waits(a, b):
    return a @ b * (1 + 0 * a[0, 0].item())


def wrong(a, b):
    return a[:, :-1] @ b[:-1]


@pytest.mark.parametrize(
    ("function", "flags", "check"),
    [("torch:mm", [], "bits"), ("waits", ["--no-graphs"], "bits"), ("wrong", [], "failed"), ("waits", [], "failed")],
)
def test_bench_takes_a_users_function(function, flags, check):
    function = function if ":" in function else f"{__name__}:{function}"
    line = ["bench", "layers", "--shape", "512x512x512", "--rounds", "3", "--function", function, "--json", *flags]
    done = subprocess.run(
        [sys.executable, "-m", "samebits", *line], capture_output=True, text=True, cwd=ROOT, check=False
    )
    assert done.returncode == (check == "failed"), done.stderr
    yours, *others = json.loads(done.stdout)["measurements"][0]["timings"]
    assert (yours["check"], len(yours["seconds"])) == (check, 3 * (check != "failed"))
    assert [(x["check"], len(x["seconds"]), len(x["kernels"])) for x in others] == [("bits", 3, 1)] * 2


@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_compute_sanitizer_is_clean_on_ragged_shapes(tool):
    if not (program := shutil.which("compute-sanitizer")):
        pytest.skip("compute-sanitizer is not installed")
    line = [program, "--tool", tool, "--error-exitcode", "9", "--print-limit", "8", "--kernel-name", "kns=samebits"]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    line += ["--report-api-errors", "no"]  # cuda-bindings asks the driver for functions that are newer than it
    line += [sys.executable, "-m", "tests.hardware.kernels", "ragged"]
    done = subprocess.run(line, capture_output=True, text=True, cwd=ROOT, env=environment, check=False)
    assert (done.returncode, "drawn 2" in done.stdout) == (0, True), done.stdout[-5000:] + done.stderr[-2000:]


def test_selftest(tmp_path):
    assert cli.run(["selftest", "-o", str(tmp_path / "found.json"), "--workers", "4"]) == 0
    found = json.loads((tmp_path / "found.json").read_text())
    assert {each["verdict"] for each in found["kernels"]} == {"same bits"}
    assert {each["probe"]["verdict"] for each in found["forms"]} == {"verified"}


def test_three_passes_give_the_fused_bits(randn):
    x, w, bias = randn(3, 300, 520), randn(410, 520), randn(410)
    same(*(sb.kernels.gemm(x, w.T, bias=bias, activation="gelu", fused=fused) for fused in (False, True)))
