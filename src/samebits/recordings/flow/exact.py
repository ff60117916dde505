"""The calls that round nothing: they make, move, select or compare values, or work on integers.

PyTorch computes them again on this CPU. A recording may come from anyone, so only the operators named here are run.
"""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from samebits import ops
from samebits.base.errors import BadValue, optional
from samebits.files.binary import check_memory
from samebits.formats.arrays import like, to_numpy
from samebits.formats.format import format_of, type_name
from samebits.ops.base.call import OpCall, SameEverywhere, aten_overload, keywords_for
from samebits.ops.base.pieces import Arrays, ArrayType
from samebits.recordings.format.entries import Stored
from samebits.runtime.settings import default_dtype


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_READ_ONLY_A_SHAPE = _names("zero fill zeros_like ones_like full_like new_zeros new_ones new_full")
_MOVES = _READ_ONLY_A_SHAPE | _names(
    """
    zeros ones full eye scalar_tensor cat stack repeat flip roll tril triu where masked_fill gather embedding index
    index_select index_copy index_fill index_put _index_put_impl scatter select_scatter slice_scatter select_backward
    slice_backward constant_pad_nd eq ne lt le gt ge isnan isinf isposinf isneginf isin logical_not logical_and
    logical_or logical_xor bitwise_not bitwise_and bitwise_or bitwise_xor any all argmax argmin
    """
)
_ON_INTEGERS = _names("abs neg max min amax amin maximum minimum clamp clamp_min clamp_max remainder floor_divide")


def is_exact(call: OpCall) -> bool:
    """Whether a call has the same bits on every device, and results whose shapes do not depend on its values."""
    name = call.name.removesuffix("_")
    if call.scalars.get("accumulate") or call.has("reduce"):
        return False
    if any(role.startswith("indices.") and x.dtype in ("bool", "uint8") for role, x in call.tensors.items()):
        return False
    has_floats = any(format_of(x.dtype) for x in call.tensors.values()) or float in map(type, call.scalars.values())
    if name in _MOVES or (name in _ON_INTEGERS and not has_floats):
        return True
    try:
        operator_type = ops.find(call.name)
        if operator_type and not operator_type.draws:
            operator_type(call)
    except SameEverywhere:
        return True
    except BadValue:
        pass
    return False


def read_tensors(call: OpCall) -> list[str]:
    """Return the names of the tensors whose values an exact call reads."""
    reads_self = call.name.removesuffix("_") not in (*_READ_ONLY_A_SHAPE, "copy")
    return [name for name in call.tensors if reads_self or name != "self"]


class ExactCall:
    """Computes one setup's calls. It raises `BadValue` for any that it cannot."""

    def __init__(self, call: OpCall) -> None:
        self._call = call
        self._types: list[ArrayType] | None = None

    def compute(self, inputs: Arrays, expected: Mapping[str, Stored]) -> Arrays:
        if sorted(inputs) != sorted(read_tensors(self._call)):
            raise BadValue(f"a call of {self._call.name:.40} lacks an input")
        if (joined := self._joined(inputs)) is not None and len(expected) == 1:
            return dict.fromkeys(expected, joined)
        torch = optional("torch", "torch")
        if self._types is None:
            self._types = self._result_types(torch)
        if self._types != [ArrayType(x.dtype, x.shape) for x in expected.values()]:
            raise BadValue(f"this PyTorch gives {self._call.name:.40} results of other types or shapes")
        check_memory(sum(x.nbytes for x in expected.values()))
        with self._trying():
            anchor = torch.empty(0, device="cpu")
            # Arrays that others will read must not be written to.
            tensors = {
                name: like(np.array(x) if self._call.is_in_place else np.require(x, requirements="W"), anchor)
                for name, x in inputs.items()
            }
            results = self._issued(torch, tensors, "cpu")
        return {name: to_numpy(x, name) for name, x in zip(expected, results, strict=True)}

    def _joined(self, inputs: Arrays) -> Any:
        """Do a plain `cat` without PyTorch, so that a replay of a growing cache needs none."""
        parts = [x for x in inputs.values() if x.size]
        if self._call.name != "cat" or self._call.outs or len({x.dtype for x in inputs.values()}) != 1 or not parts:
            return None
        with self._trying():
            words = [x.view(f"u{x.itemsize}") for x in parts]
            return np.concatenate(words, self._call.integer("dim", 0)).view(parts[0].dtype)

    def _result_types(self, torch: Any) -> list[ArrayType]:
        """Ask PyTorch what the call would return, before any memory is spent on it."""
        if not is_exact(self._call):
            raise BadValue(f"this release of samebits cannot compute that call of {self._call.name:.40}")
        with self._trying():
            return [ArrayType(type_name(x.dtype), tuple(x.shape)) for x in self._issued(torch, {}, "meta")]

    def _issued(self, torch: Any, given: Arrays, device: str) -> list[Any]:
        call, tensors = self._call, {}
        for name, x in (call.tensors | call.outs).items():
            tensors[name] = given.get(name)
            if name not in given:
                tensors[name] = torch.empty(x.shape, dtype=getattr(torch, x.dtype), device=device)
        overload = aten_overload(torch, call)
        with default_dtype(call.default_dtype), torch._C._DisableTorchDispatch():
            results = overload(**keywords_for(torch, overload, call, tensors, device))
        return list(results) if isinstance(results, tuple | list) else [results]

    @contextlib.contextmanager
    def _trying(self) -> Iterator[None]:
        try:
            with warnings.catch_warnings(action="ignore"):
                yield
        except Exception as error:  # PyTorch's checks of shapes raise errors of many kinds
            first_line = str(error).partition("\n")[0]
            raise BadValue(f"{self._call.name:.40} was refused: {first_line:.120}") from None
