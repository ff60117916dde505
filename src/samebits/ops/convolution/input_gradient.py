"""The gradient of a convolution's input, which is itself a convolution of the result's gradient.

With a stride, each phase of the input meets only some of the window's places, and is a convolution of its own.
"""

import itertools
import math
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from samebits.base.checks import check_range
from samebits.capture.kernels import ProfiledKernel
from samebits.formats.arrays import Array, differing, words_of
from samebits.formats.format import FP32, Format, as_format
from samebits.gemm.products import matmul
from samebits.ops.base.operator import Target
from samebits.ops.convolution.computing import convolve, sampled
from samebits.ops.convolution.geometry import Geometry
from samebits.ops.convolution.kernels import (
    MOST_SEGMENTS,
    ConvolutionRecipe,
    Kernel,
    recipes_of_cublas,
    tile_of,
)
from samebits.plans.plan import Plan
from samebits.scalar.formulas import evaluate

_TRIAL_OUTPUTS, _TRIAL_PHASES, _TRIAL_CHANNELS = 256, 4, 4


@dataclass(frozen=True, kw_only=True)
class InputRecipe(ConvolutionRecipe):
    """Here the `channels` are the filters.

    Attributes:
        is_reversed: Whether the kernel takes the window's places from last to first.
        scattered: If it is not 0, the kernel takes this many places of the result at a time. For each of them and each
            place of the window, it sums over the filters. Those sums are added up for each element of the input that
            they reach, and then added to that element, which is rounded.
        has_atomics: Whether those last additions are in no fixed order.
    """

    is_reversed: bool = False
    scattered: int = 0
    has_atomics: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("scattered", self.scattered, 0, 1024)

    def __str__(self) -> str:
        if self.scattered:
            return "scattered by atomics" if self.has_atomics else f"scattered {self.scattered} places at a time"
        return f"{super().__str__()}{', the window reversed' if self.is_reversed else ''}"

    def for_other_sizes(self) -> Self:
        """Return the recipe without the splits, whose number changes from one size to the next."""
        return replace(self, plan=replace(self.plan, splits=(), k_tile=None), segments=None)

    def races(self, sizes: Geometry) -> bool:
        """Whether some element gets the sums of several places by atomics."""
        return self.has_atomics and any(phase.window != (1, 1) for phase, _ in _phases_of(sizes))


DEPTHWISE = InputRecipe(channels=1, plan=Plan(instruction="fma"))
"""The order of PyTorch's own kernel, and of most of cuDNN's that use fused multiply-adds."""


class _Axis(NamedTuple):
    """One phase along one axis: its part of the input and of the window, and where its last place first reads."""

    inputs: slice
    places: slice
    first: int


def _phases_of(sizes: Geometry) -> Iterator[tuple[Geometry, tuple[_Axis, ...]]]:
    """Yield the sizes of each phase's convolution, if it has any terms, and where it lies."""
    axes, gaps = [], []
    for size, window, stride, padding, gap in zip(*sizes[4:], strict=True):
        apart, own = stride // math.gcd(stride, gap), []
        for place in range(min(apart, window)):
            if (phase := (place * gap - padding) % stride) < size:
                places = range(place, window, apart)
                axis = _Axis(
                    slice(phase, size, stride),
                    slice(place, window, apart),
                    (phase + padding - places[-1] * gap) // stride,
                )
                own.append((axis, len(places), len(range(phase, size, stride))))
        axes.append(own)
        gaps.append(apart * gap // stride)
    for (down, height, rows), (across, width, columns) in itertools.product(*axes):
        read = rows + (height - 1) * gaps[0], columns + (width - 1) * gaps[1]
        steps = (1, 1), (0, 0), (gaps[0], gaps[1])
        yield (
            Geometry(sizes.batch, sizes.filters, sizes.channels, sizes.groups, read, (height, width), *steps),
            (down, across),
        )


def _as_convolutions(
    upstream: Array, weight: Array, out: Array, sizes: Geometry, recipe: InputRecipe
) -> Iterator[tuple[Array, Array, Array, Geometry, ConvolutionRecipe]]:
    """Yield for each phase the input, weight, view of `out`, sizes and recipe of a convolution that computes it."""
    each = sizes.filters // sizes.groups
    turned = (
        weight.reshape(sizes.groups, each, sizes.depth, *sizes.window).swapaxes(1, 2).reshape(-1, each, *sizes.window)
    )
    for phase, (down, across) in _phases_of(sizes):
        read = np.zeros(phase.input_shape, upstream.dtype)
        inside = upstream[:, :, max(down.first, 0) :, max(across.first, 0) :]
        room = read[:, :, max(-down.first, 0) :, max(-across.first, 0) :]
        shared = tuple(map(slice, map(min, inside.shape, room.shape)))
        words_of(room)[shared] = words_of(inside)[shared]
        filters, own = turned[:, :, down.places, across.places], out[:, :, down.inputs, across.inputs]
        if recipe.is_reversed:
            yield read, filters[:, :, ::-1, ::-1], own, phase, recipe
        else:
            yield read[:, :, ::-1, ::-1], filters, own[:, :, ::-1, ::-1], phase, recipe


def _scattered(upstream: Array, weight: Array, sizes: Geometry, run: int, target: Target) -> Array:
    """Return one image's gradient. A later place of the window reaches an element from an earlier run of the result."""
    (rows, columns), format = np.indices(sizes.result_size).reshape(2, -1), as_format(weight.dtype)
    a = upstream.reshape(sizes.groups, -1, len(rows)).mT
    latest, counts = np.full(sizes.size, -1), np.zeros(sizes.size, int)  # each element's run, and how many it has had
    parts: list[Array] = []  # for each of those counts, the elements' sums
    for place in np.ndindex(sizes.window):
        axes = zip((rows, columns), place, sizes.stride, sizes.dilation, sizes.padding, strict=True)
        down, across = (index * stride + own * gap - padding for index, own, stride, gap, padding in axes)
        (sources,) = np.nonzero((down >= 0) & (down < sizes.size[0]) & (across >= 0) & (across < sizes.size[1]))
        reached, b = (down[sources], across[sources]), weight[:, :, *place].reshape(sizes.groups, -1, sizes.depth)
        sums = matmul(a[:, sources], b, gpu=target.gpu, out_dtype=FP32, plan=DEPTHWISE.plan, threads=target.threads)
        sums = sums.swapaxes(0, 1).reshape(len(sources), sizes.channels)
        counts[reached] += latest[reached] != sources // run
        latest[reached] = sources // run
        for count in np.unique(counts[reached]).tolist():
            if count > len(parts):
                parts.append(np.zeros((*sizes.size, sizes.channels), np.float32))
            own = counts[reached] == count
            parts[count - 1][reached[0][own], reached[1][own]] += sums[own]
    total = np.zeros((*sizes.size, sizes.channels), format.dtype)
    for part in reversed(parts):
        evaluate(operator.add, total, part, into=total)
    return total.transpose(2, 0, 1)


def compute(upstream: Array, weight: Array, out: Array, sizes: Geometry, recipe: InputRecipe, target: Target) -> None:
    """Fill `out`. All three arrays have four axes in PyTorch's order, with any strides."""
    if recipe.scattered:
        for image in range(sizes.batch):
            words_of(out)[image] = words_of(_scattered(upstream[image], weight, sizes, recipe.scattered, target))
        return
    words_of(out)[...] = 0
    for x, filters, own, phase, its_recipe in _as_convolutions(upstream, weight, out, sizes, recipe):
        convolve(x, filters, None, own, phase, its_recipe, target)


def tester(
    upstream: Array, weight: Array, out: Array, sizes: Geometry, target: Target
) -> Callable[[InputRecipe], bool]:
    """Return a function that says whether a recipe gives a sample of `out`."""

    def fits(recipe: InputRecipe) -> bool:
        if recipe.scattered:  # a few channels of the first image and group
            each, few = sizes.filters // sizes.groups, min(sizes.depth, _TRIAL_CHANNELS)
            part = upstream[0, :each], weight[:each, :few], sizes._replace(channels=few, filters=each, groups=1)
            return not differing(target.within(_scattered, *part, recipe.scattered, target), out[0, :few]).any()
        rng, phases = np.random.default_rng(0), _as_convolutions(upstream, weight, out, sizes, recipe)
        for x, filters, own, phase, its_recipe in itertools.islice(phases, _TRIAL_PHASES):
            places = np.array([rng.integers(size, size=_TRIAL_OUTPUTS) for size in own.shape])
            if differing(
                target.within(sampled, x, filters, None, places, phase, its_recipe, target), own[tuple(places)]
            ).any():
                return False
        return True

    return fits


def recipes_for(launches: Sequence[ProfiledKernel], sizes: Geometry, format: Format) -> Iterator[InputRecipe]:
    """Yield the recipes that these launches may follow, likeliest first."""
    phase = next((phase for phase, _ in _phases_of(sizes)), sizes)

    def recipe_of(kernel: Kernel, is_reversed: bool = False) -> InputRecipe:
        own = kernel.recipe(phase, format)
        plan = replace(own.plan, bias="sum")
        return InputRecipe(channels=kernel.channels, plan=plan, segments=own.segments, is_reversed=is_reversed)

    for launch in launches:
        name, tile = launch.name, tile_of(launch.name)
        roundings: Any = ("nearest_even",) if format != FP32 or "sm90" in name else ("nearest_away", "nearest_even")
        if "dgrad_engine" in name:
            yield replace(DEPTHWISE, scattered=1, has_atomics=True)
        elif found := re.search(r"dgrad2d_alg1_1<\w+, \d+, \d+, (\d),", name):
            yield replace(DEPTHWISE, scattered=1 << int(found[1]))
        elif re.search("dgrad_alg1|ffma|depthwise|c1_k1|grouped_direct|conv1D", name):
            is_likely = bool(re.search("c1_k1|conv1D|xmma_depthwise", name))
            yield from (replace(DEPTHWISE, is_reversed=flag) for flag in (is_likely, not is_likely))
        elif tile and "dgrad" in name:
            kernels = [Kernel(rounding, tile) for rounding in roundings]
            if "segment_k_on" in name:
                kernels = [
                    each._replace(slices=n, slicing="runs") for each in kernels for n in range(2, MOST_SEGMENTS + 1)
                ]
            elif launch.grid[2] > 1 and "_g1_" in name:
                orders: Any = "ascending", "last_first"
                kernels += [each._replace(slices=launch.grid[2], slicing=order) for each in kernels for order in orders]
            yield from (recipe_of(each, flag) for flag in ("sm90" in name, "sm90" not in name) for each in kernels)
    for each in recipes_of_cublas(launches, phase, format):
        yield InputRecipe(channels=0, plan=replace(each.plan, bias="sum"))
