import os
import signal
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors

import samebits as sb
from samebits.base import parallel
from samebits.recordings.replay import blocks
from samebits.recordings.replay.spots import Spots
from tests.hardware.test_recordings import OURS
from tests.helpers import normal, seeded
from tests.recordings.runs import emulated, flipped, forged, products


def test_a_flipped_output_bit_names_the_call(run, made, tmp_path):
    assert run(f"replay {made()}").startswith("same: every bit of 132,608 outputs, in 2 calls")
    path = flipped(made(), tmp_path / "x.safetensors", products(made())[1].outputs["d"], 2 * (3 * 96 + 5))
    for flags in ("", "--samples 2"):
        out = run(f"replay {path} {flags}", 1)
        assert "call 1 (addmm) in 2" in out
        assert "1 of 1,536 outputs differs, by at most 1 ulp" in out
        assert "at [0, 3, 5]" in out
        assert "altered after" in out


def test_a_bit_that_another_program_flips_is_named_too(made, tmp_path, torch):
    from safetensors.torch import load_file, save_file

    arrays = load_file(made())
    arrays[products(made())[0].outputs["d"].sha256].view(torch.int16)[0, 1, 2] ^= 1
    with safetensors.safe_open(made(), "pt") as file:
        save_file(arrays, tmp_path / "x.safetensors", file.metadata())
    (found,) = sb.replay(tmp_path / "x.safetensors").mismatches
    assert (found.number, found.gap.first, found.altered) == (0, (0, 1, 2), True)


def test_a_flipped_output_that_feeds_the_next_call_is_still_named(tmp_path, torch):
    emulated(
        path := tmp_path / "x.safetensors",
        model=torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in "ab")).bfloat16(),
    )
    found = sb.replay(flipped(path, path, products(path)[0].outputs["d"]))
    assert ([x.number for x in found.mismatches], found.skipped) == ([0], {"an operand has been altered": 1})


def test_a_forged_output_is_found_by_arithmetic_alone(run, made, tmp_path):
    path = forged(made(), tmp_path / "x.safetensors", 0, [8192 + 7, 5 * 8192])
    (found,) = run(f"replay {path} --json", 1)["mismatches"]
    assert (found["module"], found["altered"], found["gap"]["differing"], found["gap"]["first"]) == (
        "0",
        False,
        2,
        [0, 1, 7],
    )


def test_another_gpu_gives_what_emulating_it_gives(made):
    first = sb.replay(made("a100"), gpu="h100").mismatches[0]
    assert first.gap == sb.diff(made("a100"), made("h100")).divergence.gap
    assert sb.replay(made("h100"), gpu="sm_90").same


def test_a_spot_check_misses_as_often_as_it_says(made, tmp_path):
    path = forged(made(), tmp_path / "x.safetensors", 1, slice(None, None, 16))
    found = [sb.replay(path, samples=22, seed=seed) for seed in range(40)]
    assert {each.outputs for each in found} == {22}
    assert 12 <= sum(each.same for each in found) <= 28  # (15 / 16) ** 11 is 0.49
    assert found[3].as_data() == sb.replay(path, samples=22, seed=3).as_data()
    assert sb.replay(path, samples=2).spot_check.seed != sb.replay(path, samples=2).spot_check.seed
    assert sb.replay(path, samples=10**9).mismatches == sb.replay(path).mismatches


@pytest.mark.parametrize(
    ("sizes", "count", "counts", "chances"),
    [
        ([1000, 4, 1000], 104, [50, 4, 50], (0, 0.99**104, 0.95)),
        ([10] * 4, 1, [0, 0, 0, 1], (0.75, 0.99, 0.975)),
        ([3, 5], 100, [3, 5], (0, 0, 0)),
    ],
)
def test_the_stated_chances(sizes, count, counts, chances):
    spots = Spots(sizes, count, 0)
    assert sorted(spots.counts) == sorted(counts)
    assert [len(set(spots.outputs(i))) for i in range(len(sizes))] == spots.counts
    assert tuple(vars(spots.check).values())[1:] == pytest.approx(chances)


@pytest.mark.parametrize("sample", [None, 20_000])
def test_results_do_not_depend_on_how_the_work_is_split(made, monkeypatch, sample):
    how = {"gpu": "a100", "samples": sample, "seed": sample}
    expected = sb.replay(made(batch=16), **how)
    monkeypatch.setattr(blocks, "_MOST_BYTES", 1 << 20)
    monkeypatch.setattr(blocks, "_MOST_TERMS", 1 << 22)
    with ThreadPoolExecutor(3) as pool:
        assert sb.replay(made(batch=16), executor=pool, **how).as_data() == expected.as_data()
    assert expected.mismatches


def test_memory_does_not_grow_with_the_trace(tmp_path, torch, monkeypatch):
    monkeypatch.setattr(parallel, "_MOST_BYTES", 1 << 20)
    monkeypatch.setattr("samebits.recordings.format.container._CHUNK", 1 << 20)
    monkeypatch.setattr("samebits.recordings.format.container._WINDOW", 1 << 16)
    emulated(tmp_path / "first.safetensors")
    sb.replay(tmp_path / "first.safetensors")
    sb.plan_for("mm", 1, 512, 512, "fp16", gpu="h100")  # which loads a sheet of the grid, once
    tracemalloc.start()
    try:
        with sb.torch.emulate("h100"), sb.record(path := tmp_path / "x.safetensors"):
            for _ in range(128):
                torch.randn(1, 512).half() @ torch.randn(512, 512).half()
        assert sb.replay(path).same
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--seed 1", "needs samples"),
        ("--samples 0", "--samples must be"),
        ("--gpu h101", "unknown GPU"),
        ("--gpu v100", "no unit for bf16"),
        ("--gpu h100 --device cpu", "takes the place of the emulator"),
        ("--device abacus", "cannot use the device"),
        ("--pages", "needs --run-code"),
    ],
)
def test_bad_flags(run, made, flags, words):
    run(f"replay {made()} {flags}", 2)
    assert words in run.err


@pytest.mark.filterwarnings("ignore")
def test_a_dask_cluster_survives_the_loss_of_a_worker(run, made, monkeypatch):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setattr(blocks, "_MOST_TERMS", 1 << 22)
    lines = f"replay {made(batch=16)} --gpu a100 --json", f"validate --gpu a100 {OURS} --json"
    expected = [run(line, 1) for line in lines]
    killed = threading.Event()

    class Killer(distributed.SchedulerPlugin):
        async def start(self, scheduler):
            self.scheduler = scheduler

        def transition(self, key, start, finish, *_, **__):
            if finish == "processing" and len(self.scheduler.tasks) > 4 and not killed.is_set():
                killed.set()
                os.kill(self.scheduler.tasks[key].processing_on.pid, signal.SIGKILL)

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 100, "threads_per_worker": 1}
    with distributed.LocalCluster(n_workers=2, scheduler_kwargs={"plugins": [Killer()]}, **options) as cluster:
        assert [run(f"{line} --dask {cluster.scheduler_address}", 1) for line in lines] == expected
    assert killed.is_set()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("loss", "words"), [("worker", "has lost all its workers"), ("scheduler", "gave up")])
def test_a_dask_cluster_that_can_no_longer_work_is_reported(run, made, monkeypatch, loss, words):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setattr("samebits.base.parallel._CONNECT_SECONDS", 2)

    class Closer(distributed.SchedulerPlugin):
        def update_graph(self, scheduler, **_):
            for address in list(scheduler.workers):
                scheduler.loop.add_callback(scheduler.remove_worker, address, stimulus_id="lost")
            if loss == "scheduler":
                scheduler.loop.add_callback(scheduler.close)

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp", "silence_logs": 100}
    options |= {"processes": False, "scheduler_kwargs": {"plugins": [Closer()]}}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster:
        run(f"replay {made()} --dask {cluster.scheduler_address}", 2)
    assert words in run.err


def test_an_executor_must_be_one(made):
    with pytest.raises(sb.SamebitsError, match=r"must be a concurrent\.futures\.Executor"):
        sb.replay(made(), executor=4)


def test_validate_from_python():
    with ThreadPoolExecutor(2) as pool:
        checks = sb.validate("h100", OURS, executor=pool)
    assert (len(checks), np.sum([check.tally.differing for check in checks])) == (36, 0)


def test_another_architecture_obeys_the_recorded_settings(torch, tmp_path, set_matmul):
    a, b = (torch.from_numpy(normal(seeded(shape), shape, "fp16")) for shape in [(127, 1001), (1001, 255)])
    plans = []
    for reduced in (True, False):
        set_matmul("allow_fp16_reduced_precision_reduction", reduced)
        with sb.record(tmp_path / f"{reduced}.safetensors"), sb.torch.emulate("a100"):
            a @ b
        with sb.torch.emulate("h100") as run:
            a @ b
        plans += [plan for _, plan in run.products]
    set_matmul("allow_fp16_reduced_precision_reduction", True)
    replays = (sb.replay(tmp_path / f"{reduced}.safetensors", gpu="h100") for reduced in (True, False))
    assert [each.mismatches[0].plan for each in replays] == plans
    assert plans[0] != plans[1]
