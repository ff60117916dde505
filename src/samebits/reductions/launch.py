"""How PyTorch's CUDA reduction kernel shares one output's inputs among threads, and how it adds them up.

The rules are those of `Reduce.cuh` in PyTorch 2.10 to 2.13.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from samebits.base.checks import check_choice, check_range
from samebits.base.errors import BadValue
from samebits.base.wording import amount
from samebits.formats.arrays import Array
from samebits.reductions.shape import ReductionShape
from samebits.reductions.tree import ABSENT, WARP, Deal, Fold, Merges, Tree, fold_by_alignment

_BLOCK_THREADS = 512
_POWERS_OF_TWO = tuple(1 << power for power in range(10))
_SHORTEST_VECTORISED_ROW = 128
_FEWEST_VALUES, _MOST_VALUES = 16, 256  # what the kernel aims to give each thread


@dataclass(frozen=True)
class ThreadTree:
    """The threads that compute one output.

    Attributes:
        accumulators: The number of running sums that each thread keeps.
        vectorised: Whether a thread loads vectors of neighbouring inputs, with one input for each running sum.
        width: The number of a block's threads, along x, that serve the output.
        height: The same along y.
        blocks: The number of blocks that serve it.
    """

    accumulators: int
    vectorised: bool = False
    width: int = 1
    height: int = 1
    blocks: int = 1

    def __post_init__(self) -> None:
        check_range("accumulators", self.accumulators, 1, 16)
        if self.vectorised:  # the inputs at a row's ragged ends each need a thread
            check_range("width", self.width, self.accumulators, _BLOCK_THREADS)
        check_choice("width", self.width, _POWERS_OF_TWO)
        check_choice("height", self.height, _POWERS_OF_TWO)
        check_range("blocks", self.blocks, 1, 1 << 16)

    @property
    def threads(self) -> int:
        return self.width * self.height * self.blocks

    def __str__(self) -> str:
        text = f"{self.width} x {self.height} threads an output"
        if self.blocks > 1:
            text += f" in each of {self.blocks} blocks"
        if self.vectorised:
            return f"{text}, loading vectors of {self.accumulators}"
        return f"{text}, with {amount(self.accumulators, 'running sum')} each"


def choose_tree(shape: ReductionShape, vector: int, accumulators: int, resident: Callable[[int], int]) -> ThreadTree:
    """Return the tree that PyTorch launches.

    Args:
        shape: The reduction.
        vector: The number of inputs that a thread loads at once, where it can.
        accumulators: The number of running sums that a thread keeps otherwise.
        resident: Given a block's number of threads, it returns how many such blocks the GPU runs at once.
            Only long rows need it.
    """
    is_one_dense_run = len(shape.reduced) == 1 and shape.reduced[0].stride == 1
    vectorised = shape.is_inner and is_one_dense_run and shape.inputs >= _SHORTEST_VECTORISED_ROW
    outputs_at_once = _outputs_at_once(shape)
    output_groups = shape.outputs // outputs_at_once
    if shape.is_inner:
        along_x, along_y = shape.inputs // (vector if vectorised else 1), output_groups
    else:
        along_x, along_y = output_groups, shape.inputs

    most_threads = _BLOCK_THREADS // outputs_at_once
    block_height = min(power_of_two_in(along_y), most_threads // min(power_of_two_in(along_x), WARP))
    block_width = min(power_of_two_in(along_x), most_threads // block_height)

    width = block_width if shape.is_inner else 1
    y_shares_outputs = math.ceil(shape.inputs / width) >= min(_FEWEST_VALUES * block_height, _MOST_VALUES)
    height = block_height if y_shares_outputs else 1

    blocks = 1
    values = math.ceil(shape.inputs / (width * height))
    if y_shares_outputs and values >= _MOST_VALUES:
        grid = math.ceil(output_groups / (block_width // width))
        full_grid = resident(block_width * block_height)
        if grid <= full_grid:
            blocks = min(math.ceil(full_grid / grid), math.ceil(values / _FEWEST_VALUES))
            blocks = max(blocks, math.ceil(values / _MOST_VALUES))
    return ThreadTree(vector if vectorised else accumulators, vectorised, width, height, blocks)


def _outputs_at_once(shape: ReductionShape) -> int:
    """A thread computes up to four neighbouring outputs, if it can load their inputs as one aligned vector."""
    if shape.is_inner or shape.kept[0].stride != 1:
        return 1
    other_strides = [run.stride for run in (*shape.reduced, *shape.kept[1:])]
    return math.gcd(4, shape.start, shape.kept[0].size, *other_strides)


def power_of_two_in(count: int) -> int:
    """Return the largest power of two that is not above `count`."""
    return 1 << (count.bit_length() - 1)


def reduce(kind: Fold, x: Array, shape: ReductionShape, launch: ThreadTree) -> Array:
    """Reduce an array of fp32, fp16 or bf16 as these threads would. The result has a row for each output."""
    if launch.threads > shape.inputs:
        raise BadValue(f"expected at most one thread for each of {shape.inputs:,} inputs, found {launch.threads:,}")
    tree_for = functools.partial(_tree, launch, shape.inputs)
    if not launch.vectorised:
        return tree_for(0).fold(kind, shape.as_rows(x))
    return fold_by_alignment(kind, shape.as_rows(x), shape.row_starts() % launch.accumulators, tree_for)


def one_tree(shape: ReductionShape, launch: ThreadTree) -> Tree | None:
    """Return the tree that `reduce` uses for every row, unless the rows' alignments give them different ones."""
    misalignments = set((shape.row_starts() % launch.accumulators).tolist()) if launch.vectorised else {0}
    return _tree(launch, shape.inputs, *misalignments) if len(misalignments) == 1 else None


@functools.lru_cache(maxsize=256)
def _tree(launch: ThreadTree, length: int, misalignment: int) -> Tree:
    """Return the tree for inputs that start so many places past the start of a vector."""
    threads, each = launch.threads, launch.accumulators
    slots = np.arange(threads * each)
    if launch.vectorised:
        # An input before the first whole vector goes to the thread whose number is its place in its own vector, and
        # so does one after the last. Both join that thread's first running sum.
        head = -misalignment % each
        body = (length - head) // each * each
        deals = [
            Deal(head, each - misalignment, first=misalignment * each, stride=each),
            Deal(body, len(slots)),
            Deal(length - head - body, each, stride=each),
        ]
        by_thread = slots.reshape(threads, each)
    else:
        deals, by_thread = [Deal(length, len(slots))], slots.reshape(each, threads).T

    # Within a block, the threads merge along x and then y. The blocks' results then merge along y and then x.
    merges = Merges()
    by_block = merges.in_order(by_thread).reshape(launch.blocks, launch.height, launch.width)
    blocks = merges.by_halves(merges.by_halves(by_block))
    blocks = np.pad(blocks, (0, -launch.blocks % (launch.height * launch.width)), constant_values=ABSENT)
    last_block = merges.in_order(blocks.reshape(-1, launch.height * launch.width).T)
    merges.by_halves(merges.by_halves(last_block.reshape(launch.height, launch.width).T))
    return Tree(len(slots), deals, merges)
