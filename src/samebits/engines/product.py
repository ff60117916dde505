"""What an engine is asked to compute."""

from dataclasses import dataclass
from typing import Any, Protocol

from samebits.formats.format import FP32, FP64, Format
from samebits.units.unit import Unit


@dataclass(frozen=True)
class Coded:
    """Words, as a NumPy array or (for the cuda engine) a tensor, and the format that gives them meaning."""

    words: Any
    format: Format


@dataclass(frozen=True)
class Product:
    """d = c + a @ b as one ascending chain of the unit's instructions, then + bias in `bias_format`, then
    rounded to d's format; both to nearest even.

    All share one batch shape, with strides of zero where they are broadcast. a is (..., M, K), b is
    (..., K, N), their scales have one entry for each block of K, and the rest are (..., M, N). Only K may be zero.
    """

    unit: Unit
    a: Coded
    b: Coded
    d: Coded
    c: Coded | None = None
    bias: Coded | None = None
    a_scales: Coded | None = None
    b_scales: Coded | None = None

    @property
    def saturates(self) -> bool:
        """An 8-bit result stops at its largest finite value, as cuBLAS's does."""
        return self.d.format.word.itemsize == 1


def bias_format(unit: Unit) -> Format:
    """The format in which a bias is added."""
    return FP64 if unit.accumulator == FP64 else FP32


class Engine(Protocol):
    def __call__(self, product: Product, threads: int) -> None:
        """Fill `product.d`, on at most that many threads."""
