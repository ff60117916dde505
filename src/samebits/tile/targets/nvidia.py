"""What both of NVIDIA's targets share."""

import functools

from samebits.tile.compiler.emitter import Emitter
from samebits.tile.language.ir import ArangeOp, CarriedOp, ElementwiseOp, LoadOp, MmaOp, TileOp
from samebits.tile.language.program import Program


def ptx_types(op: MmaOp) -> list[str]:
    """Return PTX's names for the formats of an mma's a and b."""
    return [x.format.name.replace("fp16", "f16") for x in op.inputs[:2]]


def instruction_k(op: MmaOp) -> int:
    """Return the K of one instruction, which always covers 32 bytes."""
    return 32 // op.inputs[0].format.itemsize


@functools.lru_cache(maxsize=256)
def _foldable(program: Program) -> frozenset[TileOp]:
    """Return the tiles whose values the compiler might know on some path.

    It would fold their exp2 into a constant, which has other bits than the GPU gives. Loads count, because they give
    a known zero outside the array, and so do masks, which have only two values.
    """
    found: set[TileOp] = set(program.of_kind(CarriedOp))
    for op in program.ops:
        known = [x in found for x in op.inputs]
        if isinstance(op, ElementwiseOp) and op.function == "where":
            known = [any(known[1:])]
        if op.element == "bool" or (all(known) and not isinstance(op, MmaOp)):
            found.add(op)
    return frozenset(found)


class NvidiaEmitter(Emitter):
    has_runs = False  # whether a thread holds runs of eight columns, and not pairs

    def formula(self, op: TileOp) -> str:
        if isinstance(op, ElementwiseOp) and op.function == "exp2" and op.inputs[0] in _foldable(self.program):
            return f"power_of_two(opaque({self.element(op.inputs[0])}))"
        if isinstance(op, ElementwiseOp) and op.function == "random" and self.has_runs:
            seed, row, column = op.inputs
            if isinstance(column, ArangeOp) and column.shape[1] != 1 and column.range.start == 0:
                # The compiler shares the rounds only if four columns name their quartet in the same words.
                quartet = f"({self.start(column.range, 'warp_')} + column_of(c / 4 * 4)) / 4u"
                return f"random_of_four({self.element(seed)}, {self.element(row)}, {quartet}, c % 4)"
        return super().formula(op)

    def define(self, op: TileOp, source: TileOp | None) -> None:
        if not (source is op and isinstance(op, LoadOp) and self.is_aligned(op)):
            return super().define(op, source)
        arguments = f"{self.name_of(op)}, {self.array(op.window.array)}, {self.places(op)}"
        piece = "uint4" if self.has_runs else {2: "unsigned", 4: "uint2"}[op.format.itemsize]
        return self.write(f"{self.declaration(op)};", f"load_pieces<{piece}>({arguments});")

    def qualifiers(self) -> str:
        cluster = f" __cluster_dims__({self.schedule.blocks})" if self.schedule.blocks > 1 else ""
        return f'extern "C" __global__ void __launch_bounds__({self.threads}, 1){cluster}'
