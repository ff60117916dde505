"""Build the report's sections on speed: ratios, the roofline, the throughput models, grid order and banks."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element

from samebits.base.wording import amount
from samebits.bench import summaries
from samebits.bench.results import Benchmark, Median
from samebits.formats.format import as_format
from samebits.perf import banks as bank_model
from samebits.perf.fitting import MODELS, ModelFit, Observation
from samebits.perf.throughput import FAMILIES
from samebits.report import charts
from samebits.report.charts import Axis, Series
from samebits.report.markup import folded, parts, tag

_RATE = "TFLOP/s"


def ratios(result: Benchmark) -> Iterator[Element]:
    """Yield charts of the first contender's speed over each other's, the table behind them, and any failures."""
    found = defaultdict[str, list[tuple[str, str, Median]]](list)
    for each in summaries.of_suite(result, None):
        for timing in each.timings:
            if (ratio := each.ratio(timing)) and (mine := each.rate(each.timings[0])) and (theirs := each.rate(timing)):
                title = f"{each.suite}: {each.timings[0].contender} over {timing.contender}"
                rates = (f"{x.median:.0f}" if x.median >= 10 else f"{x.median:.2g}" for x in (mine, theirs))
                found[title].append((each.problem, f"{' against '.join(rates)} {_RATE}", ratio))
    if everything := parts(summaries.speeds(result)):
        yield tag("div.cards.two", itertools.starmap(charts.intervals, found.items()))
        yield folded("All the figures", everything)
    yield from (tag("p.failed", line) for line in summaries.failures(result))


def roofline(result: Benchmark) -> Iterator[Element]:
    """Yield a roofline plot of the first contender on each problem."""
    timed = [(x, rate) for x in summaries.of_suite(result, None) if (rate := x.rate(x.timings[0]))]
    if not (timed and (card := result.card)):
        return
    intensities = [x.operations / x.bytes for x, _ in timed]
    series, sizes = [], {as_format(x.dtype).word.itemsize for x, _ in timed}
    for word in sorted(sizes):
        ridge = card.peak(word) * 1000 / card.memory
        places = min(*intensities, ridge) / 1.5, ridge, max(*intensities, ridge) * 1.5
        series.append(Series("", [(x, min(x, ridge) * card.memory / 1000) for x in places], "guide"))
    for suite in dict.fromkeys(x.suite for x, _ in timed):
        own = [(x, rate) for x, rate in timed if x.suite == suite]
        dots = [(x.operations / x.bytes, rate.median) for x, rate in own]
        series.append(Series(suite, dots, notes=[x.problem for x, _ in own]))
    axes = Axis("operations for each byte of input and output", log=True), Axis(_RATE, log=True)
    limits = f"{card.memory:,} GB/s, and {card.peak():.0f} {_RATE} in 16 bits at {card.megahertz:,} MHz"
    if 1 in sizes:
        limits += ", or twice that in 8"
    words = tag("p", f"The roofs are the card's nominal rates: {limits}. Under load the clock is lower.")
    yield tag("div.cards.two", charts.plot(f"{timed[0][0].timings[0].contender} on {card.name}", *axes, series), words)


def models(result: Benchmark) -> Iterator[Element]:
    """Yield the comparison of the throughput models with a pipeline study."""
    if not (found := summaries.modelled(result)):
        yield from parts(summaries.pipeline_table(result))
        return
    points, fit = found
    yield from parts(summaries.pipeline_errors(result))
    yield tag("div.cards.scatter", (_scatter(points, fit, model) for model in MODELS))
    shape = max((p.shape for p in points), key=math.prod)
    yield tag("h3", f"Pipeline depth at {' x '.join(map(str, shape))}")
    yield tag("div.cards.depth", _depth_curves(points, fit, shape))
    yield folded("Every configuration", parts(summaries.pipeline_table(result)))


def _scatter(points: Sequence[Observation], fit: ModelFit, model: str) -> Element | None:
    """Plot one model's predictions against the measurements that it was not fitted to."""
    rates = [p.rate for p in points]
    series = [Series("", [(x, x) for x in (min(rates), max(rates))], "guide")]
    for family in FAMILIES:
        own = {n: p for n, p in enumerate(points) if p.design.family == family and not fit.used[n]}
        dots = [(p.rate, fit.rates[model][n]) for n, p in own.items()]
        series.append(Series(family, dots, notes=[f"{p.design}, {p.shape}" for p in own.values()]))
    return charts.plot(model, Axis(f"measured {_RATE}", log=True), Axis("predicted", log=True), series)


def _depth_curves(points: Sequence[Observation], fit: ModelFit, shape: tuple[int, ...]) -> Iterator[Element | None]:
    """Plot the rate against the stages, for each kernel that was timed at more than three depths on this shape."""
    for name in dict.fromkeys(p.design.shape for p in points):
        own = {n: p for n, p in enumerate(points) if (p.design.shape, p.shape) == (name, shape)}
        if len(own) > 3:
            series = [Series("measured", [(p.design.stages, p.rate) for p in own.values()])]
            for model in MODELS:
                curve = [(p.design.stages, fit.rates[model][n]) for n, p in own.items()]
                series.append(Series(model, curve, "line" if model == MODELS[-1] else "dashes"))
            yield charts.plot(name, Axis("stages", whole=True), Axis(_RATE), series)


def orders(result: Benchmark) -> Iterator[Element]:
    found = defaultdict[str, list[tuple[str, str, Median]]](list)
    for each in summaries.ordered(result):
        remark = f"{each.rate:.0f} {_RATE}, {each.hits:.0%} hits"
        found[each.shape].append((str(each.order), remark, each.gain or Median(1, 1, 1)))
    if found:
        yield tag("div.cards", itertools.starmap(charts.intervals, found.items()))


def banks(result: Benchmark) -> Iterator[Element]:
    for row in result.banks:
        found = f"{row.banks} banks, {amount(len(row.phases), 'phase')}" if row.banks else "undetermined"
        profiler = f"; the profiler {row.confirmation}" if row.counted else ""
        yield tag("p", tag("code", row.access), f" on {summaries.heading(result)}: {found}{profiler}")
        yield charts.phases([bank_model.lanes(each) for each in row.phases[:64]])
