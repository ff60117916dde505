from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from numpy.typing import NDArray

_T = TypeVar("_T")
_Coded = tuple[NDArray[Any], Sequence[int]]

MAX_LANES: int

class Launch:
    def __init__(
        self,
        driver: Sequence[int],
        context: int,
        function: int,
        blocks: int,
        threads: int,
        shared_bytes: int,
        is_early: bool,
        arrays: Sequence[bytes],
        maps: Sequence[Any],
        /,
    ) -> None: ...
    def start(self, stream: int, addresses: Sequence[int], /) -> None: ...

class Job:
    def __init__(
        self,
        unit: Sequence[int],
        order: Sequence[int],
        a: _Coded,
        b: _Coded,
        d: _Coded,
        extras: Sequence[_Coded | None],
        actions: NDArray[Any],
        terms: NDArray[Any] | None,
        height: int,
        saturate: bool,
        build: str,
        threads: int,
    ) -> None: ...
    @property
    def tasks(self) -> int: ...
    def work(self, threads: int = 1) -> None: ...
    def cancel(self) -> None: ...

class Prepared:
    def run(self, addresses: Sequence[int], /) -> None: ...

def prepare_product(*arguments_of_a_job: Any) -> Prepared: ...
def prepare_formula(*arguments_of_evaluate_before_first: Any) -> Prepared: ...
def prepare_fold(*arguments_of_fold_before_first_then_the_last_step: Any) -> Prepared: ...
def builds() -> list[str]: ...
def encode(words: NDArray[Any], format: Sequence[int], rounding: int, saturate: bool, build: str) -> None: ...
def in_default_fp_state(function: Callable[[], _T], /) -> _T: ...
def words_of(capsule: Any, /) -> NDArray[Any]: ...
def evaluate(
    program: NDArray[Any],
    registers: int,
    arrays: Sequence[tuple[NDArray[Any], int]],
    parameters: Sequence[float],
    tables: Sequence[tuple[NDArray[Any], NDArray[Any]]],
    build: str,
    first: int,
    end: int,
    /,
) -> None: ...
def fold(
    kind: int,
    rows: tuple[NDArray[Any], int],
    deals: NDArray[Any],
    merges: NDArray[Any],
    slots: int,
    results: NDArray[Any],
    build: str,
    first: int,
    end: int,
    /,
) -> None: ...
def random_words(seed: int, count: int, first_thread: int, words: NDArray[Any], /) -> None: ...
