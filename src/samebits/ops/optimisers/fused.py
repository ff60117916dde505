"""Optimisers whose whole step is one kernel, and the kernel that undoes a loss's scale. All compute in float32.

Each thread takes four values, which we call its places. The compiler has not fused the same products for all of them.
"""

import abc
import operator
from collections.abc import Callable, Set
from typing import NamedTuple

import numpy as np

from samebits.formats.arrays import Array
from samebits.formats.format import FP32
from samebits.ops.base.call import Malformed, OpCall, Unsupported
from samebits.ops.base.numbers import float_format
from samebits.ops.base.operator import FixedOperator, Recipe, Target
from samebits.ops.base.pieces import Arrays
from samebits.ops.optimisers.lists import length_of, suits_one_kernel
from samebits.scalar.formulas import Real, evaluate, fma, sqrt, where
from samebits.scalar.functions import power

_THREADS, _PLACES = 512, 4


class _Step(FixedOperator):
    """A subclass's constructor calls `changes`, and it defines `step`."""

    suits_trials = False  # a second moment must not be negative
    has_rare_options = False

    def changes(self, *states: str) -> None:
        """Note the lists that a step changes, which are the parameters, these states, and scaled gradients."""
        call = self.call
        if not call.is_in_place:
            raise Unsupported("it is not in place")
        self.count, self.format = length_of(call, "grads", *states), float_format(call.tensor("self.0").dtype)
        self.lists = "self", "grads", *states
        own = {name: x for name, x in call.tensors.items() if name.partition(".")[0] in self.lists}
        if not suits_one_kernel(OpCall(call.name, tensors=own)):
            raise Unsupported("its tensors differ in their types or strides")
        for name, x in call.tensors.items():
            if name not in own and (x.dtype != "float32" or x.shape not in ((), (1,))):
                raise Malformed(f"expected {name} to be one float32, found {x.dtype} {x.shape}")
        self.is_scaled = call.has("grad_scale")
        changed = [name for name in own if self.is_scaled or not name.startswith("grads")]
        self.updates = {f"new_{name}": name for name in changed}
        self.results = {result: call.tensors[name] for result, name in self.updates.items()}

    @abc.abstractmethod
    def step(self, tensors: list[Array], inputs: Arrays, index: int) -> tuple[Array, ...]:
        """Return the new values of the n-th tensor of each list."""

    def choose(self, target: Target) -> Recipe:
        """Only in float32 was each combination of options tried."""
        recipe = super().choose(target)
        return Recipe() if self.has_rare_options and self.format != FP32 else recipe

    def is_vectorised(self, index: int) -> bool:
        layouts = [self.call.tensors[f"{each}.{index}"] for each in self.lists]
        return all(x.extent % _PLACES == 0 and x.offset % (_PLACES * self.format.itemsize) == 0 for x in layouts)

    def by_place(self, step: Callable[[bool], tuple[Array, ...]], unfused: Set[int], index: int) -> tuple[Array, ...]:
        """Return `step(False)` for the n-th tensors, but with the values of `step(True)` at these places."""
        found, layout = step(False), self.call.tensors[f"self.{index}"]
        if unfused:
            offsets = sum(map(operator.mul, np.indices(layout.shape, sparse=True), layout.strides))
            places = (offsets if self.is_vectorised(index) else offsets // _THREADS) % _PLACES
            for x, other in zip(found, step(True), strict=True):
                np.copyto(x, other, where=np.isin(places, list(unfused)))
        return found

    def number(self, name: str, inputs: Arrays, default: float | None = None) -> float:
        return float(inputs[name].item()) if name in inputs else self.call.number(name, default)

    def compute(self, inputs: Arrays, recipe: Recipe, target: Target) -> Arrays:
        if self.number("found_inf", inputs, 0) == 1:
            return {result: inputs[name] for result, name in self.updates.items()}
        found: Arrays = {}
        for index in range(self.count):
            names = [f"{each}.{index}" for each in self.lists]
            values = self.step([inputs[name] for name in names], inputs, index)
            found |= {f"new_{name}": x for name, x in zip(names, values, strict=True)}
        return found


class _Adam(NamedTuple):
    """What an Adam kernel is compiled for, or branches on."""

    has_largest: bool
    maximises: bool
    decays: bool
    is_decoupled: bool


def _adam(*operands: Real, form: _Adam, is_unfused: bool) -> tuple[Real, ...]:
    rate, beta1, beta2, decay, eps, scale, correction1, correction2, parameter, given, mean, square, *largest = operands
    unscaled = given / scale
    gradient = -unscaled if form.maximises else unscaled
    if form.decays and form.is_decoupled:
        parameter = fma(-(rate * decay), parameter, parameter)
    elif form.decays:
        gradient = parameter * decay + gradient if is_unfused else fma(parameter, decay, gradient)
    mean = fma(beta1, mean, fma(-beta1, gradient, gradient))
    square = fma(beta2, square, fma(-beta2, gradient * gradient, gradient * gradient))
    largest = [where(each < square, square, each) for each in largest]
    divisor = sqrt(largest[0] if form.has_largest else square) / correction2 + eps
    return parameter - rate / correction1 * mean / divisor, unscaled, mean, square, *largest


def _corrections(steps: Real, beta1: Real, beta2: Real) -> tuple[Real, Real]:
    return 1 - power(beta1, steps), sqrt(1 - power(beta2, steps))


class FusedAdam(_Step):
    names = ("_fused_adam", "_fused_adamw")

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        decays, is_decoupled = call.number("weight_decay") != 0, self.name.endswith("w")
        self._form = _Adam(call.flag("amsgrad"), call.flag("maximize"), decays, is_decoupled)
        self.changes("exp_avgs", "exp_avg_sqs", *(["max_exp_avg_sqs"] if self._form.has_largest else []))
        self.has_rare_options = decays and not is_decoupled
        for index in range(self.count):
            call.tensor(f"state_steps.{index}")

    def step(self, tensors: list[Array], inputs: Arrays, index: int) -> tuple[Array, ...]:
        numbers = [self.number(name, inputs) for name in ("lr", "beta1", "beta2", "weight_decay", "eps")]
        corrections = evaluate(_corrections, inputs[f"state_steps.{index}"], *numbers[1:3], into=(FP32, FP32))
        numbers += [self.number("grad_scale", inputs, 1), *(x.item() for x in corrections)]
        form, into, unfused = self._form, (self.format,) * len(tensors), set[int]()
        if form.decays and not (form.is_decoupled or form.has_largest or self.is_scaled):
            unfused = set(range(_PLACES)) if form.maximises else {0}
        return self.by_place(
            lambda x: evaluate(_adam, *numbers, *tensors, into=into, form=form, is_unfused=x), unfused, index
        )


class _Sgd(NamedTuple):
    """What an SGD kernel is compiled for, or branches on."""

    maximises: bool
    decays: bool
    is_first: bool
    is_nesterov: bool
    fuses_momentum: bool = False


def _sgd(*operands: Real, form: _Sgd, is_unfused: bool) -> tuple[Real, ...]:
    rate, decay, momentum, dampening, scale, parameter, given, *velocity = operands
    unscaled = given / scale
    gradient = -unscaled if form.maximises else unscaled
    if form.decays:
        gradient = fma(decay, parameter, gradient)
    if velocity:
        terms = (momentum, velocity[0]), (1 - dampening, gradient)
        fused, other = terms if form.fuses_momentum else terms[::-1]
        velocity = [gradient if form.is_first else fma(*fused, other[0] * other[1])]
        gradient = fma(momentum, velocity[0], gradient) if form.is_nesterov else velocity[0]
    return parameter - rate * gradient if is_unfused else fma(-rate, gradient, parameter), unscaled, *velocity


class FusedSgd(_Step):
    names = ("_fused_sgd",)

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        decays = call.number("weight_decay") != 0
        self._form = _Sgd(call.flag("maximize"), decays, call.flag("is_first_step"), call.flag("nesterov"))
        self.changes(*(["momentum_buffer_list"] if call.has("momentum_buffer_list.0") else []))
        self.has_rare_options = self.is_scaled or self._form.maximises

    def step(self, tensors: list[Array], inputs: Arrays, index: int) -> tuple[Array, ...]:
        numbers = [self.number(name, inputs) for name in ("lr", "weight_decay", "momentum", "dampening")]
        numbers.append(self.number("grad_scale", inputs, 1))
        form, into, unfused = self._form, (self.format,) * len(tensors), set[int]()
        if self.is_vectorised(index) and self.is_scaled:
            unfused = {0, 1, 2}
        elif self.is_vectorised(index):
            form = form._replace(fuses_momentum=form.maximises and not form.decays)
        return self.by_place(
            lambda x: evaluate(_sgd, *numbers, *tensors, into=into, form=form, is_unfused=x), unfused, index
        )


def _unscaled(x: Real, inverse: Real) -> Real:
    return where(inverse.equals(1), x, x * inverse)


class Unscale(FixedOperator):
    """Multiplies gradients by the inverse of the loss's scale, and notes whether any was not finite."""

    names = ("_amp_foreach_non_finite_check_and_unscale",)

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        if not call.is_in_place:
            raise Unsupported("it is not in place")
        self._formats = {f"self.{n}": float_format(call.tensor(f"self.{n}").dtype) for n in range(length_of(call))}
        if any((x.dtype, x.extent) != ("float32", 1) for x in map(call.tensor, ("found_inf", "inv_scale"))):
            raise Malformed("expected found_inf and inv_scale to be one float32 each")
        self.updates = {f"new_{name}": name for name in (*self._formats, "found_inf")}
        self.results = {result: call.tensors[name] for result, name in self.updates.items()}

    def compute(self, inputs: Arrays, recipe: Recipe, target: Target) -> Arrays:
        inverse, flag = inputs["inv_scale"].item(), inputs["found_inf"]
        found = {f"new_{name}": evaluate(_unscaled, inputs[name], inverse, into=x) for name, x in self._formats.items()}
        is_finite = all(np.isfinite(inputs[name]).all() for name in self._formats)
        return found | {"new_found_inf": flag if is_finite else np.ones_like(flag)}
