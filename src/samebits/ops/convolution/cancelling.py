"""Inputs whose terms cancel in pairs, so that little is left of each sum but the rounding errors that show its order.

Each function returns two float32 arrays with four axes, and the scale of the terms that have no partner.
"""

import numpy as np

from samebits.formats.arrays import Array
from samebits.ops.convolution.geometry import Geometry

_SMALL = np.float32(2.0**-14)


def _cancel(x: Array, partner: Array | None, rng: np.random.Generator) -> np.float32:
    """Pair up the places on the last axis. In a pair, x gets opposite values, and the partner equal ones."""
    shuffled, half = rng.permutation(x.shape[-1]), x.shape[-1] // 2
    firsts, seconds, odd = shuffled[:half], shuffled[half : 2 * half], shuffled[2 * half :]
    x[..., seconds], scale = -x[..., firsts], _SMALL if half else np.float32(1)
    x[..., odd] *= scale
    if partner is not None:
        partner[..., seconds] = partner[..., firsts]
    return scale


def _spread(shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Return values of many sizes. A short sum of 16-bit values of one size would be exact in any order."""
    return np.asarray(np.ldexp(rng.standard_normal(shape, np.float32), rng.integers(-6, 5, shape, np.int32)))


def _level(shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Return images that have one value in each channel."""
    return np.broadcast_to(4 * rng.standard_normal((shape[1], 1, 1), np.float32), shape).copy()


def _cancelling_windows(sizes: Geometry, phases: tuple[int, int], rng: np.random.Generator) -> tuple[Array, np.float32]:
    """Return a weight whose places cancel in each phase of a window. It is for sums that have only one channel."""
    weight, scale = _spread(sizes.weight_shape, rng), np.float32(1)
    for row, column in np.ndindex(phases):
        own = weight[:, :, row :: phases[0], column :: phases[1]]
        places = own.reshape(*own.shape[:2], -1).copy()
        scale = min(scale, _cancel(places, None, rng))
        own[...] = places.reshape(own.shape)
    return weight, scale


def for_result(sizes: Geometry, rng: np.random.Generator) -> tuple[Array, Array, np.float32]:
    """Return an input and a weight, whose channels cancel."""
    if sizes.depth == 1:
        return _level(sizes.input_shape, rng), *_cancelling_windows(sizes, (1, 1), rng)
    x, weight = (rng.standard_normal(shape, np.float32) for shape in (sizes.input_shape, sizes.weight_shape))
    by_group = x.reshape(sizes.batch, sizes.groups, sizes.depth, -1)
    return x, weight, _cancel(np.moveaxis(by_group, 2, -1), np.moveaxis(weight, 1, -1), rng)


def for_input_gradient(sizes: Geometry, rng: np.random.Generator) -> tuple[Array, Array, np.float32]:
    """Return the result's gradient and a weight, whose filters cancel."""
    if sizes.filters == sizes.groups:
        return _level(sizes.result_shape, rng), *_cancelling_windows(sizes, sizes.stride, rng)
    upstream, weight = rng.standard_normal(sizes.result_shape, np.float32), _spread(sizes.weight_shape, rng)
    each = sizes.groups, sizes.filters // sizes.groups, -1
    return upstream, weight, _cancel(upstream.reshape(sizes.batch, *each).swapaxes(2, 3), weight.reshape(each).mT, rng)


def for_weight_gradient(sizes: Geometry, rng: np.random.Generator) -> tuple[Array, Array, np.float32]:
    """Return the result's gradient, and an input that is one value in each channel.

    The places whose windows have no padding cancel, and the others are small.
    """
    upstream, x = _spread(sizes.result_shape, rng), _level(sizes.input_shape, rng)
    axes = zip(sizes.size, sizes.padding, sizes.reach, sizes.stride, strict=True)
    whole = [
        slice(-(-padding // step), max(0, (size + padding - reach) // step + 1)) for size, padding, reach, step in axes
    ]
    inside = upstream.swapaxes(0, 1)[:, :, whole[0], whole[1]]
    terms = inside.reshape(sizes.filters, -1).copy()
    upstream *= (scale := _cancel(terms, None, rng))
    inside[...] = terms.reshape(inside.shape)
    return upstream, x, scale
