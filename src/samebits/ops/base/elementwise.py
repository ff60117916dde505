"""The base class of operators that compute each output from the inputs at its own index."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from samebits.formats.arrays import Array
from samebits.formats.format import FP32, Format, format_of
from samebits.formats.tensors import Shape, TensorLayout
from samebits.ops.base.call import Malformed, SameEverywhere, Unsupported
from samebits.ops.base.numbers import float_format, new_array, readable
from samebits.ops.base.operator import FixedOperator, Recipe, Repeatable, Target
from samebits.ops.base.pieces import Arrays
from samebits.scalar.formulas import Real, evaluate, prepare


class Elementwise(FixedOperator):
    """A subclass's constructor calls `promote` and then `define`.

    As on CUDA, tensors are rounded to the common format and widened to float32, Python numbers are rounded to float32,
    and the result is rounded once.
    """

    suits_trials = True
    takes_padding = True

    def promote(self, *names: str, makes_floats: bool = False) -> Format:
        """Return the common format of these arguments, which are tensors or numbers, and note the result's layout.

        If all are integers, the call is left to PyTorch, unless the operator `makes_floats` of them.
        """
        call = self.call
        tensors = [call.tensors[name] for name in names if name in call.tensors]
        if any("complex" in x.dtype for x in tensors) or any(isinstance(call.scalars.get(name), str) for name in names):
            raise Unsupported("it is complex")
        floats = [x for x in tensors if format_of(x.dtype)]
        deciding = {x.dtype for x in floats if x.shape} or {x.dtype for x in floats}  # a scalar tensor counts for less
        if not (deciding or makes_floats or any(isinstance(call.scalars.get(name), float) for name in names)):
            raise SameEverywhere("its result is whole numbers")
        if len(deciding) > 1:
            deciding = {"float64" if "float64" in deciding else "float32"}
        self.format = float_format(deciding.pop() if deciding else call.default_dtype)

        layout = result_layout(tensors, self.format.type_name, has_numbers=len(tensors) < len(names))
        if given := call.tensor("self") if call.is_in_place else call.outs.get("out"):
            if not format_of(given.dtype):
                raise Malformed(f"expected a floating-point out, found {given.dtype}")
            layout = TensorLayout(float_format(given.dtype).type_name, layout.shape, layout.strides)
        if 0 in layout.shape:
            raise SameEverywhere("its result is empty")
        self.results = {"out": layout}
        return self.format

    def define(self, formula: Callable[..., Real], *operands: str | float, **options: Any) -> None:
        """Set the formula. An operand is a number, or the name of an argument, which may be a tensor or a number."""
        tensors = self.call.tensors
        self._operands = [self.call.number(x) if isinstance(x, str) and x not in tensors else x for x in operands]
        formats = [format_of(tensors[x].dtype) or FP32 if isinstance(x, str) else None for x in self._operands]
        rounded = tuple(each is not None and not self.format.holds(each) for each in formats)
        self._options = {"function": formula, "common": self.format, "rounded": rounded, **options}

    def compute(self, inputs: Arrays, recipe: Recipe, target: Target) -> Arrays:
        return {"out": self.evaluated(inputs, self.results["out"])}

    def evaluated(self, inputs: Arrays, layout: TensorLayout) -> Array:
        """Return the formula's values in a new array."""
        operands, out = [readable(inputs[x]) if isinstance(x, str) else x for x in self._operands], new_array(layout)
        return evaluate(_applied, *operands, into=out, recast=out.dtype != self.format.dtype, **self._options)

    def prepare(self, inputs: Arrays, recipe: Recipe, target: Target) -> Repeatable | None:
        if type(self).compute is not Elementwise.compute or any(readable(x) is not x for x in inputs.values()):
            return None
        operands = [inputs[x] if isinstance(x, str) else x for x in self._operands]
        out = new_array(self.results["out"])
        prepared = prepare(_applied, *operands, into=out, recast=out.dtype != self.format.dtype, **self._options)
        return Repeatable(prepared, [x for x in self._operands if isinstance(x, str)]) if prepared else None


def _applied(
    *operands: Real,
    function: Callable[..., Real],
    common: Format,
    rounded: Sequence[bool],
    recast: bool,
    **options: Any,
) -> Real:
    value = function(*(x.to(common) if own else x for x, own in zip(operands, rounded, strict=True)), **options)
    return value.to(common) if recast else value


def result_layout(tensors: Sequence[TensorLayout], dtype: str, has_numbers: bool = False) -> TensorLayout:
    """Return the layout that PyTorch gives an elementwise result: dense, with its axes in the order of the inputs'."""
    try:
        shape = np.broadcast_shapes(*(x.shape for x in tensors))
    except ValueError as error:
        raise Malformed(str(error)) from None
    if not has_numbers and all(x.shape == shape for x in tensors):
        if all(x.is_contiguous for x in tensors):
            return TensorLayout.dense(dtype, shape)
        if all(x.is_dense and x.strides == tensors[0].strides for x in tensors):
            return TensorLayout(dtype, shape, tensors[0].strides)

    # An insertion sort, the fastest axis first. Two axes that no input orders are passed over.
    by_input = [_broadcast_strides(x, shape) for x in tensors]
    order = list(reversed(range(len(shape))))
    for first in range(1, len(order)):
        place = first
        for earlier in reversed(range(first)):
            is_slower = _is_slower(order[earlier], order[place], by_input, shape)
            if is_slower:
                order[earlier], order[place] = order[place], order[earlier]
                place = earlier
            elif is_slower is not None:
                break
    strides, step = [0] * len(shape), 1
    for axis in order:
        strides[axis] = step
        step *= shape[axis]
    return TensorLayout(dtype, shape, tuple(strides))


def _broadcast_strides(x: TensorLayout, shape: Shape) -> list[int]:
    missing = len(shape) - len(x.shape)
    own = zip(x.shape, x.strides, shape[missing:], strict=True)
    return [0] * missing + [stride if size == whole else 0 for size, stride, whole in own]


def _is_slower(one: int, other: int, by_input: Sequence[Sequence[int]], shape: Shape) -> bool | None:
    """Whether one axis should have the larger stride, by the first input that says. None if none does."""
    for strides in by_input:
        if 0 in (strides[one], strides[other]):
            continue
        if strides[one] != strides[other]:
            return strides[one] > strides[other]
        if shape[one] > shape[other]:
            return True
    return None
