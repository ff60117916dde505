"""No unit and no plan leaves the bound, on any input."""

import numpy as np
import pytest

import samebits as sb
from samebits.formats.format import BF16, FP16, FP32, FP64, TF32, as_format
from samebits.gemm.bounds import outside, rounding_bound
from samebits.gemm.case import gather
from tests.helpers import DISTINCT_UNITS, KINDS, label, seeded


def assert_inside(a, b, bias, d, unit, context, **how):
    case, _ = gather(a, b, d, bias, None, None)
    with np.errstate(all="ignore"):
        x, out = case.exact(), as_format(d.dtype)
        bound = rounding_bound(x, [unit], out, operand_error=2.0**-10 * (unit.a == TF32), **how)
        wrong = outside(sb.cast(d, "fp64"), x.product(), bound, out)
        assert not wrong.any(), (context, d[wrong][0], x.product()[wrong][0], bound[wrong][0])


@pytest.mark.parametrize("unit", [u for u in DISTINCT_UNITS if not u.a.scale], ids=label)
def test_every_unit(unit):
    dtype = TF32 if unit.a == TF32 else None
    for kind in KINDS:
        for k in (1, 5, 200):
            a, b, c = sb.testing.hard_inputs(12, 16, k, unit, kind=kind, seed=seeded(kind, k))
            for out in (FP64,) if unit.accumulator == FP64 else (FP32, BF16, FP16):
                assert_inside(a, b, None, sb.matmul(a, b, gpu=unit, out_dtype=out, dtype=dtype), unit, (kind, k, out))
            assert_inside(a, b, c, sb.mma(a, b, c, unit=unit), unit, (kind, k), nearest=False)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_slices_that_are_rounded(dtype, kind):
    a, b, c = sb.testing.hard_inputs(12, 16, 512, dtype, kind=kind)
    bias = sb.cast(c, dtype)
    for size in (8, 200):
        for split, place in ((sb.Split(size, partial=dtype), "rounded"), (sb.Split(size, running=dtype), "first")):
            d = sb.matmul(a, b, gpu="h100", bias=bias, plan=sb.Plan([split], bias=place))
            assert_inside(a, b, bias, d, sb.unit("h100", dtype), split, slices=-(-512 // size), nearest=False)
