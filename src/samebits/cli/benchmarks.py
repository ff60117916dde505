"""The commands that time a GPU: `bench`, and the `study` commands on speed."""

import dataclasses
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from samebits import __version__
from samebits.base.errors import BadFile, BadValue, SamebitsError, optional
from samebits.base.paths import check_output
from samebits.base.wording import listed, printable
from samebits.bench.results import Benchmark, Measurement
from samebits.cli import options
from samebits.cli.options import imported
from samebits.cli.output import counted, note, print_json, print_table, progress
from samebits.formats.format import as_format

if TYPE_CHECKING:
    from samebits.bench.harness import BenchGpu

Shapes = Annotated[list[str] | None, Option("--shape", help="Time this MxNxK, not the study's own shapes.")]
Rounds = Annotated[int, Option(min=3, max=1000, help="How many times each contender is timed.")]
Seed = Annotated[int, Option(min=0, max=1 << 62, help="The seed of the inputs and of the timing order.")]
Output = Annotated[Path | None, Option("--output", "-o", help="Save the result as JSON.")]
Read = Annotated[Path | None, Option(help="Print a saved result, with no GPU.")]


def bench(
    suites: Annotated[
        list[str] | None,
        Argument(
            metavar="[SUITE]...",
            help="gemm, layers, fp8, fused, attention, few-rows, prefill, decoding, norm, backward, rotary or "
            "add-norm. By default, all of them.",
        ),
    ] = None,
    shape: Annotated[
        list[str] | None, Option(help="MxNxK, BATCHxHEADSxLENGTHxD or ROWSxWIDTH, in place of the suite's own.")
    ] = None,
    dtype: Annotated[str | None, Option(help="The inputs' format, in place of the suite's own.")] = None,
    function: Annotated[
        str | None,
        Option(metavar="MODULE:NAME", help="Time this too: a function of the suite's inputs, such as f(a, b)."),
    ] = None,
    rounds: Rounds = 41,
    seed: Seed = 0,
    tune: Annotated[bool, Option("--tune", help="Search schedules for samebits's kernels first.")] = False,
    graphs: Annotated[bool, Option(help="Time CUDA graphs, which leave out the host's time.")] = True,
    output: Output = None,
    read: Read = None,
    as_json: options.Json = False,
) -> int:
    """Time samebits's kernels, and your own, against the vendor's. Exits with 1 if an output fails its check."""
    from samebits.bench.harness import measure
    from samebits.bench.suites import SUITES, contenders, problems

    shapes, names = _shapes(shape), list(dict.fromkeys(suites or SUITES))
    if (shapes or dtype or function) and not (suites or read):
        raise BadValue("--shape, --dtype and --function need a suite, such as gemm")
    if read:
        return _read(read, suites or [], as_json, any((shapes, dtype, function, tune, output)))
    work = [(name, each) for name in names for each in problems(name, shapes, as_format(dtype) if dtype else None)]
    yours = imported(function, output) if function else None
    if function and not callable(yours):
        raise BadValue(f"{function[:80]} is not a function")

    def run(machine: "BenchGpu") -> Iterable[Measurement]:
        for name, problem in work:
            entered = contenders(problem, machine.gpu, machine.device, yours)
            yield measure(machine, name, problem, entered, rounds=rounds, seed=seed, tune=tune, graphs=graphs)

    about = {"timing": "CUDA graphs" if graphs else "calls from Python"} | ({"yours": function} if function else {})
    return _finish(_measured(run, len(work), seed, output, **about), output, as_json)


def pipeline(
    shape: Shapes = None,
    rounds: Rounds = 9,
    seed: Seed = 0,
    table: Annotated[bool, Option(help="Print each kernel's rate, as well as the models' errors.")] = True,
    output: Output = None,
    read: Read = None,
    as_json: options.Json = False,
) -> int:
    """Time GEMMs with 1 to 12 pipeline stages, and compare the times with Freitag's formula and samebits's model."""
    from samebits.bench import pipeline as study

    if read:
        return _read(read, ["pipeline"], as_json, bool(shape or output), table)
    study.check_shapes(shapes := _shapes(shape) or study.SHAPES)
    optional("torch", "study")
    result = _measured(lambda gpu: study.pipeline(gpu, shapes, rounds, seed, note), len(shapes), seed, output)
    return _finish(result, output, as_json, table)


def order(
    shape: Shapes = None,
    rounds: Rounds = 15,
    seed: Seed = 0,
    output: Output = None,
    read: Read = None,
    as_json: options.Json = False,
) -> int:
    """Time one GEMM with its tiles in different orders, and show the simulated cache hits of each."""
    from samebits.bench import pipeline as study

    if read:
        return _read(read, ["order"], as_json, bool(shape or output))
    study.check_shapes(shapes := _shapes(shape) or study.ORDER_SHAPES)
    result = _measured(lambda gpu: study.orders(gpu, shapes, rounds, seed), len(shapes), seed, output)
    return _finish(result, output, as_json)


def banks(
    simulate: Annotated[
        str | None, Option(metavar="GPU", help="Solve a simulated device instead, such as gfx950.")
    ] = None,
    profile: Annotated[bool, Option("--profile", help="Confirm it with Nsight Compute's conflict counter.")] = False,
    seed: Seed = 0,
    output: Output = None,
    read: Read = None,
    as_json: options.Json = False,
) -> int:
    """Find shared memory's banks and phases by timing. Exits with 1 if that fails, or the profiler disagrees."""
    from samebits.bench import banks as study
    from samebits.runtime import cuda, provenance

    if read:
        return _read(read, ["banks"], as_json, bool(simulate or profile or output))
    if simulate and profile:
        raise BadValue("a simulated device has no profiler, so leave out --profile")
    check_output(output)
    with progress("timing"):
        rows = tuple(study.simulated(simulate, seed) if simulate else study.measured(profile))
    about = {"device": f"a simulated {simulate}"} if simulate else provenance.nvidia_gpu(cuda.device(0))
    return _finish(Benchmark({"samebits": __version__} | about, seed, (), None, rows), output, as_json)


def _shapes(given: list[str] | None) -> list[tuple[int, ...]]:
    texts = options.items(given, "--shape") if given else []
    return [options.sizes(each, "a shape", "128x4096x4096", (2, 3, 4)) for each in texts]


def _measured(
    run: "Callable[[BenchGpu], Iterable[Measurement]]", count: int, seed: int, output: Path | None, **about: str
) -> Benchmark:
    """Take `count` measurements with `run`, on PyTorch's current GPU. `about` is added to their provenance."""
    from samebits.bench import harness

    check_output(output)
    machine = harness.BenchGpu()
    measured = tuple(counted("timing", run(machine), count))
    provenance = {"samebits": __version__} | machine.provenance() | {"timing": "CUDA graphs"} | about
    return Benchmark(provenance, seed, measured, machine.card)


def _read(path: Path, suites: list[str], as_json: bool, other_flags: bool, table: bool = True) -> int:
    """Print the named suites of a saved result, or all of it if none is named."""

    if other_flags:
        raise BadValue("--read prints what was measured, so it takes no flags that say what to measure or save")
    whole = Benchmark.load(path)
    held = {each.suite for each in whole.measurements} | ({"banks"} if whole.banks else set())
    if absent := [name for name in suites if name not in held]:
        raise BadValue(f"{path} has no {listed(absent)} suite")
    kept = tuple(each for each in whole.measurements if not suites or each.suite in suites)
    try:  # a file can load and still hold figures that the models refuse
        return _finish(dataclasses.replace(whole, measurements=kept), None, as_json, table)
    except SamebitsError as error:
        raise BadFile(f"{path}: {error}") from None


def _finish(result: Benchmark, output: Path | None, as_json: bool, table: bool = True) -> int:
    """Print a result, save it even if printing fails, and return the exit status."""
    from samebits.bench import summaries

    try:
        if as_json:
            print_json("benchmark", result.document())
            return int(not result.passed)
        sections = [summaries.speeds, summaries.pipeline_table] if table else [summaries.speeds]
        sections += [summaries.pipeline_errors, summaries.orders, summaries.banks, summaries.failures]
        for part in [summaries.heading(result), *(each for section in sections for each in section(result))]:
            if isinstance(part, str):
                print(printable(part))
            else:
                print_table(*part)
        return int(not result.passed)
    finally:
        if output:
            result.save(output)
