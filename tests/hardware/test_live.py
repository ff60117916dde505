"""The emulator against the Hopper GPU in this machine."""

import numpy as np
import pytest

import samebits as sb
from tests.hardware import live
from tests.helpers import KINDS, assert_same_bits, hard_inputs, label, seeded


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("unit", live.UNITS, ids=label)
def test_chains_of_hard_inputs(unit):
    for kind in KINDS:
        for instructions in (1, 4):
            a, b, c = hard_inputs(kind, seeded(kind, label(unit)), unit, 64, instructions * unit.k, 8, (500,))
            d = c
            for x, y in zip(np.split(a, instructions, 2), np.split(b, instructions, 1), strict=True):
                d = live.run(unit, x, y, d)
            assert_same_bits(sb.mma(a, b, c, unit=unit), d, kind)


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_linear_layer_with_cuda_tensors(torch, dtype, kind):
    """A shape that cuBLAS runs as one chain. This covers the bias, the last rounding and its NaN word."""
    a, b, c = hard_inputs(kind, seeded(kind), sb.unit("h100", dtype), 1024, 256, 1024)
    a, w, bias = (sb.cast(torch.from_numpy(sb.cast(x, "fp32")), dtype).contiguous().cuda() for x in (a, b.T, c[0]))
    for added in (None, bias):
        got = sb.matmul(a, w.T, gpu=torch.cuda.get_device_name(), bias=added)
        expected = torch.nn.functional.linear(a, w, added)
        assert got.device == expected.device
        assert_same_bits(got.view(torch.int16).cpu(), expected.view(torch.int16).cpu())
