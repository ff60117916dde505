"""The operator `convolution`: reading a call, choosing its recipe, and finding that recipe on a live GPU."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from samebits.capture.identify import Undetermined
from samebits.capture.kernels import ProfiledKernel
from samebits.formats.arrays import Array, differing
from samebits.formats.format import FP32, TF32
from samebits.formats.tensors import TensorLayout
from samebits.ops.base.call import Malformed, OpCall
from samebits.ops.base.numbers import cast, float_format, new_array
from samebits.ops.base.operator import CHECKED_ON, Operator, Target
from samebits.ops.base.pieces import Arrays
from samebits.ops.convolution import cancelling, library
from samebits.ops.convolution.computing import convolve, sampled
from samebits.ops.convolution.geometry import Geometry
from samebits.ops.convolution.kernels import ConvolutionRecipe, Kernel, kernels_for, recipes_of_cublas
from samebits.ops.matmul import Matmul
from samebits.units import catalog

if TYPE_CHECKING:
    from samebits.ops.base.live import LiveCall

BY_TIMING = "cudnn.benchmark is on, so the GPU chooses each convolution's kernel by timing them"
_TRIAL_OUTPUTS = 512


class Convolution(Operator[ConvolutionRecipe]):
    """With cuDNN, the bias is added to the rounded result. PyTorch's own depthwise kernel starts its sum from it."""

    names = ("convolution",)
    recipe_type = ConvolutionRecipe
    reads_settings = True
    is_stored = False
    is_chosen_by_a_library = True

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        x, weight, bias = call.tensor("input"), call.tensor("weight"), call.tensors.get("bias")
        self.format, self.sizes = float_format(x.dtype), Geometry.of(call)
        if weight.dtype != x.dtype or (bias and (bias.dtype, bias.shape) != (x.dtype, weight.shape[:1])):
            raise Malformed(f"expected a weight of {x.dtype}, and such a bias for each of its filters")
        self.uses_cudnn = bool(call.settings.get("cudnn.enabled", True))
        self.is_channels_last = self.uses_cudnn and (x.is_channels_last or weight.is_channels_last)
        shape = (x.shape[0], self.sizes.filters, *self.sizes.result_size[4 - len(x.shape) :])
        self.results = {
            "out": (TensorLayout.channels_last if self.is_channels_last else TensorLayout.dense)(x.dtype, shape)
        }
        self.notes = (BY_TIMING,) if self.uses_cudnn and call.settings.get("cudnn.benchmark") else ()

    def problem(self, target: Target) -> library.Problem:
        allows_tf32 = self.call.settings.get("cudnn.conv.fp32_precision", "tf32") == "tf32"
        has_tf32 = any(unit.a == TF32 for unit in catalog.units_of(target.gpu))
        format = TF32 if self.format == FP32 and allows_tf32 and has_tf32 else self.format
        return library.Problem(format, self.is_channels_last, self.sizes)

    def choose(self, target: Target) -> ConvolutionRecipe:
        if not (self.uses_cudnn or self.sizes.is_depthwise):
            return self._by_products(target)
        target.check_cuda()
        problem, evidence = self.problem(target), target.evidence(CHECKED_ON)
        if not self.uses_cudnn:
            return Kernel("fma from the bias", 1).recipe(self.sizes, self.format)
        if evidence == "predicted" and (kernel := library.recorded().get(problem)):
            is_this_card = catalog.names_device(str(target.gpu), "h100") and not self.notes
            return replace(kernel.recipe(self.sizes, self.format), evidence="recorded" if is_this_card else evidence)
        if recipe := library.predicted(problem, self.format):
            return replace(recipe, evidence=evidence)
        return Kernel("fma", 1).recipe(self.sizes, self.format)

    def _by_products(self, target: Target) -> ConvolutionRecipe:
        """Without cuDNN, PyTorch multiplies the filters by each image's windows. Where the bias goes is assumed."""
        sizes, dtype = self.sizes, self.format.type_name
        terms = sizes.depth * sizes.taps
        shapes = {"self": (sizes.filters // sizes.groups, terms), "mat2": (terms, math.prod(sizes.result_size))}
        tensors = {name: TensorLayout.dense(dtype, shape) for name, shape in shapes.items()}
        product = Matmul(OpCall("mm", tensors=tensors, settings=self.call.settings))
        plan = product.choose(target)
        if product.issued.call.dtype == FP32:
            plan = replace(plan, instruction="fma")
        return ConvolutionRecipe(channels=1, plan=replace(plan, bias="rounded"))

    def is_guess(self, recipe: ConvolutionRecipe) -> bool:
        return recipe.evidence != "recorded"

    def form(self, target: Target) -> str:
        settings = (
            f"{name}={x}" for name, x in sorted(self.call.settings.items()) if name.startswith(("cudnn", "determ"))
        )
        return " ".join([self.name, *map(str, self.problem(target).as_row()), *settings])

    def compute(self, inputs: Arrays, recipe: ConvolutionRecipe, target: Target) -> Arrays:
        out = new_array(self.results["out"])
        x, weight = as_images(inputs["input"]), as_images(inputs["weight"])
        convolve(x, weight, inputs.get("bias"), as_images(out), self.sizes, recipe, target)
        return {"out": out}

    def identify(self, live: "LiveCall", kernels: Sequence[ProfiledKernel], target: Target) -> ConvolutionRecipe:
        named = (kernel.recipe(self.sizes, self.format) for kernel in kernels_for(kernels, self.format))
        of_cublas = recipes_of_cublas(kernels, self.sizes, self.format)
        fits = self.tester(live, target)
        for recipe in dict.fromkeys(itertools.chain(named, of_cublas, [self.choose(target)])):
            if fits(recipe):
                return replace(recipe, evidence="recorded")
        raise Undetermined(f"on inputs that cancel, {live.library} follows no known recipe")

    def tester(self, live: "LiveCall", target: Target) -> Callable[[ConvolutionRecipe], bool]:
        """Run the call once, and return a function that says whether a recipe gives a sample of its outputs."""
        rng = np.random.default_rng(0)
        inputs = self._cancelling(rng)
        out = as_images(live.compute(inputs)["out"])
        places = np.array([rng.integers(size, size=_TRIAL_OUTPUTS) for size in out.shape])
        operands = as_images(inputs["input"]), as_images(inputs["weight"]), inputs.get("bias")

        def fits(recipe: ConvolutionRecipe) -> bool:
            ours = target.within(sampled, *operands, places, self.sizes, recipe, target)
            return not differing(ours, out[tuple(places)]).any()

        return fits

    def _cancelling(self, rng: np.random.Generator) -> Arrays:
        x, weight, scale = cancelling.for_result(self.sizes, rng)
        inputs = {"input": x, "weight": weight, "bias": rng.standard_normal(len(weight), np.float32) * scale}
        return {name: cast(inputs[name], self.format).reshape(each.shape) for name, each in self.call.tensors.items()}


def as_images(x: Array) -> Array:
    return x if x.ndim == 4 else x[:, :, None]
