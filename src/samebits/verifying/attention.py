"""The attention of many steps of decoding at once. Each step has one query, and sees one more key than the last."""

import contextvars
import dataclasses
import itertools
import math
import sys
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import torch

from samebits import ops
from samebits.formats.arrays import Array, to_numpy
from samebits.ops.attention.base import Attention, AttentionRecipe, Queries
from samebits.ops.attention.cudnn import CudnnAttention
from samebits.ops.attention.flash import FlashAttention
from samebits.verifying.scaling import ScalingMode, with_size
from samebits.verifying.transcript import Transcript

IMPLEMENTATION = "samebits_steps"
_ROWS_IN_A_TASK = 1024  # steps times heads
_MASKED = float(np.finfo(np.float16).min)  # what cuDNN is given for a masked key


class Fork(NamedTuple):
    """A result that the GPU may give in place of the usual one, for part of one head at one step."""

    step: int
    layer: int
    head: int
    first_feature: int
    values: bytes


class Steps:
    """One pass over consecutive steps. transformers calls `attend` in each layer.

    Attributes:
        offered: The forks that the pass met, whether it took them or not.
    """

    def __init__(self, mode: ScalingMode, transcript: Transcript, is_eager: bool) -> None:
        self._mode, self._transcript, self._is_eager = mode, transcript, is_eager
        self._kernels: dict[object, Attention | None] = {}
        self._recipes: dict[tuple[Attention, int], tuple[Attention, AttentionRecipe]] = {}
        self.begin(1, ())

    def begin(self, first_step: int, taken: Collection[Fork]) -> None:
        self._first_step, self._taken, self._layer = first_step, taken, -1
        self.offered: list[Fork] = []

    def attend(self, module: Any, q: Any, k: Any, v: Any, **options: Any) -> Any:
        """Return the output, with the steps before the heads."""
        self._layer += 1
        count, window = q.shape[2], options.get("sliding_window") or math.inf
        ends = range(k.shape[2] - count + 1, k.shape[2] + 1)
        spans = [range(int(max(end - window, 0)), end) for end in ends]
        out = q.new_empty(1, count, q.shape[1], v.shape[-1])
        for is_masked, places in itertools.groupby(range(count), lambda place: self._is_masked(spans[place], window)):
            own = list(places)

            def alone(place: int, is_masked: bool = is_masked) -> Any:
                return self._one_step(module, q[:, :, place : place + 1], k, v, spans[place], is_masked, options)

            kind = type(module), q.shape[1], k.shape[1], q.shape[3], v.shape[3], is_masked, options.get("scaling")
            if kind not in self._kernels:
                alone(own[0])
                last = self._mode.last and self._mode.last.operator
                self._kernels[kind] = last if isinstance(last, CudnnAttention | FlashAttention) else None
            if kernel := self._kernels[kind]:
                self._together(kernel, {place: spans[place] for place in own}, q, k, v, out)
            else:
                for place in own:
                    out[:, place : place + 1] = alone(place)
        return out

    def _is_masked(self, span: range, window: float) -> bool:
        """Whether transformers gives a step's attention a mask."""
        return self._transcript.batch.is_padded or len(span) >= window or self._is_eager

    def _one_step(self, module: Any, q: Any, k: Any, v: Any, span: range, is_masked: bool, options: Any) -> Any:
        from transformers.integrations.sdpa_attention import sdpa_attention_forward

        function, mask = sdpa_attention_forward, None
        if is_masked:
            mask = (torch.arange(span.start, span.stop) >= self._transcript.batch.padding).view(1, 1, 1, -1)
        if mask is not None and self._is_eager:
            function = sys.modules[type(module).__module__].eager_attention_forward
            mask = q.new_zeros(mask.shape).masked_fill(~mask, torch.finfo(q.dtype).min)
        k, v = (x[:, :, span.start : span.stop].clone(memory_format=torch.contiguous_format) for x in (k, v))
        with self._mode.scaled(Fraction(self._transcript.batch.size)):
            return function(module, q.clone(memory_format=torch.contiguous_format), k, v, mask, **options)[0]

    def _together(self, kernel: Attention, spans: dict[int, range], q: Any, k: Any, v: Any, out: Any) -> None:
        """Compute each run of steps that have the same blocks of keys as one causal call."""
        q, k, v, out = (to_numpy(x, "an input of attention") for x in (q, k, v, out))
        q = q.reshape(1, k.shape[1], -1, *q.shape[2:])
        padding = self._transcript.batch.padding

        def blocks(place: int) -> object:
            recipe = self._for_keys(kernel, len(spans[place]))[1]
            return spans[place].start, recipe, math.ceil(len(spans[place]) / recipe.block)

        def attend(places: list[int]) -> list[Fork]:
            span, steps = spans[places[-1]], slice(places[0], places[-1] + 1)
            operator, recipe = self._for_keys(kernel, len(span))
            bias = np.where(np.array(span) < padding, _MASKED, 0).astype(q.dtype) if span.start < padding else None
            keys = slice(span.start, span.stop)
            queries = Queries(q[..., steps, :], k[:, :, keys], v[:, :, keys], bias, len(span) - len(places))
            usual, others = target.within(operator.possible, queries, recipe, target)
            forks = []
            for (_, key_head, member, row, features), values in others:
                step, head = self._first_step + places[row], key_head * q.shape[2] + member
                forks.append(Fork(step, self._layer, head, features.start, values.tobytes()))
                if forks[-1] in self._taken:
                    usual[0, key_head, member, row, features] = values
            _words(out)[0, steps] = _words(usual).reshape(-1, len(places), v.shape[-1]).swapaxes(0, 1)
            return forks

        most = max(_ROWS_IN_A_TASK // (q.shape[1] * q.shape[2]), 1)
        runs = (list(run) for _, run in itertools.groupby(spans, blocks))
        tasks = [run[first : first + most] for run in runs for first in range(0, len(run), most)]
        workers = min(torch.get_num_threads(), len(tasks))
        target = dataclasses.replace(self._mode.target, threads=torch.get_num_threads() // workers)
        with ThreadPoolExecutor(workers, "samebits") as pool:
            for forks in (pool.map if workers > 1 else map)(attend, tasks[::-1]):  # the longest first
                self.offered += forks

    def _for_keys(self, kernel: Attention, keys: int) -> tuple[Attention, AttentionRecipe]:
        """Return the call that the GPU made for its whole batch at the step with this many keys, and its recipe."""
        if (kernel, keys) not in self._recipes:
            tensors = {name: with_size(x, 0, self._transcript.batch.size) for name, x in kernel.call.tensors.items()}
            for name in tensors.keys() - {"query"}:
                tensors[name] = with_size(tensors[name], 3 if name == "attn_bias" else 2, keys)
            operator: Any = ops.bind(dataclasses.replace(kernel.call, tensors=tensors))
            self._recipes[kernel, keys] = operator, self._mode.recipe_of(operator)
        return self._recipes[kernel, keys]


def _words(x: Array) -> Array:
    return x.view(np.uint16)


running = contextvars.ContextVar[Steps]("running")


def attention_function(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any) -> Any:
    """What transformers calls under the name `IMPLEMENTATION`."""
    return running.get().attend(module, query, key, value, **options), None
