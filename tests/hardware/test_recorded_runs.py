"""A layer and the head of GPT-2 as an H100 ran them. test_live_recordings.py makes these files."""

from pathlib import Path

import pytest

import samebits as sb
from tests.recordings.runs import flipped, products

RUNS = [Path(__file__).parent / "data" / f"h100-gpt2-batch{batch}.safetensors" for batch in (1, 8)]


@pytest.mark.parametrize("path", RUNS, ids=lambda path: path.stem)
def test_every_product_replays_and_a_flipped_bit_does_not(path, tmp_path):
    found = sb.replay(path)
    assert (found.same, found.calls, found.provenance["device"]) == (True, 7, "NVIDIA H100 80GB HBM3")
    assert not sb.replay(path, gpu=sb.unit("h100", "bf16", instruction="mma").replace(alignment_bits=12))
    (wrong,) = sb.replay(flipped(path, tmp_path / "x.safetensors", products(path)[5].outputs["d"])).mismatches
    assert wrong.title == "call 5 (addmm) in blocks.0.mlp.2"


def test_the_batches_part_where_the_plans_do():
    found = sb.diff(*RUNS)
    assert (found.weights.same, found.inputs.same, found.divergence.module) == (True, True, "blocks.0.mlp.2")
    assert [str(run.plan) for run in found.divergence.runs] == ["slices of 1536", "one chain"]
    assert "splitK" in found.divergence.runs[0].kernels[0]


def test_a_generation_follows_from_its_weights(torch):
    """test_live_flow.py makes this file. It stores no result of any call, so each is computed from the last."""
    found = sb.replay(RUNS[0].with_name("h100-generation.safetensors"))
    assert (found.same, found.skipped, found.origins.changed, found.origins.unchecked) == (True, {}, (), {})
    assert {"mm", "_scaled_dot_product_cudnn_attention", "silu", "cos", "topk", "multinomial"} <= set(found.operators)
    assert (found.outputs, found.calls > 200) == (found.stored_outputs, True)
