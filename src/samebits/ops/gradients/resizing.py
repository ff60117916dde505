"""The gradients of interpolation and of adaptive pooling."""

import numpy as np

from samebits.formats.arrays import Array
from samebits.ops.base.call import Malformed, OpCall, Unsupported
from samebits.ops.base.numbers import cast, float_format
from samebits.ops.base.operator import FixedOperator, Recipe, Target
from samebits.ops.base.pieces import Arrays
from samebits.ops.base.races import atomics
from samebits.ops.interpolation import NEAREST
from samebits.ops.pooling import image_layout
from samebits.reductions.segments import add_in_order
from samebits.scalar.formulas import evaluate, fma


class NearestGradient(FixedOperator):
    """One thread takes each input, and adds the gradients of its copies in float32, row by row."""

    names = tuple(f"{name}_backward" for name in NEAREST)

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        gradient, shape = call.tensor("grad_output"), tuple(call.integers("input_size"))
        self.format = float_format(gradient.dtype)
        self.scale_names = ["scales"] if "1d" in self.name else ["scales_h", "scales_w"]
        expected = (*shape[:2], *call.integers("output_size"))
        if len(shape) != len(self.scale_names) + 2 or len(expected) != len(shape) or gradient.shape != expected:
            raise Malformed(f"expected a gradient of {expected!r:.40}, found {gradient.shape}")
        if min(shape) < 0:
            raise Malformed(f"expected input_size to be counts, found {shape!r:.40}")
        self.results = {"out": image_layout(gradient, shape[2:])}

    def compute(self, inputs: Arrays, recipe: Recipe, target: Target) -> Arrays:
        gradient, shape = inputs["grad_output"], self.results["out"].shape
        if gradient.shape == shape and len(shape) == 4:  # it is copied, whatever the scales
            return {"out": gradient}
        sizes = zip(shape[2:], gradient.shape[2:], self.scale_names, strict=True)
        owners = np.ix_(*(self._owners(length, count, self.call.number(name, 0)) for length, count, name in sizes))
        sums = np.zeros((*(length + 1 for length in shape[2:]), *shape[:2]), np.float32)
        places = np.ravel_multi_index(owners, sums.shape[:-2]).ravel()
        by_place = np.moveaxis(gradient.reshape(*shape[:2], -1), -1, 0)
        add_in_order(sums.reshape(-1, *shape[:2]), places, by_place)
        inside = sums[tuple(slice(length) for length in shape[2:])]
        return {"out": cast(np.moveaxis(inside, (-2, -1), (0, 1)), self.format)}

    def _owners(self, length: int, count: int, scale: float) -> Array:
        """Return the input that each of `count` outputs is added to, or `length` for one that no input takes."""
        step = np.float32(scale) if scale > 0 else np.float32(count) / np.float32(length)
        index = np.arange(1, length + 1, dtype=np.float32)
        ends = np.ceil(evaluate(fma, index, float(step), -0.5 if "exact" in self.name else 0.0))
        return np.searchsorted(ends, np.arange(count), side="right")


class RacingGradient(FixedOperator):
    """These have no one right result, so each is left to PyTorch with that as its reason."""

    names = (
        "upsample_linear1d_backward",
        "upsample_bilinear2d_backward",
        "upsample_bicubic2d_backward",
        "_adaptive_avg_pool2d_backward",
        "adaptive_max_pool2d_backward",
    )

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        if self.name == "upsample_bilinear2d_backward":
            raise Unsupported(atomics("it"))
        if self.name == "_adaptive_avg_pool2d_backward" and call.tensor("self").is_channels_last:
            raise Unsupported("CUDA's kernel for channels last is not modelled")
        raise Unsupported("it adds several values to one place by atomics, and no setting makes their order repeat")

    def compute(self, inputs: Arrays, recipe: Recipe, target: Target) -> Arrays:
        raise AssertionError("every call is refused")
