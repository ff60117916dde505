"""The grid of layers: the scan that fills it, its file, and its answers against a real GPU's bits."""

import dataclasses

import numpy as np
import pytest

import samebits as sb
from samebits.plans import grid
from samebits.plans.kernels import GemmKernel
from samebits.plans.library import library_plan
from tests.hardware import calls, layers
from tests.helpers import seeded
from tools.plans.grid import as_kernels, scan
from tools.plans.heuristic import NVJET, Choice

LAYER = sb.Call("linear", 1, 64, 4096, "bf16")


@pytest.mark.parametrize("seed", range(20))
def test_a_scanned_heuristic_comes_back_at_every_number_of_rows(seed, tmp_path):
    rng = seeded("grid", seed)
    lasts, whole_tiles = np.sort(rng.integers(2, 300, 3)), rng.integers(2)

    def slices(m):
        usual = 4 - int(np.searchsorted(lasts, m))
        return usual + 1 if whole_tiles and usual > 1 and m % 8 == 0 else usual

    runs = as_kernels(LAYER, scan(LAYER, lambda m: Choice(NVJET, m % 5, slices(m), 2, 0, 35)), {})
    sheet = grid.Sheet([64], [2048, 4096], [[(1, None)], runs])
    grid.add_sheet(tmp_path / "grid.npz", "card", "library", grid.sheet_name(LAYER), sheet)
    grid.add_sheet(tmp_path / "grid.npz", "card", "library", "other", grid.Sheet([8], [8], [[(1, GemmKernel("dot"))]]))
    found = grid.KernelGrid(tmp_path / "grid.npz")
    for m in [*range(1, 400), 100_000]:
        assert found.get(dataclasses.replace(LAYER, m=m)) == GemmKernel("nvjet", (64, 0), slices(m))
    assert found.get(dataclasses.replace(LAYER, n=56, k=2056)) == found.get(LAYER)
    for change in ({"k": 2048}, {"k": 4104}, {"k": 4095}, {"n": 72}, {"n": 63}, {"bias": True}, {"batch": 2}):
        assert found.get(dataclasses.replace(LAYER, **change)) is None


def test_the_h100s_grid_gives_its_bits_for_models_that_it_was_not_made_from():
    some = list(layers.recorded("h100").items())[::6]
    assert np.mean([layers.predicted_rightly(*each, "h100") for each in some]) >= 0.99


def test_the_h200s_grid_does_too():
    recorded = layers.recorded("h200")
    own = [x for x in recorded if grid.sheet_name(x) == "linear-bf16-biased-8"][::3]
    assert np.mean([layers.predicted_rightly(x, recorded[x], "h200") for x in own]) >= 0.99


def test_an_unaligned_width_gets_only_the_answer_for_as_many_tiles(tmp_path):
    call = dataclasses.replace(LAYER, n=50257)
    sheet = grid.Sheet([50303], [4096], [[(1, GemmKernel("dot"))]])
    grid.add_sheet(tmp_path / "grid.npz", "card", "library", grid.sheet_name(call), sheet)
    found = grid.KernelGrid(tmp_path / "grid.npz")
    assert [bool(found.get(dataclasses.replace(call, n=n))) for n in (50239, 50241, 50303, 50305)] == [0, 1, 1, 0]


def test_the_tree_gives_the_recorded_bits_of_batched_products():
    cases = [case for name in ("listed", "fresh") for case in calls.recorded(name) if case.call.batch > 1]
    right = [calls.sample_hashes(case, [library_plan(case.call, "h100")]) == [case.sample] for case in cases]
    assert right == [True] * 10


def test_a_card_gets_its_own_grid_and_anothers_data_only_as_an_assumption():
    def evidence(gpu, dtype):
        plan = sb.plan_for("linear", 9, 2880, 4096, dtype, gpu=gpu, bias=True)
        return plan.gpu.split()[1], plan.evidence

    assert evidence("h200", "bf16") == ("H200", "predicted")
    assert evidence("h200", "tf32") == ("H100", "assumed")
    assert evidence("h100", "bf16") == evidence("hopper", "bf16") == ("H100", "predicted")
    assert evidence("NVIDIA H200 NVL", "bf16") == ("H100", "assumed")
