"""`explain`: reproduce a result, or say whether rounding could have made it."""

import dataclasses
from typing import Any

import numpy as np

from samebits.compiled import in_default_fp_state
from samebits.errors import BadValue
from samebits.explaining.causes import causes
from samebits.explaining.readings import readings
from samebits.explaining.report import Explanation, Outlier
from samebits.explaining.search import nearest_of, search
from samebits.explaining.suspects import gpus_of, operand_formats, suspects, units_for
from samebits.formats.arrays import Array
from samebits.formats.casting import round_to
from samebits.formats.format import FP32, FP64, TF32, Format, as_format
from samebits.gemm.bounds import outside, rounding_bound
from samebits.gemm.case import Case, gather
from samebits.plans.scheduling import ordinary_cores
from samebits.units import catalog
from samebits.units.catalog import Gpu

_SLICES, _FEW_SLICES = 64, 8  # whose sums the bound lets a kernel round to 16 bits
_OUTLIERS = 5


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
        fits, nearest = [fit for each in found for fit in each.fits], nearest_of(each.nearest for each in found)
        tried, unsettled = sum(each.tried for each in found), sum(each.unsettled for each in found)
        if fits:
            out = next(
                as_format(case.observed.dtype) for (case, _), each in zip(cases, found, strict=True) if each.fits
            )
            return Explanation("reproduced", given.observed.size, out, tried, tuple(fits), nearest, unsettled)
        judgements = [_judge(case, format, gpus, shape) for case, format in cases]
    return dataclasses.replace(min(judgements, key=lambda each: each.outside), tried=tried, nearest=nearest)


def _judge(case: Case, dtype: Format | None, gpus: list[Gpu], shape: tuple[int, ...]) -> Explanation:
    x, out, observed = case.exact(), as_format(case.observed.dtype), round_to(case.observed, FP64)
    units = list(dict.fromkeys(units_for(case, dtype, gpus)))
    if dtype != FP64:
        units.append(ordinary_cores(*operand_formats(case, dtype), catalog.units_of(gpus[0])[0]))
    exact, operand_error = x.product(), 2.0**-TF32.fraction_bits * (dtype == TF32)
    wide = [unit for unit in units if unit.accumulator.exponent_bits >= 8]
    bound = tight = rounding_bound(x, wide or units, out, operand_error=operand_error, nearest=False)
    beyond = wrong = outside(observed, exact, tight, out)
    if out.word.itemsize == 2 and beyond.any():
        nearest = round_to(round_to(exact, out), FP64) == observed
        kept_wide = nearest.mean() >= 0.9 and len(np.unique(observed[nearest][:4096])) >= 32
        slices = min(-(-case.k // 4), _FEW_SLICES if kept_wide else _SLICES)
        bound = rounding_bound(
            x, wide if kept_wide else units, out, operand_error=operand_error, slices=slices, nearest=False
        )
        wrong = outside(observed, exact, bound, out)

    # With a bound too wide to rule anything out, a mistake can still show by being far nearer than the right product.
    suspect = beyond if beyond.any() else (observed != exact) & np.isfinite(observed - exact)
    item = np.unravel_index(np.argmax((wrong if wrong.any() else suspect).sum((-2, -1))), observed.shape[:-2])
    likely = causes(case.item(item), suspect[item]) if suspect[item].any() else []
    if not wrong.any():
        likely = [cause for cause in likely if cause.certain]
        if likely:
            wrong, bound = suspect, np.where(beyond, tight, np.nan)
    outliers = _outliers(observed, exact, bound, wrong, shape)
    verdict: Any = "impossible" if wrong.any() else "plausible"
    texts = tuple(dict.fromkeys(cause.text for cause in likely))
    return Explanation(verdict, observed.size, out, 0, outside=int(wrong.sum()), outliers=outliers, causes=texts)


def _outliers(observed: Array, exact: Array, bound: Array, wrong: Array, shape: tuple[int, ...]) -> tuple[Outlier, ...]:
    excess = (np.abs(observed - exact) / np.where(np.isnan(bound), 1, bound)).ravel()
    if wrong.any():
        places = np.flatnonzero(wrong)
        places = places[np.argsort(-np.nan_to_num(excess[places], nan=np.inf), kind="stable")[:_OUTLIERS]]
    else:
        places = np.nan_to_num(excess).argmax(keepdims=True)
    return tuple(
        Outlier(tuple(map(int, np.unravel_index(at, shape))), *(float(x.flat[at]) for x in (observed, exact, bound)))
        for at in places
    )
