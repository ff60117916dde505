"""Mend at a transformers model's boundary what no kernel can: positions, and what attention must know of them."""

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch

from samebits.tile.launches import shortcuts
from samebits.torch.invariance import attention, masks, operators
from samebits.torch.invariance.run import Invariance, current, may_wait
from samebits.torch.keys import is_invariant_here
from samebits.torch.patches import Patches

_SDPA = "scaled_dot_product_attention"


@dataclass
class _Pass:
    """One call of a model. Its layers share their masks, so each is described once."""

    model: Any
    positions: Any
    described: dict[tuple[Any, ...], tuple[Any, masks.Keys]] = field(default_factory=dict)


class _Passes(threading.local):
    def __init__(self) -> None:
        self.open: list[_Pass] = []


_passes = _Passes()


def _patch(undo: contextlib.ExitStack) -> None:
    """Stand between transformers and its models. Threads that are not inside `invariant` see no change."""
    if not (transformers := sys.modules.get("transformers")):
        return
    models, interface = transformers.PreTrainedModel, transformers.AttentionInterface
    call, choose = models.__call__, interface.get_interface

    def called(model: Any, *args: Any, **kwargs: Any) -> Any:
        run = current() if is_invariant_here() else None
        return _call(run, call, model, args, kwargs) if run else call(model, *args, **kwargs)

    def chosen(table: Any, name: str, eager: Any) -> Any:
        function, run = choose(table, name, eager), current() if is_invariant_here() else None
        if run and name not in (None, "eager", "sdpa"):
            run._warn(f"the attention is {name}; load the model with attn_implementation='sdpa'")
        elif run and (name == "sdpa" or (_passes.open and _passes.open[-1].model._supports_sdpa)):
            return functools.partial(_attend, run, function, name != "sdpa")
        return function

    undo.enter_context(mock.patch.object(models, "__call__", called))
    undo.enter_context(mock.patch.object(interface, "get_interface", chosen))


mended = Patches(_patch).applied


def _call(run: Invariance, call: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
    """Call a model, with positions that count each sequence's own tokens."""
    names = _parameters(type(model).forward)
    given = dict(zip(names, args, strict=False)) | kwargs
    tokens = next((given[x] for x in ("input_ids", "inputs_embeds") if torch.is_tensor(given.get(x))), None)
    mask, positions = given.get("attention_mask"), given.get("position_ids")
    if tokens is None or tokens.ndim < 2 or model.config.is_encoder_decoder:
        tokens = mask = None
    mask = mask != 0 if torch.is_tensor(mask) and mask.ndim == 2 else None
    takes_positions = "position_ids" in names[len(args) :] and not _counts_for_itself(model)
    if positions is None and tokens is not None:
        positions = _positions(tokens, mask, given.get("past_key_values"))
        if mask is not None and takes_positions:
            kwargs = kwargs | {"position_ids": positions}

    before = run.operators[_SDPA]
    _passes.open.append(_Pass(model, positions))
    try:
        result = call(model, *args, **kwargs)
    finally:
        _passes.open.pop()
    if not _passes.open:
        config, has_our_attention = model.config.get_text_config(), run.operators[_SDPA] > before
        _warn_of_rotary_embeddings(run, config)
        if not has_our_attention and (_window(config, {}) or _is_static(given.get("past_key_values"))):
            run._warn("this model computes attention itself, so a sliding window or a static cache may change its bits")
        knows_positions = "position_ids" in names or _counts_for_itself(model)
        _warn_of_the_inputs(run, mask, given.get("position_ids"), knows_positions and has_our_attention)
    return result


@functools.cache
def _parameters(forward: Any) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]


def _counts_for_itself(model: Any) -> bool:
    """Whether the model skips padding in its own way, as RoBERTa does, and those whose positions have several axes."""
    base = model.base_model
    table = getattr(getattr(base, "embeddings", None), "position_embeddings", None)
    return getattr(table, "padding_idx", None) is not None or hasattr(base, "get_rope_index")


def _positions(tokens: Any, mask: Any, cache: Any) -> Any:
    count = tokens.shape[1]
    if mask is not None and mask.shape[1] >= count:
        # A static cache's mask may be as long as its capacity.
        start = cache.get_seq_length() if _is_static(cache) else mask.shape[1] - count
        return (mask.cumsum(1) - 1).clamp(min=0)[:, torch.arange(count, device=mask.device) + start]
    return torch.arange(count, device=tokens.device)[None] + (0 if cache is None else cache.get_seq_length())


def _is_static(cache: Any) -> bool:
    return getattr(cache, "is_compileable", False)


def _warn_of_rotary_embeddings(run: Invariance, config: Any) -> None:
    rope = getattr(config, "rope_parameters", None) or {}
    for each in (rope, *(x for x in rope.values() if isinstance(x, dict))):
        if (kind := str(each.get("rope_type"))) == "longrope" or "dynamic" in kind:
            run._warn(f"the rotary embedding is {kind}, so a long sequence changes it for the whole batch")


def _warn_of_the_inputs(run: Invariance, mask: Any, positions: Any, takes_left_padding: bool) -> None:
    if not may_wait():
        return
    if mask is not None:
        starts = (mask[:, 1:] & ~mask[:, :-1]).sum(1)
        if (starts + mask[:, 0] > 1).any():
            run._warn("a sequence has padding between its tokens, which moves the later ones to other blocks")
        elif not takes_left_padding and starts.any():
            run._warn("this model computes attention or positions itself, so left padding may change its bits")
    elif _is_packed(positions):
        run._warn("several sequences are packed into one row, so the later ones' bits depend on where they start")


def _is_packed(positions: Any) -> bool:
    """Whether a row's positions start again at 0, and count on from there."""
    if positions is None or positions.ndim != 2:
        return False
    return bool(((positions[:, :-2] > 1) & (positions[:, 1:-1] == 0) & (positions[:, 2:] == 1)).any())


def _window(config: Any, options: dict[str, Any]) -> Any:
    sliding = options.get("sliding_window", getattr(config, "sliding_window", None))
    return sliding or getattr(config, "attention_chunk_size", None)


def _attend(
    run: Invariance, stock: Any, is_eager: bool, module: Any, q: Any, k: Any, v: Any, *args: Any, **options: Any
) -> Any:
    """Stand in for transformers' own `sdpa` or `eager` attention, either of which hides where a sequence starts."""

    def theirs() -> Any:
        return stock(module, q, k, v, *args, **options)

    mask = args[0] if args else options.get("attention_mask")
    extras = [name for name, x in options.items() if torch.is_tensor(x) and x.is_floating_point() and x is not mask]
    wants_weights = is_eager and (options.get("output_attentions") or getattr(module.config, "output_attentions", 0))
    if extras or wants_weights or len(args) > 1 or not operators.is_for_the_gpu(run, _SDPA, [q, k, v]):
        return theirs()
    if torch.is_autocast_enabled(q.device.type):
        q, k, v = (x.to(torch.get_autocast_dtype(q.device.type)) for x in (q, k, v))

    def ours() -> Any:
        seen = mask[..., : k.shape[2]] if is_eager and mask is not None else mask
        attention.check(q, k, v, seen, options.get("dropout", 0.0))
        is_causal = options.get("is_causal")
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        slides = bool(is_causal and _window(getattr(module, "config", None), options))
        keys = _described(mask, seen, q, k.shape[2], slides)
        is_causal = bool(is_causal and mask is None and q.shape[2] > 1 and not is_eager)
        cap = (options.get("softcap") if is_eager else None) or 0.0  # transformers' sdpa ignores it
        how = is_causal, options.get("scaling"), cap
        call = shortcuts.Call((attention.attend, *how), (q, k, v, *keys))
        return call.result(lambda: attention.attend(q, k, v, keys, *how, tokens_first=True))

    tensors = [x for x in (q, k, v, mask) if x is not None]
    return operators.computed(run, _SDPA, tensors, ours, lambda: theirs()[0]), None


def _described(given: Any, mask: Any, q: Any, keys: int, slides: bool) -> masks.Keys:
    """Describe `mask`, which is part of the `given` one, unless an earlier layer has."""
    latest = _passes.open[-1] if _passes.open else _Pass(None, None)
    positions = latest.positions if slides else None
    if positions is not None and (positions.ndim != 2 or positions.shape[1] != q.shape[2]):
        positions = None
    key = id(given), q.shape[2], keys, q.dtype, slides
    if key not in latest.described:  # the mask is kept, so that no other can take its id
        latest.described[key] = given, masks.described(mask, q.shape[2], keys, q.dtype, positions)
    return latest.described[key][1]
