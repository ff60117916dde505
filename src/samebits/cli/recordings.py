"""The commands for recordings: `record`, `replay`, `diff` and `shrink`."""

import re
import sys
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import samebits as sb
from samebits.base.errors import BadValue
from samebits.base.wording import amount
from samebits.cli import inputs, options
from samebits.cli.output import print_json, print_lines, progress, remark
from samebits.plans.plan import Plan

_KINDS = ("product", "launch", "operator", "weight", "input")

Recorded = Annotated[Path, Argument(metavar="RECORDING", help="As `samebits record` writes it.", show_default=False)]
WeightsFrom = Annotated[
    str | None, Option(metavar="MODEL", help="The weights that a recording only names: a file, a folder or a hub name.")
]
LiveDevice = Annotated[str | None, Option(help="PyTorch on this device, such as cuda or cpu.")]


def record(
    command: Annotated[list[str], Argument(metavar="-- PROGRAM ...", help="Such as: -- python script.py")],
    output: Annotated[Path, Option("--output", "-o", help="The .safetensors file to write.")],
    modules: Annotated[
        list[str] | None, Option(help="Keep only these modules: names, or patterns like '*.mlp'.")
    ] = None,
    calls: Annotated[str | None, Option(metavar="FIRST:END", help="Keep only these products, as in a slice.")] = None,
    lines: Annotated[int | None, Option(help="Keep only this many rows and columns of each product.")] = None,
    weights: Annotated[bool, Option(help="Store the modules' parameters, or only name them by hash.")] = True,
    budget: Annotated[
        float | None, Option(metavar="MB", help="Store this much of what replay could compute again; inf for all.")
    ] = None,
    as_json: options.Json = False,
) -> int:
    """Run a PyTorch program as it is, and record what it computes. Exits with 2 if the program fails."""
    from samebits.recordings.format.recording import Recording
    from samebits.recordings.record.filters import Filters
    from samebits.recordings.record.program import record_program

    filters = Filters.of(
        modules and options.items(modules, "--modules"),
        None if calls is None else _range(calls),
        lines,
        weights,
        budget,
    )
    status = record_program(command, output, filters, 2 if as_json else None)
    with Recording(output) as made:
        kinds, head = Counter[str](entry.kind for entry in made.entries() if not entry.view), made.head
        unknown = [(setup.operator, setup.remark) for setup in head.setups if setup.remark]
        notes = head.notes + [f"no {x.recipe_noun} was found for {x}: {remark}" for x, remark in unknown[:8] if x]
        if as_json:
            about = {"path": str(output), "sha256": made.file.sha256, "status": status, "entries": kinds}
            print_json("record", about | {"provenance": head.provenance, "notes": notes})
        else:
            held = ", ".join(amount(kinds[kind], kind) for kind in _KINDS if kinds[kind])
            for line in (f"{output}: {held or 'nothing'} in {output.stat().st_size / 1e6:,.1f} MB", *notes):
                remark(line)
    if status:
        raise BadValue(f"the program exited with {status}; {output} holds what it did until then")
    return 0


def _range(text: str) -> range:
    if not (found := re.fullmatch(r"([0-9]{1,18})|([0-9]{0,18}):([0-9]{0,18})", text.strip())):
        raise BadValue(f"--calls takes a number or a slice, such as 7, 10:20 or 100:, not {text[:40]!r}")
    first = int(found[1] or found[2] or 0)
    return range(first, first + 1 if found[1] else int(found[3] or sys.maxsize))


def replay(
    recording: Recorded,
    gpu: Annotated[str | None, Option(help="Emulate this GPU. By default, the one that was recorded.")] = None,
    device: LiveDevice = None,
    samples: Annotated[str | None, Option(metavar="COUNT", help="Check only this many outputs.")] = None,
    seed: Annotated[int | None, Option(min=0, help="Chooses those outputs. By default it is random.")] = None,
    run_code: Annotated[bool, Option("--run-code", help="Run the recorded CUDA kernels. Trust the file.")] = False,
    pages: Annotated[bool, Option("--pages", help="Find the pages of input that each kernel depends on.")] = False,
    weights: WeightsFrom = None,
    dask: options.Dask = None,
    as_json: options.Json = False,
) -> int:
    """Compute a recording's calls again and compare bits. Exits with 1 if any differs."""
    from samebits.base.parallel import dask_executor

    count = None if samples is None else options.count(samples, "--samples")
    how: dict[str, Any] = {"gpu": gpu, "device": device, "samples": count, "seed": seed, "weights": weights}
    with dask_executor(dask) as executor, progress("replaying"):
        found = sb.replay(recording, executor=executor, run_code=run_code, pages=pages, **how)
    return _shown("replay", found, as_json)


def diff(first: Recorded, second: Recorded, weights: WeightsFrom = None, as_json: options.Json = False) -> int:
    """Find where two recorded runs first diverge, and why. Exits with 1 if they differ."""
    with progress("comparing"):
        found = sb.diff(first, second, weights=weights)
    return _shown("diff", found, as_json)


def _shown(kind: str, found: "sb.Replay | sb.Difference", as_json: bool) -> int:
    """Print a result, and return the exit status."""
    if as_json:
        print_json(kind, found.as_data())
    else:
        print_lines(str(found))
    return 0 if found.same else 1


def shrink(
    first: Annotated[str, Argument(metavar="A|RECORDING", help="A matrix's file, or a recording.", show_default=False)],
    second: Annotated[str | None, Argument(metavar="[B|RECORDING]", help="The other one.", show_default=False)] = None,
    gpu: Annotated[list[str] | None, Option(help="One or two GPUs or unit files, separated by commas.")] = None,
    plan: Annotated[list[str] | None, Option(help="One or two of: chain, pytorch, or a plan file.")] = None,
    device: LiveDevice = None,
    call: Annotated[int | None, Option(min=0, help="Only this product of the recording.")] = None,
    dtype: options.Dtype = None,
    out_dtype: options.OutDtype = None,
    transpose_b: options.TransposeB = False,
    output: Annotated[
        list[Path] | None, Option("--output", "-o", help="Write a .py script and test, or a .safetensors recording.")
    ] = None,
    weights: WeightsFrom = None,
    trace: Annotated[bool, Option("--trace", help="Print each model's steps.")] = False,
    as_json: options.Json = False,
) -> None:
    """Reduce a difference between GPUs, plans or runs to a few terms or values."""
    from samebits.recordings.format.container import is_recording
    from samebits.recordings.shrink.saving import check_saving

    gpus, plans = gpu and options.items(gpu, "--gpu"), plan and options.items(plan, "--plan")
    for path in output or ():
        check_saving(path, inputs.files(first, second, *(gpus or ()), *(plans or ())))
    given: tuple[Any, Any] = first, second
    if second is not None and not (is_recording(Path(first)) or is_recording(Path(second))):
        given = inputs.operands(first, second, dtype, transpose_b)
    elif transpose_b:
        raise BadValue("--transpose-b is for two matrices; a recording has its own layouts")
    sides: dict[str, Any] = {"gpu": gpus, "device": device, "weights": weights}
    if plans:
        sides["plan"] = _plans(plans, gpus, given, dtype, out_dtype, transpose_b)
    with progress("shrinking"):
        found = sb.shrink(*given, call=call, dtype=dtype, out_dtype=out_dtype, **sides)
    if found:
        for path in output or ():
            found.save(path)
    if as_json:
        print_json("shrunk", {"found": True} | found.as_data() if found else {"found": False})
    elif found:
        print_lines(f"{found}\n\n{found.trace()}" if trace and found.trace() else str(found))
    else:
        print_lines("The two sides agree on every output.")


def _plans(
    specs: list[str], gpus: list[str] | None, given: Any, dtype: str | None, out_dtype: str | None, transpose_b: bool
) -> list[Plan]:
    def call() -> sb.Call:
        if isinstance(given[0], str):
            raise BadValue("a recording has many calls, so a side takes chain, or a file of one plan")
        if not gpus:
            raise BadValue("that plan depends on the GPU, so it needs --gpu")
        return inputs.call(given[0], given[1], gpus[0], dtype, out_dtype, False, transpose_b)

    sides = range(max(len(specs), len(gpus or ())))
    return [inputs.plan(specs[i % len(specs)], gpus[i % len(gpus)] if gpus else None, call) for i in sides]
