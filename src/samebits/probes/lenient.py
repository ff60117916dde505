"""A device, less what no Unit can say of it."""

import numpy as np

from samebits.devices.device import Device, Dots, is_nan
from samebits.formats.arrays import Array
from samebits.formats.casting import round_to
from samebits.units.unit import UNKNOWN_NAN


class Lenient(Device):
    """With `clean`, operands lose the bits that their format lacks. With `one_nan`, all NaN results are one.
    With `first_place`, a dot product is always the first output of its tile."""

    def __init__(self, device: Device) -> None:
        vars(self).update({name: getattr(device, name) for name in Device.__annotations__})
        self._device, self.clean, self.one_nan = device, False, False
        self.first_place = False

    def run(self, a: Array, b: Array, c: Array) -> Array:
        return self._result(self._device.run(*self._operands(a, b), c))

    def dots(self, dots: Dots) -> Array:
        if self.first_place:
            return self.run(*dots.filling(*self.tile))[:, 0, 0]
        return self._result(self._device.dots(Dots(*self._operands(dots.a, dots.b), dots.c)))

    def _operands(self, a: Array, b: Array) -> tuple[Array, Array]:
        fa, fb, _ = self.formats
        return (a >> fa.padding << fa.padding, b >> fb.padding << fb.padding) if self.clean else (a, b)

    def _result(self, d: Array) -> Array:
        total = self.formats.accumulator
        return np.where(is_nan(d, total), round_to(np.array(np.nan), total).view(total.word), d) if self.one_nan else d

    @property
    def unknown(self) -> str:
        parts = {UNKNOWN_NAN: self.one_nan, "what becomes of operands that tf32 does not hold": self.clean}
        return "; ".join(text for text, holds in (parts | {"how c enters": not self.takes_c}).items() if holds)
