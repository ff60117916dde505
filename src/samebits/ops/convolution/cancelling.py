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


def for_result(sizes: Geometry, rng: np.random.Generator) -> tuple[Array, Array, np.float32]:
    """Return an input and a weight, whose channels cancel."""
    x, weight = (rng.standard_normal(shape, np.float32) for shape in (sizes.input_shape, sizes.weight_shape))
    by_group = x.reshape(sizes.batch, sizes.groups, sizes.depth, -1)
    return x, weight, _cancel(np.moveaxis(by_group, 2, -1), np.moveaxis(weight, 1, -1), rng)


def for_input_gradient(sizes: Geometry, rng: np.random.Generator) -> tuple[Array, Array, np.float32]:
    """Return the result's gradient and a weight, whose filters cancel."""
    upstream, weight = (rng.standard_normal(shape, np.float32) for shape in (sizes.result_shape, sizes.weight_shape))
    each = sizes.groups, sizes.filters // sizes.groups, -1
    return upstream, weight, _cancel(upstream.reshape(sizes.batch, *each).swapaxes(2, 3), weight.reshape(each).mT, rng)


def for_weight_gradient(sizes: Geometry, rng: np.random.Generator) -> tuple[Array, Array, np.float32]:
    """Return the result's gradient, and an input that is one value in each channel.

    The places whose windows have no padding cancel, and the others are small.
    """
    upstream = rng.standard_normal(sizes.result_shape, np.float32)
    x = np.broadcast_to(rng.standard_normal((sizes.channels, 1, 1), np.float32), sizes.input_shape).copy()
    axes = zip(sizes.size, sizes.padding, sizes.reach, sizes.stride, strict=True)
    whole = [
        slice(-(-padding // step), max(0, (size + padding - reach) // step + 1)) for size, padding, reach, step in axes
    ]
    inside = upstream.swapaxes(0, 1)[:, :, whole[0], whole[1]]
    terms = inside.reshape(sizes.filters, -1).copy()
    upstream *= (scale := _cancel(terms, None, rng))
    inside[...] = terms.reshape(inside.shape)
    return upstream, x, scale
