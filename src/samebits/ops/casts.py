"""Casts of floating-point tensors. They round as on a CPU, but NaNs and integers out of range come out otherwise."""

import numpy as np

from samebits.formats.format import BF16, FP16, FP32, FP64, format_of
from samebits.formats.tensors import TensorLayout
from samebits.ops.base.call import Malformed, OpCall, SameEverywhere, Unsupported
from samebits.ops.base.elementwise import result_layout
from samebits.ops.base.numbers import new_array, readable, same, truncated
from samebits.ops.base.operator import FixedOperator, Recipe, Repeatable, Target
from samebits.ops.base.pieces import Arrays
from samebits.scalar.formulas import evaluate, prepare


class Cast(FixedOperator):
    names = ("_to_copy", "copy")
    takes_padding = True

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        self.source = "src" if self.name == "copy" else "self"
        self.unread = ("self",) if self.name == "copy" else ()
        x, shaped = call.tensor(self.source), call.tensor("self")
        dtype = shaped.dtype if self.name == "copy" else call.dtype("dtype") or x.dtype
        before, after = format_of(x.dtype), format_of(dtype)
        if not before or dtype in (x.dtype, "bool", "float64") or "complex" in dtype or 0 in shaped.shape:
            raise SameEverywhere("it rounds nothing, or only integers")
        if (before, after) == (BF16, FP32) or (before not in (FP64, FP32, FP16, BF16) and after):
            raise SameEverywhere("it only widens")
        if after and after not in (FP32, FP16, BF16):
            raise SameEverywhere("PyTorch rounds to fp8 by the same code on every device")
        if call.text("device", "cpu") != "cpu" or call.text("layout", "torch.strided") != "torch.strided":
            raise Unsupported("it also changes the device or the layout")
        if result_layout([shaped, x], dtype).shape != shaped.shape:
            raise Malformed(f"expected a source that broadcasts to {shaped.shape}, found {x.shape}")
        self.results = {"out": layout_like(shaped, dtype, call.text("memory_format", "torch.preserve_format"))}

    def inputs_of(self, tensors: Arrays) -> Arrays:
        """PyTorch hands a cast its source as it is, even if that is a view whose negation is still to be done."""
        return super().inputs_of(tensors) | {self.source: tensors[self.source].resolve_neg()}

    def compute(self, inputs: Arrays, recipe: Recipe, target: Target) -> Arrays:
        x, layout = inputs[self.source], self.results["out"]
        if format_of(layout.dtype):
            return {"out": evaluate(same, readable(x), into=new_array(layout))}
        return {"out": truncated(np.broadcast_to(x, layout.shape), layout.dtype)}

    def prepare(self, inputs: Arrays, recipe: Recipe, target: Target) -> Repeatable | None:
        x, layout = inputs[self.source], self.results["out"]
        if not format_of(layout.dtype) or readable(x) is not x:
            return None
        prepared = prepare(same, x, into=new_array(layout))
        return Repeatable(prepared, [self.source]) if prepared else None


def layout_like(x: TensorLayout, dtype: str, memory_format: str = "torch.preserve_format") -> TensorLayout:
    """Return the layout that `torch.empty_like` gives."""
    if memory_format == "torch.preserve_format":
        return TensorLayout(dtype, x.shape, x.strides) if x.is_dense else result_layout([x], dtype)
    if memory_format == "torch.contiguous_format":
        return TensorLayout.dense(dtype, x.shape)
    if len(x.shape) != (5 if memory_format.endswith("3d") else 4):
        raise Malformed(f"{memory_format:.40} does not fit the shape {x.shape}")
    return TensorLayout.channels_last(dtype, x.shape)
