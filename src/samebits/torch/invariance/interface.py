"""Stand in for transformers' own `sdpa` or `eager` attention, either of which hides where a sequence starts."""

import functools
import threading
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from samebits.tile.launches import shortcuts
from samebits.torch.invariance import attention, masks, operators
from samebits.torch.invariance.autograd import needs_gradient
from samebits.torch.invariance.operators import SDPA
from samebits.torch.invariance.run import Invariance


@dataclass
class Pass:
    """One call of a model. Its layers share their masks and their configuration, so each is read once."""

    model: Any
    positions: Any
    described: dict[tuple[Any, ...], tuple[Any, masks.Keys]] = field(default_factory=dict)
    windows: dict[tuple[Any, ...], Any] = field(default_factory=dict)


class _Passes(threading.local):
    def __init__(self) -> None:
        self.open: list[Pass] = []


passes = _Passes()
_eager_layers: weakref.WeakSet[Any] = weakref.WeakSet()  # those that we have stood in for


class _Settings(NamedTuple):
    """The arguments of `attention.attend` that follow the keys."""

    is_causal: bool
    scale: float | None
    cap: float


def window_of(config: Any, options: dict[str, Any]) -> Any:
    sliding = options.get("sliding_window", getattr(config, "sliding_window", None))
    return sliding or getattr(config, "attention_chunk_size", None)


def attend(
    run: Invariance, stock: Any, is_eager: bool, module: Any, q: Any, k: Any, v: Any, *args: Any, **options: Any
) -> Any:
    """Return what transformers' attention functions do, of which `stock` is the one that was asked for."""

    def theirs() -> Any:
        return stock(module, q, k, v, *args, **options)

    mask, dropout = args[0] if args else options.get("attention_mask"), options.get("dropout", 0.0)
    extras = [x for x in options.values() if isinstance(x, torch.Tensor) and x.is_floating_point() and x is not mask]
    this_pass = passes.open[-1] if passes.open else _pass_of_one_layer(run, mask, options)
    if extras or len(args) > 1 or (is_eager and not _takes_eager(run, this_pass, module, options)):
        return theirs()
    is_causal = options.get("is_causal")
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    slides = bool(is_causal and _window(this_pass, module, options))
    cap = (options.get("softcap") if is_eager else None) or 0.0  # transformers' sdpa ignores it
    queries, keys = q.shape[:3], k.shape[2]
    settings = _Settings(
        bool(is_causal and mask is None and queries[2] > 1 and not is_eager), options.get("scaling"), cap
    )
    like_this = id(mask), queries, keys, q.dtype, slides

    earlier = this_pass.described.get(like_this)
    may_repeat = not dropout and operators.is_plain_inference()
    if earlier and may_repeat and (result := shortcuts.Call(settings, (q, k, v, *earlier[1])).repeated()) is not None:
        run.operators[SDPA] += 1
        return result, None

    if not operators.is_for_the_gpu(run, SDPA, [q, k, v]):
        return theirs()
    if torch.is_autocast_enabled(q.device.type):
        q, k, v = (x.to(torch.get_autocast_dtype(q.device.type)) for x in (q, k, v))

    def ours() -> Any:
        seen = mask[..., :keys] if is_eager and mask is not None else mask
        attention.check(q, k, v, seen, dropout)
        if like_this not in this_pass.described:  # the mask is kept, so that no other can take its id
            positions = _positions(this_pass, queries[2]) if slides else None
            this_pass.described[like_this] = mask, masks.described(seen, queries[2], keys, q.dtype, positions)
        _, described = this_pass.described[like_this]
        compute = functools.partial(attention.attend, q, k, v, described, *settings, dropout, seeds, seen, True)
        if dropout or needs_gradient((q, k, v, seen)):
            return compute()
        return shortcuts.Call(settings, (q, k, v, *described)).result(compute)

    tensors, seeds = [x for x in (q, k, v, mask) if x is not None], attention.seeds_for(q, dropout)
    return operators.computed(run, SDPA, tensors, ours, lambda: theirs()[0]), None


def _pass_of_one_layer(run: Invariance, mask: Any, options: dict[str, Any]) -> Pass:
    """Return a pass for a layer that runs outside any call of a model, as it does when a checkpoint is recomputed."""
    if mask is not None and torch._C._current_graph_task_id() < 0:
        run._warn("a layer or a model's forward method was called directly, so positions may count the padding")
    return Pass(None, options.get("position_ids"))


def _takes_eager(run: Invariance, this_pass: Pass, module: Any, options: dict[str, Any]) -> bool:
    """Whether this layer's eager attention is the usual one, which it is if its model could use `sdpa` instead."""
    if this_pass.model is not None and this_pass.model._supports_sdpa:
        _eager_layers.add(module)
    if module not in _eager_layers:
        return False
    if options.get("output_attentions") or getattr(getattr(module, "config", None), "output_attentions", False):
        run._warn("output_attentions needs the model's own attention, which gives other bits than ours")
        return False
    return True


def _window(this_pass: Pass, module: Any, options: dict[str, Any]) -> Any:
    config = getattr(module, "config", None)
    if (key := (id(config), options.get("sliding_window", ...))) not in this_pass.windows:
        this_pass.windows[key] = window_of(config, options)
    return this_pass.windows[key]


def _positions(this_pass: Pass, queries: int) -> Any:
    """Return the pass's positions, if they are those of these queries."""
    found = this_pass.positions
    return found if found is not None and found.ndim == 2 and found.shape[1] == queries else None
