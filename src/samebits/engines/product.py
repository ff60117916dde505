"""What an engine is asked to compute."""

from dataclasses import dataclass
from typing import Protocol

from samebits.formats.arrays import Array
from samebits.formats.format import Format
from samebits.units.unit import Unit


@dataclass(frozen=True)
class Coded:
    """An array of unsigned words, and the format that gives them meaning."""

    words: Array
    format: Format


@dataclass(frozen=True)
class Product:
    """d = c + a @ b as one ascending chain of the unit's instructions, then + bias in fp32, then
    rounded to d's format; both to nearest even.

    All share one batch shape, with strides of zero where they are broadcast. a is (..., M, K), b is
    (..., K, N), and the rest are (..., M, N). Only K may be zero.
    """

    unit: Unit
    a: Coded
    b: Coded
    c: Coded | None
    bias: Coded | None
    d: Coded

    @property
    def saturates(self) -> bool:
        """An 8-bit result stops at its largest finite value, as cuBLAS's does."""
        return self.d.words.itemsize == 1


class Engine(Protocol):
    def __call__(self, product: Product, threads: int) -> None:
        """Fill `product.d`, on at most that many threads."""
