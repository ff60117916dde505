"""Load a Hugging Face model of text for a command, and run it on made-up tokens."""

import contextlib
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from samebits.base.errors import BadValue, optional

_NEW_TOKENS = 3
# An implementation with a slash in its name is a kernel from the hub.
_HUB_KERNEL = r'\w*implementation\w*(?=": (?:\{|"[^"]*/))'
_RUNS_CODE = re.compile(rf'"(quantization_config|transformers_weights|{_HUB_KERNEL})": (?!null)')


@contextlib.contextmanager
def loading(name: str) -> Iterator[None]:
    """Keep transformers and the hub quiet, and turn any failure into one line."""
    logging = optional("transformers", "models").logging
    verbosity, shows_progress = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    try:
        yield
    except Exception as error:  # the hub, transformers and safetensors each have their own
        raise BadValue(f"cannot load the model {name!r:.80}: {str(error).strip().partition(chr(10))[0]}") from None
    finally:
        logging.set_verbosity(verbosity)
        if shows_progress:
            logging.enable_progress_bar()


def plain_config(name: str | Path) -> Any:
    """Return a model's configuration, unless it could make transformers fetch code or read other files."""
    transformers = optional("transformers", "models")
    written, _ = transformers.PretrainedConfig.get_config_dict(name)
    if found := _RUNS_CODE.search(json.dumps(written)):
        raise BadValue(f"its configuration has {found[1]}, which samebits does not follow")
    if Path(name, "adapter_config.json").exists():
        raise BadValue("it is an adapter; merge it into its model first")
    return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


def load_tokenizer(name: str) -> Any:
    with loading(name):
        return optional("transformers", "models").AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def load_model(name: str, dtype: str | None) -> Any:
    """Return a model from the hub or a folder, on the CPU. Only safetensors are read, and none of its own code runs."""
    transformers = optional("transformers", "models")
    with loading(name):
        config = plain_config(name)
        named = getattr(transformers, (config.architectures or ["AutoModel"])[0], None)
        is_model = isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)
        loader: Any = named if is_model else transformers.AutoModel
        how = {"dtype": getattr(torch, dtype) if dtype else "auto", "use_safetensors": True, "trust_remote_code": False}
        model = loader.from_pretrained(name, **how)
    if model.main_input_name != "input_ids":
        raise BadValue(
            f"expected a model of text, but {name!r:.80} takes {model.main_input_name}; use sb.torch.capture"
        )
    return model


def longest_prompt(model: Any) -> int | None:
    """Return the most tokens that `logits` can be given, if the model has a limit."""
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return positions and positions - 2 * _NEW_TOKENS


def logits(model: Any, batch: int, length: int) -> list[Any]:
    """Return an encoder's output for seeded tokens, or the logits of a prefill and a few steps of decoding.

    Each row of the batch has one token of padding more than the row before.
    """
    vocabulary = model.get_input_embeddings().num_embeddings
    tokens = np.random.default_rng([batch, length]).integers(vocabulary // 4, vocabulary // 2, (batch, length))
    mask = torch.arange(length) >= torch.arange(batch).clamp(max=length - 1)[:, None]
    inputs = {"input_ids": torch.from_numpy(tokens).to(model.device), "attention_mask": mask.long().to(model.device)}
    with torch.no_grad():
        if not model.can_generate():
            return [model(**inputs)[0]]
        how = {"do_sample": False, "num_beams": 1, "output_logits": True, "return_dict_in_generate": True}
        lengths = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS}
        return list(model.generate(**inputs, **lengths, **how, pad_token_id=0).logits)
