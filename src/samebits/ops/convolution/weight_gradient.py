"""The gradient of a convolution's weight. Each element is one long sum, over the images and the places in them."""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np

from samebits.capture.kernels import ProfiledKernel
from samebits.formats.arrays import Array, differing, words_of
from samebits.formats.format import FP32, TF32, Format, as_format
from samebits.ops.base.operator import Recipe, Target
from samebits.ops.convolution.computing import MOST_TERMS, summed, windows_of
from samebits.ops.convolution.geometry import Geometry
from samebits.ops.convolution.kernels import MOST_SEGMENTS, Segments, cublas_plans, tile_of
from samebits.plans.call import Call
from samebits.plans.plan import Plan, Split

_TRIAL_OUTPUTS = 64
_WARP, _MOST_WARPS = 32, 8
_BY_A_WARP = Plan((Split(1, _WARP, folds=(16, 8, 4, 2)),), "fma")
_BY_A_BLOCK = Plan((Split(1, 128, folds=(64, 32, 16, 8, 4, 2)),), "fma")
_IN_SLICES = Plan((Split(4096),), "fma")
_AT_ANY_SIZE = (_BY_A_WARP, _BY_A_BLOCK, _IN_SLICES)


@dataclass(frozen=True, kw_only=True)
class WeightRecipe(Recipe):
    """The terms are in the order of the images, their rows and their columns.

    Attributes:
        images: With `together`, the plan sums all the terms. With `apart` or `rounded`, it sums each image's, and those
            sums are added in order, after being rounded to the result's format in the second case. With `warps`, up to
            eight warps take the images in turn. With `atomics`, there is no fixed order.
        segments: If there are any, the plan sums each of them.
    """

    plan: Plan
    images: Literal["together", "apart", "rounded", "warps", "atomics"] = "together"
    segments: Segments | None = None

    def __str__(self) -> str:
        text = f"{self.plan}, in {self.segments}" if self.segments else str(self.plan)
        return text if self.images == "together" else f"{text}, with the images {self.images}"

    def for_other_sizes(self) -> Self:
        """Return the recipe without the splits whose number changes from one size to the next."""
        splits = self.plan.splits if self.plan in _AT_ANY_SIZE else ()
        return replace(self, plan=replace(self.plan, splits=splits), segments=None)

    def races(self, sizes: Geometry) -> bool:
        return self.images == "atomics"


DEPTHWISE = WeightRecipe(plan=_BY_A_WARP, images="warps")
"""The order of PyTorch's own kernel."""


def _sums(a: Array, b: Array, recipe: WeightRecipe, target: Target) -> Array:
    """Return a @ b.mT, where the last two axes of each, the images and their places, are taken as one."""
    (batch, places), outer = a.shape[-2:], list[Split]()
    if recipe.images == "warps":
        a, b = (np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -places % _WARP)]) for x in (a, b))
        outer = [Split(a.shape[-1], _MOST_WARPS, folds=(4, 2))]
    elif recipe.images != "together" and batch > 1:
        outer = [Split(places, partial=as_format(a.dtype) if recipe.images == "rounded" else FP32)]
    a, b = (x.reshape(*x.shape[:-2], -1) for x in (a, b))
    return summed(a, b.mT, replace(recipe.plan, splits=(*outer, *recipe.plan.splits)), recipe.segments, target)


def compute(upstream: Array, x: Array, out: Array, sizes: Geometry, recipe: WeightRecipe, target: Target) -> None:
    """Fill `out`, for a few of the window's places at a time. All three arrays have four axes in PyTorch's order."""
    a = np.ascontiguousarray(upstream.swapaxes(0, 1)).reshape(
        sizes.groups, -1, sizes.batch, math.prod(sizes.result_size)
    )
    windows = windows_of(x, sizes, slice(0, sizes.result_size[0]))
    at_once = max(1, MOST_TERMS // (a[0, 0].size * sizes.channels))
    for row, first in np.ndindex(sizes.window[0], -(-sizes.window[1] // at_once)):
        columns = slice(first * at_once, (first + 1) * at_once)
        b = words_of(windows)[..., row, columns, :].transpose(3, 5, 4, 0, 1, 2).reshape(sizes.groups, -1, *a.shape[2:])
        own = words_of(out)[:, :, row, columns]
        own[...] = words_of(_sums(a, b.view(x.dtype), recipe, target)).reshape(own.shape)


def tester(upstream: Array, x: Array, out: Array, sizes: Geometry, target: Target) -> Callable[[WeightRecipe], bool]:
    """Return a function that says whether a recipe gives a sample of `out`."""
    rng, shape = np.random.default_rng(0), (_TRIAL_OUTPUTS, 1, sizes.batch, -1)
    filter, channel, row, column = places = tuple(rng.integers(size, size=_TRIAL_OUTPUTS) for size in out.shape)
    windows = np.moveaxis(windows_of(x, sizes, slice(0, sizes.result_size[0])), (0, 1, 2), (4, 5, 6))
    a = upstream.swapaxes(0, 1)[filter].reshape(shape)
    b = windows[filter // (sizes.filters // sizes.groups), row, column, channel].reshape(shape)
    return lambda recipe: not differing(target.within(_sums, a, b, recipe, target).ravel(), out[places]).any()


def recipes_for(launches: Sequence[ProfiledKernel], sizes: Geometry, format: Format) -> Iterator[WeightRecipe]:
    """Yield the recipes that these launches may follow, likeliest first."""
    for launch in launches:
        name, tile = launch.name, tile_of(launch.name)
        if "conv_depthwise2d" in name:
            yield DEPTHWISE
        elif "wgrad_alg0" in name:
            is_alone = launch.grid[2] == 1 or launch.grid[2] == sizes.batch == 2  # two sums add alike in either order
            yield WeightRecipe(plan=Plan(instruction="fma"), images="rounded" if is_alone else "atomics")
        elif "wgrad_alg1" in name:
            yield from (WeightRecipe(plan=plan) for plan in (_IN_SLICES, Plan(instruction="fma")))
        elif "conv1D" in name:
            yield WeightRecipe(plan=_BY_A_BLOCK, images="apart")
        elif "grouped_direct" in name:
            yield WeightRecipe(plan=_BY_A_WARP)
        elif tile and "wgrad" in name.lower() and "depthwise" not in name:
            yield from _recipes_of_tiles(launch, tile, sizes, format)
    yield from _recipes_of_cublas(launches, sizes, format)


def _recipes_of_tiles(launch: ProfiledKernel, tile: int, sizes: Geometry, format: Format) -> Iterator[WeightRecipe]:
    """Hopper's kernels cut float32 to tf32, and may have segments. In others, blocks and warps take turns."""
    name, steps = launch.name, -(-sizes.batch * math.prod(sizes.result_size) // tile)
    if name.startswith("sm90"):
        plan = Plan(conversion="toward_zero" if format == FP32 else None)
        if "segment_k_on" not in name:
            yield WeightRecipe(plan=plan)
            return
        yield from (
            WeightRecipe(plan=plan, segments=Segments(tile, n)) for n in range(2, min(steps, MOST_SEGMENTS) + 1)
        )
        return
    warps = re.search(r"warpsize\dx\dx([2-8])", name)
    inner, choices = (Split(tile // int(warps[1]), int(warps[1])),) if warps else (), [tuple[Split, ...]()]
    if (slices := min(launch.grid[2], steps)) > 1:
        orders: Any = "ascending", "last_first"
        choices += [(Split(tile, slices, order=order, running=each),) for order in orders for each in (FP32, format)]
    roundings: Any = ("nearest_away", "nearest_even") if format == FP32 and "ffma" not in name else (None,)
    for splits, rounding in itertools.product(choices, roundings):
        if "f32f32_tf32f32" in name and format != FP32:  # it widens 16-bit operands, and so takes only 8 at once
            yield WeightRecipe(plan=Plan(splits + inner, "mma", 8))
        yield WeightRecipe(plan=Plan(splits + inner, "fma" if "ffma" in name else None, conversion=rounding))


def _recipes_of_cublas(launches: Sequence[ProfiledKernel], sizes: Geometry, format: Format) -> Iterator[WeightRecipe]:
    """With a window of one place, cuDNN may hand cuBLAS one product, or one for each image."""
    if sizes.taps > 1 or sizes.groups > 1:
        return
    is_by_image = any(re.search("reduce_wgrad", launch.name) for launch in launches)
    batch, terms = sizes.batch if is_by_image else 1, sizes.batch * math.prod(sizes.result_size)
    operation: Any = "linear" if is_by_image else "mm"  # in the first case, the terms lie side by side in both operands
    choices: Any = ("apart", "rounded") if is_by_image else ("together",)
    for m, n in ((sizes.filters, sizes.channels), (sizes.channels, sizes.filters)):
        dtype = TF32 if format == FP32 else format
        call = Call(operation, m, n, terms // batch, dtype, batch=batch, transposed_a=not is_by_image)
        yield from (WeightRecipe(plan=plan, images=each) for plan in cublas_plans(call, launches) for each in choices)
