"""`sb.kernels` as operators, so that recordings treat them as they do PyTorch's."""

from typing import Any

import numpy as np

from samebits import ops
from samebits.base.errors import SamebitsError
from samebits.formats.format import format_of
from samebits.formats.tensors import TensorLayout
from samebits.ops.base.call import Malformed, OpCall, Unsupported
from samebits.ops.base.operator import CHECKED_ON, Operator, Recipe, Target
from samebits.ops.base.pieces import Arrays
from samebits.units import catalog

PREFIX = "sb.kernels."


def bind(call: OpCall) -> Operator[Any]:
    """As `ops.bind`, but for our own kernels too."""
    return OwnKernel(call) if call.name.startswith(PREFIX) else ops.bind(call)


class OwnKernel(Operator[Recipe]):
    """A call of one of `torch.ops.samebits`, without its argument `gpu`. The interpreter computes it."""

    suits_trials = False  # its order is ours, so there is nothing to find

    def __init__(self, call: OpCall) -> None:
        from samebits.kernels import operators

        super().__init__(call)
        self._kernel = call.name.removeprefix(PREFIX)
        if self._kernel not in operators.SCHEMAS:
            raise Unsupported(f"this release of samebits has no {call.name:.40}")
        try:
            results = self._called({name: _stand_in(x) for name, x in call.tensors.items()}, None, dry=True)
        except (SamebitsError, AttributeError, LookupError, TypeError, ValueError, MemoryError) as error:
            raise Malformed(f"{call.name} does not take those arguments: {error}") from None
        self.results = {name: TensorLayout.dense(x.dtype.name, x.shape) for name, x in results.items()}

    def _called(self, arrays: Arrays, gpu: Any, dry: bool = False) -> Arrays:
        from samebits.kernels import operators

        absent = dict.fromkeys(operators.argument_names(self._kernel))
        found = operators.implementation(self._kernel)(**absent | self.call.scalars | arrays | {"gpu": gpu, "dry": dry})
        return {f"out{place or ''}": x for place, x in enumerate(found if isinstance(found, tuple) else [found])}

    def choose(self, target: Target) -> Recipe:
        if not isinstance(target.gpu, str) or catalog.is_path(target.gpu):
            raise Unsupported("a custom unit describes only matrix products")
        return Recipe(evidence=target.evidence(CHECKED_ON))

    def compute(self, inputs: Arrays, recipe: Recipe, target: Target) -> Arrays:
        return self._called(inputs, target.gpu)

    def overload_in(self, torch: Any) -> Any:
        from samebits.kernels import operators

        operators.register()
        return getattr(torch.ops.samebits, self._kernel).default


def _stand_in(layout: TensorLayout) -> Any:
    """Return an array of this type and shape that takes no memory."""
    format = format_of(layout.dtype)
    return np.broadcast_to(np.zeros((), format.dtype if format else layout.dtype), layout.shape)
