"""The hardware facts in facts.toml, which describes each field."""

from collections.abc import Sequence
from typing import NamedTuple

from samebits.base import packaged


class InstructionFacts(NamedTuple):
    rows_and_warps: Sequence[tuple[int, int]] = ()
    columns: Sequence[int] = ()
    clusters: Sequence[tuple[int, int]] = ((1, 1),)
    most_stages: int = 1
    polynomial_exp2: bool = False
    sum_run: int = 2


class CdnaGeneration(NamedTuple):
    copy_bytes: int
    transposing: bool
    depths: Sequence[int]
    order: str
    most_pending: int


_DATA = packaged.toml("tile/targets/facts.toml")
CHECKED_ON: list[str] = _DATA["checked_on"]
INSTRUCTIONS = {name: InstructionFacts(**table) for name, table in _DATA["instructions"].items()}
WGMMA_REGISTERS: dict[int, list[list[int]]] = {int(warps): x for warps, x in _DATA["wgmma_registers"].items()}
CDNA = {name: CdnaGeneration(**table) for name, table in _DATA["cdna"].items()}
METAL_LIMITS: dict[str, int] = _DATA["metal"]
COSTS: dict[str, float] = _DATA["costs"]
