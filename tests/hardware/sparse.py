"""Hard inputs for the 2:4 sparse instructions, with another pattern in each row."""

import numpy as np

import samebits as sb
from samebits.devices.forms import sparse_forms
from samebits.devices.sparse import random_columns
from samebits.units.arithmetic import FusedSum
from tests.helpers import bits, seeded

FORMS = sparse_forms()


def inputs(form, kind, outputs):
    """Return the columns, and the words of A's stored values, of all of B, and of c."""
    rng, tiles = seeded("sparse", form.name, kind, outputs), -(-outputs // (form.m * form.n))
    formats = sb.Unit(*form.formats, form.k, FusedSum(1))
    a, b, c = sb.testing.hard_inputs(form.m, form.n, form.k, formats, kind=kind, seed=rng, batch=tiles)
    other = sb.testing.hard_inputs(form.m, form.n, form.k, formats, kind=kind, seed=rng, batch=tiles)[1]
    columns = random_columns(form, (tiles, form.m), rng)
    columns[:, ::2] = columns[:, :1]  # half of the rows meet the values of B that were drawn for them
    whole = other.repeat(2, 1)
    np.put_along_axis(whole, columns[:, 0, :, None], b, 1)
    return columns, bits(a), bits(whole), bits(c)
