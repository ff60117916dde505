"""Treat a 2:4 sparse instruction as a device whose terms are the products of A's stored values."""

import itertools

import numpy as np

from samebits.devices.device import Device, DeviceError, Dots, values, words
from samebits.devices.forms import Form, known_layout
from samebits.devices.machine import Machine
from samebits.formats.arrays import Array
from samebits.formats.format import TF32

_PAIRS = np.array(list(itertools.combinations(range(4), 2)))
_CODES_IN_A_WORD = 8


def random_columns(form: Form, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Draw the column of each stored value, for rows of some shape. tf32 keeps one of two, and the rest two of four."""
    if form.formats.a == TF32:
        return 2 * np.arange(form.k) + rng.integers(2, size=(*shape, form.k))
    pairs = _PAIRS[rng.integers(len(_PAIRS), size=(*shape, form.k // 2))]
    return np.asarray(pairs.reshape(*shape, form.k) + np.arange(form.k) // 2 * 4)


def _metadata(form: Form, columns: Array) -> Array:
    """Return each lane's word of metadata, as the PTX manual lays it out for a selector of 0."""
    if form.formats.a == TF32:
        codes = np.where(columns % 2, 0b1110, 0b0100)
    else:
        codes = columns[..., ::2] % 4 + columns[..., 1::2] % 4 * 4
    lane, place = np.indices((form.lanes, _CODES_IN_A_WORD))
    row, in_a_row = lane // 4 % 8 + lane // 32 * 16, codes.shape[-1]
    if in_a_row > _CODES_IN_A_WORD:
        held = codes[:, row + lane % 2 * 8, place + lane // 2 % 2 * 8]
    else:
        held = codes[:, row + place // 4 * 8, (place % 4 + lane % 2 * 4) % in_a_row]
    return np.asarray((held << 4 * place).sum(-1, keepdims=True), np.uint32)


class SparseInstruction(Device):
    """One sparse form on one GPU. Each tile gets a pattern of its own, and the rows of B that it skips are NaN."""

    def __init__(self, machine: Machine, form: Form) -> None:
        self.machine, self.form, self.formats, self.k = machine, form, form.formats, form.k
        self.name, self.architecture, self.caveat = machine.name, machine.architecture, machine.caveat
        self.instruction, self.tile = form.instruction, (form.m, form.n)
        known = known_layout(form)
        assert known
        self.layout, self._rng = known[0], np.random.default_rng(0)
        self._check_layout()

    @property
    def label(self) -> str:
        return self.form.name

    def run(self, a: Array, b: Array, c: Array) -> Array:
        columns = random_columns(self.form, (len(a), 1), self._rng)
        whole = np.full((len(b), *self.form.matrix("b")), np.iinfo(b.dtype).max, b.dtype)
        np.put_along_axis(whole, columns.swapaxes(1, 2), b, 1)
        return self.run_with(np.broadcast_to(columns, a.shape), a, whole, c)

    def run_with(self, columns: Array, a: Array, b: Array, c: Array) -> Array:
        """Run the instruction on A's stored values and their columns, and on all of B."""
        places = [tuple(fragment.places.values())[1:] for fragment in self.layout]
        of_a, of_b, of_c = (x[:, rows, across] for x, (rows, across) in zip((a, b, c), places, strict=True))
        of_a = np.concatenate([of_a, _metadata(self.form, columns).view(a.dtype)], -1)
        d = np.empty_like(c)
        d[:, places[2][0], places[2][1]] = self.machine.issue(self.form, of_a, of_b, of_c)
        return d

    def dots(self, dots: Dots) -> Array:
        return self._on_diagonals(dots, *self.tile)

    def _check_layout(self) -> None:
        """Check the documented layout on small whole numbers, with another pattern in each row."""
        a, b, c = (self._rng.integers(0, 3, (4, *self.form.matrix(operand))) for operand in "abd")
        columns, spread = random_columns(self.form, a.shape[:2], self._rng), np.zeros((*a.shape[:2], self.form.span))
        np.put_along_axis(spread, columns, a, 2)
        d = self.run_with(columns, *(words(x, format) for x, format in zip((a, b, c), self.formats, strict=True)))
        if not np.array_equal(values(d, self.formats.accumulator), c + spread @ b):
            raise DeviceError("with the documented layout, it does not give c + a @ b for small whole numbers")
