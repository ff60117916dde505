"""Compute a convolution by a recipe, a few rows of the image at a time, so that memory stays small."""

import functools
import operator
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from samebits.formats.arrays import Array, words_of
from samebits.formats.format import FP32, TF32, Format, as_format
from samebits.gemm.products import matmul
from samebits.ops.base.numbers import cast
from samebits.ops.base.operator import Target
from samebits.ops.convolution.geometry import Geometry
from samebits.ops.convolution.kernels import ConvolutionRecipe, Segments, terms_at_once
from samebits.plans.plan import Plan
from samebits.scalar.formulas import evaluate, fma

MOST_TERMS = 1 << 22  # of all the windows that are in memory at once
_MOST_PAIRED = 8


def convolve(
    x: Array, weight: Array, bias: Array | None, out: Array, sizes: Geometry, recipe: ConvolutionRecipe, target: Target
) -> None:
    """Fill `out`. It, x and the weight have four axes in PyTorch's order, with any strides."""
    format, plan = as_format(x.dtype), recipe.plan
    if sizes.depth == 1 and plan.instruction == "fma" and not (plan.splits or recipe.segments):
        _tap_by_tap(x, weight, bias if plan.bias == "start" else None, out, sizes)
    else:
        filters = _in_order(weight.transpose(0, 2, 3, 1), recipe, format)
        filters = filters.reshape(sizes.groups, -1, filters.shape[-1])
        for images, rows in _parts(sizes, filters.shape[-1] * sizes.groups):
            windows = np.moveaxis(windows_of(x[images], sizes, rows), 3, 0)  # the groups first
            terms = _in_order(windows, recipe, format)
            sums = summed(
                terms.reshape(sizes.groups, -1, terms.shape[-1]), filters.mT, recipe.plan, recipe.segments, target
            )
            own = words_of(out[images, :, rows])
            own[...] = words_of(sums).reshape(*terms.shape[:-1], -1).transpose(1, 0, 4, 2, 3).reshape(own.shape)
    if bias is not None and plan.bias != "start":
        evaluate(operator.add, out, bias[:, None, None], into=out)


def sampled(
    x: Array,
    weight: Array,
    bias: Array | None,
    places: Array,
    sizes: Geometry,
    recipe: ConvolutionRecipe,
    target: Target,
) -> Array:
    """Return only some outputs. `places` has a row each for their images, filters, rows and columns."""
    (image, filter, row, column), format = places, as_format(x.dtype)
    windows = windows_of(x, sizes, slice(0, sizes.result_size[0]))
    terms = _in_order(windows[image, row, column, filter // (sizes.filters // sizes.groups)], recipe, format)
    filters = _in_order(weight[filter].transpose(0, 2, 3, 1), recipe, format)
    if bias is not None and recipe.plan.bias == "start":
        terms, filters = np.insert(terms, 0, 1, 1), np.insert(filters, 0, bias[filter], 1)
    sums = summed(terms[:, None], filters[:, :, None], recipe.plan, recipe.segments, target).ravel()
    if bias is not None and recipe.plan.bias != "start":
        evaluate(operator.add, sums, bias[filter], into=sums)
    return sums


def summed(a: Array, b: Array, plan: Plan, segments: Segments | None, target: Target) -> Array:
    """Return a @ b in the operands' format."""
    format, plan = as_format(a.dtype), replace(plan, bias="sum")
    dtype = TF32 if format == FP32 and plan.instruction != "fma" else None
    product = functools.partial(
        matmul, gpu=target.gpu, dtype=dtype, plan=plan, engine=target.engine or "cpu", threads=target.threads
    )
    if not segments:
        return np.asarray(product(a, b, out_dtype=format))
    parts = [product(a[..., run], b[..., run, :], out_dtype=FP32) for run in segments.runs(a.shape[-1])]
    together = 2 if len(parts) <= _MOST_PAIRED else len(parts)
    while len(parts) > 1:
        groups = (parts[first : first + together] for first in range(0, len(parts), together))
        parts = [functools.reduce(functools.partial(evaluate, operator.add), group) for group in groups]
    return cast(parts[0], format)


def windows_of(x: Array, sizes: Geometry, rows: slice) -> Array:
    """Return a view of the windows of some rows of the result, from a padded copy of as much of x as they need.

    Its axes are the images, the rows, the columns, the groups, the window's rows and columns, and the channels.
    """
    (above, left), stride = sizes.padding, sizes.stride
    first, end = rows.start * stride[0] - above, (rows.stop - 1) * stride[0] - above + sizes.reach[0]
    padded = np.zeros((len(x), end - first, sizes.size[1] + 2 * left, sizes.channels), x.dtype)
    inside, skipped = x[:, :, max(first, 0) : max(end, 0)].transpose(0, 2, 3, 1), max(-first, 0)
    words_of(padded)[:, skipped : skipped + inside.shape[1], left : left + sizes.size[1]] = words_of(inside)
    windows = sliding_window_view(padded.reshape(*padded.shape[:3], sizes.groups, -1), sizes.reach, (1, 2))
    return np.moveaxis(windows[:, :: stride[0], :: stride[1], ..., :: sizes.dilation[0], :: sizes.dilation[1]], 4, -1)


def _parts(sizes: Geometry, terms_each: int) -> Iterator[tuple[slice, slice]]:
    """Yield the images and rows of parts of the result that are small enough. A part has at least one row."""
    height, width = sizes.result_size
    rows = max(1, MOST_TERMS // (terms_each * width))
    images = max(1, rows // height)
    for image in range(0, sizes.batch, images):
        for row in range(0, height, rows):
            yield slice(image, image + images), slice(row, min(row + rows, height))


def _blocks(depth: int, recipe: ConvolutionRecipe, format: Format) -> Iterator[tuple[slice, int, int]]:
    """Yield the channels of the whole blocks and then those of the last, each with their blocks' size and padding."""
    size = recipe.channels or depth
    whole, rest = depth // size * size, depth % size
    if whole:
        yield slice(0, whole), size, 0
    if rest:
        yield (
            slice(whole, depth),
            rest,
            0 if recipe.plan.instruction == "fma" else min(-rest % terms_at_once(format), size - rest),
        )


def _in_order(windows: Array, recipe: ConvolutionRecipe, format: Format) -> Array:
    """Turn the last three axes, which are a window's rows, columns and channels, into one in the kernel's order."""
    *outer, height, width, depth = windows.shape
    blocks = list(_blocks(depth, recipe, format))
    terms = np.empty((*outer, height * width * (depth + sum(padding for *_, padding in blocks))), windows.dtype)
    for channels, size, padding in blocks:
        source = words_of(windows)[..., channels].reshape(*outer, height, width, -1, size)
        first, count = channels.start * height * width, source.shape[-2]
        own = words_of(terms)[..., first : first + count * height * width * (size + padding)]
        own = own.reshape(*outer, count, height, width, size + padding)
        own[..., :size], own[..., size:] = np.moveaxis(source, -2, -4), 0
    if recipe.woven == 1:
        return terms
    terms = np.pad(terms, [(0, 0)] * len(outer) + [(0, -terms.shape[-1] % (recipe.woven * terms_at_once(format)))])
    return terms.reshape(*outer, -1, 4, recipe.woven, terms_at_once(format) // 4).swapaxes(-2, -3).reshape(terms.shape)


def _tap_by_tap(x: Array, weight: Array, start: Array | None, out: Array, sizes: Geometry) -> None:
    """Where each filter reads one channel, there is no matrix to multiply, and a tap is one pass over the image."""
    filters = weight.reshape(sizes.groups, -1, *sizes.window)
    for images, rows in _parts(sizes, sizes.filters):
        windows, own = windows_of(x[images], sizes, rows), out[images, :, rows].transpose(0, 2, 3, 1)
        sums = np.zeros((*own.shape[:3], *filters.shape[:2]), np.float32)
        if start is not None:
            sums[...] = cast(start, FP32).reshape(filters.shape[:2])
        for tap in np.ndindex(sizes.window):
            evaluate(fma, windows[..., tap[0], tap[1], :], filters[..., tap[0], tap[1]], sums, into=sums)
        words_of(own)[...] = words_of(cast(sums.reshape(own.shape), as_format(x.dtype)))
