"""The base class of backward kernels that give several gradients, of which a call may want only some."""

from collections.abc import Mapping, Sequence
from typing import Any

from samebits.formats.tensors import TensorLayout
from samebits.ops.base.call import Malformed, SameEverywhere
from samebits.ops.base.operator import Operator, R
from samebits.ops.base.pieces import Arrays


class Gradients(Operator[R]):
    """A subclass's constructor calls `offer`. PyTorch returns None in place of a gradient that is not wanted."""

    def offer(self, layouts: Mapping[str, TensorLayout | None], mask: str = "output_mask") -> None:
        """Set `results`, given all the gradients in PyTorch's order, with None for those of absent operands."""
        wanted = self.call.scalars.get(mask, [True] * len(layouts))
        if not (isinstance(wanted, list) and len(wanted) == len(layouts) and all(type(x) is bool for x in wanted)):
            raise Malformed(f"expected {mask} to be {len(layouts)} flags, found {wanted!r:.40}")
        self._returned = list(layouts)
        self.results = {name: x for (name, x), own in zip(layouts.items(), wanted, strict=True) if own and x}
        if not self.results:
            raise SameEverywhere("no gradient is wanted")

    def outputs_of(self, results: Sequence[Any]) -> Arrays:
        return {name: x for name, x in zip(self._returned, results, strict=True) if name in self.results}

    def results_of(self, outputs: Arrays) -> Sequence[Any]:
        return [outputs.get(name) for name in self._returned]
