"""Our own backward passes on a GPU, against the CPU's prediction of them."""

import copy

import pytest

import samebits as sb

pytest.importorskip("transformers")

import torch

from tests.hardware import invariant_steps
from tests.hardware.kernels import INSTRUCTIONS, fitting
from tests.hardware.test_live_kernels import check
from tests.kernels.test_gradients import block, leaves, results
from tests.kernels.training_calls import calls
from tests.torch.test_invariant_training import CASES

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]
same = sb.testing.assert_bits_equal


@pytest.mark.parametrize("instruction", INSTRUCTIONS)
@pytest.mark.parametrize("name", calls())
def test_the_kernels_give_the_interpreters_bits(name, instruction):
    call = calls(21)[name]
    check(call, instruction, fitting(call, instruction)[:3])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("compiled", [False, True])
def test_both_passes_of_sb_kernels(compiled):
    shapes = (700, 128), (128, 128), (128,)
    function = torch.compile(block, backend="aot_eager", fullgraph=True) if compiled else block
    found = results(lambda *x: function(*x, None), leaves(*shapes, device="cuda"))
    for x, predicted in zip(found, results(block, leaves(*shapes)), strict=True):
        same(x, predicted)


@pytest.mark.parametrize("name", CASES)
def test_each_operators_gradients_under_invariant(name):
    function, shapes = CASES[name]
    with sb.torch.invariant("h100"):
        predicted = results(function, leaves(*shapes))
    for _ in range(2):  # the second time takes shortcuts
        with sb.torch.invariant():
            for x, y in zip(results(function, leaves(*shapes, device="cuda")), predicted, strict=True):
                same(x, y)


@pytest.mark.parametrize("name", invariant_steps.RUNS)
def test_a_cpu_checks_one_step_from_a_checkpoint(name):
    on_gpu, on_cpu = invariant_steps.build(name, "cuda"), invariant_steps.build(name)
    with sb.torch.invariant():
        for number in range(3):
            invariant_steps.step(*on_gpu, number)
        checkpoint = copy.deepcopy([each.state_dict() for each in on_gpu])
        expected = invariant_steps.step(*on_gpu, 3)
    for each, state in zip(on_cpu, checkpoint, strict=True):
        each.load_state_dict(state)
    with sb.torch.invariant("h100"):
        assert invariant_steps.step(*on_cpu, 3) == expected
