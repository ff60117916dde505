"""Which of NVIDIA's targets a GPU gets, and compiling for it."""

import functools
import importlib.resources
import tomllib
from typing import NamedTuple

from samebits.errors import BadValue, Unavailable, listed
from samebits.formats.format import E4M3, E5M2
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
    multiprocessors: int

    @staticmethod
    def of(architecture: str, instruction: str | None, shared_limit: int, multiprocessors: int) -> "Target":
        if (number := int(architecture.removeprefix("sm_"))) < 80:
            raise Unavailable(f"tile kernels need sm_80 or later, and this GPU is {architecture}")
        offered = ("wgmma", "mma") if number == 90 else ("mma",)
        if (name := offered[0] if instruction is None else instruction_named(instruction)) not in offered:
            raise BadValue(f"tile kernels use {listed(offered)} on {architecture}, not {name}")
        return Target(architecture, name, shared_limit, multiprocessors)

    @staticmethod
    def named(name: object, instruction: str | None = None) -> "Target":
        chips = tomllib.loads((importlib.resources.files("samebits.tile") / "data" / "chips.toml").read_text("utf-8"))
        if not isinstance(name, str) or (plain := name.removesuffix("a")) not in chips:
            raise BadValue(f"there is no target {name!r:.40}; choose {listed(chips)}")
        return Target.of(plain, instruction, **chips[plain])

    def emitter(self, program: Program, schedule: Schedule) -> Emitter:
        """Raises Unfit if the schedule is."""
        eight_bits = any(op.element in (E4M3, E5M2) for op in program.of_kind("stage"))
        if eight_bits and int(self.architecture.removeprefix("sm_")) < 89:
            raise Unavailable(f"fp8 products need sm_89 or later, and this GPU is {self.architecture}")
        return _EMITTERS[self.instruction](program, schedule, self.shared_limit)

    def compile(self, source: str) -> bytes:
        return nvrtc.cubin(source, _headers(), self.architecture + "a" * (self.instruction == "wgmma"))


@functools.cache
def _headers() -> dict[str, str]:
    folder = importlib.resources.files("samebits.tile.cuda")
    return {name: (folder / name).read_text("utf-8") for name in ("tiles.cuh", "wgmma.cuh", "mma.cuh")}
