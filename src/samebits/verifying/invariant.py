"""Get the logits of a transcript that was made under `invariant`. There a prefill gives the bits of decoding."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch

from samebits.verifying.transcript import Transcript

_CHUNK = 512


def logits_in_chunks(model: Any, transcript: Transcript) -> Iterator[tuple[int, Any]]:
    """Yield the number of a step, with the logits of some steps from that one on. Call it inside `invariant`."""
    parameters = inspect.signature(model.forward).parameters
    tokens, first = transcript.prompt + transcript.tokens[:-1], len(transcript.prompt) - 1
    size = _CHUNK if "past_key_values" in parameters else len(tokens)
    past: dict[str, Any] = {}
    for start in range(0, len(tokens), size):
        end = min(start + size, len(tokens))
        wanted = end - max(start, first)
        kept = {"logits_to_keep": max(wanted, 1)} if "logits_to_keep" in parameters else {}
        output = model(torch.tensor([tokens[start:end]]), use_cache=size < len(tokens), **past, **kept)
        past = {"past_key_values": output.get("past_key_values")}
        if wanted > 0:
            yield end - wanted - first, output.logits[0, -wanted:]
