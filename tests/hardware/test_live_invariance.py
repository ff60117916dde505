"""`sb.torch.invariant` on a GPU, against the CPU's prediction of it."""

import pytest

import samebits as sb

pytest.importorskip("transformers")

import torch

from tests.hardware.kernels import INSTRUCTIONS, fitting
from tests.hardware.test_live_kernels import check
from tests.kernels.invariant_calls import calls
from tests.torch.architectures import DECODERS, ENCODERS, build, tokens

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.usefixtures("hopper"),
    pytest.mark.filterwarnings("ignore:the invariant kernels have never run"),
]


@pytest.mark.parametrize("instruction", INSTRUCTIONS)
@pytest.mark.parametrize("name", calls())
def test_the_kernels_give_the_interpreters_bits(name, instruction):
    call = calls(21)[name]
    check(call, instruction, fitting(call, instruction)[:3])


@pytest.mark.parametrize("name", [*DECODERS, *ENCODERS])
def test_every_invariance_holds_and_the_cpu_gives_the_same_logits(name):
    model, x = build(name, max_position_embeddings=4400), tokens(2, 133)
    with sb.torch.invariant("h100"), torch.no_grad():
        predicted = model(x)[0]
    with sb.torch.invariant(), torch.no_grad():
        sb.testing.assert_bits_equal(model.cuda()(x.cuda())[0], predicted)
        for length in (66, 130, 4098):
            found = sb.torch.check_invariance(model, tokens(3, length, "cuda"))
            assert found, found
