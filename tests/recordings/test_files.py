"""Files that are cut, altered, newer or senseless."""

import contextlib
import copy
import json
import lzma
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import samebits as sb
from samebits.recordings.format import container
from samebits.recordings.format.recording import Recording
from tests.helpers import seeded
from tests.recordings.runs import entries, flipped, products, rewritten

SAMPLE = Path(__file__).with_name("version1.safetensors")
VERSION_2 = SAMPLE.with_name("version2.safetensors")  # from an H100
COMMANDS = ("replay {}", f"diff {{}} {SAMPLE}", "shrink {} --gpu a100")


def test_version_1_opens_whole():
    found = sb.replay(SAMPLE)
    assert (found.same, found.calls, found.sha256[:16]) == (True, 4, "c606778a7d07a6ac")
    assert {entry.kind for entry in entries(SAMPLE)} == {"weight", "input", "operator", "product"}
    assert sb.diff(SAMPLE, SAMPLE).same


def test_every_form_of_product_in_version_1_replays(torch):
    """It has vectors, scales, `out=`, in-place calls, tf32 and a custom unit: 21 emulated calls, and 16 on a CPU."""
    path = SAMPLE.with_name("version1-forms.safetensors")
    found = sb.replay(path)
    assert (found.calls, found.outputs, found.skipped, sb.diff(path, path).same) == (37, 370, {}, True)
    assert [each.title for each in found.mismatches if each.number >= 16] == []  # another CPU may round another way


def test_version_2_opens_whole():
    found = sb.replay(VERSION_2)
    assert (found.same, found.operators) == (True, {"mean": 1, "sum": 3, "mm": 1})
    assert found.replayed_on[0].endswith("with recorded recipes, recorded units and recorded plans")
    assert sb.diff(VERSION_2, VERSION_2).agreeing == 6


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:100], "truncated"),
        (lambda data: data + b"\n", "does not match its contents"),
        (lambda data: b"", "empty"),
        (
            lambda data: data.replace(b'"version":"1"', b'"version":"3"'),
            "its version is 3, and this samebits reads up to 2",
        ),
        (lambda data: data.replace(b'"h100"', b'"h200"'), "altered"),
        (lambda data: data.replace(b'"BF16"', b'"F16" '), "altered"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0", "Git LFS"),
    ],
)
def test_damage_is_refused_by_name(run, command, damage, words):
    Path("x.safetensors").write_bytes(damage(SAMPLE.read_bytes()))
    run(command.format("x.safetensors"), 2)
    assert "x.safetensors: " in run.err
    assert words in run.err


@pytest.mark.parametrize("command", COMMANDS)
def test_an_altered_operand_is_refused(run, tmp_path, command):
    run(command.format(flipped(SAMPLE, tmp_path / "x.safetensors", products(SAMPLE)[0].inputs["b"])), 2)
    assert "it has been altered: b of call 0 (addmm) in 0 does not match its hash" in run.err


def test_other_files_are_told_apart(run):
    save_file({"w": np.ones(3)}, "weights.safetensors")
    for name, words in (
        ("weights.safetensors", "holds arrays, but"),
        ("a.npy", "not a recording"),
        (".", "ordinary file"),
        ("no", "No such file"),
    ):
        run(f"replay {name}", 2)
        assert words in run.err


def test_no_changed_byte_passes(tmp_path):
    data, rng, path = SAMPLE.read_bytes(), seeded("bytes"), tmp_path / "x.safetensors"
    for place in (*range(12), *rng.integers(len(data), size=300)):
        changed = bytearray(data)
        changed[place] ^= 1 << rng.integers(8)
        path.write_bytes(changed)
        with contextlib.suppress(sb.SamebitsError):
            assert not sb.replay(path).same, place


def leaves(x):
    for key in list(x) if isinstance(x, dict) else range(len(x)) if isinstance(x, list) else ():
        yield x, key
        yield from leaves(x[key])


ODD = [
    None,
    True,
    -1,
    0,
    1,
    3,
    2**40,
    2**70,
    0.5,
    "",
    "x.toml",
    "\n\ud800",
    "index",
    "fp64",
    "float32",
    [],
    [0],
    [[]],
    {},
]


def with_a_flow(path):
    """Record views, exact calls, a draw and a kernel of ours, with none of their results stored."""
    torch = pytest.importorskip("torch")
    x = torch.ones(4, 16)
    with sb.torch.reproduce("h100"), sb.record(path, budget=0):
        torch.manual_seed(0)
        y = torch.cat([x.sin()[1:].T, torch.rand(16, 1)], 1)
        y[:, 0] = y.argmax(1)
        sb.kernels.gemm(y.half().T, y[torch.arange(16)].half(), gpu="h100")
    return path


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("sample", [SAMPLE, VERSION_2, None], ids=["version 1", "version 2", "a flow"])
def test_an_index_with_right_hashes_and_any_values_gives_an_answer_or_an_error(tmp_path, seed, sample):
    rng, refused = seeded("index", seed), 0
    sample = sample or with_a_flow(tmp_path / "flow.safetensors")

    def change(lines, _):
        places = list(leaves(lines))
        (owner, key), (other, its_key) = (places[i] for i in rng.integers(len(places), size=2))
        if (how := rng.integers(8)) == 0 and owner is not lines:
            del owner[key]
        else:
            owner[key] = copy.deepcopy(other[its_key] if how == 1 else ODD[rng.integers(len(ODD))])

    for _ in range(80):
        path = rewritten(sample, tmp_path / "x.safetensors", change)
        try:
            for found in (sb.replay(path), sb.replay(path, samples=9), sb.diff(path, sample)):
                assert json.dumps([str(found), found.as_data()], allow_nan=False)
        except sb.SamebitsError:
            refused += 1
    assert 30 < refused < 80


@pytest.mark.parametrize(
    ("index", "words"),
    [
        (b"not an xz stream", "index is damaged"),
        (lzma.compress(bytes(99))[:-20], "ended before"),
        (lzma.compress(bytes(5000)), "longer"),
    ],
)
def test_a_compressed_index_that_is_senseless_or_too_long_is_refused(tmp_path, monkeypatch, index, words):
    monkeypatch.setattr(container, "MAX_INDEX_BYTES", 4096)
    monkeypatch.setattr(container.Writer, "_index", lambda *_: index)
    with container.Writer(path := tmp_path / "x.safetensors") as writer:
        writer.finish({})
    with pytest.raises(sb.SamebitsError, match=words):
        sb.replay(path)


def test_a_file_that_shrinks_while_it_is_read(tmp_path):
    (path := tmp_path / "x.safetensors").write_bytes(SAMPLE.read_bytes())
    with Recording(path) as recording:
        path.write_bytes(b"")
        with pytest.raises(sb.SamebitsError, match="cut short"):
            recording.verify()
