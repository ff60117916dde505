"""The operator `convolution_backward`, which runs one kernel for each of the three gradients."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from samebits.capture.identify import Undetermined
from samebits.capture.kernels import ProfiledKernel
from samebits.formats.tensors import TensorLayout
from samebits.ops.base.call import Malformed, OpCall, Unsupported
from samebits.ops.base.gradients import Gradients
from samebits.ops.base.numbers import cast, new_array
from samebits.ops.base.operator import CHECKED_ON, Recipe, Target
from samebits.ops.base.pieces import Arrays
from samebits.ops.base.races import atomics
from samebits.ops.convolution import cancelling, input_gradient, library, weight_gradient
from samebits.ops.convolution.forward import Convolution, as_images
from samebits.ops.convolution.input_gradient import InputRecipe
from samebits.ops.convolution.weight_gradient import WeightRecipe
from samebits.ops.sum import Sum
from samebits.units import catalog

if TYPE_CHECKING:
    from samebits.ops.base.live import LiveCall

PARTS: dict[str, tuple[Any, str, Any]] = {
    "of_input": (input_gradient, "weight", cancelling.for_input_gradient),
    "of_weight": (weight_gradient, "input", cancelling.for_weight_gradient),
}
"""For each gradient that cuDNN computes: its module, the operand that it reads, and what makes a trial's inputs."""


@dataclass(frozen=True, kw_only=True)
class GradientRecipe(Recipe):
    """A gradient that is not wanted has no recipe. The bias's is PyTorch's own sum."""

    of_input: InputRecipe | None = None
    of_weight: WeightRecipe | None = None

    def __str__(self) -> str:
        parts = (f"the {name[3:]}'s gradient: {each}" for name in PARTS if (each := getattr(self, name)))
        return "; ".join(parts) or "a sum"


class ConvolutionGradient(Gradients[GradientRecipe]):
    names = ("convolution_backward",)
    recipe_type = GradientRecipe
    reads_settings = True
    is_stored = False
    is_chosen_by_a_library = True

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        self.forward = forward = Convolution(call)
        x, weight, upstream = (call.tensor(name) for name in ("input", "weight", "grad_output"))
        if (upstream.dtype, upstream.shape) != (x.dtype, forward.results["out"].shape):
            raise Malformed(f"expected a gradient of {x.dtype} {forward.results['out'].shape}, found {upstream.shape}")
        layout = TensorLayout.channels_last if forward.is_channels_last else TensorLayout.dense
        of_bias = TensorLayout.dense(x.dtype, weight.shape[:1])
        self.offer(
            {"of_input": layout(x.dtype, x.shape), "of_weight": layout(x.dtype, weight.shape), "of_bias": of_bias}
        )
        self.parts, self.notes = [name for name in PARTS if name in self.results], forward.notes
        self._bias = Sum(OpCall("sum", tensors={"self": upstream}, scalars={"dim": [0, *range(2, len(x.shape))]}))

    def choose(self, target: Target) -> GradientRecipe:
        target.check_cuda()
        evidence, problem = target.evidence(CHECKED_ON), self.forward.problem(target)
        if not self.forward.uses_cudnn and self.parts:
            if not problem.sizes.is_depthwise:
                raise Unsupported("cuDNN is off")
            return GradientRecipe(**{name: PARTS[name][0].DEPTHWISE for name in self.parts}, evidence=evidence)
        is_deterministic = any(self.call.settings.get(name) for name in ("deterministic", "cudnn.deterministic"))
        table = library.gradients()
        chosen = {
            name: table.recipe(name, problem, is_deterministic) or PARTS[name][0].DEPTHWISE for name in self.parts
        }
        is_this_card = evidence == "predicted" and catalog.names_device(str(target.gpu), "h100") and not self.notes
        is_known = all(table.has(name, problem, is_deterministic) for name in self.parts)
        return GradientRecipe(**chosen, evidence="recorded" if is_this_card and is_known else evidence)

    def is_guess(self, recipe: GradientRecipe) -> bool:
        return recipe.evidence != "recorded"

    def form(self, target: Target) -> str:
        return " ".join([self.forward.form(target), *self.parts])

    def compute(self, inputs: Arrays, recipe: GradientRecipe, target: Target) -> Arrays:
        found, upstream, sizes = {}, as_images(inputs["grad_output"]), self.forward.sizes
        for name in self.parts:
            (module, operand, _), own = PARTS[name], getattr(recipe, name)
            if own is None:
                raise Unsupported(f"its recipe says nothing of the {name[3:]}'s gradient")
            found[name] = new_array(self.results[name])
            module.compute(upstream, as_images(inputs[operand]), as_images(found[name]), sizes, own, target)
            if own.races(sizes):
                target.doubts[atomics(self.name)] += found[name].size
        if "of_bias" in self.results:
            found["of_bias"] = self._bias.compute({"self": inputs["grad_output"]}, self._bias.choose(target), target)[
                "out"
            ]
        return found

    def identify(self, live: "LiveCall", kernels: Sequence[ProfiledKernel], target: Target) -> GradientRecipe:
        found = {name: self.identified(name, live, kernels, target) for name in self.parts}
        if unknown := [name[3:] for name, each in found.items() if each is None]:
            raise Undetermined(f"on inputs that cancel, the {unknown[0]}'s gradient follows no known recipe")
        return GradientRecipe(**found, evidence="recorded")

    def identified(self, name: str, live: "LiveCall", kernels: Sequence[ProfiledKernel], target: Target) -> Any:
        """Return the recipe that one gradient follows, or None. A kernel that races is known by its name alone."""
        (sizes, format), fits = (self.forward.sizes, self.forward.format), self._tester(name, live, target)
        for recipe in dict.fromkeys(PARTS[name][0].recipes_for(kernels, sizes, format)):
            if recipe.races(sizes) or fits(recipe):
                return recipe
        return None

    def _tester(self, name: str, live: "LiveCall", target: Target) -> Callable[[Any], bool]:
        (module, operand, draw), sizes = PARTS[name], self.forward.sizes
        upstream, other = (cast(x, self.forward.format) for x in draw(sizes, np.random.default_rng(0))[:2])
        inputs = {own: np.zeros(x.shape, upstream.dtype) for own, x in self.call.tensors.items()}
        as_images(inputs["grad_output"])[...], as_images(inputs[operand])[...] = upstream, other
        return module.tester(upstream, other, as_images(live.compute(inputs)[name]), sizes, target)  # type: ignore[no-any-return]
