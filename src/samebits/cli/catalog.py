"""Commands that say what the units are."""

import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from samebits.cli import options
from samebits.cli.output import print_json, print_table
from samebits.errors import BadFile
from samebits.units import describe
from samebits.units.catalog import architecture, architectures, inputs_name, is_path, unit, units_of
from samebits.units.storage import as_table
from samebits.units.unit import EVIDENCE, Unit


def units(
    gpu: Annotated[str | None, Argument(help="List this GPU's units alone.")] = None, as_json: options.Json = False
) -> None:
    """List the GPUs, their units, and the evidence for each."""
    chosen = [each for each in architectures() if each.forms] if gpu is None else [architecture(gpu)]
    if as_json:
        print_json([as_table(u) | {"cards": each.cards} for each in chosen for u in each.units])
        return
    for each in chosen:
        print(textwrap.fill(f"{each.title} ({', '.join([each.name, *each.aliases])}): {', '.join(each.cards)}", 100))
        print_table(("instruction", "inputs", "accumulator", "k", "kind", "block", "evidence"), _rows(each.units))
        print()
    for name, meaning in EVIDENCE.items():
        print(f"{name}: {meaning}")


def show(
    gpu: Annotated[str, Argument(help="A card, an architecture, a driver's device name or a unit file.")],
    dtype: Annotated[str | None, Option(help="The operands' format. By default, that of the first unit.")] = None,
    b_dtype: Annotated[str | None, Option(help="B's format, where it differs from A's.")] = None,
    accumulator: options.Accumulator = "fp32",
    instruction: options.Instruction = None,
    k: options.K = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Also write the unit as a .toml file, to edit.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Say in plain words how a unit computes, and how that is known."""
    first = units_of(gpu)[0]
    a, b = (first.a, b_dtype or first.b) if dtype is None else (dtype, b_dtype)
    u = unit(gpu, a, b_dtype=b, accumulator=accumulator, instruction=instruction, k=k)
    if output:
        if is_path(gpu) and output.exists() and output.samefile(gpu):  # it may hold other units too
            raise BadFile(f"cannot write {output}: it is one of the inputs")
        u.save(output)
    if as_json:
        print_json(as_table(u) | {"steps": describe.steps(u), "edges": describe.edges(u)})
        return
    print(f"{u.name}\n")
    for number, step in enumerate(describe.steps(u), 1):
        print(textwrap.fill(f"{number}. {step}", 100, subsequent_indent="   "))
    print(f"\n{textwrap.fill(describe.edges(u), 100)}\n\n{textwrap.fill(f'Evidence: {describe.evidence(u)}', 100)}")


def _rows(units: Iterable[Unit]) -> list[tuple[object, ...]]:
    """Units that differ only in accumulator, and then only in inputs, share a row."""
    accumulators: dict[tuple[object, ...], list[str]] = {}
    for u in units:
        through = "" if u.adder_formats == (u.a, u.b) else f" (as {u.adder_formats[0]})"
        key = (inputs_name(u.a, u.b), u.instruction + through, u.k, u.sum.kind, u.sum.block, u.evidence)
        accumulators.setdefault(key, []).append(u.accumulator.name)
    inputs: dict[tuple[object, ...], list[str]] = {}
    for (name, instruction, *rest), totals in accumulators.items():
        inputs.setdefault((instruction, ", ".join(totals), *rest), []).append(str(name))
    return [(instruction, _formats(names), *rest) for (instruction, *rest), names in inputs.items()]


def _formats(names: list[str]) -> str:
    same = [name for name in names if " x " not in name]
    return f"any pair of {', '.join(same)}" if len(names) == len(same) ** 2 > 1 else ", ".join(names)
