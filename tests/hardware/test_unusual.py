"""Operators and their gradients on unusual strides, sizes and values, against an H100."""

import json
import math
import secrets

import pytest

import samebits as sb

torch = pytest.importorskip("torch")

from tests.hardware import operators, unusual  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom is <= 0")
RECORDED = json.loads(unusual.RECORDED.read_text())["hashes"]


def reproduced(group, seed):
    """Return the hash of a call's results, the report, and the call in words."""
    draw, suite, family = group.split()
    call, text = unusual.SUITES[suite].random_call(family, int(seed), draw=unusual.DRAWS[draw])
    with sb.torch.reproduce("h100", strict=True) as run:
        results = call()
    return operators.digest(results), run, text


@pytest.mark.parametrize("group", RECORDED)
def test_calls_have_their_recorded_hashes(group):
    for seed, expected in RECORDED[group].items():
        found, _, text = reproduced(group, seed)
        assert found == expected, text


@pytest.mark.parametrize(
    ("group", "seed", "words"),
    [
        ("extreme forward flash", 100598, "Inf or NaN"),  # in a value
        ("extreme backward flash", 100384, "Inf or NaN"),  # in a query
        ("extreme backward cudnn", 139, "Inf or NaN"),  # in the mask
        ("extreme backward cudnn", 68, "Inf or NaN"),  # in the output's gradient
        ("extreme backward scattering", 100810, "turn a -0 into"),
        ("underflowing backward batch_norm", 432, "underflows"),
    ],
)
def test_calls_for_which_an_h100_gave_other_bits_are_doubted(group, seed, words):
    assert words in str(reproduced(group, seed)[1])


def test_attention_with_a_mask_of_minus_infinity_is_not_doubted():
    q = torch.ones(1, 1, 8, 64, dtype=torch.bfloat16, requires_grad=True)
    mask = torch.full((8, 8), -math.inf, dtype=torch.bfloat16).triu(1)
    with sb.torch.reproduce("h100", strict=True) as run:
        torch.nn.functional.scaled_dot_product_attention(q, q, q, mask).sum().backward()
    assert not run.uncertain


def test_pooling_that_cuda_reads_from_other_places_is_refused():
    x = torch.ones(16).as_strided((4, 1, 1, 1), (1, 4, 4, 4))
    with pytest.raises(sb.SamebitsError, match="stride of their one channel"), sb.torch.reproduce("h100", strict=True):
        torch.nn.functional.adaptive_avg_pool2d(x, 2)


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.filterwarnings("ignore::UserWarning")  # PyTorch's, of calls that it refuses
@pytest.mark.parametrize("group", [group for group in RECORDED if not group.endswith(("cudnn", "attention"))])
def test_fresh_calls_on_the_live_gpu(group):
    """cuDNN builds a kernel for each shape, which is too slow for this many calls."""
    for seed in (secrets.randbits(32) for _ in range(8)):
        if not (expected := unusual.real_digest(group, seed)):
            continue
        try:
            found, run, text = reproduced(group, seed)
        except sb.SamebitsError:
            continue
        assert found == expected or not run.is_certain, f"seed {seed} gave {expected}: {text}"
