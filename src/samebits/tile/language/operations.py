"""The functions that a tile program is written in."""

from collections.abc import Iterator
from typing import Any

from samebits.base.wording import listed
from samebits.formats.format import BF16, FP16, FP32
from samebits.plans.call import FP8_FORMATS
from samebits.tile.language import ir
from samebits.tile.language.expressions import reads_memory
from samebits.tile.language.indices import Index, Span, combined, expression, range_of
from samebits.tile.language.program import Grid
from samebits.tile.language.tiles import GlobalTile, SharedTile, Tile, constant, elementwise, register_format, shown
from samebits.tile.language.tracing import Value, current, misuse


def grid(*batches: Index | int, rows: Index | int, columns: Index | int | None = None) -> tuple[Any, ...]:
    """Declare the size of the whole problem, and return the part of it that one tile covers.

    The rest of the kernel runs once for every tile. The schedule chooses how many rows and columns a tile has.

    Args:
        batches: The size of each batch axis.
        rows: The total number of rows.
        columns: The total number of columns. Leave it out if each tile handles whole rows.

    Returns:
        An `Index` for each batch axis, the `Span` of the tile's rows, and that of its columns if there are any.

    Example:
        >>> from samebits import tile
        >>> @tile.kernel
        ... def copy(x, out):
        ...     rows, columns = tile.grid(rows=x.shape[0], columns=x.shape[1])
        ...     tile.store(out[rows, columns], tile.load(x[rows, columns]))
        >>> x = np.float32([[1, 2]])
        >>> copy(x, out := np.zeros_like(x), gpu="h100")
        >>> out.tolist()
        [[1.0, 2.0]]
    """
    tracer = current()
    sizes = Grid(tuple(map(expression, batches)), expression(rows), None if columns is None else expression(columns))
    if tracer.grid or tracer.loop:
        raise misuse("a kernel has one grid; call tile.grid once, outside any loop")
    if reads_memory(sizes):
        raise misuse("the grid's sizes must be known before the kernel runs, so they cannot come from tile.read")
    tracer.grid = sizes
    found = *(Index(("batch", axis)) for axis, _ in enumerate(batches)), Span(ir.Range("rows"))
    return found if columns is None else (*found, Span(ir.Range("columns")))


def block(index: Index | int, size: int, start: Index | int = 0) -> Span:
    """Return the span of `size` indices that begins at `start + index * size`.

    Args:
        index: Which block, counted from 0.
        size: A Python integer that is a multiple of 16, up to 256. A kernel with no `mma` may instead use only long
            blocks, of 512, 1024 or 2048, which spread each row over 32 lanes and so read memory faster.
        start: Where block 0 begins. It may be negative. A store's blocks must begin at 0.

    Example:
        >>> from samebits import tile
        >>> @tile.kernel
        ... def first_16(x, out):
        ...     (rows,) = tile.grid(rows=x.shape[0])
        ...     span = tile.block(0, 16)
        ...     tile.store(out[rows, span], tile.load(x[rows, span]))
        >>> x = np.float32([[1, 2]])
        >>> first_16(x, out := np.zeros_like(x), gpu="h100")
        >>> out.tolist()
        [[1.0, 2.0]]
    """
    if type(size) is not int or size % 16 or not (0 < size <= ir.MAX_BLOCK or size in ir.LONG_BLOCKS):
        sizes = f"a multiple of 16 up to {ir.MAX_BLOCK}, or else {listed(ir.LONG_BLOCKS)}"
        raise misuse(f"a block's size must be a Python integer, {sizes}, not {size!r:.40}")
    return Span(ir.Range(size, expression(index), expression(start)))


def read(source: GlobalTile, least: Index | int, most: Index | int) -> Index:
    """Read one element of an int32 array, for use as an index or as a number of steps.

    Args:
        source: The element, such as `lengths[batch]`.
        least: A smaller value is raised to this.
        most: A larger value is lowered to this. The two bounds show that no index can overflow.

    Example:
        >>> from samebits import tile
        >>> @tile.kernel
        ... def chosen_row(x, choice, out):
        ...     rows, columns = tile.grid(rows=out.shape[0], columns=out.shape[1])
        ...     tile.store(out[rows, columns], tile.load(x[tile.read(choice[0], 0, x.shape[0]), columns]))
        >>> chosen_row(np.float32([[1, 2], [3, 4]]), np.int32([1]), out := np.zeros((1, 2), np.float32), gpu="h100")
        >>> out.tolist()
        [[3.0, 4.0]]
    """
    window = _window(source)
    if window.ranges or source.dtype != "int32":
        raise misuse(f"expected one element of an int32 array, such as lengths[batch], found {source!r}")
    return combined("minimum", combined("maximum", Index(("read", window.array, window.indices)), least), most)


def cdiv(x: Index | int, y: Index | int) -> Index:
    """Divide two integers and round up, as when counting the blocks that cover an axis.

    Args:
        x: The dividend.
        y: The divisor, which is positive.

    Example:
        >>> from samebits import tile
        >>> @tile.kernel
        ... def pairs(x, out):
        ...     rows, columns = tile.grid(rows=x.shape[0], columns=x.shape[1])
        ...     tile.store(out[rows, columns], tile.cdiv(x.shape[1], 2).to("fp32"))
        >>> x = np.float32([[0, 0, 0]])
        >>> pairs(x, out := np.zeros_like(x), gpu="h100")
        >>> out.tolist()
        [[2.0, 2.0, 2.0]]
    """
    return combined("//", combined("+", x, combined("-", y, 1)), y)


def range(steps: Index | int) -> Iterator[Index]:
    """Loop on the GPU, with a counter that starts at 0. Inside the loop, `stage` fetches tiles ahead of time.

    Every step must do the same operations. The loop cannot break, or contain another `tile.range`.

    Args:
        steps: The number of steps, which may depend on the arrays' sizes.

    Example:
        >>> from samebits import tile
        >>> @tile.kernel
        ... def column_sums(x, out):
        ...     rows, columns = tile.grid(rows=x.shape[0], columns=x.shape[1])
        ...     total = tile.zeros(columns)
        ...     for row in tile.range(x.shape[0]):
        ...         total = total + tile.load(x[row, columns])
        ...     tile.store(out[rows, columns], total)
        >>> x = np.float32([[1, 2], [3, 4]])
        >>> column_sums(x, out := np.zeros_like(x), gpu="h100")
        >>> out.tolist()
        [[4.0, 6.0], [4.0, 6.0]]
    """
    return map(Index, current().repeat(expression(steps)))


def _register_shape(extents: tuple[ir.Extent, ...]) -> ir.TileShape:
    match extents:
        case ():
            return 1, 1
        case ("rows",):
            return "rows", 1
        case (across,):
            return 1, across
        case ("rows", across) if across != "rows":
            return "rows", across
    raise misuse(f"a register tile must have the grid's rows first, then columns or a block, not {shown(extents)}")


def full(*spans: Span, value: Any) -> Tile:
    """Return a float32 tile that is filled with one number.

    Args:
        spans: The tile's axes. The grid's rows alone give rows x 1, and any other span alone gives 1 x its size.
        value: The number, which is rounded to float32.

    Example:
        >>> from samebits import tile
        >>> @tile.kernel
        ... def sevens(x, out):
        ...     rows, columns = tile.grid(rows=x.shape[0], columns=x.shape[1])
        ...     tile.store(out[rows, columns], tile.full(rows, columns, value=7))
        >>> x = np.float32([[0, 0]])
        >>> sevens(x, out := np.zeros_like(x), gpu="h100")
        >>> out.tolist()
        [[7.0, 7.0]]
    """
    return Tile(constant(value, _register_shape(tuple(range_of(span).extent for span in spans))))


def zeros(*spans: Span) -> Tile:
    """Return a float32 tile of zeros.

    Args:
        spans: The tile's axes, as for `full`.

    Example:
        >>> from samebits import tile
        >>> @tile.kernel
        ... def ones(x, out):
        ...     rows, columns = tile.grid(rows=x.shape[0], columns=x.shape[1])
        ...     tile.store(out[rows, columns], tile.zeros(rows, columns) + 1)
        >>> x = np.float32([[0, 0]])
        >>> ones(x, out := np.zeros_like(x), gpu="h100")
        >>> out.tolist()
        [[1.0, 1.0]]
    """
    return full(*spans, value=0)


def arange(span: Span) -> Tile:
    """Return a span's indices as an int32 tile, which is mostly used to build masks.

    Args:
        span: The grid's rows, which give rows x 1, or another span, which gives 1 x its size.

    Example:
        >>> from samebits import tile
        >>> @tile.kernel
        ... def identity(x, out):
        ...     rows, columns = tile.grid(rows=x.shape[0], columns=x.shape[1])
        ...     tile.store(out[rows, columns], (tile.arange(rows) == tile.arange(columns)).to("fp32"))
        >>> x = np.float32([[0, 0], [0, 0]])
        >>> identity(x, out := np.zeros_like(x), gpu="h100")
        >>> out.tolist()
        [[1.0, 0.0], [0.0, 1.0]]
    """
    indices = range_of(span)
    return Tile(current().add(ir.ArangeOp((), _register_shape((indices.extent,)), "int32", indices)))


def _window(source: object, writing: bool = False) -> ir.Window:
    """Return the window of a `GlobalTile`, after checking that its array is not both read and written."""
    if not isinstance(source, GlobalTile):
        raise misuse(f"expected part of an array, such as a[rows, k], found {source!r:.60}")
    earlier = (op for op in current().ops if isinstance(op, ir.MemoryOp) and op.window.array == source._window.array)
    if any(isinstance(op, ir.StoreOp) != writing for op in earlier):
        raise misuse("a kernel either reads an array or writes it, since its tiles run in no fixed order")
    return source._window


def load(source: GlobalTile) -> Tile:
    """Read part of an array into registers, keeping its format.

    Args:
        source: Part of an fp32, fp16 or bf16 array, such as `x[rows, columns]`.

    Example:
        >>> from samebits import tile
        >>> @tile.kernel
        ... def double(x, out):
        ...     rows, columns = tile.grid(rows=x.shape[0], columns=x.shape[1])
        ...     tile.store(out[rows, columns], tile.load(x[rows, columns]) * 2)
        >>> x = np.float32([[1, 2]])
        >>> double(x, out := np.zeros_like(x), gpu="h100")
        >>> out.tolist()
        [[2.0, 4.0]]
    """
    window = _window(source)
    return Tile(current().add(ir.LoadOp((), _register_shape(source.shape), register_format(source.dtype), window)))


def stage(source: GlobalTile) -> SharedTile:
    """Copy part of an array into shared memory, as an operand for `mma`.

    Args:
        source: Part of an fp16, bf16 or fp8 array. It has two spans, and at least one of them is a `block`.

    Example:
        >>> from samebits import tile
        >>> @tile.kernel
        ... def gram(x, out):
        ...     rows, columns = tile.grid(rows=out.shape[0], columns=out.shape[1])
        ...     k = tile.block(0, 16)
        ...     tile.store(out[rows, columns], tile.mma(tile.stage(x[rows, k]), tile.stage(x[columns, k]).T))
        >>> gram(np.float16([[3, 4]]), out := np.zeros((1, 1), np.float32), gpu="h100")
        >>> out.tolist()
        [[25.0]]
    """
    window = _window(source)
    if len(source.shape) != 2 or not any(isinstance(extent, int) for extent in source.shape):
        raise misuse(f"a shared tile must have two spans, at least one of them a block, not {shown(source.shape)}")
    if any(map(ir.is_long, source.shape)):
        raise misuse(f"a shared tile's blocks may have at most {ir.MAX_BLOCK} indices, not {shown(source.shape)}")
    if source.dtype not in (FP16, BF16, *FP8_FORMATS):
        raise misuse(f"a shared tile must be fp16, bf16 or fp8, which mma takes, not {source.dtype}")
    op = current().add(ir.StageOp((), source.shape, source.dtype, window))
    return SharedTile(op, "column_major" if source.layout == "column_major" else "row_major")


def store(destination: GlobalTile, value: Tile) -> None:
    """Write a register tile to part of an array. Every NaN is written with all bits set except the sign.

    Args:
        destination: Where to write. Its index must include each value that `grid` returned, and the counter of any
            loop that the store is in, so that no element is written twice.
        value: A tile of the array's format, which is broadcast to the destination's shape.

    Example:
        >>> from samebits import tile
        >>> @tile.kernel
        ... def negate(x, out):
        ...     rows, columns = tile.grid(rows=x.shape[0], columns=x.shape[1])
        ...     tile.store(out[rows, columns], -tile.load(x[rows, columns]))
        >>> x = np.float32([[1, 2]])
        >>> negate(x, out := np.zeros_like(x), gpu="h100")
        >>> out.tolist()
        [[-1.0, -2.0]]
    """
    window = _window(destination, writing=True)
    shape = _register_shape(destination.shape)
    if not isinstance(value, Tile) or any(x not in (1, y) for x, y in zip(value.shape, shape, strict=True)):
        raise misuse(f"expected a register tile that broadcasts to {shown(shape)}, found {value!r:.60}")
    if value.dtype != register_format(destination.dtype):
        raise misuse(f"the array is {destination.dtype} but the tile is {value.dtype}; round it with .to(array.dtype)")
    _check_written_once(window)
    current().add(ir.StoreOp((value._op,), shape, value.dtype, window))


def _check_written_once(window: ir.Window) -> None:
    """Refuse a store by which two tiles or steps could write one element, since the schedule would pick the last."""
    tracer = current()
    if not tracer.grid:
        raise misuse("call tile.grid before tile.store")
    given = [*window.indices, *(x.block if isinstance(x.extent, int) else x.extent for x in window.ranges)]
    required: dict[object, str] = {("batch", axis): "each batch index" for axis, _ in enumerate(tracer.grid.batches)}
    required["rows"] = "the rows"
    if tracer.grid.columns is not None:
        required["columns"] = "the columns"
    if tracer.loop:
        required["step", tracer.loop.number] = "the loop's counter"
    for index, words in required.items():
        if index not in given:
            raise misuse(f"a store's index must include {words}, unmodified, or an element would be written twice")
    if any(x.start != 0 for x in window.ranges):
        raise misuse("a store's blocks must begin at 0; pass a view of the part to write")
    if any(x not in required and not (isinstance(x, int) and x >= 0) for x in given):
        raise misuse("a store's index may hold only what tile.grid returned, the loop's counter, and constants >= 0")


def mma(a: SharedTile | Tile, b: SharedTile, c: Tile | None = None) -> Tile:
    """Return `c + a @ b` in float32, computed by the GPU's matrix unit in ascending order of K, as `sb.mma` does.

    Args:
        a: A rows x K tile, where K is a `block`. It is in shared memory, or in registers as fp16 or bf16.
        b: A K x N tile in shared memory. It has a's format, except that fp8 formats may be mixed.
        c: A rows x N float32 tile that the unit accumulates into, by default zeros. `c + mma(a, b)` differs from
            `mma(a, b, c)`: it adds c after the product, with one IEEE rounding.

    Example:
        >>> from samebits import tile
        >>> @tile.kernel
        ... def product(a, b, out):
        ...     rows, columns = tile.grid(rows=out.shape[0], columns=out.shape[1])
        ...     k = tile.block(0, 16)
        ...     tile.store(out[rows, columns], tile.mma(tile.stage(a[rows, k]), tile.stage(b[k, columns])))
        >>> product(np.float16([[1, 2]]), np.float16([[3], [4]]), out := np.zeros((1, 1), np.float32), gpu="h100")
        >>> out.tolist()
        [[11.0]]
    """
    if not isinstance(a, SharedTile | Tile) or not isinstance(b, SharedTile):
        raise misuse(f"mma expected tiles from tile.stage (a may be in registers), found {a!r:.60} and {b!r:.60}")
    if a.shape[0] != "rows" or not isinstance(k := a.shape[1], int) or b.shape[0] != k or b.shape[1] == "rows":
        raise misuse(f"mma multiplies rows x K by K x N, where K is a block, not {shown(a.shape)} by {shown(b.shape)}")
    if a.dtype != b.dtype and not (a.dtype in FP8_FORMATS and b.dtype in FP8_FORMATS):
        raise misuse(f"mma cannot multiply {a.dtype} by {b.dtype}; the formats must be the same, or both fp8")
    if a.dtype in FP8_FORMATS and k % 32:
        raise misuse(f"K must be a multiple of 32 for {a.dtype}, not {k}")
    shape: ir.TileShape = ("rows", b.shape[1])
    if c is not None and not (isinstance(c, Tile) and (c.shape, c.dtype) == (shape, FP32)):
        raise misuse(f"c must be a register {shown(shape)} tile of fp32, not {c!r:.60}")
    inputs = tuple(x._op for x in (a, b, c) if x is not None)
    transposed = isinstance(a, SharedTile) and a._transposed, b._transposed
    return Tile(current().add(ir.MmaOp(inputs, shape, FP32, transposed)))


def _of_tiles_or_integers(name: str, x: Any, y: Any) -> Any:
    if isinstance(x, Value | float) or isinstance(y, Value | float):
        return elementwise(name, x, y)
    return combined(name, x, y)


def maximum(x: Any, y: Any) -> Any:
    """Return the elementwise maximum. It is NaN if either operand is NaN, and +0 counts as larger than -0.

    Args:
        x: A tile, a number or an `Index`.
        y: Another. Two integers give an `Index`, and any other pair gives a tile.

    Example:
        >>> from samebits import tile
        >>> @tile.kernel
        ... def at_least_2(x, out):
        ...     rows, columns = tile.grid(rows=x.shape[0], columns=x.shape[1])
        ...     tile.store(out[rows, columns], tile.maximum(tile.load(x[rows, columns]), 2))
        >>> x = np.float32([[1, 3]])
        >>> at_least_2(x, out := np.zeros_like(x), gpu="h100")
        >>> out.tolist()
        [[2.0, 3.0]]
    """
    return _of_tiles_or_integers("maximum", x, y)


def minimum(x: Any, y: Any) -> Any:
    """Return the elementwise minimum. It is NaN if either operand is NaN, and -0 counts as smaller than +0.

    Args:
        x: A tile, a number or an `Index`.
        y: Another. Two integers give an `Index`, and any other pair gives a tile.

    Example:
        >>> from samebits import tile
        >>> @tile.kernel
        ... def at_most_2(x, out):
        ...     rows, columns = tile.grid(rows=x.shape[0], columns=x.shape[1])
        ...     tile.store(out[rows, columns], tile.minimum(tile.load(x[rows, columns]), 2))
        >>> x = np.float32([[1, 3]])
        >>> at_most_2(x, out := np.zeros_like(x), gpu="h100")
        >>> out.tolist()
        [[1.0, 2.0]]
    """
    return _of_tiles_or_integers("minimum", x, y)


def fma(x: Tile | float, y: Tile | float, z: Tile | float) -> Tile:
    """Return `x * y + z` with one rounding. Written with operators, it is rounded twice.

    Args:
        x: A factor.
        y: The other factor.
        z: The addend.

    Example:
        >>> from samebits import tile
        >>> @tile.kernel
        ... def affine(x, out):
        ...     rows, columns = tile.grid(rows=x.shape[0], columns=x.shape[1])
        ...     tile.store(out[rows, columns], tile.fma(tile.load(x[rows, columns]), 2, 1))
        >>> x = np.float32([[1, 2]])
        >>> affine(x, out := np.zeros_like(x), gpu="h100")
        >>> out.tolist()
        [[3.0, 5.0]]
    """
    return elementwise("fma", x, y, z)


def exp2(x: Tile) -> Tile:
    """Return 2^x within 2 ulps. A result that would be subnormal is 0.

    Args:
        x: The exponents.

    Example:
        >>> from samebits import tile
        >>> @tile.kernel
        ... def powers(x, out):
        ...     rows, columns = tile.grid(rows=x.shape[0], columns=x.shape[1])
        ...     tile.store(out[rows, columns], tile.exp2(tile.load(x[rows, columns])))
        >>> x = np.float32([[3, -1]])
        >>> powers(x, out := np.zeros_like(x), gpu="h100")
        >>> out.tolist()
        [[8.0, 0.5]]
    """
    return elementwise("exp2", x)


def sqrt(x: Tile) -> Tile:
    """Return the square root, rounded once to nearest even.

    Args:
        x: A floating-point tile.

    Example:
        >>> from samebits import tile
        >>> @tile.kernel
        ... def roots(x, out):
        ...     rows, columns = tile.grid(rows=x.shape[0], columns=x.shape[1])
        ...     tile.store(out[rows, columns], tile.sqrt(tile.load(x[rows, columns])))
        >>> x = np.float32([[4, 9]])
        >>> roots(x, out := np.zeros_like(x), gpu="h100")
        >>> out.tolist()
        [[2.0, 3.0]]
    """
    return elementwise("sqrt", x)


def random(seed: Index | int, row: Tile | Index | int, column: Tile) -> Tile:
    """Return a multiple of 2^-24 from [0, 1) for each place. It depends only on the three integers, on any GPU.

    The generator is Philox4x32-10. Four neighbouring columns share one call of it.

    Args:
        seed: Take it from an array with `tile.read`, or else each new seed compiles a new kernel.
        row: An integer, or a tile of them.
        column: A tile of integers, such as `tile.arange` gives.

    Example:
        >>> from samebits import tile
        >>> @tile.kernel
        ... def noise(out):
        ...     rows, columns = tile.grid(rows=out.shape[0], columns=out.shape[1])
        ...     tile.store(out[rows, columns], tile.random(0, tile.arange(rows), tile.arange(columns)))
        >>> noise(out := np.zeros((1, 2), np.float32), gpu="h100")
        >>> out
        array([[0.39904642, 0.88052016]], dtype=float32)
    """
    return elementwise("random", seed, row, column)


def where(mask: Tile, x: Tile | float, y: Tile | float) -> Tile:
    """Choose each element from x or y, as `torch.where` does.

    Args:
        mask: A tile of bools, such as a comparison gives.
        x: The values where the mask is true.
        y: The values where it is false.

    Example:
        >>> from samebits import tile
        >>> @tile.kernel
        ... def signs(x, out):
        ...     rows, columns = tile.grid(rows=x.shape[0], columns=x.shape[1])
        ...     tile.store(out[rows, columns], tile.where(tile.load(x[rows, columns]) < 0, -1, 1))
        >>> x = np.float32([[5, -3]])
        >>> signs(x, out := np.zeros_like(x), gpu="h100")
        >>> out.tolist()
        [[1.0, -1.0]]
    """
    return elementwise("where", mask, x, y)
