"""Integer arithmetic, bitwise operations, comparisons and moves."""

from collections.abc import Callable

import numpy as np

from samebits.base.errors import NotReproduced
from samebits.formats.arrays import Array
from samebits.ptx.instructions.table import handles
from samebits.ptx.parsing import Operand, width_of
from samebits.ptx.threads import Threads

_WHOLE = r"(?P<type>[su](?:16|32|64))"
_BITS = r"(?P<type>b(?:16|32|64))"
_CARRY = "carry"  # a predicate that no kernel declares
OPERATIONS: dict[str, Callable[..., Array]] = {
    "add": np.add, "sub": np.subtract, "min": np.minimum, "max": np.maximum, "neg": np.negative, "abs": np.abs,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert, "popc": np.bitwise_count,
}  # fmt: skip
COMPARISONS: dict[str, Callable[[Array, Array], Array]] = {
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
    "lo": np.less, "ls": np.less_equal, "hi": np.greater, "hs": np.greater_equal,
}  # fmt: skip


@handles(r"mov\.(?P<type>pred|[bsuf](?:16|32|64))")
def _move(t: Threads, d: Operand, a: Operand, *, type: str) -> None:
    t.write(d, t.read(a, type))


@handles(r"selp\.(?P<type>[bsuf](?:16|32|64))")
def _select(t: Threads, d: Operand, a: Operand, b: Operand, condition: Operand, *, type: str) -> None:
    t.write(d, np.where(t.read(condition, "pred"), t.read(a, type), t.read(b, type)))


@handles(r"(?P<name>add|sub|min|max|neg|abs)\.(?P<type>[su](?:16|32|64|16x2))")
@handles(r"(?P<name>and|or|xor|not|popc)\.(?P<type>pred|b16|b32|b64)")
def _plain(t: Threads, d: Operand, *operands: Operand, name: str, type: str) -> None:
    t.write(d, OPERATIONS[name](*(t.read(each, type) for each in operands)))


def _product(a: Array, b: Array, part: str) -> Array:
    if part == "lo":
        return np.asarray(a * b)
    wide = object if a.itemsize == 8 else f"{a.dtype.kind}{2 * a.itemsize}"
    whole = a.astype(wide) * b.astype(wide)
    return np.asarray(whole if part == "wide" else (whole >> 8 * a.itemsize).astype(a.dtype))


@handles(rf"(?:mul|mad)\.(?P<part>lo|hi|wide)\.{_WHOLE}")
def _multiply(t: Threads, d: Operand, a: Operand, b: Operand, c: Operand = 0, *, part: str, type: str) -> None:
    product = _product(t.read(a, type), t.read(b, type), part)
    t.write(d, product + t.read(c, f"{type[0]}{8 * product.itemsize}"))


@handles(r"(?P<name>add|sub|mad)(?P<takes>c)?(?:\.(?P<part>lo|hi))?(?P<leaves>\.cc)?\.(?P<type>[su](?:32|64))")
def _with_carry(
    t: Threads, d: Operand, *operands: Operand, name: str, takes: str, part: str, leaves: str, type: str
) -> None:
    *factors, b = (t.read(each, type) for each in operands)
    a = _product(factors[0], factors[1], part) if name == "mad" else factors[0]
    a, b = (x.view(f"u{x.itemsize}").astype(object) for x in (a, b))
    b = b + (t.read(_CARRY, "pred").astype(object) if takes else 0)
    whole = a - b if name == "sub" else a + b
    kept = whole % (1 << width_of(type))
    t.write(d, kept.astype(np.uint64))
    if leaves:
        t.write(_CARRY, kept != whole)


@handles(rf"(?P<name>div|rem)\.{_WHOLE}")
def _divide(t: Threads, d: Operand, a: Operand, b: Operand, *, name: str, type: str) -> None:
    """PTX leaves a division by zero open. Masked lanes often make one, so here it gives all ones."""
    x, y = t.read(a, type), t.read(b, type)
    remainder = np.fmod(x, y)
    t.write(d, np.where(y == 0, ~y, remainder if name == "rem" else (x - remainder) // y))


@handles(r"(?P<name>shl|shr)\.(?P<type>[bsu](?:16|32|64))")
def _shift(t: Threads, d: Operand, a: Operand, b: Operand, *, name: str, type: str) -> None:
    x = t.read(a, type)
    places = np.minimum(t.read(b, "u32"), width_of(type)).astype(x.dtype)  # NumPy too shifts all bits out
    t.write(d, x << places if name == "shl" else x >> places)


@handles(r"shf\.(?P<side>l|r)\.(?P<mode>wrap|clamp)\.b32")
def _funnel(t: Threads, d: Operand, low: Operand, high: Operand, b: Operand, *, side: str, mode: str) -> None:
    both, places = t.read([low, high], "u64"), t.read(b, "u32")
    places = places % 32 if mode == "wrap" else np.minimum(places, 32)
    t.write(d, (both >> (32 - places if side == "l" else places)).astype(np.uint32))


def _field(t: Threads, start: Operand, length: Operand, x: Array) -> tuple[Array, Array]:
    """Return where a field of bits starts and how long it is, cut to fit in x's words."""
    first = np.minimum(t.read(start, "u32") & 0xFF, 8 * x.itemsize)
    return first.astype(x.dtype), np.minimum(t.read(length, "u32") & 0xFF, 8 * x.itemsize - first).astype(x.dtype)


@handles(rf"bfe\.{_WHOLE}")
def _extract(t: Threads, d: Operand, a: Operand, start: Operand, length: Operand, *, type: str) -> None:
    x = t.read(a, type)
    first, count = _field(t, start, length, x)
    above = 8 * x.itemsize - first - count
    t.write(d, np.where(t.read(length, "u32") & 0xFF, x << above >> above + first, 0))


@handles(rf"bfi\.{_BITS}")
def _insert(t: Threads, d: Operand, a: Operand, b: Operand, start: Operand, length: Operand, *, type: str) -> None:
    x, y = t.read(a, type), t.read(b, type)
    first, count = _field(t, start, length, x)
    mask = (np.ones_like(x) << count) - 1 << first
    t.write(d, x << first & mask | y & ~mask)


@handles(rf"(?P<name>clz|brev)\.{_BITS}")
def _by_bits(t: Threads, d: Operand, a: Operand, *, name: str, type: str) -> None:
    x = t.read(a, type)
    highest_first = np.unpackbits(x[:, None].view(np.uint8), 1, bitorder="little")[:, ::-1]
    if name == "clz":
        t.write(d, np.count_nonzero(highest_first.cumsum(1) == 0, 1))
    else:
        t.write(d, np.packbits(highest_first, 1, bitorder="little").view(x.dtype))


@handles(r"lop3\.b32")
def _by_truth_table(t: Threads, d: Operand, a: Operand, b: Operand, c: Operand, table: int) -> None:
    x, y, z = (t.read(each, "b32") for each in (a, b, c))
    result = np.zeros_like(x)
    for row in range(8):
        if table >> row & 1:
            result |= (x if row & 4 else ~x) & (y if row & 2 else ~y) & (z if row & 1 else ~z)
    t.write(d, result)


@handles(r"prmt\.b32")
def _permute(t: Threads, d: Operand, a: Operand, b: Operand, c: Operand) -> None:
    """Each four bits of c choose a byte of a and b, or its sign."""
    choices = t.read(c, "b32")[:, None] >> np.arange(0, 16, 4, dtype=np.uint32)
    chosen = np.take_along_axis(t.read_all([a, b], "b32").view(np.int8), choices & 7, 1)
    t.write(d, np.where(choices & 8, chosen >> 7, chosen))


def write_comparison(t: Threads, d: Operand, holds: Array, join: str | None, other: Operand) -> None:
    """Write the result of `setp`. A second result is that of a packed type's upper half, or else the negation."""
    columns = holds.reshape(len(t.active), -1)
    if isinstance(d, list) and columns.shape[1] == 1:
        columns = np.concatenate([columns, ~columns], 1)
    t.write_all(d, OPERATIONS[join](columns, t.read(other, "pred")[:, None]) if join else columns)


@handles(rf"setp\.(?P<test>{'|'.join(COMPARISONS)})(?:\.(?P<join>and|or|xor))?\.(?P<type>[bsu](?:16|32|64))")
def _compare(
    t: Threads, d: Operand, a: Operand, b: Operand, c: Operand = 0, *, test: str, join: str, type: str
) -> None:
    write_comparison(t, d, COMPARISONS[test](t.read(a, type), t.read(b, type)), join, c)


@handles(r"call(?:\.uni)?")
def _call(t: Threads, *operands: Operand) -> None:
    name = next(each for each in operands if not str(each).startswith("("))
    raise NotReproduced(f"a call of a function that is not inlined, here {name}, is not modelled")


@handles("trap")
def _trap(t: Threads) -> None:
    raise NotReproduced("the kernel stops itself with an error")
