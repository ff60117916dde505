"""`np.matmul`'s rules for shapes: from a caller's arrays to an engine's Product."""

import math

import numpy as np

from samebits.engines.product import Coded, Product
from samebits.errors import BadValue
from samebits.formats.arrays import Array
from samebits.formats.format import Format
from samebits.units.unit import Unit


def result_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    if not a or not b:
        raise BadValue(f"{'b' if a else 'a'} is a scalar; a product needs vectors or matrices")
    k = b[-2] if len(b) > 1 else b[0]
    if a[-1] != k:
        hint = "; is b transposed?" if b[-1] == a[-1] else ""
        raise BadValue(f"K does not match: a has shape {a}, so K = {a[-1]}, but b has shape {b}, so K = {k}{hint}")
    try:
        batch = np.broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        raise BadValue(f"the batch dimensions of a {a} and b {b} do not broadcast") from None
    return (*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def arrange(unit: Unit, a: Array, b: Array, c: Coded | None, bias: Coded | None, out: Format) -> tuple[Array, Product]:
    """A new result, and the product that fills it. a and b are words of the unit's formats."""
    shape = result_shape(a.shape, b.shape)
    a, b = a if a.ndim > 1 else a[None, :], b if b.ndim > 1 else b[:, None]
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    (m, k), n = a.shape[-2:], b.shape[-1]
    try:
        d = np.empty(shape, out.word)
    except ValueError:
        raise BadValue(f"a result of shape {shape} is larger than any array can be") from None

    # A stack of short matrices against one b is one tall matrix, for which b is packed far less often.
    if batch and m < 64 and b.size == k * n:
        m, batch = m * math.prod(batch), ()
        a, b = a.reshape(m, k), b.reshape(k, n)

    def outputs(x: Coded, name: str) -> Coded:
        try:
            words = np.broadcast_to(x.words, shape)
        except ValueError:
            raise BadValue(
                f"{name} has shape {x.words.shape}, which does not broadcast to the result's {shape}"
            ) from None
        return Coded(words.reshape(*batch, m, n), x.format)

    return d.view(out.dtype), Product(
        unit,
        Coded(np.broadcast_to(a, (*batch, m, k)), unit.a),
        Coded(np.broadcast_to(b, (*batch, k, n)), unit.b),
        c and outputs(c, "c"),
        bias and outputs(bias, "bias"),
        Coded(d.reshape(*batch, m, n), out),
    )
