import enum
from collections.abc import Callable
from typing import Any, TypeVar

from numpy.typing import NDArray

_T = TypeVar("_T")
_Coded = tuple[NDArray[Any], Format]

MAX_LANES: int

class Rounding(enum.Enum):
    nearest_even = 0
    nearest_away = 1
    toward_zero = 2
    up = 3
    down = 4

class Specials(enum.Enum):
    ieee = 0
    fn = 1
    fnuz = 2

class Format:
    def __init__(
        self, exponent_bits: int, fraction_bits: int, bias: int, padding: int, specials: Specials, max_code: int, /
    ) -> None: ...

class AlignedSum:
    def __init__(
        self, block: int, alignment_bits: int, exponent_floor: int, result_bits: int, rounding: Rounding, /
    ) -> None: ...

class Unit:
    def __init__(self, sum: AlignedSum, a: Format, b: Format, accumulator: Format, k: int, run: int, /) -> None: ...

class Job:
    def __init__(
        self,
        unit: Unit,
        a: _Coded,
        b: _Coded,
        c: _Coded | None,
        bias: _Coded | None,
        d: _Coded,
        saturate: bool,
        build: str,
        threads: int,
    ) -> None: ...
    @property
    def tasks(self) -> int: ...
    def work(self) -> None: ...
    def cancel(self) -> None: ...

def builds() -> list[str]: ...
def encode(words: NDArray[Any], format: Format, rounding: Rounding, saturate: bool, build: str) -> None: ...
def in_default_fp_state(function: Callable[[], _T], /) -> _T: ...
