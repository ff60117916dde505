"""Turn a benchmark's result into tables and sentences, for both the terminal and the report."""

import dataclasses
import functools
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from samebits.base.errors import BadValue
from samebits.base.wording import amount
from samebits.bench.problems import by
from samebits.bench.results import Benchmark, Measurement, Median, Timing
from samebits.perf import caches
from samebits.perf.chips import Card
from samebits.perf.fitting import MODELS, ModelFit, Observation, fit
from samebits.perf.orders import Order, as_order

STUDIES = ("pipeline", "order")
MEMORY_BOUND = ("few-rows", "decoding", "norm")
STREAMING = ("rotary", "add-norm")
MAX_POINTS, MAX_ORDERS = 3000, 64


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[object]]


def heading(result: Benchmark) -> str:
    about = {"device": "an unknown device"} | result.provenance
    parts = about["device"], about.get("library"), about.get("timing") and f"timed by {about['timing']}"
    return ", ".join(filter(None, parts))


def failures(result: Benchmark) -> Iterator[str]:
    for each in result.measurements:
        yield from (f"{x.contender} on {each.problem}: {x.detail}" for x in each.timings if x.check == "failed")


def shown(estimate: Median | None, digits: int) -> str:
    """Write a median and its interval. Values below 10 are never rounded to whole numbers."""
    if estimate is None:
        return ""
    digits = 2 if digits == 0 and estimate.median < 10 else digits
    return f"{estimate.median:.{digits}f} [{estimate.low:.{digits}f}, {estimate.high:.{digits}f}]"


def of_suite(result: Benchmark, suite: str | None) -> list[Measurement]:
    """Return the measurements of one suite, or with None those of every suite that is not a study."""
    return [x for x in result.measurements if x.suite == suite or (suite is None and x.suite not in STUDIES)]


def speeds(result: Benchmark) -> Iterator[Table | str]:
    """Yield the tables of speeds and ratios, and a sentence on each pair of contenders.

    The suites that memory limits have tables of their own, with times or bandwidths.
    """
    tables, ratios = dict[str, list[Sequence[object]]](), dict[tuple[str, str, str], list[float]]()
    for each in of_suite(result, None):
        for place, timing in enumerate(each.timings):
            where = ("", "") if place else (each.suite, each.problem)
            if ratio := each.ratio(timing):
                ratios.setdefault((each.suite, each.timings[0].contender, timing.contender), []).append(ratio.median)
            unit, speed = "TFLOP/s", shown(each.rate(timing), 0)
            if each.suite in MEMORY_BOUND:
                unit, speed = "microseconds", shown(each.microseconds(timing), 1)
            elif each.suite in STREAMING:
                unit, speed = "GB/s", shown(each.bandwidth(timing), 0)
            tables.setdefault(unit, []).append((*where, timing.contender, timing.check, speed, shown(ratio, 3)))
    for unit, rows in tables.items():
        yield Table(("suite", "problem", "contender", "check", f"{unit} [95%]", "first / this [95%]"), rows)
    for (suite, first, other), found in ratios.items():
        mean = f"{statistics.geometric_mean(found):.3f}x {other} in geometric mean over {amount(len(found), 'problem')}"
        yield f"{suite}: {first} is {mean}, and {min(found):.3f}x at least"


def steady_rate(measurement: Measurement, timing: Timing) -> float:
    """Return TFLOP/s at the median clock rate, from the median count of cycles, which a varying clock does not move."""
    clocks = np.array(measurement.megahertz or (1.0,))
    return float(measurement.operations / np.median(timing.seconds * clocks) * np.median(clocks) / 1e12)


def _card(result: Benchmark, measurement: Measurement) -> Card:
    """Return the result's card, at the clock rate that it had during this measurement."""
    if not (result.card and measurement.megahertz and len(measurement.shape) == 3):
        raise BadValue(f"{measurement.problem!r:.40} lacks the card, the clocks or the MxNxK shape that a study needs")
    return dataclasses.replace(result.card, megahertz=round(statistics.median(measurement.megahertz)))


class Modelled(NamedTuple):
    points: list[Observation]
    fit: ModelFit


_fitted = functools.lru_cache(maxsize=4)(fit)


def modelled(result: Benchmark) -> Modelled | None:
    """Fit the throughput models to a pipeline study, or return None if it has fewer than three points."""
    points = [
        Observation(x.design, each.shape, _card(result, each), steady_rate(each, x))
        for each in of_suite(result, "pipeline")
        for x in each.timings
        if x.design and x.seconds
    ]
    if len(points) > MAX_POINTS:
        raise BadValue(f"the study has {len(points):,} configurations, and the limit is {MAX_POINTS:,}")
    return Modelled(points, _fitted(tuple(points))) if len(points) >= 3 else None


def pipeline_table(result: Benchmark) -> Iterator[Table]:
    """Yield the table of each kernel's measured rate, beside what each model predicts."""
    found, rows = modelled(result), list[Sequence[object]]()
    places = {(x.shape, x.design): place for place, x in enumerate(found.points)} if found else {}
    for each in of_suite(result, "pipeline"):
        for timing in (x for x in each.timings if x.seconds):
            row = [by(each.shape), timing.contender, timing.check, f"{steady_rate(each, timing):.0f}"]
            more = [""] * (len(MODELS) + 2)
            if found and timing.design:
                place = places[each.shape, timing.design]
                more = [f"{found.fit.rates[model][place]:.0f}" for model in MODELS]
                resident = timing.design.resident(found.points[place].card)
                more += [str(resident), "yes" if found.fit.used[place] else ""]
            rows.append(row + more)
    if rows:
        yield Table(("shape", "kernel", "check", "TFLOP/s", *MODELS, "blocks/SM", "fitted to"), rows)


def pipeline_errors(result: Benchmark) -> Iterator[Table | str]:
    """Yield each model's errors on the points that it was not fitted to, and the cost of trusting its first choice.

    The first choice is the kernel that it predicts to be fastest for a shape. If several tie, their mean rate counts.
    """
    if not (found := modelled(result)):
        return
    measured, rows = np.array([x.rate for x in found.points]), []
    distinct = dict.fromkeys(x.shape for x in found.points)
    masks = [np.array([x.shape == shape for x in found.points]) for shape in distinct]
    for model, rates in found.fit.rates.items():
        errors = np.abs(rates / measured - 1)[~found.fit.used]
        chosen = [measured[own & (rates == rates[own].max())].mean() / measured[own].max() for own in masks]
        rows.append((model, *(f"{x:.1%}" for x in (np.median(errors), np.quantile(errors, 0.9), 1 - min(chosen)))))
    used = int(found.fit.used.sum())
    yield f"Fitted to {used} of {len(measured)} configurations, with errors on the others."
    yield Table(("model", "median error", "90th percentile", "first choice, worst loss"), rows)


class Ordered(NamedTuple):
    """One grid order's result on one shape.

    Attributes:
        gain: Its speed over that of the first order that passed its check.
        hits: Its hit rate in L2, as simulated.
    """

    shape: str
    order: Order
    rate: float
    gain: Median | None
    hits: float


def ordered(result: Benchmark) -> Iterator[Ordered]:
    timed = [(each, x, x.design) for each in of_suite(result, "order") for x in each.timings if x.design and x.seconds]
    if len(timed) > MAX_ORDERS:
        raise BadValue(f"the study has {len(timed):,} orders, and the limit is {MAX_ORDERS}")
    cards = [_card(result, each) for each, *_ in timed]
    caches.check_size((each.shape, (x.rows, x.columns, x.depth)) for each, _, x in timed)
    for card, (each, timing, design) in zip(cards, timed, strict=True):
        order, first = as_order(timing.contender.split(" ")[-1]), next(x for x in each.timings if x.seconds)
        traffic = caches.simulate(card, order, each.shape, (design.rows, design.columns, design.depth))
        gain = None if timing is first else Median.of(np.divide(first.seconds, timing.seconds))
        yield Ordered(by(each.shape), order, steady_rate(each, timing), gain, traffic.l2_hits)


def orders(result: Benchmark) -> Iterator[Table]:
    if rows := [(x.shape, x.order, f"{x.rate:.0f}", shown(x.gain, 3), f"{x.hits:.0%}") for x in ordered(result)]:
        yield Table(("shape", "order", "TFLOP/s", "over the first [95%]", "L2 hits, simulated"), rows)


def banks(result: Benchmark) -> Iterator[Table]:
    rows = [(x.access, x.banks or "undetermined", " | ".join(x.phases), x.confirmation) for x in result.banks]
    if rows:
        yield Table(("access", "banks", "lanes of each phase", "profiler"), rows)
