"""The `bench` command."""

import re
import statistics
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from samebits import __version__
from samebits.cli import options
from samebits.cli.output import counted, print_json, print_lines, print_table
from samebits.cli.selection import imported
from samebits.errors import BadFile, BadValue, amount, listed
from samebits.formats.format import as_format

if TYPE_CHECKING:
    from samebits.bench.results import Benchmark, Estimate


def bench(
    suites: Annotated[
        list[str] | None,
        Argument(metavar="[SUITE]...", help="gemm, layers, fp8, fused or attention. By default, all of them."),
    ] = None,
    shape: Annotated[
        list[str] | None, Option(help="MxNxK, or BATCHxHEADSxLENGTHxD for attention, in place of the suite's own.")
    ] = None,
    dtype: Annotated[str | None, Option(help="The inputs' format, in place of the suite's own.")] = None,
    function: Annotated[
        str | None,
        Option(metavar="MODULE:NAME", help="Time this too: f(a, b), f(a, b, bias) or f(q, k, v, causal=), by suite."),
    ] = None,
    rounds: Annotated[int, Option(min=3, max=1000, help="Turns that each contender takes.")] = 41,
    seed: Annotated[int, Option(min=0, max=1 << 62, help="For the inputs, the samples and the order of turns.")] = 0,
    tune: Annotated[bool, Option("--tune", help="Search schedules for samebits's kernels first.")] = False,
    graphs: Annotated[bool, Option(help="Time CUDA graphs. Without them, the host's time counts too.")] = True,
    output: Annotated[Path | None, Option("--output", "-o", help="Save the result as JSON.")] = None,
    read: Annotated[Path | None, Option(help="Print a saved result, or some suites of it, with no GPU.")] = None,
    as_json: options.Json = False,
) -> int:
    """Time the kernels against the vendor's, or your own against both. Exits with 1 if an output fails its check."""
    from samebits.bench import harness
    from samebits.bench.results import Benchmark
    from samebits.bench.suites import SUITES, problems

    shapes = list(map(_shape, options.items(shape, "--shape"))) if shape else []
    if read and (shapes or dtype or function or tune or output):
        raise BadValue("--read prints what was measured, so it takes only suites and --json")
    if (shapes or dtype or function) and not suites:
        raise BadValue("--shape, --dtype and --function need a suite, such as gemm")
    names = list(dict.fromkeys(suites or SUITES))
    work = [(name, each) for name in names for each in problems(name, shapes, as_format(dtype) if dtype else None)]
    if read:
        whole = Benchmark.load(read)
        if absent := [name for name in suites or () if all(x.suite != name for x in whole.measurements)]:
            raise BadValue(f"{read} has no {listed(absent)} suite")
        result = Benchmark(
            whole.provenance, whole.seed, tuple(x for x in whole.measurements if not suites or x.suite in names)
        )
    else:
        if output and (output.is_dir() or not output.absolute().parent.is_dir()):
            raise BadFile(
                f"cannot write {output}: {'it is a folder' if output.is_dir() else 'its folder does not exist'}"
            )
        if not callable(yours := imported(function) if function else None) and function:
            raise BadValue(f"{function[:80]} is not a function")
        machine = harness.Machine()
        measured = tuple(
            harness.measure(machine, *each, function=yours, rounds=rounds, seed=seed, tune=tune, graphs=graphs)
            for each in counted("Timing", work, len(work))
        )
        how = {"timing": "CUDA graphs" if graphs else "calls from Python"} | ({"yours": function} if function else {})
        result = Benchmark({"samebits": __version__} | machine.provenance() | how, seed, measured)
    print_json(result.document()) if as_json else _print(result)
    if output:
        result.save(output)
    return int(not result.passed)


def _shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9][0-9]{0,6}([xX][1-9][0-9]{0,6}){2,3}", text):
        raise BadValue(f"a shape is three or four sizes from 1 to 9999999, such as 128x4096x4096, not {text!r:.40}")
    return tuple(map(int, text.lower().split("x")))


def _shown(estimate: "Estimate | None", digits: int) -> str:
    if estimate is None:
        return ""
    digits += 2 * (estimate.median < 10 and not digits)
    return "{1:.{0}f} [{2:.{0}f}, {3:.{0}f}]".format(digits, *estimate)


def _print(result: "Benchmark") -> None:
    about = dict.fromkeys(("device", "library", "timing"), "unknown") | result.provenance
    print_lines(f"{about['device']}, {about['library']}, timed by {about['timing']}; medians [95% intervals]")
    rows, failures = [], []
    for each in result.measurements:
        for place, timing in enumerate(each.timings):
            where = ("", "") if place else (each.suite, each.problem)
            rows.append(
                (*where, timing.contender, timing.check, _shown(each.rate(timing), 0), _shown(each.ratio(timing), 3))
            )
            failures += [f"{timing.contender} on {each.problem}: {timing.detail}"] * (timing.check == "failed")
    print_table(("suite", "problem", "contender", "check", "TFLOP/s", "first / this"), rows)
    for (suite, first, other), ratios in result.ratios().items():
        mean, count = statistics.geometric_mean(ratios), amount(len(ratios), "problem")
        print_lines(
            f"{suite}: {first} is {mean:.3f}x {other} in geometric mean over {count}, and {min(ratios):.3f}x at least"
        )
    for failure in failures:
        print_lines(failure.replace("\n", " "))
