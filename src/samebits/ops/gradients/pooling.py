"""The gradients of pooling. One thread takes each input, and adds its windows' shares in float32, row by row."""

import operator

import numpy as np

from samebits.ops.base.call import Malformed, OpCall, Unsupported
from samebits.ops.base.numbers import cast, float_format
from samebits.ops.base.operator import FixedOperator, Recipe, Target
from samebits.ops.base.pieces import Arrays
from samebits.ops.pooling import AveragePool, image_layout
from samebits.reductions.segments import add_in_order
from samebits.scalar.formulas import evaluate


class MaxPoolGradient(FixedOperator):
    names = ("max_pool2d_with_indices_backward",)
    unread = ("self",)

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        x, gradient, indices = (call.tensor(name) for name in ("self", "grad_output", "indices"))
        self.format = float_format(x.dtype)
        is_matched = (gradient.dtype, gradient.shape[:-2], indices.shape) == (x.dtype, x.shape[:-2], gradient.shape)
        if len(x.shape) not in (3, 4) or indices.dtype != "int64" or not is_matched:
            raise Malformed(f"expected a gradient and indices for the images of {x.dtype} {x.shape}")
        self.results = {"out": image_layout(x, x.shape[-2:])}

    def compute(self, inputs: Arrays, recipe: Recipe, target: Target) -> Arrays:
        sums = np.zeros(self.results["out"].shape, np.float32)
        area = sums.shape[-2] * sums.shape[-1]
        indices = inputs["indices"].reshape(sums.size // area, -1)
        if indices.min() < 0 or indices.max() >= area:
            raise Unsupported("an index is out of range")
        places = indices + np.arange(0, sums.size, area)[:, None]
        add_in_order(sums.reshape(-1), places.ravel(), inputs["grad_output"].ravel())
        return {"out": cast(sums, self.format)}


class AveragePoolGradient(FixedOperator):
    """Each share is rounded to the input's format."""

    names = ("avg_pool2d_backward",)
    unread = ("self",)

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        x, gradient = call.tensor("self"), call.tensor("grad_output")
        self.pool = AveragePool(OpCall("avg_pool2d", tensors={"self": x}, scalars=call.scalars))
        if (gradient.dtype, gradient.shape) != (x.dtype, self.pool.results["out"].shape):
            raise Malformed(f"expected a gradient of {x.dtype} {self.pool.results['out'].shape}")
        if x.is_channels_last and any(call.integers("padding")):
            raise Unsupported("with padding, CUDA's kernel for channels last gives other values than the CPU's")
        self.results = {"out": image_layout(x, x.shape[-2:])}

    def compute(self, inputs: Arrays, recipe: Recipe, target: Target) -> Arrays:
        (rows, heights), (columns, widths) = self.pool.places(0), self.pool.places(1)
        format, divisor = self.pool.format, self.call.integer("divisor_override", 0) or heights[:, None] * widths
        shares = evaluate(operator.truediv, inputs["grad_output"], divisor, into=format)
        *outer, height, width = self.results["out"].shape
        sums = np.zeros((height, width, *outer), np.float32)
        places = rows[:, None, :, None] * width + columns[None, :, None, :]
        by_window = np.moveaxis(shares, (-2, -1), (0, 1))[:, :, None, None]
        is_inside = (rows < height)[:, None, :, None] & (columns < width)[None, :, None, :]
        values = np.broadcast_to(by_window, (*places.shape, *outer))[is_inside]
        add_in_order(sums.reshape(-1, *outer), places[is_inside], values)
        return {"out": cast(np.moveaxis(sums, (0, 1), (-2, -1)), format)}
