"""Nearest, linear and cubic interpolation, whose source positions CUDA computes in float32."""

from collections.abc import Callable, Sequence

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
_MANY_CHANNELS = 16  # with so many, bilinear interpolation has its own kernel for channels last


def _linear(fraction: Real, first: Real, second: Real) -> Real:
    return fma(1 - fraction, first, fraction * second)


def _linear_fusing_the_second(fraction: Real, first: Real, second: Real) -> Real:
    return fma(fraction, second, (1 - fraction) * first)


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
        has_own_kernel = self.name == "upsample_bilinear2d" and x.is_channels_last and x.shape[1] >= _MANY_CHANNELS
        self.rows_differ = has_own_kernel and x.dtype == "float32"

    def compute(self, inputs: Arrays, recipe: Recipe, target: Target) -> Arrays:
        x = inputs["self"]
        if x.shape[2:] == self.size and not (self.name in NEAREST and x.ndim == 3):
            return {"out": x}
        if self.rows_differ:
            # That kernel's float32 build fuses the other product in the upper of its two rows.
            upper, lower = (self._blend(formula, 3, [x, x]) for formula in (_linear_fusing_the_second, _linear))
            return {"out": self._blend(_linear, 2, [upper, lower])}
        for axis in reversed(range(2, x.ndim)):
            if "cubic" in self.name:
                x = self._blend(_cubic, axis, [x] * 4, first=-1)
            elif self.name not in NEAREST:
                x = self._blend(_linear, axis, [x] * 2)
            elif x.ndim == 3 or x.shape[axis] != self.size[axis - 2]:
                x = x.take(np.floor(self._positions(x.shape[axis], axis)).astype(int), axis, mode="clip")
        return {"out": cast(x, self.format) if self.format else x}

    def _blend(self, formula: Callable[..., Real], axis: int, sources: Sequence[Array], first: int = 0) -> Array:
        """Resize one axis. Each output takes one neighbour from each source, starting at the offset `first`."""
        positions = self._positions(sources[0].shape[axis], axis)
        whole = np.floor(positions)
        fractions = (positions - whole).reshape(-1, *[1] * (sources[0].ndim - 1 - axis))
        neighbours = (x.take(whole.astype(int) + offset, axis, mode="clip") for offset, x in enumerate(sources, first))
        return evaluate(formula, fractions, *neighbours)

    def _positions(self, length: int, axis: int) -> Array:
        """Return the position in the input that each output stands at."""
        count, scale = self.size[axis - 2], self.call.number(self.scale_names[axis - 2], 0)
        index = np.arange(count, dtype=np.float32)
        if self.call.flag("align_corners"):
            return index * (np.float32(length - 1) / np.float32(max(count - 1, 1)))
        step = np.float32(1 / scale) if scale > 0 else np.float32(length) / np.float32(count)
        if self.name in NEAREST:
            return (index + 0.5 if "exact" in self.name else index) * step
        positions: Array = evaluate(fma, float(step), index + 0.5, -0.5)
        return positions if "cubic" in self.name else np.maximum(positions, 0)
