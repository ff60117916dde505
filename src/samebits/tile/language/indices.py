"""The integers of a program, and the spans of indices that say where its tiles lie in an array."""

from collections.abc import Callable
from operator import add, mul, sub, truediv
from typing import Any

import numpy as np

from samebits.tile.language.expressions import INDEX_OPERATORS, MAX_INDEX, Expression, variables
from samebits.tile.language.ir import IndexOp, Range
from samebits.tile.language.tracing import Traced, Value, current, misuse

_MAX_TERMS, _MAX_DEPTH = 256, 64
_FLOAT_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {"+": add, "-": sub, "*": mul, "/": truediv}


def expression(x: object) -> Expression:
    """Return the expression of an `Index` or of a Python or NumPy integer."""
    if isinstance(x, Index):
        return x._expression
    if not isinstance(x, int | np.integer) or isinstance(x, bool) or abs(int(x)) > MAX_INDEX:
        raise misuse(f"expected an integer that fits 31 bits, found {x!r:.40}")
    return int(x)


def combined(operator: str, x: object, y: object) -> "Index":
    """Apply one of `INDEX_OPERATORS` to two integers. Two constants are folded into one."""
    left, right = expression(x), expression(y)
    if operator == "//" and right == 0:
        raise misuse("this divides by zero")
    if isinstance(left, int) and isinstance(right, int):
        return Index(expression(INDEX_OPERATORS[operator](left, right)))
    if len(list(variables((left, right)))) > _MAX_TERMS or _depth((left, right)) > _MAX_DEPTH:
        raise misuse(f"an integer expression may have at most {_MAX_TERMS} terms, nested {_MAX_DEPTH} deep")
    return Index((operator, left, right))


def _depth(x: object) -> int:
    return 1 + max(map(_depth, x)) if isinstance(x, tuple) else 0


def _arithmetic(operator: str, *operands: object) -> Any:
    """Apply an operator to an `Index` and another operand: in fp32 for `/` or with a float, and else in integers."""
    if any(isinstance(x, Value) for x in operands):
        return NotImplemented  # Python then asks the tile
    if operator == "/" or (operator != "//" and any(isinstance(x, float) for x in operands)):
        return _FLOAT_OPERATORS[operator](*(x.to("fp32") if isinstance(x, Index) else x for x in operands))
    return combined(operator, *operands)


def _method(operator: str) -> Callable[["Index", Any], "Index"]:
    return lambda self, other: _arithmetic(operator, self, other)


def _reflected(operator: str) -> Callable[["Index", Any], "Index"]:
    return lambda self, other: _arithmetic(operator, other, self)


class Index(Traced):
    """An `Index` is a 32-bit integer that is known only when the kernel runs: a size, a batch index or a loop counter.

    It has `+ - * // %`, which behave as Python's do. With `/`, or with a float operand, the result is an fp32 tile.

    Example:
        >>> from samebits import tile
        >>> @tile.kernel
        ... def per_column(x, out):
        ...     rows, columns = tile.grid(rows=x.shape[0], columns=x.shape[1])
        ...     tile.store(out[rows, columns], tile.load(x[rows, columns]) / x.shape[1])
        >>> x = np.float32([[2, 4]])
        >>> per_column(x, out := np.zeros_like(x), gpu="h100")
        >>> out.tolist()
        [[1.0, 2.0]]
    """

    def __init__(self, expression: Expression) -> None:
        self._expression = expression

    def __repr__(self) -> str:
        return "<an integer known when the kernel runs>"

    __add__, __sub__, __mul__, __floordiv__, __truediv__ = map(_method, ("+", "-", "*", "//", "/"))
    __radd__, __rsub__, __rmul__, __rfloordiv__, __rtruediv__ = map(_reflected, ("+", "-", "*", "//", "/"))

    def to(self, dtype: Any) -> Any:
        """Convert the integer to a 1 x 1 `Tile`.

        Args:
            dtype: The tile's type, which must be fp32.
        """
        from samebits.tile.language.tiles import Tile

        return Tile(current().add(IndexOp((), (1, 1), "int32", self._expression))).to(dtype)

    def __neg__(self) -> "Index":
        return 0 - self

    def __mod__(self, other: "Index | int") -> "Index":
        return self - self // other * other

    def _compared(self, other: object) -> Any:
        if isinstance(other, Value):
            return NotImplemented
        raise misuse(f"a size or counter is a run-time value, so it compares with a tile only, not with {other!r:.40}")

    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _compared


class Span(Traced):
    """A `Span` is a run of consecutive indices, which selects a tile from an array as a slice would.

    `tile.grid` gives the spans of this tile's rows and columns, and `tile.block` gives a span of a fixed size.

    Example:
        >>> from samebits import tile
        >>> @tile.kernel
        ... def first_row(x, out):
        ...     rows, columns = tile.grid(rows=x.shape[0], columns=x.shape[1])
        ...     tile.store(out[rows, columns], tile.load(x[0, columns]))
        >>> x = np.float32([[1, 2], [3, 4]])
        >>> first_row(x, out := np.zeros_like(x), gpu="h100")
        >>> out.tolist()
        [[1.0, 2.0], [1.0, 2.0]]
    """

    def __init__(self, range: Range) -> None:
        self._range = range

    def __repr__(self) -> str:
        extent = self._range.extent
        return f"<a block of {extent}>" if isinstance(extent, int) else f"<the grid's {extent}>"

    def __floordiv__(self, height: int) -> Index:
        """Return `row // height`, which all the tile's rows share. A schedule's rows must then divide the height."""
        if self._range.extent != "rows" or type(height) is not int or height <= 0 or height % 64:
            raise misuse(f"expected the grid's rows divided by a multiple of 64, found {self} // {height!r:.40}")
        return Index(("band", height))


def range_of(span: object) -> Range:
    if not isinstance(span, Span):
        raise misuse(f"expected the grid's rows or columns, or a tile.block, found {span!r:.40}")
    return span._range
