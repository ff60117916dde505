"""`explain`: reproduce a result, or say whether rounding could have made it."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from samebits.compiled import in_default_fp_state
from samebits.errors import BadValue
from samebits.explaining.judging import judge
from samebits.explaining.readings import readings
from samebits.explaining.report import Explanation, Fit
from samebits.explaining.search import nearest_of, search
from samebits.explaining.suspects import gpus_of, operand_formats, suspects, units_for
from samebits.formats.format import FP32, TF32, as_format
from samebits.gemm.case import gather
from samebits.units import catalog
from samebits.units.catalog import Gpu


@in_default_fp_state
def explain(
    a: Any,
    b: Any,
    observed: Any,
    *,
    bias: Any = None,
    dtype: Any = None,
    gpu: Gpu | None = None,
    out_dtype: Any = None,
    scale_a: Any = None,
    scale_b: Any = None,
) -> Explanation:
    """Why a product has the bits that it has. It needs no GPU, and any rows and columns of a call will do.

    Args:
        a: (..., M, K), as for `matmul`.
        b: (..., K, N).
        observed: What some GPU gave for a @ b + bias.
        bias: As for `matmul`.
        dtype: What the operands were rounded to. By default their own format; for float32, tf32 and fp32 are
            tried, and the 16-bit formats if the values suggest them.
        gpu: As for `matmul`. By default, every GPU that has a model.
        out_dtype: The format that the GPU gave, if `observed` has been widened since.
        scale_a: As for `matmul`, but not block scales.
        scale_b: Likewise.
    """
    given, shape = gather(a, b, observed, bias, scale_a, scale_b)
    if not given.observed.size or not given.k:
        raise BadValue(f"there is nothing to explain: the result has shape {shape}, and K is {given.k}")
    gpus = gpus_of(gpu)
    with np.errstate(all="ignore"):
        every = [(given.read_as(format, out), format) for format, out in readings(given, dtype, out_dtype)]
        cases = [(case, format) for case, format in every if format == FP32 or units_for(case, format, gpus)]
        if not cases:
            formats = operand_formats(*every[0])
            catalog.choose(gpus[0], catalog.units_of(gpus[0]), *formats)
            raise BadValue(f"no unit takes {formats[0]} and {formats[1]} into fp32")

        found = [search(c, c.exact().product(), suspects(c, format, gpus), 1 / len(cases)) for c, format in cases]
        fits, nearest = _distinct(fit for each in found for fit in each.fits), nearest_of(x.nearest for x in found)
        tried, unsettled = sum(each.tried for each in found), sum(each.unsettled for each in found)
        if fits:
            out = next(
                as_format(case.observed.dtype) for (case, _), each in zip(cases, found, strict=True) if each.fits
            )
            return Explanation("reproduced", given.observed.size, out, tried, tuple(fits), nearest, unsettled)
        judgements = [judge(case, format, gpus, shape) for case, format in cases]
    return dataclasses.replace(min(judgements, key=lambda each: each.outside), tried=tried, nearest=nearest)


def _distinct(fits: Iterable[Fit]) -> list[Fit]:
    """The ordinary cores keep float32 whole, so their fits are found both as tf32 and as fp32."""
    whole = (dataclasses.replace(x, dtype=FP32) if (x.dtype, x.unit.a) == (TF32, FP32) else x for x in fits)
    return list({(x.gpus, x.unit, x.plan, x.dtype): x for x in whole}.values())
