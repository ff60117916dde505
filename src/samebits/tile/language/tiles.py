"""The types of a program: arrays, and tiles in global memory, in shared memory and in registers."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, NoReturn

import numpy as np

from samebits.base.errors import SamebitsError
from samebits.formats.casting import cast
from samebits.formats.format import BF16, FP16, FP32, Format, as_format
from samebits.tile.language import ir
from samebits.tile.language.elementwise import FUNCTIONS
from samebits.tile.language.indices import Index, Span, expression, range_of
from samebits.tile.language.program import ArrayLayout, ArrayType
from samebits.tile.language.tracing import Traced, Value, current, misuse

REGISTER_FORMATS = (FP32, FP16, BF16)


def shown(shape: tuple[ir.Extent, ...]) -> str:
    return " x ".join(map(str, shape)) or "1"


class _Dtype(Format):
    """A format that also compares equal to its names, and to NumPy's and PyTorch's dtypes."""

    __hash__ = Format.__hash__

    def __eq__(self, other: object) -> bool:
        try:
            return as_format(other).name == self.name
        except SamebitsError:
            return False


@functools.cache
def _comparable(element: ir.Element) -> Any:
    if isinstance(element, Format):
        return _Dtype(*(getattr(element, each.name) for each in dataclasses.fields(element)))
    return element


class Global(Traced):
    """A `Global` is an array argument, as the kernel's function sees it. Indexing it gives a `GlobalTile`.

    Attributes:
        dtype: Its format, which compares equal to the format's names and to NumPy's and PyTorch's dtypes.
        ndim: Its number of dimensions.
        layout: "row_major", "column_major" or "strided".
        shape: An `Index` for each axis. Unlike the other attributes, sizes are known only when the kernel runs.

    Example:
        >>> from samebits import tile
        >>> @tile.kernel
        ... def last_row(x, out):
        ...     rows, columns = tile.grid(rows=x.shape[0], columns=x.shape[1])
        ...     tile.store(out[rows, columns], tile.load(x[x.shape[0] - 1, columns]))
        >>> x = np.float32([[1, 2], [3, 4]])
        >>> last_row(x, out := np.zeros_like(x), gpu="h100")
        >>> out.tolist()
        [[3.0, 4.0], [3.0, 4.0]]
    """

    def __init__(self, number: int, type: ArrayType) -> None:
        self._number, self._name = number, type.name
        self.dtype, self.ndim, self.layout = _comparable(type.format), type.dimensions, type.layout
        self.shape = tuple(Index(("size", number, axis)) for axis in range(self.ndim))

    def __repr__(self) -> str:
        return f"<the array {self._name}>"

    def __getitem__(self, key: Any) -> "GlobalTile":
        """Select a tile, with integers for the first axes and spans for the last two or fewer."""
        key = key if isinstance(key, tuple) else (key,)
        if len(key) != self.ndim:
            raise misuse(f"{self._name} has {self.ndim} dimensions, so expected as many indices, found {len(key)}")
        if any(isinstance(x, slice | type(...)) for x in key):
            raise misuse("tiles have fixed sizes; write tile.block(0, size) in place of a slice")
        ranges = [range_of(x) for x in key if isinstance(x, Span)]
        indices = key[: len(key) - len(ranges)]
        if len(ranges) > 2 or any(isinstance(x, Span) for x in indices):
            raise misuse("spans may index only the last axis or the last two axes; permute the array before the call")
        if any(isinstance(x, int | np.integer) and x < 0 for x in indices):
            raise misuse("a negative index does not count from the end; subtract from array.shape[axis] instead")
        return GlobalTile(self, ir.Window(self._number, tuple(map(expression, indices)), tuple(ranges)))

    def __setitem__(self, key: object, value: object) -> None:
        raise misuse("an array cannot be assigned to; write tile.store(array[...], value)")


class _InMemory(Traced):
    def _no_arithmetic(self, *_: object) -> NoReturn:
        raise misuse(f"{self!r} has no arithmetic; tile.load brings it into registers, and tile.mma multiplies")

    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = __neg__ = _no_arithmetic
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __lt__ = __le__ = __gt__ = __ge__ = _no_arithmetic


class GlobalTile(_InMemory):
    """A `GlobalTile` is the part of an array that `array[rows, columns]` selects, for `load`, `stage` or `store`.

    Elements past the array's edges read as zeros, and stores to them are dropped.

    Attributes:
        dtype: The array's format.
        layout: The array's layout.
        shape: For each span, its size, or "rows" or "columns" where the schedule chooses it.

    Example:
        >>> from samebits import tile
        >>> @tile.kernel
        ... def past_the_edge(x, out):
        ...     rows, columns = tile.grid(rows=x.shape[0], columns=x.shape[1])
        ...     tile.store(out[rows, columns], tile.load(x[5, columns]) + 1)
        >>> x = np.float32([[1, 2]])
        >>> past_the_edge(x, out := np.zeros_like(x), gpu="h100")
        >>> out.tolist()
        [[1.0, 1.0]]
    """

    def __init__(self, array: Global, window: ir.Window) -> None:
        self._window, self.dtype, self.layout = window, array.dtype, array.layout
        self.shape = tuple(each.extent for each in window.ranges)

    def __repr__(self) -> str:
        return f"<a global {shown(self.shape)} tile of {self.dtype}>"


class SharedTile(Value, _InMemory):
    """A `SharedTile` is an operand of `mma` in shared memory. `tile.stage` makes one, and has an example.

    Attributes:
        dtype: The format of the array that it came from.
        layout: "row_major" or "column_major", as that array is.
        shape: Its two sizes.
    """

    def __init__(self, op: ir.TileOp, layout: ArrayLayout, transposed: bool = False) -> None:
        self._op, self._transposed, self.dtype, self.layout = op, transposed, _comparable(op.element), layout
        self.shape = op.shape[::-1] if transposed else op.shape

    def __repr__(self) -> str:
        return f"<a shared {shown(self.shape)} tile of {self.dtype}>"

    @property
    def T(self) -> "SharedTile":
        """The transpose, which is a view of the same memory and costs nothing."""
        return SharedTile(self._op, "row_major" if self.layout != "row_major" else "column_major", not self._transposed)


def _method(name: str) -> Callable[..., "Tile"]:
    """Return the method for `tile <operator> other`, or for a unary operator."""
    return lambda *operands: elementwise(name, *operands)


def _reflected(name: str) -> Callable[["Tile", Any], "Tile"]:
    """Return the method for `other <operator> tile`."""
    return lambda self, other: elementwise(name, other, self)


class Tile(Value):
    """A `Tile` is a matrix of values in registers, on which a kernel does its arithmetic.

    It has `+ - * /`, `abs` and comparisons, and masks have `& | ~`. Operands of fp16 and bf16 are widened exactly, and
    each result is rounded to float32. Shapes broadcast as in PyTorch.

    Attributes:
        shape: The grid's "rows" or 1, by the grid's "columns", a block's size or 1.
        dtype: fp32, fp16, bf16, "int32", or "bool" for a mask.

    Example:
        >>> from samebits import tile
        >>> @tile.kernel
        ... def affine(x, out):
        ...     rows, columns = tile.grid(rows=x.shape[0], columns=x.shape[1])
        ...     tile.store(out[rows, columns], abs(tile.load(x[rows, columns])) * 2 + 1)
        >>> x = np.float32([[1, -2]])
        >>> affine(x, out := np.zeros_like(x), gpu="h100")
        >>> out.tolist()
        [[3.0, 5.0]]
    """

    def __init__(self, op: ir.TileOp) -> None:
        self._op, self.shape, self.dtype = op, op.shape, _comparable(op.element)

    def __repr__(self) -> str:
        return f"<a register {shown(self.shape)} tile of {self.dtype}>"

    __add__, __sub__, __mul__, __truediv__ = map(_method, ("add", "sub", "mul", "div"))
    __radd__, __rsub__, __rmul__, __rtruediv__ = map(_reflected, ("add", "sub", "mul", "div"))
    __lt__, __le__, __and__, __or__ = map(_method, ("lt", "le", "and", "or"))
    __gt__, __ge__ = _reflected("lt"), _reflected("le")
    __eq__, __ne__ = _method("eq"), _method("ne")  # type: ignore[assignment]
    __neg__, __abs__, __invert__ = map(_method, ("neg", "abs", "not"))

    def __pow__(self, other: object) -> "Tile":
        raise misuse("tiles have no **; write the power as products, or with tile.exp2 or tile.sqrt")

    def __matmul__(self, other: object) -> "Tile":
        raise misuse("tiles have no @; write tile.mma(a, b)")

    def to(self, dtype: Any) -> "Tile":
        """Convert the tile to another format, rounding to nearest even.

        Args:
            dtype: fp32, fp16 or bf16. Integers and masks convert only to fp32.

        Example:
            >>> from samebits import tile
            >>> @tile.kernel
            ... def rounded(x, out):
            ...     rows, columns = tile.grid(rows=x.shape[0], columns=x.shape[1])
            ...     tile.store(out[rows, columns], tile.load(x[rows, columns]).to("bf16").to("fp32"))
            >>> x = np.float32([[257, 259]])
            >>> rounded(x, out := np.zeros_like(x), gpu="h100")
            >>> out.tolist()
            [[256.0, 260.0]]
        """
        format = register_format(dtype)
        if not isinstance(self.dtype, Format) and format != FP32:
            raise misuse(f"a tile of {self.dtype} converts only to fp32, not to {format}")
        return self if format == self.dtype else Tile(current().add(ir.CastOp((self._op,), self.shape, format)))

    def masked_fill(self, mask: "Tile", value: "Tile | float") -> "Tile":
        """Return a copy of the tile with some elements replaced, as `tile.where(mask, value, self)` does.

        Args:
            mask: True for the elements to replace.
            value: What replaces them.

        Example:
            >>> from samebits import tile
            >>> @tile.kernel
            ... def clipped(x, out):
            ...     rows, columns = tile.grid(rows=x.shape[0], columns=x.shape[1])
            ...     values = tile.load(x[rows, columns])
            ...     tile.store(out[rows, columns], values.masked_fill(values > 5, 5))
            >>> x = np.float32([[1, 7]])
            >>> clipped(x, out := np.zeros_like(x), gpu="h100")
            >>> out.tolist()
            [[1.0, 5.0]]
        """
        return elementwise("where", mask, value, self)

    def sum(self, dim: int = -1, keepdim: bool = True) -> "Tile":
        """Return the sum of each row, as a rows x 1 tile. The columns must be a `tile.block`.

        The order is fixed. Pairs of columns (fours on AMD) are dealt in turn to four lanes, and each lane adds its own
        from left to right. The result is (lane 0 + lane 1) + (lane 2 + lane 3). In a long block, runs of eight are
        dealt to 32 lanes on every GPU, and neighbouring lanes' sums are added in pairs until one is left.

        Args:
            dim: Must be the last dimension.
            keepdim: Must be True.

        Example:
            >>> from samebits import tile
            >>> @tile.kernel
            ... def row_sums(x, out):
            ...     rows, columns = tile.grid(rows=x.shape[0], columns=x.shape[1])
            ...     tile.store(out[rows, columns], tile.load(x[rows, tile.block(0, 16)]).sum())
            >>> x = np.float32([[1, 2]])
            >>> row_sums(x, out := np.zeros_like(x), gpu="h100")
            >>> out.tolist()
            [[3.0, 3.0]]
        """
        return self._reduced("sum", dim, keepdim)

    def amax(self, dim: int = -1, keepdim: bool = True) -> "Tile":
        """Return the `tile.maximum` of each row, as a rows x 1 tile. The columns must be a `tile.block`.

        Args:
            dim: Must be the last dimension.
            keepdim: Must be True.

        Example:
            >>> from samebits import tile
            >>> @tile.kernel
            ... def row_maxima(x, out):
            ...     rows, columns = tile.grid(rows=x.shape[0], columns=x.shape[1])
            ...     tile.store(out[rows, columns], tile.load(x[rows, tile.block(0, 16)]).amax())
            >>> x = np.float32([[1, 2]])
            >>> row_maxima(x, out := np.zeros_like(x), gpu="h100")
            >>> out.tolist()
            [[2.0, 2.0]]
        """
        return self._reduced("amax", dim, keepdim)

    def _reduced(self, function: Literal["sum", "amax"], dim: int, keepdim: bool) -> "Tile":
        if dim not in (1, -1) or not keepdim:
            raise misuse(f"{function} runs along each row: expected dim=-1, keepdim=True, found {dim=}, {keepdim=}")
        if self.shape[1] == "columns":
            raise misuse(f"the schedule chooses how many columns a tile has; take the {function} of a tile.block")
        if self.shape[1] == 1 or not isinstance(self.dtype, Format):
            raise misuse(f"{function} expected a floating-point tile with several columns, found {self}")
        return Tile(current().add(ir.ReduceOp((self._op,), (self.shape[0], 1), FP32, function)))


def register_format(dtype: object) -> Format:
    """Return the format of a dtype, if registers can hold it."""
    if isinstance(dtype, str) and dtype == "int32":
        raise misuse("registers hold fp32, fp16 or bf16, not int32; tile.read takes one element of an int32 array")
    try:
        format = as_format(dtype)
    except SamebitsError as error:
        raise misuse(str(error)) from None
    if format not in REGISTER_FORMATS:
        raise misuse(f"registers hold fp32, fp16 or bf16, not {format}")
    return format


def constant(value: object, shape: ir.TileShape = (1, 1)) -> ir.TileOp:
    """Add a tile that is filled with a number, rounded to float32."""
    if not isinstance(value, int | float | np.integer | np.floating):
        hint = "; tile.load brings it into registers" if isinstance(value, Global | _InMemory) else ""
        raise misuse(f"expected a register tile or a number, found {value!r:.60}{hint}")
    return current().add(ir.ConstantOp((), shape, FP32, int(cast(value, FP32).view(np.uint32))))


def _operand(x: object, among_integers: bool) -> ir.TileOp:
    """Return the operation for an operand. An integer stays int32 beside an int32 tile, and else becomes fp32."""
    if among_integers and isinstance(x, Index | int | np.integer):
        return current().add(ir.IndexOp((), (1, 1), "int32", expression(x)))
    if isinstance(x, Index):
        x = x.to(FP32)
    return x._op if isinstance(x, Tile) else constant(x)


def elementwise(name: str, *operands: object) -> Tile:
    """Add a call of one of `FUNCTIONS`, after checking its operands' types and shapes."""
    function = FUNCTIONS[name]
    among_integers = any(isinstance(x, Tile) and x.dtype == "int32" for x in operands)
    inputs = values = tuple(_operand(x, among_integers) for x in operands)
    if name == "where":
        if inputs[0].element != "bool":
            raise misuse(f"the condition must be a mask, such as a comparison gives, not {inputs[0].element}")
        values = inputs[1:]
    types: set[ir.Element] = {FP32 if isinstance(x.element, Format) else x.element for x in values}
    if len(types) > 1 or not types <= set(function.takes):
        given = " and ".join(str(x.element) for x in values)
        raise misuse(f"{name} cannot take {given}; .to('fp32') converts an integer tile or a mask")
    heights, widths = ({x.shape[axis] for x in inputs} - {1} or {1} for axis in (0, 1))
    if len(widths) > 1:
        raise misuse(f"tiles of {' and '.join(shown(x.shape) for x in inputs)} do not broadcast")
    shape = heights.pop(), widths.pop()
    return Tile(current().add(ir.ElementwiseOp(inputs, shape, function.gives or types.pop(), name)))
