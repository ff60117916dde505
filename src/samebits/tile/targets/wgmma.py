"""The Hopper target. One loader thread fetches tiles with TMA, while groups of four warps compute with wgmma.

wgmma is asynchronous. A product is started where the program asks for it, and awaited where its result is first read,
so whatever lies between the two overlaps it. The slots that hold its operands are released after that wait.
"""

import textwrap
from collections.abc import Iterable
from typing import NamedTuple

from samebits.base.wording import listed
from samebits.formats.format import FP32
from samebits.tile.compiler import placement
from samebits.tile.compiler.placement import Fetch, Panels, Ring
from samebits.tile.compiler.schedule import Schedule, Unfit, length_of
from samebits.tile.compiler.writer import boolean
from samebits.tile.language.ir import ElementwiseOp, LoadOp, LoopOp, MemoryOp, MmaOp, StageOp, StoreOp, TileOp
from samebits.tile.language.program import Program
from samebits.tile.targets.facts import WGMMA_REGISTERS
from samebits.tile.targets.nvidia import NvidiaEmitter, instruction_k, ptx_types

_BESIDE_INSTRUCTION = 32  # registers beside one instruction's results; all must fit in those the kernel starts with
_BUFFER = 2048  # the bytes of shared memory through which a warp stores one panel


class TensorMap(NamedTuple):
    """A TMA descriptor that the kernel needs: it moves boxes of `lines` x `width` bytes to or from an array.

    If it `is_clipped`, a box has no more lines than the grid has rows.
    """

    array: int
    lines: int
    width: int
    is_clipped: bool = False


class _Running(NamedTuple):
    """Products that may still be running: their variables, and each ring that they read last with its release."""

    results: tuple[str, ...]
    releases: list[tuple[Ring, str]]


def is_clipped(program: Program, stage: StageOp, schedule: Schedule) -> bool:
    """Return whether a grid that is lower than one tile fetches only its own rows of this shared tile.

    TMA is slow to fill lines with zeros. The tile's other rows then hold anything, but no row of a result depends on
    another, and theirs are never stored.
    """
    return stage.shape[1 - placement.contiguous_axis(program, stage)] == "rows" and schedule.cluster[1] == 1


def _wrapper(name: str, shape: str, count: int, in_registers: bool, transposed: list[bool]) -> str:
    """Return a C++ struct that issues one wgmma. Its inline assembly has to name all `count` result registers."""
    results = [f'"+f"({"lower" if i & 2 else "upper"}[{i // 4 * 2 + i % 2}])' for i in range(count)]
    inputs = [*([f'"r"(a.{x})' for x in "xyzw"] if in_registers else ['"l"(a)']), '"l"(b)', '"r"(add)']
    *d, b, add = (f"%{i}" for i in range(count + len(inputs)))
    a = f"{{{', '.join(d[count:])}}}" if in_registers else d[count]
    flags = "".join(f", {int(x)}" for x in transposed)
    text = f"{{ .reg .pred p; setp.ne.b32 p, {add}, 0; wgmma.mma_async.sync.aligned.{shape} "
    text += f"{{{', '.join(d[:count])}}}, {a}, {b}, p, 1, 1{flags}; }}"
    lines = [f'"{line} "' for line in textwrap.wrap(text, 108)]
    lines += [*textwrap.wrap(": " + ", ".join(results), 112), f": {', '.join(inputs)});"]
    kind = "uint4" if in_registers else "unsigned long long"
    head = f"  static INLINE void issue(float* upper, float* lower, {kind} a, unsigned long long b, int add) {{"
    return "\n".join([f"struct {name} {{", head, "    asm volatile(", *(" " * 8 + x for x in lines), "  }", "};\n"])


class WgmmaEmitter(NvidiaEmitter):
    """Writes the program twice: its loops and fetches for the loader, and the rest for the computing warps.

    Shared memory holds the rings, then each warp's buffers for stores, then two barriers for each slot.
    """

    instruction, header = "wgmma", "wgmma.cuh"

    def __init__(self, program: Program, schedule: Schedule, shared_limit: int) -> None:
        if schedule.warps not in WGMMA_REGISTERS:
            raise Unfit(f"wgmma takes {listed(WGMMA_REGISTERS)} warps, not {schedule.warps}")
        super().__init__(program, schedule, shared_limit)
        self.maps: dict[TensorMap, str] = {}
        self._running: list[_Running] = []
        self._overlapped: list[str] = []  # the tiles computed while a product runs, which must stay before its wait
        self._promotions = {op: total for op in program.of_kind(MmaOp) if (total := self._promotion(op))}
        shares = WGMMA_REGISTERS[schedule.warps][: None if program.grid.columns is None else 1]
        self.loader_registers, self.own_registers = next(
            (x for x in shares if x[1] >= self.registers_needed), shares[-1]
        )
        self.threads += 128 if self.loader_registers else 32
        # Warps trade registers once they run, so each thread must start with its share of the total.
        registers = 128 * self.loader_registers + 32 * schedule.warps * self.own_registers
        self.least_registers = registers // self.threads if self.loader_registers else 0
        self._allocate()
        self._check()

    def _allocate(self) -> None:
        """Add the buffers for TMA stores, as many as fit, and the barriers to shared memory."""
        schedule = self.schedule
        stores = (op for op in self.program.of_kind(StoreOp) if self.is_aligned(op) and self.packed(op))
        self._tma_stores = {op: Panels.of(16, 2 * length_of(op.shape[1], schedule), schedule) for op in stores}
        barriers = 16 * sum(ring.depth(schedule) for ring in self.rings)
        wanted = sum(self.counts(op)[0] // 2 * each.length // each.width for op, each in self._tma_stores.items())
        room = (self.shared_limit - self.shared - barriers) // (_BUFFER * schedule.warps)
        self._outbox, self._buffers = self.shared, min(wanted, max(1, min(room, 8)))
        self._barriers = self.shared + self._buffers * _BUFFER * schedule.warps
        self.shared = self._barriers + barriers

    def _check(self) -> None:
        schedule = self.schedule
        if schedule.cluster[1] > 1 and self.program.grid.columns is None:
            raise Unfit(f"the grid has no columns, so a cluster must be 1 block across, not {schedule.cluster[1]}")
        if any(panels.lines % (8 * self._sharers(op)) for op, panels in self.panels.items()):
            raise Unfit(f"each block of a {schedule.cluster} cluster must fetch a multiple of 8 of a tile's lines")
        self.check_room(self.own_registers)
        widest = max((length_of(op.shape[1], schedule) for op in self.program.of_kind(MmaOp)), default=0)
        if self.least_registers and widest // 2 + _BESIDE_INSTRUCTION > self.least_registers:
            raise Unfit(f"{schedule.warps} warps start with too few registers for a product {widest} columns wide")

    def warps_down(self) -> int:
        return self.schedule.warps

    def _sharers(self, stage: StageOp) -> int:
        """Return how many blocks of a cluster need the same tile. Blocks side by side have the same rows."""
        down, across = self.schedule.cluster
        return across if "rows" in stage.shape else down

    def _promotion(self, op: MmaOp) -> TileOp | None:
        """Return the addition if op is in `c + mma(a, b)`. Done one slab at a time, that needs few registers."""
        total, *others = self.program.users[op]
        adds = isinstance(total, ElementwiseOp) and total.function == "add"
        follows = self.program.position[total] == self.program.position[op] + 1
        whole = all(x in self.held and x.shape == op.shape for x in (total, *total.inputs))
        return total if adds and follows and whole and not op.c and not others else None

    def registers(self, op: TileOp) -> int:
        return 2 * self.counts(op)[1] if op in self._promotions else super().registers(op)

    def parameters(self) -> list[str]:
        return super().parameters() + [f"const __grid_constant__ TensorMap {name}" for name in self.maps.values()]

    def _ring(self, ring: Ring) -> str:
        return f"ring{self.rings.index(ring)}"

    def _slot(self, fetch: Fetch) -> str:
        return f"slot{self.program.position[fetch.stages[0]]}"

    def _map(self, op: StageOp | StoreOp) -> str:
        """Return the parameter that holds an operation's TMA descriptor, adding it if it is new."""
        if isinstance(op, StageOp):
            lines, width = self.panels[op].lines // self._sharers(op), self.panels[op].width
            wanted = TensorMap(op.window.array, lines, width, is_clipped(self.program, op, self.schedule))
        else:
            lines, _, width = self._tma_stores[op]
            wanted = TensorMap(op.window.array, lines, width)
        return self.maps.setdefault(wanted, f"map{len(self.maps)}")

    def _coordinates(self, op: MemoryOp, prefix: str) -> str:
        """Return a window's corner as TMA takes it, with the contiguous axis first."""
        corner = self.corner(op.window, prefix)[::-1]
        if self.program.arrays[op.window.array].layout == "column_major":
            corner[:2] = reversed(corner[:2])
        return f"Place<{len(corner)}>{{{', '.join(corner)}}}"

    def kernel(self) -> None:
        warps, barriers = self.schedule.warps, self._barriers
        self.write("const int warp = uniform(threadIdx.x / 32), group = warp / 4;")
        self.write("const unsigned memory = uniform(shared_address(0));")
        for ring in self.rings:
            stages, depth = ring.fetches[0].stages, ring.depth(self.schedule)
            filled = sum(self.panels[op].lines * self.panels[op].length for op in stages)
            blocks = self.schedule.blocks if any(self._sharers(op) > 1 for op in stages) else 1
            numbers = f"{self.starts[ring]}, {depth}, {self.slot_sizes[ring]}, {filled}, {barriers}, {blocks}"
            self.write(f"Ring<{numbers}> {self._ring(ring)}{{memory}};")
            barriers += 16 * depth
        maps = dict.fromkeys([*map(self._map, self.panels), *map(self._map, self._tma_stores)])
        with self.block(f"if (warp == {warps} && elected())"):
            self.write(*(f"prefetch({name});" for name in maps))
            self.write(*(f"{self._ring(ring)}.prepare();" for ring in self.rings))
        self.write("start();")
        with self.block(f"if (warp >= {warps})"):
            if self.loader_registers:
                self.write(f"shrink_to<{self.loader_registers}>();")
            with self.block(f"if (warp == {warps} && elected())"):
                with self.tiles():
                    self._produce(None)
                self.write(*(f"{self._ring(ring)}.drain();" for ring in self.rings))
        with self.block("else"):
            self._consume()

    # The loader

    def _produce(self, loop: LoopOp | None) -> None:
        for op in (op for op in self.program.ops if op.loop is loop):
            if isinstance(op, StageOp) and op in self.fetches:
                self._start(self.fetches[op])
            elif isinstance(op, LoopOp):
                self.write("#pragma unroll 1")
                with self.block(f"for (int step = 0, steps = {self.integer(op.steps)}; step < steps; step++)"):
                    self._produce(op)

    def _start(self, fetch: Fetch) -> None:
        slot = self._slot(fetch)
        clipped = sum(self.panels[op].length for op in fetch.stages if is_clipped(self.program, op, self.schedule))
        missing = f"{clipped} * maximum(ROWS - {self.integer(self.program.grid.rows)}, 0)" if clipped else ""
        self.write(f"const Slot {slot} = {self._ring(self.ring_of[fetch])}.claim({missing});")
        for op, tile in self.shared_tiles(fetch, f"{slot}.address").items():
            apart = self.schedule.cluster[0] if "rows" in op.shape else 1  # between the ranks of blocks that share it
            arguments = f"{tile}, {slot}.full, {self._map(op)}, {self._coordinates(op, 'grid.')}"
            self.write(f"fetch<{op.element}, {self._sharers(op)}, {apart}>({arguments});")

    # The computing warps

    def _consume(self) -> None:
        if self.loader_registers:
            self.write(f"grow_to<{self.own_registers}>();")
        if self._tma_stores:
            self.write(f"Outbox<{self._buffers}> outbox{{memory + {self._outbox} + warp * {self._buffers * _BUFFER}}};")
        with self.tiles():
            self.compute()
            self._finish()
        if self._tma_stores:
            self.write("outbox.drain();")

    def _finish(self, count: int | None = None) -> None:
        """Wait for the oldest `count` running products, or for all, and release their slots."""
        if done := self._running[:count]:
            del self._running[:count]
            running = {name for each in self._running for name in each.results}
            results = dict.fromkeys(name for each in done for name in each.results if name not in running)
            self.write(*(f"pin({name});" for name in self._overlapped))
            self.write(f"finish<{len(self._running)}{', true' if self._overlapped else ''}>({', '.join(results)});")
            self.write(*(statement for each in done for _, statement in each.releases))
            self._overlapped = []

    def reading(self, ops: Iterable[TileOp]) -> None:
        names = set(map(self.name_of, ops))
        self._finish(max((n for n, each in enumerate(self._running, 1) if names & set(each.results)), default=0))

    def _receive(self, op: TileOp) -> None:
        """Wait for the fetches that op is the first to read."""
        for fetch, ring in self.ring_of.items():
            if fetch.first is op:
                self.write(f"const unsigned {self._slot(fetch)} = {self._ring(ring)}.receive();")
                self.name_tiles(self.shared_tiles(fetch, self._slot(fetch)))

    def _releases(self, op: TileOp) -> list[tuple[Ring, str]]:
        return [(ring, f"{self._ring(ring)}.release();") for fetch, ring in self.ring_of.items() if fetch.last is op]

    def stage(self, fetch: Fetch) -> None:
        """Wait for a product if running ones hold every slot of the ring, since the loader would block for ever."""
        ring = self.ring_of[fetch]
        holders = [n for n, each in enumerate(self._running, 1) for held, _ in each.releases if held is ring]
        if len(holders) >= (depth := ring.depth(self.schedule)):
            self._finish(holders[-depth])

    def loop(self, op: LoopOp) -> None:
        end, steps = self.program.ends[op], f"steps{op.number}"
        self._finish()
        self._receive(op)
        self.write(f"const int {steps} = {self.integer(op.steps)};", "#pragma unroll 1")
        with self.block(f"for (int step = 0; step < {steps}; step++)"):
            self.body(op)
            if runs_on := self._runs_on(op):
                self.write(f"finish<{len(self._running)}>();")
                self.write(*(f"if (step > 0) {text}" for each in self._running for _, text in each.releases))
            else:
                self._finish()
            self.carry(op)
        self._overlapped = []
        if runs_on:
            results = tuple(name for each in self._running for name in each.results)
            last = [(ring, f"if ({steps} > 0) {text}") for each in self._running for ring, text in each.releases]
            self._running = [_Running(results, last + self._releases(end))]
        else:
            self.write(*(text for _, text in self._releases(end)))

    def _runs_on(self, loop: LoopOp) -> bool:
        """Return whether a step's products may keep running into the next step.

        They may if they all read shared tiles, and accumulate in place into tiles that the loop carries.
        """
        moves, products = self.moves(loop).items(), [op for op in self.program.of_kind(MmaOp) if op.loop is loop]
        unmoved = {to for to, source in moves if to == source} - {source for to, source in moves if to != source}
        simple = all(isinstance(op.inputs[0], StageOp) and self.name_of(op) in unmoved for op in products)
        return simple and self.schedule.stages > 1 and len(self._running) == len(products) > 0

    def emit(self, op: TileOp) -> None:
        if op not in self._promotions.values():
            super().emit(op)
        if self._running and op in self.held and not isinstance(op, MmaOp | LoadOp) and op.element == FP32:
            self._overlapped.append(self.name_of(op))

    def mma(self, op: MmaOp) -> None:
        if total := self._promotions.get(op):
            self.reading(total.inputs)
            self._finish()
        if op.c:
            self.accumulator(op)
        else:
            self.write(f"{self.declaration(total or op)};")
        self._receive(op)
        if not isinstance(op.inputs[0], StageOp):
            self.write(f"pin({self.name_of(op.inputs[0])});")
        name, (rows, columns) = self.name_of(op), self.counts(op)
        call = f"multiply<{self._instruction(op)}, {op.k // instruction_k(op)}, {boolean(op.c)}>({name}, "
        call += f"{self.operand(op, 0, 'group * 64')}, {self.operand(op, 1, '0')}"
        if not total:
            self.write(f"{call});")
            self._running.append(_Running((name,), self._releases(op)))
            return
        c = self.name_of(next(x for x in total.inputs if x is not op))
        with self.block(f"UNROLLED for (int slab = 0; slab < {rows // 2}; slab++)"):
            self.write(f"Tile<float, 2, {columns}> {name};", f"{call}, slab);", f"finish<0>({name});")
            self.write(*(f"if (slab == {rows // 2 - 1}) {release}" for _, release in self._releases(op)))
            self.write(f"promote({self.name_of(total)}, {c}, {name}, slab);")

    def _instruction(self, op: MmaOp) -> str:
        """Define the wrapper for an mma's instruction, and return its name."""
        (a, b), k, n = ptx_types(op), instruction_k(op), length_of(op.shape[1], self.schedule)
        in_registers = not isinstance(op.inputs[0], StageOp)
        shared = (1,) if in_registers else (0, 1)
        transposed = [not placement.along_k(self.program, op, which) for which in shared if k == 16]  # fp8 has no flags
        letters = "".join("t" if x else "n" for x in transposed) or "nn"
        name = f"m64n{n}k{k}_{a}_{b}_{'r' if in_registers else ''}{letters}"
        self.definitions[name] = _wrapper(name, f"m64n{n}k{k}.f32.{a}.{b}", n // 2, in_registers, transposed)
        return name

    def store(self, op: StoreOp) -> None:
        if not (panels := self._tma_stores.get(op)):
            return super().store(op)
        rows, columns = self.counts(op)
        call = f"outbox.store<{op.element}, {rows}, {columns}, {panels.width}>"
        opening = f"{call}({self._map(op)}, {self._coordinates(op, 'warp_')}, "
        return self.write_call(opening, op.inputs[0], narrowed=True)
