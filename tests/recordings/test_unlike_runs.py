"""`diff` on runs whose shapes or padding differ: what it lines up, and what it will not call the same."""

import contextlib
import itertools
import warnings

import pytest

import samebits as sb

torch = pytest.importorskip("torch")
nn = torch.nn


@pytest.fixture
def recorded(tmp_path):
    """Return a function that records a program, on an emulated GPU if one is named, and gives the path."""
    torch.manual_seed(0)
    paths = (tmp_path / f"{number}.safetensors" for number in itertools.count())

    def record(program, gpu=None, **filters):
        emulation = sb.torch.emulate(gpu, batch_invariant=True) if gpu else contextlib.nullcontext()
        path = next(paths)
        with warnings.catch_warnings(action="ignore"), torch.no_grad(), sb.record(path, **filters), emulation:
            program()
        return path

    return record


def test_a_pattern_that_matches_no_module_is_reported(recorded):
    model, x = nn.Sequential(nn.Sequential(nn.Linear(8, 8)), nn.ReLU()), torch.ones(2, 8)
    path = recorded(lambda: model(x), modules=["0", "*.mpl"])
    assert [note for note in sb.replay(path).notes if "matches" in note] == ["no module that ran matches '*.mpl'"]


def test_results_of_other_shapes_from_the_same_input_diverge(recorded):
    x = torch.randn(4, 64)
    runs = (recorded(lambda w=width: nn.Sequential(nn.ReLU(), nn.AvgPool1d(w))(x)) for width in (2, 4))
    assert sb.diff(*runs).divergence.cause == "the operands are the same, and kernel_size or stride differs"
    runs = (recorded(lambda w=width: nn.Sequential(nn.ReLU(), nn.MaxPool1d(w))(x)) for width in (2, 4))
    found = sb.diff(*runs).divergence
    assert (found.module, found.cause) == ("1", "its results have the shapes (4, 32) against (4, 16)")


def test_a_narrower_product_is_not_the_same(recorded):
    a, b = torch.randn(2, 32, 32).half()
    found = sb.diff(*(recorded(lambda n=n: a.relu() @ b[:, :n], "h100") for n in (8, 4)))
    assert (found.same, found.incomparable) == (False, 1)


def test_a_result_that_was_not_compared_is_named(recorded):
    images, model = torch.randn(4, 3, 7, 7), nn.Sequential(nn.ReLU(), nn.ConvTranspose2d(3, 64, 3, padding=1))
    found = sb.diff(*(recorded(lambda n=n: model(images[:n])) for n in (1, 4)))
    assert not found
    assert "since convolution in 1 is among those not compared" in str(found)


@pytest.mark.parametrize("order", [1, -1])
def test_a_product_whose_terms_padding_has_moved_is_the_cause(recorded, order):
    a, b = torch.randn(2, 64, 96).half(), torch.randn(2, 96, 64).half()
    padded = nn.functional.pad(a, (5, 0)), torch.cat([torch.randn(2, 5, 64).half(), b], 1)
    runs = [recorded(lambda x=x: torch.bmm(*x, out_dtype=torch.float32), "h100") for x in ((a[1:], b[1:]), padded)]
    found = sb.diff(*runs[::order]).divergence
    assert "but for 5 zero terms" in found.cause
    assert found.gap.compared == 64 * 64


def test_an_operator_that_one_run_lacks_does_not_shift_the_later_ones(recorded):
    x = torch.randn(4, 8)

    def program(is_padded):
        x.abs()
        if is_padded:
            x.neg().exp()
        x.sin(), x.exp(), x.cos()

    found = sb.diff(recorded(lambda: program(False)), recorded(lambda: program(True)))
    assert (found.divergence, found.agreeing, found.unpaired) == (None, 4, ((), ("neg", "exp")))


def test_our_own_kernels_are_recorded(recorded):
    a, b, _ = sb.testing.hard_inputs(16, 16, 64, torch.float16)
    runs = [recorded(lambda gpu=gpu: sb.kernels.gemm(a, b, out_dtype="fp32", gpu=gpu)) for gpu in ("a100", "h100")]
    assert sb.diff(*runs).divergence.operator == "sb.kernels.gemm"
