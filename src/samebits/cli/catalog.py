"""Commands that say what the units are."""

import textwrap
from collections.abc import Iterable
from typing import Annotated

from typer import Argument, Option

from samebits.cli import options
from samebits.cli.output import print_json, print_table
from samebits.units import describe
from samebits.units.catalog import architecture, architectures, inputs_name, unit
from samebits.units.unit import EVIDENCE, Unit


def units(
    gpu: Annotated[str | None, Argument(help="List this GPU's units alone.")] = None, as_json: options.Json = False
) -> None:
    """List the GPUs, their units, and the evidence for each."""
    chosen = architectures() if gpu is None else [architecture(gpu)]
    if as_json:
        print_json([describe.as_data(u) | {"cards": each.cards} for each in chosen for u in each.units])
        return
    for each in chosen:
        print(textwrap.fill(f"{each.title} ({', '.join([each.name, *each.aliases])}): {', '.join(each.cards)}", 100))
        print_table(
            ("instruction", "inputs", "accumulator", "k", "block", "aligned bits", "evidence"), _rows(each.units)
        )
        print()
    for name, meaning in EVIDENCE.items():
        print(f"{name}: {meaning}")


def show(
    gpu: Annotated[str, Argument(help="A card, an architecture or a driver's device name.")],
    dtype: Annotated[str, Option(help="The operands' format.")] = "fp16",
    b_dtype: Annotated[str | None, Option(help="B's format, where it differs from A's.")] = None,
    accumulator: options.Accumulator = "fp32",
    instruction: options.Instruction = None,
    k: options.K = None,
    as_json: options.Json = False,
) -> None:
    """Say in plain words how a unit computes, and how that is known."""
    u = unit(gpu, dtype, b_dtype=b_dtype, accumulator=accumulator, instruction=instruction, k=k)
    if as_json:
        print_json(describe.as_data(u) | {"steps": describe.steps(u), "edges": describe.edges(u)})
        return
    print(f"{u.name}\n")
    for number, step in enumerate(describe.steps(u), 1):
        print(textwrap.fill(f"{number}. {step}", 100, subsequent_indent="   "))
    print(f"\n{describe.edges(u)}\n\n{textwrap.fill(f'Evidence: {describe.evidence(u)}', 100)}")


def _rows(units: Iterable[Unit]) -> list[tuple[object, ...]]:
    """Units that differ only in accumulator, and then only in inputs, share a row."""
    accumulators: dict[tuple[object, ...], list[str]] = {}
    for u in units:
        through = "" if u.adder_formats == (u.a, u.b) else f" (as {u.adder_formats[0]})"
        key = (inputs_name(u.a, u.b), u.instruction + through, u.k, u.sum.block, u.sum.alignment_bits, u.evidence)
        accumulators.setdefault(key, []).append(u.accumulator.name)
    inputs: dict[tuple[object, ...], list[str]] = {}
    for (name, instruction, *rest), totals in accumulators.items():
        inputs.setdefault((instruction, ", ".join(totals), *rest), []).append(str(name))
    return [(instruction, ", ".join(names), *rest) for (instruction, *rest), names in inputs.items()]
