"""Which of NVIDIA's targets a GPU gets, and compiling for it."""

import functools
import importlib.resources
import math
from dataclasses import replace
from typing import NamedTuple

from samebits.errors import BadValue, Unavailable, listed
from samebits.formats.format import E4M3, E5M2
from samebits.models import chips
from samebits.models.chips import Card
from samebits.models.orders import Grouped
from samebits.runtime import nvrtc
from samebits.tile.cuda.emitter import Emitter
from samebits.tile.cuda.mma import Mma
from samebits.tile.cuda.wgmma import Wgmma
from samebits.tile.program import Program
from samebits.tile.schedule import Schedule
from samebits.units.catalog import instruction_named

_EMITTERS = {"wgmma": Wgmma, "mma": Mma}


class Target(NamedTuple):
    architecture: str
    instruction: str
    shared_limit: int
    card: Card

    @staticmethod
    def of(architecture: str, instruction: str | None, shared_limit: int, card: Card) -> "Target":
        if (number := int(architecture.removeprefix("sm_"))) < 80:
            raise Unavailable(f"tile kernels need sm_80 or later, and this GPU is {architecture}")
        offered = ("wgmma", "mma") if number == 90 else ("mma",)
        if (name := offered[0] if instruction is None else instruction_named(instruction)) not in offered:
            raise BadValue(f"tile kernels use {listed(offered)} on {architecture}, not {name}")
        return Target(architecture, name, shared_limit, card)

    @staticmethod
    def named(name: object, instruction: str | None = None) -> "Target":
        """By a card or an architecture, with no device at hand."""
        card = chips.card(str(name))
        if not card.architecture.startswith("sm_"):
            raise BadValue(f"there is no target {name!r:.40}; tile kernels compile for NVIDIA's GPUs")
        return Target.of(card.architecture, instruction, card.limits.shared_per_block, card)

    def emitter(self, program: Program, schedule: Schedule) -> Emitter:
        """Raises Unfit if the schedule is."""
        eight_bits = any(op.element in (E4M3, E5M2) for op in program.of_kind("stage"))
        if eight_bits and int(self.architecture.removeprefix("sm_")) < 89:
            raise Unavailable(f"fp8 products need sm_89 or later, and this GPU is {self.architecture}")
        return _EMITTERS[self.instruction](program, self.ordered(schedule), self.shared_limit)

    def ordered(self, schedule: Schedule) -> Schedule:
        """Where it has no order, with strips so high that the tiles which run together are near a square."""
        height = math.sqrt(self.card.multiprocessors * schedule.columns / schedule.rows) / schedule.cluster[0]
        return (
            schedule if schedule.order else replace(schedule, order=Grouped(1 << max(0, int(math.log2(height) + 0.4))))
        )

    def compile(self, source: str) -> bytes:
        return nvrtc.cubin(source, _headers(), self.architecture + "a" * (self.instruction == "wgmma"))


@functools.cache
def _headers() -> dict[str, str]:
    folder = importlib.resources.files("samebits.tile.cuda")
    return {name: (folder / name).read_text("utf-8") for name in ("orders.cuh", "tiles.cuh", "wgmma.cuh", "mma.cuh")}
