"""Compute some rows of a call in the order that the GPU took for a call with another number of rows.

A plan applies row by row. So all the steps of decoding can go through one product, under the plan for one step, and one
sequence can be computed as it was in its batch.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from samebits import ops
from samebits.formats.tensors import TensorLayout
from samebits.ops.attention.base import Attention
from samebits.ops.base.operator import AnyRecipe, Operator
from samebits.ops.base.reduction import TreeReduction
from samebits.ops.matmul import Matmul
from samebits.ops.scans import Scan
from samebits.plans.library import is_settled
from samebits.torch.computing import Computer
from samebits.torch.mode import Mode
from samebits.torch.report import Emulation
from samebits.torch.shortcuts import Shortcuts

_VECTOR = 8  # rows of a multiple of this length all lie alike against the vectors that a kernel loads


class ScalingMode(Mode):  # type: ignore[no-untyped-call]
    """A mode in which each call stands for one whose number of rows is `scale` times its own.

    Attributes:
        guesses: For each stage of the run, the calls whose recipes the GPU may not have followed, in words.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.guesses: dict[str, dict[str, None]] = {}
        self._stage, self._scale = "", Fraction(1)
        self._by_setting: dict[tuple[str, Fraction], tuple[Computer, Shortcuts]] = {}

    @contextlib.contextmanager
    def scaled(self, scale: Fraction | int, stage: str = "") -> Iterator[None]:
        before = self._stage, self._scale, self._computer, self._shortcuts
        self._stage, self._scale = setting = stage or self._stage, Fraction(scale)
        if setting not in self._by_setting:
            computer = Computer(self.target, Emulation(self.report.gpu), self.generators, self._recipe)
            self._by_setting[setting] = computer, Shortcuts()
        self._computer, self._shortcuts = self._by_setting[setting]
        try:
            yield
        finally:
            self._stage, self._scale, self._computer, self._shortcuts = before

    def recipe_of(self, operator: Operator[Any]) -> Any:
        """Return the recipe of a call that the GPU really made, and note it if it is a guess."""
        recipe = operator.recipe_on(self.target)
        is_product = isinstance(operator, Matmul) and recipe.evidence == "predicted" and operator.issued.is_plain
        if operator.is_guess(recipe) and not (is_product and is_settled(operator.issued.call, str(self.target.gpu))):  # type: ignore[attr-defined]
            self._guess(f"the {operator.recipe_noun} of {operator} is only {recipe.evidence}")
        return recipe

    def _recipe(self, operator: Operator[Any]) -> AnyRecipe:
        real = operator if self._scale == 1 else _scaled(operator, self._scale)
        if real is None:
            self._guess(f"the order of {operator} depends on the rest of its batch")
        recipe: AnyRecipe = self.recipe_of(real or operator)
        return recipe

    def _guess(self, text: str) -> None:
        self.guesses.setdefault(self._stage, {})[text] = None


@functools.singledispatch
def _scaled(operator: Operator[Any], scale: Fraction) -> Operator[Any] | None:
    """Return the call with more or fewer rows, or None if that cannot be told. Most orders do not depend on it."""
    return operator


@_scaled.register
def _(operator: Scan, scale: Fraction) -> Operator[Any] | None:
    return None if operator.format else operator


@_scaled.register
def _(operator: Matmul, scale: Fraction) -> Operator[Any] | None:
    issued = operator.issued
    if issued.call.k == 1:
        return operator
    is_batched = issued.call.batch > 1
    count = scale * (issued.call.batch if is_batched else issued.call.m)
    if count.denominator != 1 or issued.out:
        return None
    layouts = {}
    for role, x in issued.layouts.items():
        axis = -3 if is_batched else -2
        grows = (is_batched or role != "b") and len(x.shape) >= -axis and (role != "c" or x.shape[axis] > 1)
        layouts[role] = with_size(x, axis, int(count)) if grows else x
    call = dataclasses.replace(issued.call, **{"batch" if is_batched else "m": int(count)})  # type: ignore[arg-type]
    return Matmul(operator.call, dataclasses.replace(issued, call=call, layouts=layouts))


@_scaled.register
def _(operator: TreeReduction, scale: Fraction) -> Operator[Any] | None:
    shape, rows = operator.shape, scale * operator.shape.outputs
    is_along_rows = operator.axes == (len(operator.layout.shape) - 1,) and operator.layout.strides[-1] == 1
    if not is_along_rows or rows.denominator != 1 or shape.inputs % _VECTOR:
        return None
    layout = TensorLayout.dense(operator.layout.dtype, (int(rows), shape.inputs), offset=operator.layout.offset)
    call = operator.call
    return ops.bind(dataclasses.replace(call, tensors={"self": layout}, scalars=call.scalars | {"dim": [-1]}))


@_scaled.register
def _(operator: Attention, scale: Fraction) -> Operator[Any] | None:
    batch = scale * operator.batch
    if batch.denominator != 1:
        return None
    tensors = {name: with_size(x, 0, int(batch)) for name, x in operator.call.tensors.items()}
    return ops.bind(dataclasses.replace(operator.call, tensors=tensors))


def with_size(x: TensorLayout, axis: int, size: int) -> TensorLayout:
    """Return a layout with one size changed. If that axis had one element, it becomes the slowest."""
    shape, strides = list(x.shape), list(x.strides)
    if shape[axis] == 1:
        strides[axis] = x.extent
    shape[axis] = size
    return dataclasses.replace(x, shape=tuple(shape), strides=tuple(strides))
