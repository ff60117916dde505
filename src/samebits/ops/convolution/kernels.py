"""The orders of cuDNN's kernels, and reading them from the names and grids that a profiler shows."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, NamedTuple

from samebits.base.checks import Checked, Within, check_range
from samebits.capture.kernels import ProfiledKernel, recipes_for
from samebits.formats.format import FP32, TF32, Format
from samebits.ops.base.operator import Recipe
from samebits.ops.convolution.geometry import Geometry
from samebits.plans.call import Call
from samebits.plans.kernels import plan_of
from samebits.plans.plan import Plan, Split

MOST_SEGMENTS = 32
_BY_CHANNEL = "ffma|depthwise_convolution|convolve_sgemm|conv2d_c1_k1|conv2d_grouped_direct|conv1D"
"""The kernels that use fused multiply-adds, and take one channel at a time."""


@dataclass(frozen=True)
class Segments(Checked):
    """How Hopper's kernels split a sum: into `count` nearly equal runs of whole tiles, the longer ones last.

    The runs' sums are taken from last to first. Up to eight are added in neighbouring pairs, and more in that order.
    """

    tile: Annotated[int, Within(1, 1024)]
    count: Annotated[int, Within(2, 1024)]

    def __str__(self) -> str:
        return f"{self.count} segments of whole {self.tile}s"

    def runs(self, terms: int) -> list[slice]:
        """Return the runs from last to first."""
        least, longer = divmod(-(-terms // self.tile), self.count)
        ends = itertools.accumulate([least] * (self.count - longer) + [least + 1] * longer, initial=0)
        return [slice(self.tile * first, self.tile * end) for first, end in itertools.pairwise(ends)][::-1]


@dataclass(frozen=True, kw_only=True)
class ConvolutionRecipe(Recipe):
    """The terms of an output are put in order, and are then summed by a plan, as those of a matrix product are.

    Attributes:
        channels: The kernel takes this many channels at each place of the window in turn, and then the next channels.
            The last ones are padded with zeros to whole instructions, or to this many. With 0 it takes them all,
            with no padding.
        woven: So many instructions share a run of terms. Each takes a quarter of its terms from each quarter of the
            run, as it does if the threads load their operands straight from global memory in long vectors.
        segments: If there are any, the plan sums each of them.
    """

    channels: int
    plan: Plan
    woven: int = 1
    segments: Segments | None = None

    def __post_init__(self) -> None:
        check_range("channels", self.channels, 0, 1024)
        check_range("woven", self.woven, 1, 8)

    def __str__(self) -> str:
        weaving = f" woven into {self.woven} instructions" if self.woven > 1 else ""
        cut = f", in {self.segments}" if self.segments else ""
        return f"{self.channels or 'all'} channels at a time{weaving}, {self.plan}{cut}"


def terms_at_once(format: Format) -> int:
    """Return the K of the matrix instructions that cuDNN uses."""
    return 32 // format.itemsize


def tile_of(name: str) -> int:
    """Return how many terms a kernel takes at each step, or 0 if its name does not tell."""
    found = re.search(r"(?:tilesize\d+x\d+x|(?:fprop|grad)_\w*?\d+x\d+_|GemmShapeILi\d+ELi\d+ELi)(\d+)", name)
    return int(found[1]) if found else 0


class Kernel(NamedTuple):
    """What decides a kernel's bits, in a form that also applies to other sizes.

    Attributes:
        arithmetic: Fused multiply-adds, with the bias added last or starting the sum. Or else the matrix unit, with the
            rounding of float32 operands to tf32. `as tf32` has 16-bit operands, but takes only 8 of them at once.
        channels: As in a recipe.
        woven: As in a recipe.
        slices: The number of parts into which the blocks of channels are split.
        slicing: Whether the parts take blocks in turn, and which is added first, or else are `Segments`.
    """

    arithmetic: Literal["fma", "fma from the bias", "nearest_even", "nearest_away", "as tf32"]
    channels: int
    woven: int = 1
    slices: int = 1
    slicing: Literal["ascending", "last_first", "runs"] = "ascending"

    def recipe(self, sizes: Geometry, format: Format) -> ConvolutionRecipe:
        """Return the recipe for a call. Kernels that sum it alike give equal recipes."""
        channels, segments = self.channels, None
        options: dict[str, Any] = {"bias": "start" if self.arithmetic == "fma from the bias" else "rounded"}
        if self.arithmetic.startswith("fma"):
            options["instruction"], padded = "fma", sizes.depth
        else:
            options |= {"instruction": "mma", "k": 8} if self.arithmetic == "as tf32" else {}
            options["conversion"] = self.arithmetic if format == FP32 else None
            padded = sizes.depth + -sizes.depth % terms_at_once(format)
        if self.slices > 1 and self.slicing == "runs":
            segments = Segments(channels, self.slices)
        elif self.slices > 1 and self.slicing != "runs" and sizes.depth > channels:
            options["splits"] = [Split(channels * sizes.taps, self.slices, order=self.slicing)]
        elif sizes.taps == 1 or channels >= padded == sizes.depth:
            channels = 0
        return ConvolutionRecipe(
            channels=min(channels, padded), plan=Plan(**options), woven=self.woven, segments=segments
        )


_USUAL = [
    Kernel("fma", 1),
    Kernel("fma", 0),
    *(Kernel(mode, channels) for mode in ("nearest_even", "nearest_away") for channels in (64, 32, 16, 8, 4, 0)),
]


def kernels_for(launches: Sequence[ProfiledKernel], format: Format) -> Iterator[Kernel]:
    """Yield the kernels that these launches may be, likeliest first, and then all the usual ones."""
    for launch in launches:
        name, tile = launch.name, tile_of(launch.name)
        rounding: Any = "nearest_away" if re.search("sm80_xmma_fprop|s1688fprop", name) else "nearest_even"
        if "f32f32_tf32f32" in name and format != FP32:
            rounding = "as tf32"
        if "conv_depthwise2d" in name:
            yield Kernel("fma from the bias", 1)
        elif re.search(_BY_CHANNEL, name):
            yield Kernel("fma", 1)
        elif "convolve_common_engine" in name:
            yield Kernel("fma", 0)
        elif "wo_smem" in name:
            yield from (Kernel(rounding, 0, woven) for woven in ((1,) if "aligna" in name else (2, 4, 8, 1)))
        elif re.search("nvjet|(?<!implicit_)gemm_", name):
            yield Kernel(rounding, 0)
        elif tile and "segment_k_on" in name:
            yield from (Kernel(rounding, tile, 1, count, "runs") for count in range(2, MOST_SEGMENTS + 1))
        elif tile:
            slices = launch.grid[2] if name.startswith("sm80") and "_g1_" in name else 1
            yield Kernel(rounding, tile, 1, slices)
            yield Kernel(rounding, tile, 1, slices, "last_first")
    yield from _USUAL


def cublas_plans(call: Call, launches: Sequence[ProfiledKernel]) -> Iterator[Plan]:
    """Yield the plans of each cuBLAS kernel among the launches. The launch after one may add up its splits."""
    for first in range(len(launches)):
        yield from (plan_of(kernel, call) for kernel in recipes_for(call, launches[first : first + 2]))


def recipes_of_cublas(
    launches: Sequence[ProfiledKernel], sizes: Geometry, format: Format
) -> Iterator[ConvolutionRecipe]:
    """Yield the recipes of a convolution with a window of one place, which cuDNN may hand to cuBLAS."""
    places = math.prod(sizes.result_size)
    for batch in dict.fromkeys((1, sizes.batch)) if sizes.taps == sizes.groups == 1 else ():
        shape = sizes.filters, places * sizes.batch // batch, sizes.channels
        for is_turned in (False, True):
            call = Call("mm", *shape, TF32 if format == FP32 else format, batch=batch, transposed_a=is_turned)
            for plan in cublas_plans(call, launches):
                yield ConvolutionRecipe(channels=0, plan=replace(plan, bias="rounded"))
