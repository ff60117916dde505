"""Integer expressions, such as sizes and offsets, whose values are known only when a kernel runs."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

Expression: TypeAlias = int | tuple[Any, ...]
"""An integer that all elements of a tile share: a constant, a tuple (operator, x, y), or one of these variables:

    ("size", array, axis)   the length of an array's axis
    ("batch", axis)         the tile's index on a batch axis
    ("step", loop)          the counter of the loop with that number
    ("band", height)        the tile's row index // height

It may also be ("read", array, indices), which is an element of an int32 array, or 0 past the array's edges.
"""

MAX_INDEX = (1 << 31) - (1 << 12)
INDEX_OPERATORS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": lambda x, y: x // y if y else 0,
    "minimum": min,
    "maximum": max,
}


def sizes(shapes: Sequence[Sequence[int]]) -> dict[Expression, int]:
    """Return the value of each "size" variable for arrays of these shapes."""
    return {("size", array, axis): size for array, shape in enumerate(shapes) for axis, size in enumerate(shape)}


def evaluate(x: Expression, known: Mapping[Expression, int], arrays: Sequence[Any] = ()) -> int:
    """Return the value of an expression, given the values of its variables. With no arrays, what it reads is 0."""
    if isinstance(x, int):
        return x
    if x[0] in INDEX_OPERATORS:
        return INDEX_OPERATORS[x[0]](evaluate(x[1], known, arrays), evaluate(x[2], known, arrays))
    if x[0] != "read":
        return known[x]
    place = tuple(evaluate(each, known, arrays) for each in x[2])
    is_inside = arrays and all(0 <= index < size for index, size in zip(place, arrays[x[1]].shape, strict=True))
    return int(arrays[x[1]][place]) if is_inside else 0


def reads_memory(x: object) -> bool:
    """Whether an expression, or any in some nested tuples, reads an array."""
    return isinstance(x, tuple) and (x[:1] == ("read",) or any(map(reads_memory, x)))


def variables(x: object) -> Iterator[tuple[Any, ...]]:
    """Yield the variables in an expression, or in any nested tuples that contain expressions."""
    if isinstance(x, tuple):
        if x and x[0] in ("size", "batch", "step", "band"):
            yield x
        else:
            for each in x:
                yield from variables(each)
