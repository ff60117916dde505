"""Find the weights that a recording names by their hashes, in a checkpoint or a loaded model."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from samebits.base.errors import BadType, BadValue
from samebits.base.paths import naming
from samebits.files import checkpoints
from samebits.formats.arrays import Array, to_numpy
from samebits.formats.casting import round_to
from samebits.formats.format import format_of
from samebits.formats.tensors import Shape
from samebits.recordings.format.entries import Entry, Stored

WeightSource: TypeAlias = Any
"""A safetensors file, a model's folder or its name on the hub, a module, or a mapping from names to arrays."""

HOW_TO_GIVE = "it names its weights by hash, so give their file, folder or model with weights="


class _Candidate(NamedTuple):
    name: str
    shape: Shape
    read: Callable[[], Array]


class Weights:
    """Any array that has a weight's shape may be that weight, once it is rounded to the weight's type."""

    def __init__(self, source: WeightSource) -> None:
        self._candidates = list(_candidates(source))
        self._found: dict[str, Callable[[], Array]] = {}

    def array(self, weight: Entry) -> Array:
        """Return a weight, or raise `BadValue` if no candidate has its hash."""
        digest = weight.digests[0]
        if digest.sha256 in self._found:
            return self._found[digest.sha256]()
        fitting = [each for each in self._candidates if each.shape == digest.shape]
        for each in sorted(fitting, key=lambda each: not _is_named_alike(each.name, weight.name)):
            read = functools.partial(_converted, each.read, digest.dtype)
            if Stored.of(x := read())[0].sha256 == digest.sha256:
                self._found[digest.sha256] = read
                return x
        found = "none of that shape has its hash" if fitting else f"none has its shape, {digest.shape}"
        raise BadValue(f"the weights that were given lack {weight.name:.80}: {found}")


def _is_named_alike(one: str, other: str) -> bool:
    return one.endswith(other) or other.endswith(one)


def _converted(read: Callable[[], Array], dtype: str) -> Array:
    x, format = read(), format_of(dtype)
    if format and format_of(x.dtype) not in (None, format):
        x = round_to(x, format)
    return x if x.flags.c_contiguous else x.copy()


def _candidates(source: WeightSource) -> Iterator[_Candidate]:
    if isinstance(source, str | os.PathLike):
        with naming(f"cannot read the weights {os.fspath(source)!s:.200}"):
            for file in checkpoints.files_of(os.fspath(source)):
                for name, x in checkpoints.mapped(file).items():
                    yield _Candidate(name, x.shape, functools.partial(to_numpy, x, name))
        return
    named: Iterable[tuple[str, Any]]
    if isinstance(source, Mapping):
        named = source.items()
    elif hasattr(source, "named_parameters"):
        named = source.named_parameters()
    else:
        raise BadType(f"weights must be a path, a model's name, a module or a mapping, not {type(source).__name__}")
    for name, x in named:
        yield _Candidate(str(name), tuple(getattr(x, "shape", ())), functools.partial(to_numpy, x, str(name)))
