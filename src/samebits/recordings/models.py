"""The emulated GPU and recipe by which a recorded call is computed again."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from samebits.base.errors import BadValue
from samebits.base.schema import to_data
from samebits.ops.base.operator import AnyRecipe, Operator, Target
from samebits.ops.base.pieces import Arrays
from samebits.ops.matmul import Matmul
from samebits.plans.call import Call
from samebits.plans.plan import Plan
from samebits.recordings.format.entries import Setup
from samebits.units import catalog
from samebits.units.catalog import Gpu
from samebits.units.unit import Unit


class Emulator(NamedTuple):
    """One call on one emulated GPU. It names no file, so it can be sent to another machine."""

    operator: Operator[Any]
    gpu: str | Unit
    recipe: Any

    def compute(self, inputs: Arrays, threads: int | None = None, doubts: Counter[str] | None = None) -> Arrays:
        """Return the outputs. `doubts` gets the number for which the GPU itself may give other bits, by reason."""
        target = Target(self.gpu, threads=threads, doubts=Counter() if doubts is None else doubts)
        return self.operator.run(inputs, self.recipe, target)

    @property
    def unit(self) -> Unit | None:
        return self.operator.unit(self.recipe, self.gpu)

    @property
    def name(self) -> str:
        return self.gpu.name if isinstance(self.gpu, Unit) else self.gpu

    def __str__(self) -> str:
        return f"{self.name}: {self.recipe}"


def operator_of(setup: Setup) -> Operator[Any]:
    if setup.operator is None:
        raise BadValue(f"this release of samebits cannot compute that call of {setup.call.name:.40}")
    return setup.operator


def checked_setups(setups: Sequence[Setup]) -> list[bool]:
    """Say of each setup whether its calls are the device's work.

    Exact calls are not. Nor is what a GPU's host computes, products aside: that only leads from one call to the next.
    """
    has_gpu = any(setup.device != "cpu" and not setup.is_exact for setup in setups)

    def is_checked(setup: Setup) -> bool:
        is_product = setup.operator is not None and setup.operator.kind == "product"
        return not setup.is_exact and (setup.device != "cpu" or is_product or not has_gpu)

    return list(map(is_checked, setups))


def emulator_for(setup: Setup, gpu: Gpu | None = None, recipe: AnyRecipe | None = None) -> Emulator:
    """Return the emulator of a GPU, by default the one that ran the call, or raise `BadValue` if there is none.

    Unless a recipe is given, the recorded one is used on the recorded architecture, and the usual one elsewhere.
    """
    operator = operator_of(setup)
    if gpu is None:
        gpu, recipe = own_gpu(setup), recipe or setup.recipe
        if setup.remark and not (recipe or operator.replays_unconfirmed):
            raise BadValue(f"the recorder found no {operator.recipe_noun} for {operator.name}: {setup.remark}")
    elif setup.recipe and not (recipe or setup.unit):
        architecture = _architecture(gpu)
        if architecture and architecture is _architecture(setup.device):
            recipe = operator.on_another_card(setup.recipe, gpu)
    recipe = recipe or operator.choose(Target(gpu))
    unit = operator.unit(recipe, gpu)  # which also checks that the GPU has the formats
    if isinstance(gpu, str) and not catalog.is_path(gpu):
        return Emulator(operator, gpu, recipe)
    if unit is None:
        raise BadValue(f"a custom unit does not describe {operator.name}")
    return Emulator(operator, unit, recipe)


def own_gpu(setup: Setup) -> str | Unit:
    """Return the GPU that ran a call, or raise `BadValue` if samebits has no model of it."""
    if not (setup.unit or _architecture(setup.device)):
        raise BadValue(f"samebits has no model of {'a CPU' if setup.device == 'cpu' else setup.device}")
    return setup.unit or setup.device


def _architecture(gpu: Gpu) -> object:
    """Return a named GPU's architecture, or None. A path gives None, so that no recording can make us read a file."""
    if not isinstance(gpu, str) or catalog.is_path(gpu):
        return None
    try:
        return catalog.architecture(gpu)
    except BadValue:
        return None


@dataclass(frozen=True, kw_only=True)
class DescribedCall:
    """How the results of `replay` and `diff` describe a call.

    Attributes:
        description: The operator with its types and shapes, in words.
        recipe: The recipe that it was computed by, or None if that is not known.
        call: For a matrix product, its `sb.Call`. Otherwise None.
        plan: For a matrix product, its recipe. Otherwise None.
    """

    description: str
    recipe: AnyRecipe | None
    call: Call | None
    plan: Plan | None

    @staticmethod
    def fields_for(operator: Operator[Any], recipe: AnyRecipe | None) -> dict[str, Any]:
        call = operator.issued.call if isinstance(operator, Matmul) else None
        return {"description": str(operator), "recipe": recipe, "call": call, "plan": recipe if call else None}

    def _as_data(self) -> dict[str, Any]:
        recipe = self.recipe and {"text": str(self.recipe), "evidence": self.recipe.evidence}
        return vars(self) | {"recipe": recipe, "call": to_data(self.call), "plan": to_data(self.plan)}
