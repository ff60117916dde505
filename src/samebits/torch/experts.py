"""Make transformers decode a mixture of experts as it does on a GPU.

There `generate` changes from grouped products to batched ones after the prefill. It tells by the model's device.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

_METHOD = "_optimize_model_for_decode"


def decode_as_on_a_gpu(open_mode: Callable[[], Any]) -> None:
    """Prepare transformers, if it is in use. The change does nothing outside `reproduce`."""
    mixin = getattr(sys.modules.get("transformers.generation.utils"), "GenerationMixin", None)
    if hasattr(mixin, _METHOD):
        _wrap(mixin, open_mode)


@functools.cache
def _wrap(mixin: Any, open_mode: Callable[[], Any]) -> None:
    original = getattr(mixin, _METHOD)

    @contextlib.contextmanager
    def optimized(model: Any) -> Iterator[None]:
        mode = open_mode()
        is_on_gpu = mode and mode.takes_all and not mode.is_on_host(list(model.parameters()))
        with original(mock.Mock(wraps=model, device=torch.device("cuda")) if is_on_gpu else model):
            yield

    setattr(mixin, _METHOD, optimized)
