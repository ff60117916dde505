"""The derivative of `gemm`'s activation, by the chain rule through its operations."""

import math
from collections.abc import Callable
from typing import Any

from samebits import tile
from samebits.formats.format import FP32
from samebits.kernels import epilogue
from samebits.tile import Global, Tile
from samebits.tile.language.ir import ElementwiseOp, TileOp
from samebits.tile.language.tracing import current


def _share_of_larger(a: Tile, b: Tile) -> Tile:
    """At a tie each side gets half, as in PyTorch."""
    return tile.where(a > b, 1, tile.where(a < b, 0, 0.5))


_SLOPES: dict[str, Callable[..., tuple[Any, ...]]] = {  # along each operand, from the result and the operands
    "add": lambda y, a, b: (1, 1),
    "sub": lambda y, a, b: (1, -1),
    "mul": lambda y, a, b: (b, a),
    "div": lambda y, a, b: (1 / b, -y / b),
    "fma": lambda y, a, b, c: (b, a, 1),
    "sqrt": lambda y, a: (0.5 / y,),
    "exp2": lambda y, a: (y * math.log(2),),
    "neg": lambda y, a: (-1,),
    "abs": lambda y, a: (2 * _share_of_larger(a, -a) - 1,),
    "maximum": lambda y, a, b: (_share_of_larger(a, b), _share_of_larger(b, a)),
    "minimum": lambda y, a, b: (_share_of_larger(b, a), _share_of_larger(a, b)),
    "where": lambda y, mask, a, b: (0, mask.to(FP32), (~mask).to(FP32)),
}


def _derivative(function: Callable[[Tile], Tile], x: Tile) -> Tile:
    """Go back through the function's operations. A zero wins over an Inf or a NaN, as from a branch not taken."""
    ops, zero = current().ops, tile.zeros()
    first = len(ops)
    slopes: dict[TileOp, Tile] = {function(x)._op: tile.full(value=1)}
    for op in reversed(ops[first:]):
        if op not in slopes or op.element == "bool" or not op.inputs:
            continue
        own = _SLOPES[op.function](Tile(op), *map(Tile, op.inputs)) if isinstance(op, ElementwiseOp) else (1,)
        for operand, slope in zip(op.inputs, own, strict=True):
            is_flat = (slopes[op] == 0) | (zero == slope)
            slopes[operand] = slopes.get(operand, zero) + tile.where(is_flat, 0, slopes[op] * slope)
    return slopes.get(x._op, zero)


@tile.kernel
def activation_gradient(sums: Global | None, d_out: Global, d_sums: Global, activation: str | None) -> None:
    """Give the gradient of the sums from before an activation, which `epilogue` has written as text."""
    rows, columns = tile.grid(rows=d_out.shape[0], columns=d_out.shape[1])
    found, function = tile.load(d_out[rows, columns]), epilogue.function_of(activation)
    if sums is not None and function:
        x = tile.load(sums[rows, columns])
        found = found * ((x > 0).to(FP32) if activation == "relu" else _derivative(function, x))  # ReLU is flat at 0
    tile.store(d_sums[rows, columns], found.to(d_sums.dtype))
