"""Nearest, linear and cubic interpolation, whose source positions CUDA computes in float32."""

import numpy as np

from samebits.formats.arrays import Array
from samebits.ops.base.call import Malformed, OpCall, Unsupported
from samebits.ops.base.numbers import cast, float_format
from samebits.ops.base.operator import FixedOperator, Recipe, Target
from samebits.ops.base.pieces import Arrays
from samebits.ops.pooling import image_layout
from samebits.scalar.formulas import Real, evaluate, fma

NEAREST = ("upsample_nearest1d", "upsample_nearest2d", "_upsample_nearest_exact1d", "_upsample_nearest_exact2d")
_CUBIC = -0.75


def _linear(fraction: Real, first: Real, second: Real) -> Real:
    return fma(1 - fraction, first, fraction * second)


def _cubic(fraction: Real, a: Real, b: Real, c: Real, d: Real) -> Real:
    def near(x: Real) -> Real:
        return fma(fma(_CUBIC + 2, x, -(_CUBIC + 3)) * x, x, 1)

    def far(x: Real) -> Real:
        return fma(fma(fma(_CUBIC, x, -5 * _CUBIC), x, 8 * _CUBIC), x, -4 * _CUBIC)

    total = fma(a, far(fraction + 1), b * near(fraction))
    return fma(d, far((1 - fraction) + 1), fma(c, near(1 - fraction), total))


class Interpolation(FixedOperator):
    """It resizes the width first and then the height, and keeps float32 between them."""

    names = (*NEAREST, "upsample_linear1d", "upsample_bilinear2d", "upsample_bicubic2d")

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        x, self.size = call.tensor("self"), tuple(call.integers("output_size"))
        if "int" in x.dtype and not (self.name in NEAREST and x.dtype == "uint8"):
            raise Unsupported(f"CUDA has no kernel for {x.dtype}")
        self.format = None if x.dtype == "uint8" else float_format(x.dtype)
        self.scale_names = ["scales"] if self.name.endswith("1d") else ["scales_h", "scales_w"]
        if len(self.size) != len(self.scale_names) or len(x.shape) != len(self.size) + 2 or min(self.size) < 1:
            raise Malformed(f"expected a size for each spatial axis of {x.shape}, found {self.size!r:.40}")
        self.results = {"out": image_layout(x, self.size)}

    def compute(self, inputs: Arrays, recipe: Recipe, target: Target) -> Arrays:
        x = inputs["self"]
        if x.shape[2:] == self.size and not (self.name in NEAREST and x.ndim == 3):
            return {"out": x}
        for axis in reversed(range(2, x.ndim)):
            length = x.shape[axis]
            if self.name in NEAREST and x.ndim == 4 and length == self.size[axis - 2]:
                continue
            positions = self._positions(length, self.size[axis - 2], self.call.number(self.scale_names[axis - 2], 0))
            whole = np.floor(positions)
            if self.name in NEAREST:
                x = x.take(whole.astype(int), axis, mode="clip")
                continue
            formula, offsets = (_cubic, range(-1, 3)) if "cubic" in self.name else (_linear, range(2))
            fractions = (positions - whole).reshape(-1, *[1] * (x.ndim - 1 - axis))
            neighbours = (x.take(whole.astype(int) + offset, axis, mode="clip") for offset in offsets)
            x = evaluate(formula, fractions, *neighbours)
        return {"out": cast(x, self.format) if self.format else x}

    def _positions(self, length: int, count: int, scale: float) -> Array:
        """Return the position in the input that each output stands at."""
        index = np.arange(count, dtype=np.float32)
        if self.call.flag("align_corners"):
            return index * (np.float32(length - 1) / np.float32(max(count - 1, 1)))
        step = np.float32(1 / scale) if scale > 0 else np.float32(length) / np.float32(count)
        if self.name in NEAREST:
            return (index + 0.5 if "exact" in self.name else index) * step
        positions: Array = evaluate(fma, float(step), index + 0.5, -0.5)
        return positions if "cubic" in self.name else np.maximum(positions, 0)
