"""Converting an activation function to text and back, since a PyTorch operator cannot take a Python function.

A built-in activation is its name. A user's function becomes its operations, such as `constant 0x40000000; mul 0 1`
for twice the input. Operands are the numbers of earlier results, with the input as 0. The last result is the output.
"""

import functools
import types
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from samebits import tile
from samebits.base.errors import BadValue
from samebits.base.wording import listed
from samebits.formats.format import FP32, Format
from samebits.tile import Tile
from samebits.tile.language.constants import fingerprint
from samebits.tile.language.elementwise import FUNCTIONS
from samebits.tile.language.ir import CastOp, ConstantOp, ElementwiseOp, TileOp
from samebits.tile.language.tiles import elementwise
from samebits.tile.language.tracing import tracing

NAMED = ("gelu", "gelu_tanh", "relu", "silu", "sigmoid")
_MAX_TEXTS = 1024
_texts: dict[Hashable, str] = {}


def written(activation: object) -> str | None:
    """Return the text for an activation."""
    if activation is None or isinstance(activation, str):
        return activation
    if name := next((each for each in NAMED if getattr(tile, each) is activation), None):
        return name
    if not callable(activation):
        raise _refusal(activation)
    if not isinstance(activation, types.FunctionType | functools.partial):  # an object's attributes may change unseen
        return _traced(activation)
    if (text := _texts.get(key := fingerprint(activation, "activation"))) is None:
        if len(_texts) >= _MAX_TEXTS:
            _texts.clear()
        text = _texts[key] = _traced(activation)
    return text


def _refusal(activation: object) -> BadValue:
    return BadValue(f"activation must be {listed(NAMED)}, or a function of a tile, not {activation!r:.40}")


def _traced(activation: Callable[..., Any]) -> str:
    with tracing() as tracer:
        result = activation(Tile(tracer.add(TileOp((), ("rows", "columns"), FP32))))
        if not isinstance(result, Tile) or not isinstance(result.dtype, Format):
            raise BadValue(f"the activation must give a tile of numbers, not {result!r:.60}")
        tracer.add(CastOp((result._op,), result.shape, result.dtype))
    numbers = {op: str(number) for number, op in enumerate(tracer.ops)}
    return "; ".join(" ".join([_name(op), *(numbers[x] for x in op.inputs)]) for op in tracer.ops[1:])


def _name(op: TileOp) -> str:
    match op:
        case ConstantOp():
            return f"constant {op.bits:#x}"
        case CastOp():
            return f"cast {op.element}"
        case ElementwiseOp():
            return op.function
    raise BadValue(f"an activation must be elementwise, and `{op.line.text[:120]}` is not; write a kernel of your own")


@dataclass(frozen=True)
class _Replayed:
    """An activation that applies the operations in its text."""

    text: str

    def __call__(self, x: Tile) -> Tile:
        results = [x]
        for step in self.text.split("; "):
            match step.split():
                case ["constant", bits]:
                    results.append(tile.full(value=np.uint32(int(bits, 16)).view(np.float32)))
                case ["cast", format, number]:
                    results.append(results[int(number)].to(format))
                case [kind, *numbers] if FUNCTIONS[kind].source.count("{}") == len(numbers):
                    results.append(elementwise(kind, *(results[int(number)] for number in numbers)))
                case _:
                    raise ValueError(step)
        return results[-1]


@functools.lru_cache(maxsize=_MAX_TEXTS)
def function_of(text: str | None) -> Callable[[Tile], Tile] | None:
    """Return the activation that a text stands for."""
    if text is None:
        return None
    if text in NAMED:
        return getattr(tile, text)  # type: ignore[no-any-return]
    try:
        _traced(_Replayed(text))
    except (ValueError, LookupError, OverflowError):
        raise _refusal(text) from None
    return _Replayed(text)
