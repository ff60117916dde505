"""An architecture's data file: its names, and the tables that expand into its units."""

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from samebits.formats.format import Format, as_format
from samebits.units.arithmetic import AlignedSum, Arithmetic, Widened
from samebits.units.unit import Unit


@dataclass(frozen=True)
class Architecture:
    """One generation of GPUs. docs/architecture.md gives the file's layout."""

    name: str
    title: str
    year: int
    aliases: list[str]
    cards: list[str]
    accumulators: dict[str, dict[str, Any]]
    forms: list[dict[str, Any]]

    @cached_property
    def units(self) -> tuple[Unit, ...]:
        """In the file's order, which puts the vendor library's instruction first."""
        return tuple(unit for form in self.forms for unit in self._expand(**form))

    def _expand(
        self,
        instruction: str,
        inputs: list[str | list[str]],
        k: list[int],
        accumulators: list[str],
        arithmetic: dict[str, Any],
        evidence: Any,
        source: str,
    ) -> Iterator[Unit]:
        for pair, name, depth in itertools.product(inputs, accumulators, k):
            a, b = map(as_format, [pair, pair] if isinstance(pair, str) else pair)
            accumulator = as_format(name)
            rule = _arithmetic(self.accumulators[name] | arithmetic, accumulator, depth)
            yield Unit(a, b, accumulator, depth, rule, self.name, instruction, evidence, source)


def _arithmetic(table: dict[str, Any], accumulator: Format, k: int) -> Arithmetic:
    fields: dict[str, Any] = {"result_bits": accumulator.fraction_bits} | table
    widened = fields.pop("widened", None)
    whole = AlignedSum(**fields)
    rule = dataclasses.replace(
        whole, block=min(whole.block, k), result_bits=min(whole.result_bits, accumulator.fraction_bits)
    )
    return Widened(as_format(widened["format"]), widened["run"], rule) if widened else rule
