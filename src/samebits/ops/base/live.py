"""Run a recorded call with PyTorch on a live device, with the strides, alignment and settings that it had."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from samebits.capture.live import Live
from samebits.formats.arrays import distinct, like, to_numpy, words_of
from samebits.formats.tensors import ALIGNMENT, TensorLayout
from samebits.ops.base.call import keywords_for
from samebits.ops.base.operator import Operator
from samebits.ops.base.pieces import Arrays, Piece, Selection
from samebits.runtime import settings

_TRIAL_OUTPUTS, _MOST_TRIALS = 256, 4


class LiveCall(Live):
    """One call on one device. Its methods raise `CallRefused` if PyTorch cannot make the call there."""

    def __init__(self, operator: Operator[Any], device: str) -> None:
        super().__init__(device)
        self.operator = operator

    def compute(self, inputs: Arrays, selection: Selection = ()) -> Arrays:
        """Return the outputs for these inputs.

        If the inputs are a selection, zeros fill the rest of the tensors, since their shapes choose the kernel.
        """
        with self._trying():
            tensors = self.zeros()
            for name, view in self.operator.inputs_of(tensors).items():
                self._fill(name, view, inputs[name], selection)
            outputs = self._drawn(tensors, inputs["generator"]) if self.operator.draws else self.issue(tensors)
            return as_arrays(self.operator, outputs, selection)

    def trials(self) -> Iterator[Piece]:
        """Yield the results for random inputs, in a few calls if one has few outputs. Integer inputs are zeros."""
        generator = self.torch.Generator(self._anchor.device).manual_seed(0)
        seen = 0
        for _ in range(_MOST_TRIALS):
            with self._trying():
                tensors = self.zeros()
                for x in tensors.values():
                    if x.is_floating_point():
                        distinct(x).normal_(generator=generator)
                inputs = as_arrays(self.operator, self.operator.inputs_of(tensors))
                inputs = {name: x.copy() for name, x in inputs.items()}  # the call may write over its tensors
                outputs = as_arrays(self.operator, self.issue(tensors))
            yield Piece(inputs, outputs)
            seen += sum(math.prod(x.shape) for x in outputs.values())
            if seen >= _TRIAL_OUTPUTS:
                return

    def issue_marked(self) -> None:
        """Make the call once on zeros, as a job for `profiled`."""
        with self._trying():
            tensors = self.zeros()
            self.mark()
            self.issue(tensors)

    def zeros(self) -> Arrays:
        """Return the call's tensors and its `out` tensors, filled with zeros."""
        call = self.operator.call
        return {name: self._laid_out(layout) for name, layout in (call.tensors | call.outs).items()}

    def issue(self, tensors: Arrays) -> Arrays:
        """Call PyTorch's operator on tensors from `zeros`, and return its outputs as tensors."""
        call, overload = self.operator.call, self.operator.overload_in(self.torch)
        keywords = keywords_for(self.torch, overload, call, tensors, self._anchor.device)
        with settings.applied(call.settings, self._anchor.device.type):
            results = overload(**keywords)
        if self.operator.updates:
            results = [tensors[name] for name in self.operator.updates.values()]
        return self.operator.outputs_of(results if isinstance(results, tuple | list) else [results])

    def _drawn(self, tensors: Arrays, state: Any) -> Arrays:
        """Issue a call that draws random numbers, from this state of the GPU's default generator."""
        if not self.on_gpu:
            raise ValueError("only a GPU draws CUDA's random numbers")
        seed, offset = state.tolist()
        with self.torch.random.fork_rng([self._anchor.device]):
            self.torch.cuda.default_generators[self._anchor.device.index].manual_seed(seed).set_offset(offset)
            return self.issue(tensors)

    def _laid_out(self, layout: TensorLayout) -> Any:
        dtype = getattr(self.torch, layout.dtype)
        memory = self._anchor.new_zeros(layout.extent * dtype.itemsize + ALIGNMENT, dtype=self.torch.uint8)
        first = (layout.offset - memory.data_ptr()) % ALIGNMENT // dtype.itemsize
        return memory.view(dtype).as_strided(layout.shape, layout.strides, first)

    def _fill(self, name: str, view: Any, values: Any, selection: Selection) -> None:
        """Write an input into its tensor. Along a broadcast axis, only the first values have a place."""
        places = words_of(distinct(view))
        words = words_of(like(np.array(values), self._anchor))[tuple(map(slice, places.shape))]
        if selection and self.operator.grid:
            indices = [
                selection[axis] if axis is not None and size > 1 else range(size)
                for axis, size in zip(self.operator.grid.axes[name], places.shape, strict=True)
            ]
            places[self.torch.meshgrid(*(words.new_tensor(x, dtype=int) for x in indices), indexing="ij")] = words
        else:
            places.copy_(words)


def as_arrays(operator: Operator[Any], tensors: Arrays, selection: Selection = ()) -> Arrays:
    """Bring some of a call's inputs or outputs to the host as NumPy arrays, after cutting them to a selection."""
    if selection and operator.grid:
        words = {name: words_of(x.detach().resolve_neg()) for name, x in tensors.items()}
        parts = operator.grid.part(words, [list(indices) for indices in selection])
        tensors = {name: x.view(tensors[name].dtype) for name, x in parts.items()}
    return {name: to_numpy(x, name) for name, x in tensors.items()}
