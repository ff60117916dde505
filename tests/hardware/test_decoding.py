"""cuDNN's long decoding does not repeat. Each result of a real GPU must be among those that samebits calls possible."""

import secrets

import numpy as np
import pytest

import samebits as sb
from samebits.formats.arrays import to_numpy
from samebits.ops.attention.base import Queries
from samebits.ops.base.operator import Target
from samebits.scalar import approximate

torch = pytest.importorskip("torch")

from tests.hardware import decoding  # noqa: E402


def check(case, seed, seen):
    tensors = decoding.inputs(case, seed)
    with sb.torch.reproduce("h100", strict=True) as run:
        result = decoding.attend(*tensors)
    (known,) = run._calls.values()
    q, k, v = (to_numpy(x, "an input") for x in tensors)
    usual, others = known.operator.possible(Queries(q[:, :, None], k, v, None, None), known.recipe, Target("h100"))
    assert usual.tobytes() == to_numpy(result, "the result").tobytes()
    assert run.uncertain.total() >= len({str(place) for place, _ in others}) > 0

    parts = [(head, first) for head in range(case[0]) for first in range(0, case[2], 128)]
    assert len(others) < 1.5 * len(parts)
    for head, first in parts:
        place = 0, head, 0, 0, slice(first, first + 128)
        possible = {usual[place].tobytes(), *(each.values.tobytes() for each in others if each.place == place)}
        assert {output[head, place[-1]].tobytes() for output in seen} <= possible, place
    assert (seen == usual.view(np.int16)[0, :, 0, 0]).all(-1).mean() > 0.6


@pytest.mark.parametrize("number", range(len(decoding.CASES)))
def test_every_recorded_result_is_possible(number):
    with np.load(decoding.RECORDED) as recorded:
        check(decoding.CASES[number], 0, recorded[f"arr_{number}"])


def test_the_reciprocal_is_monotonic_so_the_bounds_of_the_sum_bound_the_output():
    assert approximate.steps("rcp").max() <= 0


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("case", decoding.CASES)
def test_fresh_results_on_the_live_gpu(case):
    seed = secrets.randbits(32)
    check(case, seed, decoding.seen(case, seed))
