"""Group norm and batch norm."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from samebits.base.errors import optional
from samebits.formats.arrays import Array
from samebits.formats.format import FP32, Format
from samebits.formats.tensors import TensorLayout
from samebits.ops.base.call import Malformed, OpCall, SameEverywhere, Unsupported
from samebits.ops.base.elementwise import result_layout
from samebits.ops.base.numbers import cast, float_format, new_array
from samebits.ops.base.operator import FixedOperator, Recipe, Target
from samebits.ops.base.pieces import Arrays
from samebits.ops.statistics import Variance
from samebits.reductions.channels import moments_by_planes, moments_by_rows
from samebits.reductions.tree import WARP, Fold, block_tree
from samebits.scalar.formulas import Real, evaluate, fma, where
from samebits.scalar.functions import rsqrt

CUDNN_TRAINS = "cuDNN takes the batch's statistics in an unknown order; with torch.backends.cudnn off, it is reproduced"
_THREADS = 512
_RUNNING = ("running_mean", "running_var")


def _check_channels(call: OpCall) -> TensorLayout:
    """Return the input's layout, having checked that every other tensor has a value for each channel."""
    x = call.tensor("input")
    for name, layout in call.tensors.items():
        float_format(layout.dtype)
        if len(x.shape) < 2 or (name != "input" and layout.shape != x.shape[1:2]):
            raise Malformed(f"expected a value of {name:.40} for each channel of {x.shape}, found {layout.shape}")
    if 0 in x.shape:
        raise SameEverywhere("its input is empty")
    return x


def has_channels_innermost(x: TensorLayout) -> bool:
    """Say whether the values are dense with the channels innermost, however the axes of length 1 are strided."""
    order = [0, *range(2, len(x.shape)), 1]
    is_dense = all(
        x.shape[axis] == 1 or x.strides[axis] == math.prod(x.shape[each] for each in order[place + 1 :])
        for place, axis in enumerate(order)
    )
    return is_dense and (len(x.shape) in (4, 5) or (x.strides[1] == 1 and 1 in (x.shape[1], math.prod(x.shape[2:]))))


def _group_factor(squares: Real, count: Real, eps: Real, format: Format) -> Real:
    return rsqrt(squares / count + eps.to(format))


def _group_norm(x: Real, mean: Real, factor: Real, weight: Real, bias: Real, kernel: str) -> Real:
    if kernel == "plain":
        return (x - mean) * factor
    if kernel == "one pixel":
        return fma((x - mean) * factor, weight, bias)
    scale = factor * weight
    return fma(scale, x, bias - scale * mean)


class GroupNorm(FixedOperator):
    """Unlike layer norm, it rounds each group's mean and factor to the input's format."""

    names = ("native_group_norm",)

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        x = _check_channels(call)
        self.format, self.groups, self.eps = float_format(x.dtype), call.integer("group"), call.number("eps")
        if self.groups < 1 or x.shape[1] % self.groups or any(each.dtype != x.dtype for each in call.tensors.values()):
            raise Malformed(f"expected parameters of {x.dtype}, and groups that divide {x.shape[1]} channels")
        by_group = TensorLayout.dense(x.dtype, (x.shape[0], self.groups))
        self.results = {"out": TensorLayout.dense(x.dtype, x.shape), "mean": by_group, "factor": by_group}

    def compute(self, inputs: Arrays, recipe: Recipe, target: Target) -> Arrays:
        shape = inputs["input"].shape
        x = inputs["input"].reshape(shape[0], self.groups, shape[1] // self.groups, -1)
        size = math.prod(x.shape[2:])
        state = block_tree(size, WARP if size < _THREADS else _THREADS).fold(
            Fold.WELFORD, x.reshape(*x.shape[:2], size)
        )
        mean = cast(state[..., 0], self.format)
        factor = evaluate(_group_factor, state[..., 1], size, self.eps, into=self.format, format=self.format)

        weight = inputs["weight"].reshape(self.groups, -1, 1) if "weight" in inputs else 1.0
        bias = inputs["bias"].reshape(self.groups, -1, 1) if "bias" in inputs else -0.0
        kernel = "plain" if len(inputs) == 1 else "one pixel" if x.shape[-1] == 1 else "by channel"
        moments = mean[..., None, None], factor[..., None, None]
        out = evaluate(_group_norm, x, *moments, weight, bias, into=self.format, kernel=kernel)
        return {"out": out.reshape(shape), "mean": mean, "factor": factor}


def _batch_factor(variance: Real, eps: Real) -> Real:
    return rsqrt(variance + eps)


def _batch_norm(x: Real, mean: Real, factor: Real, weight: Real, bias: Real, kernel: str) -> Real:
    if kernel == "cudnn, channels last":  # it first makes one scale and one shift for each channel
        return fma(x, factor * weight, fma(-(mean * weight), factor, bias))
    out = fma(weight * (x - mean), factor, bias)
    return where(out.equals(0), 0, out) if kernel == "cudnn" else out  # cuDNN's other kernel never gives -0


def _running(new: Real, old: Real, correction: Real, momentum: Real) -> Real:
    return fma(new * correction, momentum, (1 - momentum) * old)


class BatchNorm(FixedOperator):
    """PyTorch's own kernel, and cuDNN's, which takes most calls whose parameters are float32."""

    names = ("native_batch_norm", "cudnn_batch_norm")

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        x = _check_channels(call)
        self.trains, has_running = call.flag("training"), call.has("running_mean") and call.has("running_var")
        if self.trains and self.name == "cudnn_batch_norm":
            raise Unsupported(CUDNN_TRAINS)
        if not (self.trains or has_running):
            raise Malformed("expected running statistics")
        self.eps = call.number("eps" if self.name == "native_batch_norm" else "epsilon")
        self.results = {"out": result_layout([x], x.dtype)}
        self.kernel = "native"
        if self.name == "cudnn_batch_norm":
            self.kernel = "cudnn, channels last" if x.is_channels_last and not x.is_contiguous else "cudnn"
        if self.trains:
            by_channel = TensorLayout.dense("float32", x.shape[1:2])
            self.results |= {"mean": by_channel, "factor": by_channel}
            self.unread = _RUNNING

    def compute(self, inputs: Arrays, recipe: Recipe, target: Target) -> Arrays:
        x = inputs["input"]
        mean, variance = self._moments(x, target) if self.trains else (inputs[name] for name in _RUNNING)
        factor = evaluate(_batch_factor, variance, self.eps)
        given = mean, factor, inputs.get("weight", np.ones(1, np.float32)), inputs.get("bias", np.zeros(1, np.float32))
        parameters = (each.reshape(-1, *[1] * (x.ndim - 2)) for each in given)
        out = evaluate(_batch_norm, x, *parameters, into=new_array(self.results["out"]), kernel=self.kernel)
        return {"out": out} | ({"mean": mean, "factor": factor, "variance": variance} if self.trains else {})

    def _moments(self, x: Array, target: Target) -> tuple[Array, Array]:
        layout = self.call.tensor("input")
        if layout.is_contiguous or has_channels_innermost(layout):
            kernel = moments_by_planes if layout.is_contiguous and layout.strides[1] != 1 else moments_by_rows
            with np.errstate(all="ignore"):
                return kernel(x.reshape(*x.shape[:2], -1).swapaxes(0, 1))
        if layout.dtype == "bfloat16":  # only fp16 is read where it lies
            layout = result_layout([layout], "float32")
            x, given = new_array(layout), x
            x[...] = given
        scalars = {"dim": [0, *range(2, x.ndim)], "correction": 0, "dtype": "float32"}
        general = Variance(OpCall("var_mean", tensors={"self": layout}, scalars=scalars))
        found = general.compute({"self": x}, general.choose(target), target)
        mean = cast(found["mean"], float_format(layout.dtype))  # the kernel passes it through the format that it reads
        return cast(mean, FP32), found["out"]

    def side_effects(self, tensors: Arrays, outputs: Arrays) -> Arrays:
        """The running variance is unbiased."""
        if not (self.trains and tensors.keys() >= set(_RUNNING)):
            return {}
        count, momentum = outputs["out"].size // len(outputs["mean"]), self.call.number("momentum")
        news = (outputs["mean"], 1.0), (outputs["variance"], count / (count - 1) if count > 1 else math.inf)
        return {
            name: evaluate(_running, new, tensors[name], correction, momentum, into=tensors[name].copy())
            for name, (new, correction) in zip(_RUNNING, news, strict=True)
        }

    def outputs_of(self, results: Sequence[Any]) -> Arrays:
        return dict(zip(self.results, results, strict=False))

    def results_of(self, outputs: Arrays) -> Sequence[Any]:
        """Outside training, the statistics of the batch are empty, as on a CPU."""
        if self.trains:
            return super().results_of(outputs)
        out, torch = outputs["out"], optional("torch", "torch")
        dtype = getattr(torch, self.call.tensor("running_mean").dtype)
        return [out, *(out.new_empty(0, dtype=dtype) for _ in range(2 if self.name == "native_batch_norm" else 3))]
