"""Read the variants of each vendor's matrix instructions, and their known register layouts, from the data folder."""

import functools
import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from samebits.base import packaged
from samebits.base.errors import BadValue
from samebits.devices.device import Formats
from samebits.formats.arrays import Array
from samebits.formats.format import FP16, Format, as_format
from samebits.perf.formulas import evaluated
from samebits.units.layout import AXES, Fragment, RegisterLayout

_FORMS = "devices/data/forms.toml"


@dataclass(frozen=True)
class Form:
    """One variant of a matrix instruction: a shape and a set of formats.

    Attributes:
        k: The products in each sum. A sparse instruction spans twice as many columns of A, and rows of B.
        lanes: The threads that issue it together.
        products: How many independent matrix products one instruction computes.
        variant: A further qualifier in its PTX name.
        suffix: The end of its builtin's name, on AMD's GPUs.
        targets: The architectures that have it, if compiling alone does not tell.
        generation: The first generation of Apple's GPUs on which MLX prefers it.
    """

    back_end: str
    instruction: str
    m: int
    n: int
    k: int
    formats: Formats
    lanes: int = 32
    products: int = 1
    variant: str = ""
    suffix: str = ""
    targets: tuple[str, ...] = ()
    generation: int = 0

    @property
    def is_sparse(self) -> bool:
        return self.instruction.endswith(".sp")

    @property
    def is_wgmma(self) -> bool:
        return self.instruction.startswith("wgmma")

    @property
    def span(self) -> int:
        return 2 * self.k if self.is_sparse else self.k

    @property
    def shape(self) -> str:
        return f"m{self.m}n{self.n}k{self.span}"

    @property
    def name(self) -> str:
        shape = f"{self.shape}.{self.variant}" if self.variant else self.shape
        return f"{self.instruction} {shape} {self.formats}"

    def matrix(self, operand: str) -> tuple[int, int]:
        """Return the shape of the operand `a`, `b` or `d`."""
        return {"a": (self.m, self.k), "b": (self.span, self.n), "d": (self.m, self.n)}[operand]

    def format(self, operand: str) -> Format:
        return self.formats["abd".index(operand)]

    def slots(self, operand: str) -> tuple[int, int]:
        """Return how many lanes hold an operand, and how many elements each of them holds."""
        size = self.products * math.prod(self.matrix(operand))
        if self.is_wgmma and operand == "b":
            return 1, size
        if self.instruction == "wmma" and operand != "d" and self.formats.a == FP16:  # eight registers at any shape
            return self.lanes, 16
        return self.lanes, size // self.lanes

    def per_register(self, operand: str) -> int:
        return max(1, 4 // self.format(operand).word.itemsize)

    def fragment(self, operand: str, rows: Array, columns: Array, product: Array | int = 0) -> Fragment:
        """Make an operand's layout from the row, the column and the product of the element in each slot."""
        places = zip(("product", *AXES[operand]), (product + 0 * rows, rows, columns), strict=True)
        return Fragment(dict(places), self.per_register(operand))


@functools.cache
def forms() -> tuple[Form, ...]:
    """Return the dense forms of every back end."""
    back_ends = {name: tables for name, tables in packaged.toml(_FORMS).items() if name != "sparse"}
    return tuple(form for name, tables in back_ends.items() for table in tables for form in _expand(name, **table))


def sparse_forms() -> list[Form]:
    """Return CUDA's 2:4 sparse forms."""
    return [form for table in packaged.toml(_FORMS)["sparse"] for form in _expand("cuda", **table)]


def _expand(
    back_end: str,
    instruction: str,
    shapes: list[list[int]],
    inputs: tuple[str, ...] = (),
    any_pair: tuple[str, ...] = (),
    accumulators: tuple[str, ...] = ("fp32",),
    targets: tuple[str, ...] = (),
    **rest: Any,
) -> Iterator[Form]:
    pairs = [*zip(inputs, inputs, strict=True), *itertools.product(any_pair, repeat=2)]
    for (m, n, k), pair, total in itertools.product(shapes, sorted(pairs, key=lambda x: x[0] != x[1]), accumulators):
        formats = Formats(*map(as_format, (*pair, total)))
        yield Form(back_end, instruction, m, n, k, formats, targets=tuple(targets), **rest)


def known_layout(form: Form, architecture: str = "") -> tuple[RegisterLayout, str] | None:
    """Return a form's register layout and the source of it, or None if it is not known.

    If an architecture is given, layouts that are known only for another one are ignored.
    """
    for table in packaged.toml("devices/data/layouts.toml")["layouts"]:
        if re.fullmatch(table["forms"], form.name) and architecture in ("", table.get("architecture", architecture)):
            return RegisterLayout(*(fragment(form, operand, table[operand]) for operand in AXES)), table["source"]
    return None


def fragment(form: Form, operand: str, formulas: list[str]) -> Fragment:
    """Make an operand's layout from formulas for the row, the column and, if there are several, the product."""
    lane, e = np.indices(form.slots(operand))
    names = {"lane": lane, "e": e, "P": form.per_register(operand), "E": e.shape[1]}
    found = [evaluated(text, names) for text in formulas]
    if any(
        x.shape != e.shape or x.min() < 0 or x.max() >= max(form.m, form.n, form.span, form.products) for x in found
    ):
        raise BadValue(f"the layout of {form.name} has places outside its matrices")
    return form.fragment(operand, *found)
