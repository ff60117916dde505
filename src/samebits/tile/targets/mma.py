"""The target for sm_80 and later. It fetches with cp.async, some steps ahead, and multiplies with mma.sync."""

import functools

import numpy as np

from samebits.perf import banks
from samebits.perf.chips import limits
from samebits.perf.occupancy import most_registers
from samebits.tile.compiler.placement import Fetch, with_inlined
from samebits.tile.compiler.schedule import Schedule
from samebits.tile.language.ir import LONG_RUN, LoopOp, MmaOp, ReduceOp, StageOp, StoreOp
from samebits.tile.language.program import Program
from samebits.tile.targets.nvidia import NvidiaEmitter, instruction_k, ptx_types

_INSTRUCTION = """struct {name} {{
  static INLINE void issue(float* upper, float* lower, uint4 a, unsigned b0, unsigned b1) {{
    asm("mma.sync.aligned.m16n8k{k}.row.col.f32.{a}.{b}.f32 "
        "{{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%0, %1, %2, %3}};"
        : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
  }}
}};
"""


@functools.cache
def swizzle_for(width: int) -> tuple[int, int]:
    """Return the shift and mask with which neither ldmatrix nor cp.async has a bank conflict in panels this wide."""
    access, lanes = banks.access_named("nvidia", "b128"), np.arange(32)
    found = banks.search([banks.Pattern.of(access, [lanes % 8 * width + lanes // 8 % 2 * 16, lanes * 16])], width)
    assert found
    (shift,) = {b - a for a, b in found.terms}
    return shift, sum(1 << a for a, _ in found.terms)


class MmaEmitter(NvidiaEmitter):
    instruction, header = "mma", "mma.cuh"

    def __init__(self, program: Program, schedule: Schedule, shared_limit: int) -> None:
        super().__init__(program, schedule, shared_limit)
        self.check_room(most_registers(limits("sm_80"), self.threads))
        self.has_runs = program.has_long_rows or self._may_choose_runs()

    def warps_down(self) -> int:
        rows, warps = self.schedule.rows, self.schedule.warps
        return warps if self.program.is_pointwise and rows % (self.slab * warps) == 0 else super().warps_down()

    def _may_choose_runs(self) -> bool:
        """Whether a thread may hold runs of eight columns in place of a product's two, and will store them whole."""
        wide = [op for op in self.program.ops if op.shape[1] != 1]
        stores = [op for op in wide if isinstance(op, StoreOp)]
        fits = all(self.counts(op)[1] % LONG_RUN == 0 for op in wide)
        return self.program.is_pointwise and fits and all(map(self.is_aligned, stores))

    def layout(self) -> list[str]:
        return super().layout() or ([f"#define RUN {LONG_RUN}"] if self.has_runs else [])

    def shared_type(self, stage: StageOp) -> str:
        panels = self.panels[stage]
        return "Shared<{}, {}, {}, {}, {:#x}>".format(*panels, *swizzle_for(panels.width))

    def kernel(self) -> None:
        self.write("const int warp = threadIdx.x / 32;")
        with self.tiles():
            if self.program.has_long_rows and self.across == 1 and not self.rings:
                # No warp waits for another, so one whose rows are all past the grid may leave.
                self.write(f"if (grid.row + warp >= {self.integer(self.program.grid.rows)}) continue;")
            self.compute()
            if not (self.schedule.persistent or self.folded()):
                self.write("break;  // so the compiler keeps nothing in registers for a next tile")

    def reduce(self, op: ReduceOp) -> None:
        """The compiler would keep a long tile's widened values for its next use, in twice the registers."""
        super().reduce(op)
        read = dict.fromkeys(x for each in with_inlined(self.program, op.inputs[0]) for x in (each, *each.inputs))
        for x in (x for x in read if x in self.held and self.packed(x) and self.program.has_long_rows):
            if self.program.position[self.program.users[x][-1]] > self.program.position[op]:
                self.write(f"keep_packed({self.name_of(x)});")

    def store(self, op: StoreOp) -> None:
        if not (self.has_runs and self.is_aligned(op)):
            return super().store(op)
        call = "store_runs<{}, {}>".format(*self.counts(op))
        return self.write_call(
            f"{call}({self.array(op.window.array)}, {self.places(op)}, ", op.inputs[0], narrowed=True
        )

    def _tiles(self, fetch: Fetch) -> dict[StageOp, str]:
        ring = self.ring_of[fetch]
        slot = f" + step % {self.schedule.stages} * {self.slot_sizes[ring]}" if fetch.loop else ""
        return self.shared_tiles(fetch, f"shared_address({self.starts[ring]}{slot})")

    def _start(self, fetch: Fetch) -> None:
        for op, tile in self._tiles(fetch).items():
            corner = ", ".join(self.corner(op.window))
            self.write(f"fetch<{self.threads}>({tile}, {self.array(op.window.array)}, {{{corner}}});")

    def stage(self, fetch: Fetch) -> None:
        self.note(fetch.stages[0])
        if not fetch.loop:
            self.write("__syncthreads();")
            self._start(fetch)
            self.write("commit();", "receive<0>();")
        self.name_tiles(self._tiles(fetch))

    def loop(self, op: LoopOp) -> None:
        """Write the loop's fetches as a lambda of the step, and call it `stages - 1` steps ahead."""
        steps, ahead = f"steps{op.number}", f"ahead{op.number}"
        fetches, lead = [fetch for fetch in self.ring_of if fetch.loop is op], self.schedule.stages - 1
        self.write(f"const int {steps} = {self.integer(op.steps)};")
        if fetches:
            with self.block(f"const auto {ahead} = [&](int step) __attribute__((always_inline))", "};"):
                with self.block(f"if (step < {steps})"):
                    for fetch in fetches:
                        self._start(fetch)
                self.write("commit();")
            self.write("__syncthreads();", f"for (int step = 0; step < {lead}; step++) {ahead}(step);")
        self.write("#pragma unroll 1")
        with self.block(f"for (int step = 0; step < {steps}; step++)"):
            if fetches and lead:
                self.write(f"receive<{lead - 1}>();", f"{ahead}(step + {lead});")
            elif fetches:
                self.write("__syncthreads();", f"{ahead}(step);", "receive<0>();")
            self.body(op)
            self.carry(op)

    def mma(self, op: MmaOp) -> None:
        k, (a, b) = instruction_k(op), ptx_types(op)
        name = f"m16n8k{k}_{a}_{b}_f32"
        self.definitions[name] = _INSTRUCTION.format(name=name, k=k, a=a, b=b)
        self.accumulator(op)
        self.write(f"multiply<{name}, {op.k // k}>({self.name_of(op)}, {self.operands(op)});")
