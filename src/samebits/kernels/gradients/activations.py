"""The derivative of `gemm`'s activation, by the chain rule through its operations."""

import math
from collections.abc import Callable
from typing import Any

from samebits import tile
from samebits.formats.format import FP32
from samebits.kernels import epilogue
from samebits.tile import Global, Tile
from samebits.tile.language.ir import CastOp, ElementwiseOp, TileOp
from samebits.tile.language.tracing import current

_CUBIC, _STRETCH = 0.044715, 2 * math.sqrt(2 / math.pi)  # tanh's GELU is x * sigmoid(_STRETCH * (x + _CUBIC * x^3))


def _of_larger(a: Tile, b: Tile, da: Any, db: Any) -> Tile:
    """At a tie each side gets half, as in PyTorch."""
    return tile.where(a > b, da, tile.where(a < b, db, (da + db) * 0.5))


_RULES: dict[str, Callable[..., Any]] = {  # from the result, the operands, and then the operands' derivatives
    "add": lambda y, a, b, da, db: da + db,
    "sub": lambda y, a, b, da, db: da - db,
    "mul": lambda y, a, b, da, db: da * b + a * db,
    "div": lambda y, a, b, da, db: (da - y * db) / b,
    "fma": lambda y, a, b, c, da, db, dc: da * b + a * db + dc,
    "sqrt": lambda y, a, da: da / (2 * y),
    "exp2": lambda y, a, da: y * da * math.log(2),
    "neg": lambda y, a, da: -da,
    "abs": lambda y, a, da: _of_larger(a, -a, da, -da),
    "maximum": lambda y, a, b, da, db: _of_larger(a, b, da, db),
    "minimum": lambda y, a, b, da, db: _of_larger(b, a, da, db),
    "where": lambda y, mask, a, b, _, da, db: tile.where(mask, da, db),
}


def _gated(x: Tile, gate: Tile, slope: Tile | float) -> Tile:
    """Return the derivative of x * sigmoid(gate), where `slope` is that of the gate."""
    share, change = tile.sigmoid(gate), tile.sigmoid(gate) * tile.sigmoid(-gate)
    return share + tile.where(change == 0, 0, x * change * slope)


_WRITTEN_OUT: dict[str, Callable[[Tile], Tile]] = {  # the chain rule would overflow, or for ReLU give 0.5 at 0
    "relu": lambda x: (x > 0).to(FP32),
    "sigmoid": lambda x: tile.sigmoid(x) * tile.sigmoid(-x),
    "silu": lambda x: _gated(x, x, 1),
    "gelu_tanh": lambda x: _gated(x, _STRETCH * (x + _CUBIC * x * x * x), _STRETCH * (1 + 3 * _CUBIC * x * x)),
}


def _derivative(function: Callable[[Tile], Tile], x: Tile) -> Tile:
    ops, zero = current().ops, tile.zeros()
    known: dict[TileOp, Tile] = {x._op: tile.full(value=1)}
    first = len(ops)
    result = function(x)
    for op in ops[first:]:
        if not known.keys() & set(op.inputs) or op.element == "bool":
            continue
        if isinstance(op, CastOp):
            known[op] = known[op.inputs[0]]
        elif isinstance(op, ElementwiseOp):
            slopes = (known.get(each, zero) for each in op.inputs)
            known[op] = _RULES[op.function](Tile(op), *map(Tile, op.inputs), *slopes)
    return known.get(result._op, zero)


@tile.kernel
def activation_gradient(sums: Global | None, d_out: Global, d_sums: Global, activation: str | None) -> None:
    """Give the gradient of the sums from before an activation, which `epilogue` has written as text."""
    rows, columns = tile.grid(rows=d_out.shape[0], columns=d_out.shape[1])
    found, function = tile.load(d_out[rows, columns]), epilogue.function_of(activation)
    if sums is not None and activation and function:
        x = tile.load(sums[rows, columns])
        found = found * (_WRITTEN_OUT[activation](x) if activation in _WRITTEN_OUT else _derivative(function, x))
    tile.store(d_sums[rows, columns], found.to(d_sums.dtype))
