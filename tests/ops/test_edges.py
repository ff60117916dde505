"""Results that CUDA's kernels give otherwise than a CPU's, for inputs that random calls seldom have."""

import math

import pytest

import samebits as sb

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402


@pytest.fixture
def run():
    with sb.torch.reproduce("h100", strict=True) as run:
        yield run


@pytest.mark.usefixtures("run")
def test_casts_to_integers_saturate():
    x = torch.tensor([1e30, -1e30, math.inf, math.nan, -2.7])
    assert x.int().tolist() == [2**31 - 1, -(2**31), 2**31 - 1, 0, -2]
    assert x.long().tolist() == [2**63 - 1, -(2**63), 2**63 - 1, -(2**63), -2]
    assert x[2:].cumsum(0, dtype=torch.int32).tolist() == [2**31 - 1, 2**31 - 1, 2**31 - 3]


@pytest.mark.usefixtures("run")
def test_a_cast_reads_a_view_that_is_negated_lazily():
    z = torch.tensor([1 + 2j, 3 - 4j])
    assert z.conj().imag.half().tolist() == [-2, 4]
    assert torch.empty(2, dtype=torch.half).copy_(z.conj().imag).tolist() == [-2, 4]


@pytest.mark.usefixtures("run")
def test_a_stable_sort_keeps_the_order_of_ties_and_puts_nan_last():
    x = torch.tensor([0.0, math.nan, -0.0, 1, 0.0, 1])
    assert x.sort(stable=True).indices.tolist() == [0, 2, 4, 3, 5, 1]
    assert x.sort(stable=True, descending=True).indices.tolist() == [1, 3, 5, 0, 2, 4]


@pytest.mark.usefixtures("run")
def test_nearest_interpolation_along_one_axis_follows_its_scale_even_to_the_same_size():
    assert F.interpolate(torch.arange(4.0)[None, None], scale_factor=1.2).tolist() == [[[0, 0, 1, 2]]]


def test_a_loss_is_summed_by_32_threads_and_then_by_halves(run):
    x = torch.zeros(33, 1)
    x[[0, 32, 1, 17], 0] = torch.tensor([2.0**24, 1, 1, 1])  # the first thread loses its 1, and the other two meet
    assert F.nll_loss(x, torch.zeros(33, dtype=torch.int64), reduction="sum").item() == -(2**24 + 2)
    assert run.is_certain


@pytest.mark.usefixtures("run")
def test_a_mean_loss_counts_only_the_rows_that_are_not_ignored():
    x = torch.tensor([[-1.0, -2], [math.nan, math.nan], [-4, -8]])
    assert F.nll_loss(x, torch.tensor([0, -100, 1])).item() == 4.5
    assert F.nll_loss(x, torch.full([3], -100)).isnan()


def test_nansum_is_a_sum_with_zeros_for_nans(run):
    x = torch.arange(3000.0).view(3, -1).sin().log().nan_to_num(math.nan, neginf=0)
    sb.testing.assert_bits_equal(x.nansum(1), x.nan_to_num().sum(1))
    assert run.is_certain
