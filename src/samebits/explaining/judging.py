"""Whether rounding can account for outputs that no plan reproduces."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from samebits.explaining.causes import MANY, causes, rms
from samebits.explaining.report import Explanation, Outlier, Verdict
from samebits.explaining.suspects import operand_formats, units_for
from samebits.formats.arrays import Array
from samebits.formats.casting import round_to
from samebits.formats.format import FP32, FP64, TF32, Format, as_format
from samebits.gemm.bounds import kept_bits, outside, rounding_bound
from samebits.gemm.case import Case
from samebits.plans.plan import Plan, Split
from samebits.plans.scheduling import ordinary_cores
from samebits.units import catalog
from samebits.units.catalog import Gpu
from samebits.units.unit import Unit

_SLICES, _FEW_SLICES = 64, 8  # whose worst case the bound allows, if their sums are rounded to 16 bits
_MOST_SLICES = 700  # that a library has been seen to use, and some more
_MARGIN = 4  # how many times the roughest known arithmetic's error is too much
_OUTLIERS = 5


def judge(case: Case, dtype: Format | None, gpus: Sequence[Gpu], shape: tuple[int, ...]) -> Explanation:
    x, out, observed = case.exact(), as_format(case.observed.dtype), round_to(case.observed, FP64)
    units = list(dict.fromkeys(units_for(case, dtype, gpus)))
    if dtype != FP64:
        units.append(ordinary_cores(*operand_formats(case, dtype), catalog.units_of(gpus[0])[0]))
    exact, size = x.product(), x.size()

    def bound_for(allowed: list[Unit], slices: int = 0) -> Array:
        operand_error = 2.0**-TF32.fraction_bits * (dtype == TF32)
        return rounding_bound(x, allowed, out, operand_error=operand_error, slices=slices, nearest=False)

    wide = [unit for unit in units if kept_bits(unit) >= FP32.fraction_bits]
    bound = tight = bound_for(wide)
    wrong = beyond = outside(observed, exact, tight, out)
    sliced = out.word.itemsize == 2 and case.a.itemsize > 1 and case.scale_a is None
    if beyond.any() and (sliced or wide != units):
        nearest = round_to(round_to(exact, out), FP64) == observed
        if sliced and nearest.mean() >= 0.9 and len(np.unique(observed[nearest][:4096])) >= 2 * MANY:
            bound = bound_for(wide, _FEW_SLICES)
        else:
            usual, most, seen = _roughest(case, dtype, units, sliced)
            bound = np.maximum(bound_for(units, sliced * min(-(-case.k // 4), _SLICES)), 2 * most * size)
            if seen > _MARGIN * usual:  # the worst case is then far too kind
                bound = np.where(np.isfinite(observed + tight), np.maximum(tight, _MARGIN * usual * size), bound)
        wrong = outside(observed, exact, bound, out)

    # A mistake inside the bound can still show, by being far nearer than the right product.
    suspect = beyond
    if dtype == TF32 and not beyond.any():  # its conversion's worst case is wide too
        suspect = (np.abs(observed - exact) > 2.0**-100 + np.abs(exact) * 2.0**-out.fraction_bits) & np.isfinite(tight)
    item = np.unravel_index(np.argmax((wrong if wrong.any() else suspect).sum((-2, -1))), observed.shape[:-2])
    likely = causes(case.item(item), suspect[item]) if suspect[item].any() else []
    if not wrong.any():
        likely = [cause for cause in likely if cause.certain]
        if likely:
            wrong, bound = suspect, np.where(beyond, tight, np.nan)
    verdict: Verdict = "impossible" if wrong.any() else "plausible"
    outliers, texts = _outliers(observed, exact, bound, wrong, shape), tuple(dict.fromkeys(c.text for c in likely))
    return Explanation(verdict, observed.size, out, 0, outside=int(wrong.sum()), outliers=outliers, causes=texts)


def _roughest(case: Case, dtype: Format | None, units: list[Unit], sliced: bool) -> tuple[float, float, float]:
    """On a sample, and as shares of the terms' sizes: the root mean square and the largest error of the roughest
    known arithmetic, and the observed root mean square if there are enough outputs to tell it."""
    *batch, m, n = case.observed.shape
    rows = np.unique(np.linspace(0, m - 1, max(16, 1024 // n)).astype(int))
    columns = np.unique(np.linspace(0, n - 1, 1024 // len(rows)).astype(int))
    items = np.unravel_index(np.arange(min(math.prod(batch), max(1, 256 // (len(rows) * len(columns))))), batch or 1)
    sample = case.item(items if batch else ()).block(rows, columns)
    exact, size = sample.exact().product(), sample.exact().size()

    def shares(d: Array) -> Array:
        errors = np.abs(round_to(d, FP64) - exact) / size
        return np.asarray(errors[np.isfinite(errors)])

    known = [shares(sample.computed(unit, plan, dtype)) for unit, plan in _rough_plans(sample, units, sliced)]
    if not (known := [each for each in known if each.size]):
        return math.inf, 0, 0
    seen = shares(sample.observed)
    usual, most = max(rms(each) for each in known), max(each.max() for each in known)
    return float(usual), float(most), float(rms(seen)) if len(np.unique(seen)) >= 2 * MANY else 0


def _rough_plans(case: Case, units: list[Unit], sliced: bool) -> Iterator[tuple[Unit, Plan]]:
    for unit in {(kept_bits(u), u.sum.block): u for u in units if kept_bits(u) < FP32.fraction_bits}.values():
        yield unit, Plan(accumulator=unit.accumulator)
    for slices in (2, _SLICES, _MOST_SLICES) if sliced else ():
        split = Split(max(4, -(-case.k // slices)), running=as_format(case.observed.dtype))
        yield units[-1], Plan((split,), "fma", bias="first")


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
