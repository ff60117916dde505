"""Elementwise formulas, written as Python expressions and run by the C++ core.

A formula is a function of `Real` values. It is called once, to trace its operations into a program, and the core then
runs that program for every element. Each operation is one float32 instruction of an NVIDIA GPU: it rounds to nearest
even, keeps subnormals, and gives the NaN 0x7fffffff. Nothing is fused unless the formula says `fma`.

    >>> def line(x, slope):
    ...     return fma(x, slope, 1)
    >>> evaluate(line, np.float32([1, 2]), 0.5)
    array([1.5, 2. ], dtype=float32)
"""

import functools
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias, overload

import numpy as np

from samebits.compiled import core
from samebits.formats.arrays import Array
from samebits.formats.format import BF16, FP16, FP32, Format
from samebits.scalar import threads

# csrc/formula.hpp numbers these alike.
Code = IntEnum(
    "Code",
    """constant parameter load store add subtract multiply divide fma sqrt remainder round to_fp16 to_bf16 less
    less_equal equal select bit_and bit_or bit_xor shift_left shift_right int_add int_subtract int_less to_int from_int
    lookup reduced_angle quadrant""",
    start=0,
)
_SIGN, _MAGNITUDE = 1 << 31, (1 << 31) - 1

Operand: TypeAlias = Array | float
Outputs: TypeAlias = tuple[Format | Array, ...]
Table: TypeAlias = tuple[Array, Array]
"""A table of 2^n integers as an int32 for every 32 entries, and an int8 to add to that for each entry."""


class Node:
    """One instruction. `detail` is a constant's bits, an operand's position, or a function that returns a table."""

    def __init__(self, code: str, *inputs: "Node", detail: Any = None) -> None:
        self.code, self.inputs, self.detail = code, inputs, detail


class Value:
    def __init__(self, node: Node) -> None:
        self.node = node

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch on a value; use where")


def _node(x: "Value | float", kind: type[Value]) -> Node:
    """Return a value's node. A Python number becomes a float32 or an integer, according to `kind`."""
    if isinstance(x, Value):
        return x.node
    bits = int(np.float32(x).view(np.uint32)) if kind is Real else int(x) % (1 << 32)
    return Node("constant", detail=bits)


def _real(code: str, *inputs: "Real | float") -> "Real":
    return Real(Node(code, *(_node(x, Real) for x in inputs)))


def _test(code: str, *inputs: "Real | float") -> "Bits":
    return Bits(Node(code, *(_node(x, Real) for x in inputs)))


def _bits(code: str, *inputs: "Bits | int") -> "Bits":
    return Bits(Node(code, *(_node(x, Bits) for x in inputs)))


class Real(Value):
    """A float32. A comparison gives a mask, which is false for NaN. `-x` and `abs(x)` touch only the sign bit."""

    def __add__(self, other: "Real | float") -> "Real":
        return _real("add", self, other)

    def __sub__(self, other: "Real | float") -> "Real":
        return _real("subtract", self, other)

    def __rsub__(self, other: float) -> "Real":
        return _real("subtract", other, self)

    def __mul__(self, other: "Real | float") -> "Real":
        return _real("multiply", self, other)

    def __truediv__(self, other: "Real | float") -> "Real":
        return _real("divide", self, other)

    def __rtruediv__(self, other: float) -> "Real":
        return _real("divide", other, self)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Real":
        return (self.bits ^ _SIGN).as_real

    def __abs__(self) -> "Real":
        return (self.bits & _MAGNITUDE).as_real

    def __lt__(self, other: "Real | float") -> "Bits":
        return _test("less", self, other)

    def __le__(self, other: "Real | float") -> "Bits":
        return _test("less_equal", self, other)

    def __gt__(self, other: "Real | float") -> "Bits":
        return _test("less", other, self)

    def __ge__(self, other: "Real | float") -> "Bits":
        return _test("less_equal", other, self)

    @staticmethod
    def constant(value: float) -> "Real":
        return Real(_node(value, Real))

    def equals(self, other: "Real | float") -> "Bits":
        return _test("equal", self, other)

    @property
    def is_nan(self) -> "Bits":
        return ~self.equals(self)

    @property
    def bits(self) -> "Bits":
        return Bits(self.node)

    def to_int(self) -> "Bits":
        """Truncate to an int32, saturating. NaN gives 0."""
        return Bits(Node("to_int", self.node))

    def to(self, format: Format) -> "Real":
        """Round to fp32, fp16 or bf16."""
        return self if format == FP32 else _real(f"to_{format.name}", self)


class Bits(Value):
    """An int32, whose sums wrap around. A mask has all its bits set, or none."""

    def __add__(self, other: "Bits | int") -> "Bits":
        return _bits("int_add", self, other)

    def __sub__(self, other: "Bits | int") -> "Bits":
        return _bits("int_subtract", self, other)

    def __rsub__(self, other: int) -> "Bits":
        return _bits("int_subtract", other, self)

    def __and__(self, other: "Bits | int") -> "Bits":
        return _bits("bit_and", self, other)

    def __or__(self, other: "Bits | int") -> "Bits":
        return _bits("bit_or", self, other)

    def __xor__(self, other: "Bits | int") -> "Bits":
        return _bits("bit_xor", self, other)

    def __invert__(self) -> "Bits":
        return self ^ -1

    def __lshift__(self, places: int) -> "Bits":
        return _bits("shift_left", self, places)

    def __rshift__(self, places: int) -> "Bits":
        return _bits("shift_right", self, places)

    def __lt__(self, other: "Bits | int") -> "Bits":
        return _bits("int_less", self, other)

    def __gt__(self, other: "Bits | int") -> "Bits":
        return _bits("int_less", other, self)

    @property
    def as_real(self) -> Real:
        """The float32 that has these bits."""
        return Real(self.node)

    def to_real(self) -> Real:
        return Real(Node("from_int", self.node))

    def choose(self, chosen: "Bits | int", otherwise: "Bits | int") -> "Bits":
        """As `where`, for integers."""
        return _bits("select", self, chosen, otherwise)

    def looked_up(self, table: Callable[[], Table]) -> "Bits":
        """Return the entry of a table, modulo its size."""
        return Bits(Node("lookup", self.node, detail=table))


def where(condition: Bits, chosen: Real | float, otherwise: Real | float) -> Real:
    """Return `chosen` where any bit of the condition is set, and `otherwise` elsewhere."""
    return _real("select", condition.as_real, chosen, otherwise)


def fma(x: Real | float, y: Real | float, z: Real | float) -> Real:
    """Return x * y + z, rounded once."""
    return _real("fma", x, y, z)


def sqrt(x: Real) -> Real:
    return _real("sqrt", x)


def fmod(x: Real, y: Real) -> Real:
    return _real("remainder", x, y)


def rint(x: Real) -> Real:
    """Return the nearest whole number, with ties to even."""
    return _real("round", x)


def large_angle(x: Real) -> tuple[Real, Bits]:
    """Return an angle within pi/4 of 0 and a number of quarter turns that add up to x, which is 0, or 2 or more."""
    return _real("reduced_angle", x), _real("quadrant", x).bits


class _Program(NamedTuple):
    instructions: Array
    registers: int
    tables: list[Callable[[], Table]]


@functools.lru_cache(maxsize=1024)
def _traced(formula: Callable[..., Any], is_array: tuple[bool, ...], options: tuple[tuple[str, Any], ...]) -> _Program:
    operands = [
        Real(Node("load" if own else "parameter", detail=is_array[:place].count(own)))
        for place, own in enumerate(is_array)
    ]
    results = formula(*operands, **dict(options))
    stores = [
        Node("store", each.node, detail=place)
        for place, each in enumerate(results if isinstance(results, tuple) else (results,), sum(is_array))
    ]
    return _with_registers(_in_order(stores))


def _in_order(stores: Sequence[Node]) -> list[tuple[str, tuple[int, ...], Any]]:
    """List the instructions that the stores need, each once and after its inputs, which it names by their positions."""
    positions: dict[Node, int] = {}
    listed: dict[tuple[str, tuple[int, ...], Any], int] = {}

    def position(node: Node) -> int:
        if node not in positions:
            key = node.code, tuple(map(position, node.inputs)), node.detail
            positions[node] = listed.setdefault(key, len(listed))
        return positions[node]

    for store in stores:  # every load goes before any store, so that a result may replace an operand
        position(store.inputs[0])
    for store in stores:
        position(store)
    return list(listed)


def _with_registers(steps: Sequence[tuple[str, tuple[int, ...], Any]]) -> _Program:
    """Give each value a register, which is used again after its last use, so that all stay in the fastest cache."""
    last_use = {each: position for position, (_, inputs, _) in enumerate(steps) for each in inputs}
    registers: list[int] = []
    free: list[int] = []
    tables: list[Callable[[], Table]] = []
    rows = []
    for position, (code, inputs, detail) in enumerate(steps):
        free += [registers[each] for each in set(inputs) if last_use[each] == position]
        registers.append(free.pop() if free else max(registers, default=-1) + 1)
        fields = [registers[each] for each in inputs]
        if code == "lookup":
            fields.append(len(tables))
            tables.append(detail)
        elif detail is not None:
            fields.append(detail)
        rows.append([Code[code], registers[-1], *fields, 0, 0][:5])
    return _Program(np.array(rows, np.uint32).view(np.int32), max(registers) + 1, tables)


@functools.cache
def _element(dtype: np.dtype[Any]) -> tuple[np.dtype[Any], int]:
    """Look up a dtype only when it is used, since bf16's loads ml_dtypes."""
    return {each.dtype: (each.word, code) for code, each in enumerate((FP32, FP16, BF16))}[dtype]


def coded(x: Array) -> tuple[Array, int]:
    """Return an array of fp32, fp16 or bf16 as the core takes it."""
    word, element = _element(x.dtype)
    return x.view(word), element


@overload
def evaluate(formula: Callable[..., Any], *operands: Operand, into: Format | Array = FP32, **options: Any) -> Array: ...
@overload
def evaluate(formula: Callable[..., Any], *operands: Operand, into: Outputs, **options: Any) -> tuple[Array, ...]: ...
def evaluate(formula: Callable[..., Any], *operands: Operand, into: Any = FP32, **options: Any) -> Any:
    """Compute a formula for each element of its operands, which broadcast together.

    Args:
        formula: A function that is defined once, since its program is cached. It returns a `Real`, or a tuple of them.
        operands: Arrays of fp32, fp16 or bf16, and Python numbers, which are rounded to float32.
        into: The format to round the result to, or an array to write it to. For several results, a tuple of those.
        options: Hashable values that the formula gets by name as it is traced, such as a format.

    Returns:
        An array for each result.
    """
    results = list(into) if isinstance(into, tuple) else [into]
    for place, each in enumerate(results):
        if isinstance(each, Format):
            results[place] = np.empty(
                np.broadcast(*(x for x in operands if isinstance(x, np.ndarray))).shape, each.dtype
            )
    if size := results[-1].size:
        given = _for_the_core(formula, operands, results, options)
        threads.in_tasks(functools.partial(core.evaluate, *given), size, len(given[0]))
    return tuple(results) if isinstance(into, tuple) else results[0]


def prepare(formula: Callable[..., Any], *operands: Operand, into: Array, **options: Any) -> core.Prepared | None:
    """Return what `evaluate` would do as a function of the addresses of its arrays, or None if it is long work."""
    given = _for_the_core(formula, operands, [into], options)
    return core.prepare_formula(*given) if threads.is_one_task(into.size, len(given[0])) else None


def _for_the_core(
    formula: Callable[..., Any], operands: Sequence[Operand], results: Sequence[Array], options: dict[str, Any]
) -> tuple[Any, ...]:
    arrays, numbers, is_array = [], [], []
    for x in operands:
        is_array.append(isinstance(x, np.ndarray))
        if isinstance(x, np.ndarray):
            arrays.append(coded(x))
        else:
            numbers.append(x)
    program = _traced(formula, tuple(is_array), tuple(options.items()))
    tables = [table() for table in program.tables]
    return (
        program.instructions,
        program.registers,
        [*arrays, *map(coded, results)],
        numbers,
        tables,
        threads.build.get(),
    )
