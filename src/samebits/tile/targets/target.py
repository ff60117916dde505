"""Choosing the target for a GPU, and compiling for it."""

import math
import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from samebits.base import packaged
from samebits.base.errors import BadValue, Unavailable
from samebits.base.wording import listed
from samebits.formats.format import BF16, E4M3, E4M3FNUZ, E5M2, E5M2FNUZ, FP16, Format
from samebits.perf import chips
from samebits.perf.chips import Card
from samebits.perf.orders import Grouped, Order, RowMajor, as_order
from samebits.runtime import clang, nvrtc
from samebits.tile.compiler import placement
from samebits.tile.compiler.emitter import Emitter
from samebits.tile.compiler.schedule import Schedule
from samebits.tile.language.ir import StageOp
from samebits.tile.language.program import Program
from samebits.tile.targets.cdna import CdnaEmitter
from samebits.tile.targets.facts import CDNA, CHECKED_ON, METAL_LIMITS
from samebits.tile.targets.metal import MetalEmitter
from samebits.tile.targets.mma import MmaEmitter
from samebits.tile.targets.wgmma import WgmmaEmitter
from samebits.units.unit import instruction_named

METAL = "metal"
_FP8 = {"ocp": (E4M3, E5M2), "fnuz": (E4M3FNUZ, E5M2FNUZ)}
_EMITTERS = {each.instruction: each for each in (WgmmaEmitter, MmaEmitter, CdnaEmitter, MetalEmitter)}


class Target(NamedTuple):
    """A kind of GPU to generate code for.

    Attributes:
        architecture: Its name, such as "sm_90", "gfx942" or "metal".
        instruction: The matrix instruction that kernels issue.
        shared_limit: The bytes of shared memory that a block may have.
        card: The rates by which schedules are ranked. It is None for Metal, whose rates are not known.
    """

    architecture: str
    instruction: str
    shared_limit: int
    card: Card | None

    @staticmethod
    def of(architecture: str, instruction: str | None, shared_limit: int, card: Card | None) -> "Target":
        """Return the target after checking that it exists. The default instruction is the architecture's fastest."""
        if architecture.startswith("sm_") and int(architecture[3:]) >= 80:
            offered = ["wgmma", "mma"] if _chip(architecture).get("wgmma") else ["mma"]
        elif architecture in (*CDNA, METAL):
            offered = ["simdgroup_matrix" if architecture == METAL else "mfma"]
        else:
            raise Unavailable(f"tile kernels need sm_80 or later, {', '.join(CDNA)} or Metal, not {architecture}")
        if (name := offered[0] if instruction is None else instruction_named(instruction)) not in offered:
            raise BadValue(f"tile kernels use {listed(offered)} on {architecture}, not {name}")
        return Target(architecture, name, shared_limit, card)

    @staticmethod
    def named(name: object, instruction: str | None = None) -> "Target":
        """Return the target for the name of a card or an architecture. It needs no device."""
        if str(name).strip().lower() == METAL:
            return Target.of(METAL, instruction, METAL_LIMITS["shared_bytes"], None)
        try:
            card = chips.nearest_card(str(name))
        except BadValue:
            known = (each["architecture"] for each in chips.data("chips")["cards"].values())
            raise BadValue(f"there is no target {name!r:.40}; choose {listed([*known, METAL])}") from None
        return Target.of(card.architecture, instruction, card.limits.shared_per_block, card)

    @property
    def nvidia(self) -> bool:
        return self.architecture.startswith("sm_")

    @property
    def caveat(self) -> str:
        """What has not been checked about this target, or "" if its kernels have run on hardware."""
        untried = self.nvidia and self.architecture not in CHECKED_ON
        return "compiled, but checked only on an H100" if untried else _EMITTERS[self.instruction].caveat

    def warn(self) -> None:
        if self.caveat:
            message = f"tile kernels for {self.architecture} are {self.caveat}; `samebits selftest` checks them here"
            warnings.warn(message, stacklevel=1)

    @property
    def formats(self) -> tuple[Format, ...]:
        """The formats that it can multiply."""
        chip = self.card.architecture if self.card else self.architecture  # the card has the nearest known one
        return FP16, BF16, *_FP8.get(_chip(chip).get("fp8", ""), ())

    def emitter(self, program: Program, schedule: Schedule) -> Emitter:
        """Return the emitter for a program, or raise `Unfit` if the schedule does not fit."""
        for op in program.of_kind(StageOp):
            if op.element not in self.formats:
                raise Unavailable(f"{self.architecture} multiplies {listed(self.formats)}, not {op.element}")
        schedule = schedule if schedule.order else replace(schedule, order=self._default_order(schedule))
        if self.nvidia:
            is_simple = program.has_long_rows or (program.is_pointwise and schedule.blocks == 1)
            has_loader = self.instruction == "wgmma" and not is_simple
            return (WgmmaEmitter if has_loader else MmaEmitter)(program, schedule, self.shared_limit)
        if self.architecture == METAL:
            return MetalEmitter(placement.with_held_operands(program), schedule, self.shared_limit)
        return CdnaEmitter(placement.with_held_operands(program), schedule, self.shared_limit, self.architecture)

    def _default_order(self, schedule: Schedule) -> Order:
        """On NVIDIA's GPUs the order is in strips, whose height makes the tiles that run together nearly a square."""
        if not self.card:
            return RowMajor()
        if not self.nvidia:
            return as_order(CDNA[self.architecture].order)
        height = math.sqrt(self.card.multiprocessors * schedule.columns / schedule.rows) / schedule.cluster[0]
        return Grouped(1 << max(0, int(math.log2(height) + 0.4)))

    @property
    def machine(self) -> str:
        """The compiler's name for the architecture, such as "sm_90a"."""
        return f"{self.architecture}a" if self.instruction == "wgmma" else self.architecture

    def compile(self, source: str) -> bytes:
        source = inline_headers(source)
        return nvrtc.cubin(source, {}, self.machine) if self.nvidia else clang.code(source, self.machine)


def _chip(architecture: str) -> dict[str, Any]:
    """Return an architecture's table in chips.toml, or an empty one if it is not listed."""
    return dict(chips.data("chips")["architectures"].get(architecture, {}))


def header(name: str) -> str:
    return packaged.text(f"tile/targets/include/{name}")


def as_one_file(sources: Sequence[str]) -> str:
    """Join kernels whose headers are inlined. Each gets a namespace, because each defines the same constants."""
    if len(sources) == 1:
        return sources[0]
    system_headers = dict.fromkeys(re.findall(r"^#include <.*\n", "".join(sources), re.MULTILINE))
    kernels = (f"namespace kernel_{number} {{\n{source}}}\n" for number, source in enumerate(sources, 1))
    return "\n".join([*system_headers, *kernels])


def inline_headers(source: str, simulated: bool = False) -> str:
    """Replace each `#include "..."` with the header's text. `simulated` takes the simulator's own from host/."""

    def text(found: re.Match[str]) -> str:
        replaced = simulated and found[1] in ("amdgcn.hpp", "lanes.hpp")
        return inline_headers(header(f"host/{found[1]}" if replaced else found[1]), simulated)

    return re.sub(r'^#include "([\w.]+)"\n', text, source, flags=re.MULTILINE)
