"""The transcript: what a provider says that a model generated, and how."""

import json
import math
import os
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from samebits.base import documents
from samebits.base.atomic import write_file
from samebits.base.checks import check_line, check_range, check_version
from samebits.base.errors import BadValue
from samebits.base.paths import as_path
from samebits.base.schema import from_data, to_data
from samebits.units import catalog

VERSION = 1
MOST_BYTES, MOST_TOKENS, LARGEST_BATCH, LARGEST_TABLE = 1 << 24, 1 << 17, 4096, 1024
Backend = Literal["cudnn", "flash", "efficient", "math", "eager"]


@dataclass(frozen=True)
class Batch:
    """The batch that a sequence was in. Its other rows are not needed.

    Attributes:
        size: The number of rows.
        row: This sequence's row, from 0.
        padding: The number of masked tokens before its prompt.
        is_padded: Whether any row has padding.
        pad_token: The token that pads, which only a repetition penalty notices.
    """

    size: int = 1
    row: int = 0
    padding: int = 0
    is_padded: bool = False
    pad_token: int = 0

    def __post_init__(self) -> None:
        check_range("the batch's size", self.size, 1, LARGEST_BATCH)
        check_range("the batch's row", self.row, 0, self.size - 1)
        check_range("padding", self.padding, 0, MOST_TOKENS if self.is_padded else 0)
        if self.is_padded and self.size == 1 and not self.padding:
            raise BadValue("a batch of one is padded only if its row has padding")


@dataclass(frozen=True)
class Decoding:
    """How each token was chosen. With no seed, it is the likeliest one.

    Attributes:
        seed: That of CUDA's generator.
        offset: The generator's offset as `generate` began.
        top_k: 0 means no limit.
        min_tokens: For this many steps, none of `stop_tokens` may be chosen.
    """

    seed: Any = None
    offset: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    min_tokens: int = 0
    stop_tokens: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if self.seed is not None:
            check_range("seed", self.seed, 0, (1 << 64) - 1)
        if self.offset % 4:
            raise BadValue(f"offset must be a multiple of 4, not {self.offset}")
        for name in ("temperature", "repetition_penalty"):
            if not 1e-10 <= getattr(self, name) <= 1e10:
                raise BadValue(f"{name} must be from 1e-10 to 1e10, not {getattr(self, name)}")
        for name in ("top_p", "min_p"):
            if not 0 <= getattr(self, name) <= 1:
                raise BadValue(f"{name} must be from 0 to 1, not {getattr(self, name)}")
        if self.seed is None and (self.temperature, self.top_k, self.top_p, self.min_p) != (1, 0, 1, 0):
            raise BadValue("sampling needs a seed, since nothing else says which tokens it drew")

    def __str__(self) -> str:
        settings = [f"{name} {value}" for name, value in to_data(self).items() if name != "offset"]
        return ", ".join(["greedy" if self.seed is None else "sampled", *settings])


@dataclass(frozen=True)
class Transcript:
    """One sequence that a model generated. `sb.transcribe` makes it, and `sb.verify` checks it.

    Attributes:
        model: The model's name on the Hugging Face hub, or its folder.
        gpu: A GPU's name, or the name that its driver gives.
        prompt: The tokens that the model was given, with no padding.
        tokens: The tokens that it generated.
        logprobs: Each one's float32 `log_softmax` of the unprocessed logits, from one call for all the steps.
        revision: The model's commit on the hub.
        weights: A SHA-256 of the parameters.
        libraries: The versions of PyTorch and of NVIDIA's libraries.
        transformers: The version of transformers.
        attention: The back ends that were allowed, in order. By default they are PyTorch's.
        tables: The small buffers that the model computed as it was built, since hosts differ in their last bits.
        unusual: The settings that change a GPU's bits and did not have their defaults.
        invariant: The version of the orders, if it was made under `sb.torch.invariant`, and otherwise 0.
    """

    model: str
    dtype: Literal["bf16", "fp16", "fp32"]
    gpu: str
    prompt: tuple[int, ...]
    tokens: tuple[int, ...]
    logprobs: tuple[float, ...]
    revision: str = ""
    weights: str = ""
    libraries: str = ""
    transformers: str = ""
    attention: tuple[Backend, ...] = ()
    batch: Batch = Batch()
    decoding: Decoding = Decoding()
    tables: dict[str, tuple[float, ...]] = field(default_factory=dict)
    unusual: tuple[str, ...] = ()
    invariant: int = 0

    def __post_init__(self) -> None:
        for name in ("model", "gpu", "revision", "weights", "libraries", "transformers"):
            check_line(name, getattr(self, name))
        if catalog.is_path(self.gpu) or self.gpu.lower().endswith(".json"):
            raise BadValue(f"gpu must be a GPU's name, not the path {self.gpu!r:.60}")
        check_range("invariant", self.invariant, 0, 1 << 16)
        if not self.prompt or not self.tokens:
            raise BadValue("expected at least one token in the prompt, and one generated token")
        if self.length > MOST_TOKENS:
            raise BadValue(f"expected at most {MOST_TOKENS:,} tokens with the prompt's, found {self.length:,}")
        if len(self.logprobs) != len(self.tokens):
            raise BadValue(f"expected logprobs for {len(self.tokens):,} tokens, found {len(self.logprobs):,}")
        for name, values in (("logprobs", self.logprobs), *self.tables.items()):
            if not all(map(math.isfinite, values)):
                raise BadValue(f"{name:.60} must be finite numbers")
        if len(set(self.attention)) < len(self.attention) or ("eager" in self.attention and self.attention[1:]):
            raise BadValue(f"attention must be eager alone or distinct back ends, not {list(self.attention)!s:.60}")

    @property
    def length(self) -> int:
        return self.batch.padding + len(self.prompt) + len(self.tokens)

    @property
    def padded_prompt(self) -> tuple[int, ...]:
        return (self.batch.pad_token,) * self.batch.padding + self.prompt

    @staticmethod
    def from_data(data: object) -> "Transcript":
        """Read a transcript's parsed JSON. One with no version has version 1."""
        if not isinstance(data, dict):
            raise BadValue(f"a transcript must be a JSON object, not {data!r:.40}")
        check_version(data.get("version", 1), VERSION)
        if data.get("kind", "transcript") != "transcript":
            raise BadValue(f"expected a transcript, found a file of the kind {data['kind']!r:.40}")
        fields = {key: value for key, value in data.items() if key not in ("version", "kind")}
        for name, value in fields.items():
            if isinstance(value, list) and len(value) > MOST_TOKENS:
                raise BadValue(f"expected at most {MOST_TOKENS:,} values in {name:.40}, found {len(value):,}")
        transcript: Transcript = from_data(Transcript, fields, "a transcript")
        return transcript

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Transcript":
        with documents.reading(path, "a transcript", MOST_BYTES) as document:
            return Transcript.from_data(document)

    def as_data(self) -> dict[str, Any]:
        return {"version": VERSION, "kind": "transcript", **to_data(self)}

    def save(self, path: str | os.PathLike[str]) -> None:
        write_file(as_path(path, "a transcript"), json.dumps(self.as_data(), separators=(",", ":")).encode() + b"\n")


def shortest(x: float) -> float:
    """Return the number with the fewest digits that rounds to the same float32."""
    return float(str(np.float32(x)))


def spells(claimed: float, real: float) -> bool:
    """Whether a number in a file is this float32: exactly, in its fewest digits, or to nine digits."""
    return claimed in (real, shortest(real), float(f"{real:.9g}"))
