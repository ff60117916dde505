"""`shrink`: reduce a difference to one call, one output, the fewest terms and bits, and then the smallest shape."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from samebits.base.checks import check_range, plain
from samebits.base.errors import BadType, BadValue
from samebits.compiled import in_default_fp_state
from samebits.devices import shrinker
from samebits.devices.device import Dots, Formats
from samebits.formats.arrays import Array, differing
from samebits.formats.format import FP32, as_format
from samebits.ops.base.pieces import Arrays
from samebits.plans.plan import Plan
from samebits.recordings.flow.weights import Weights, WeightSource
from samebits.recordings.shrink import divergent, operators
from samebits.recordings.shrink.call_result import ShrunkCall
from samebits.recordings.shrink.divergent import Choice, Found
from samebits.recordings.shrink.operators import FoundCall
from samebits.recordings.shrink.result import Shrunk
from samebits.recordings.shrink.sides import Side, dot_of, filled
from samebits.units import catalog
from samebits.units.catalog import Gpu

_FEW_TERMS, _FIRST_ROUNDS, _BATCHES = 4, 16, 32
_AT_ONCE = 64  # dot products, on a live device
_NARROWEST = (1, 8, 16, 64, 128)  # rows or columns that a live call is tried with


def shrink(
    first: Any,
    second: Any = None,
    *,
    gpu: Gpu | Sequence[Gpu] | None = None,
    plan: Plan | Sequence[Plan] | None = None,
    device: str | None = None,
    call: int | None = None,
    dtype: Any = None,
    out_dtype: Any = None,
    weights: WeightSource = None,
) -> Shrunk | ShrunkCall | None:
    """Reduce a difference between two sides to one dot product, from which no term or bit can be dropped.

    A side is an emulated GPU with a plan, a live device, or whatever ran a recording. If a recording's
    difference is in another operator than a product, that call is reduced to as few values as still differ.

    Args:
        first: The matrix a, or the path of a recording.
        second: The matrix b, or the path of a second recording. Two recordings are the two sides.
        gpu: One or two GPUs, named as for `sb.matmul`.
        plan: One or two plans. By default, two emulated sides of a @ b sum in one chain, and others as PyTorch does.
        device: Make one side PyTorch on this device, such as `cuda`. With one recording and one side named, the other
            side is what the recording ran on.
        call: Look only at this matrix product of a recording, counted from 0.
        dtype: The format to round the matrices to, as for `sb.matmul`.
        out_dtype: The format of their product.
        weights: For a recording that only names its weights, as for `replay`.

    Returns:
        A `Shrunk` for a product, a `ShrunkCall` for another operator, or None if the sides agree on every output.

    Example:
        >>> a, b = np.random.default_rng(0).standard_normal((2, 32, 32))
        >>> case = sb.shrink(a, b, gpu=("a100", "h100"), dtype="fp16", out_dtype="fp32")
        >>> len(case.terms)
        3
    """
    gpus, plans = _several(gpu), _several(plan)
    if not all(isinstance(each, Plan) for each in plans):
        raise BadType("plan must be a Plan, such as sb.plan_for gives, or two of them")
    for each in gpus:
        catalog.units_of(each)
    if call is not None:
        check_range("call", plain(call), 0, 1 << 62)
    choice = Choice(gpus, plans, device)
    first_is_path, second_is_path = (isinstance(x, str | os.PathLike) for x in (first, second))
    if first_is_path != second_is_path and not (first_is_path and second is None):
        raise BadType("shrink takes two matrices, or the paths of one or two recordings")
    if first_is_path and (dtype is not None or out_dtype is not None):
        raise BadValue("a recording's formats are its own, so none can be chosen")
    if second_is_path and (choice.named or call is not None):
        raise BadValue("two recordings are the two sides, and part where they first diverge, so nothing else is chosen")
    if not first_is_path and call is not None:
        raise BadValue("only a recording has calls to choose from")
    if not first_is_path and weights is not None:
        raise BadValue("only a recording names weights")

    given = None if weights is None else Weights(weights)
    if second_is_path:
        found = divergent.between_recordings(first, second, given)
    elif first_is_path:
        found = divergent.in_recording(first, choice, plain(call), given)
    else:
        found = divergent.in_matrices(first, second, choice, dtype, out_dtype)
    sources = tuple(Path(x).resolve() for x in (first, second) if isinstance(x, str | os.PathLike))
    if isinstance(found, FoundCall):
        sides, gap, is_minimal = operators.reduced(found.sides)
        return ShrunkCall(sides, gap, found.origin, is_minimal, sources)
    return found and _reduced(found, sources)


def _several(x: Any) -> list[Any]:
    if x is None:
        return []
    return list(x) if isinstance(x, list | tuple) else [x]


@in_default_fp_state
def _reduced(found: Found, sources: tuple[Path, ...]) -> Shrunk:
    """Drop terms and bits, and cut the shape. A cut may let more terms go, so the two steps alternate."""
    sides, arrays, rebuilt = found.sides, found.inputs, False
    if not _differ(sides, arrays):
        raise BadValue(f"{found.origin}; alone it does not, so the device does not repeat or other outputs matter")
    ones = arrays | {role: np.ones_like(x) for role, x in arrays.items() if role.startswith("scale")}
    arrays = ones if _differ(sides, ones) else arrays
    while True:
        arrays, anew = _plainest(sides, arrays)
        before, rebuilt = sides, rebuilt or anew
        sides, arrays = _cut(sides, arrays)
        if sides == before:
            return Shrunk(sides, arrays, [side.output(arrays) for side in sides], found.origin, rebuilt, sources)


def _plainest(sides: tuple[Side, ...], arrays: Arrays) -> tuple[Arrays, bool]:
    """Return the inputs with the fewest terms and bits on which the sides differ, and whether they were rebuilt."""
    formats = Formats(*(as_format(arrays[role].dtype) if role in arrays else FP32 for role in ("a", "b", "c")))
    live = not all(side.emulator for side in sides)

    def fails(dots: Dots) -> Array:
        return np.asarray(sides[0].dots(arrays, dots) != sides[1].dots(arrays, dots))

    in_place = _until_one(lambda dots: np.array([_differ(sides, filled(arrays, dots))]), 1)
    small, rebuilt = _fewest(dot_of(arrays), formats, _until_one(fails, _AT_ONCE) if live else fails)
    if live:
        if not in_place(small).any():
            small, rebuilt = _fewest(dot_of(arrays), formats, in_place)
        small = shrinker.shrink(small, formats, in_place, None)
    return filled(arrays, small), rebuilt


def _until_one(fails: Callable[[Dots], Array], step: int) -> Callable[[Dots], Array]:
    """Make a test stop after the first batch with a failure, since the shrinker takes only the first that fails."""

    def lazily(dots: Dots) -> Array:
        found = np.zeros(len(dots), bool)
        for first in range(0, len(dots), step):
            found[first : first + step] = fails(dots[first : first + step])
            if found.any():
                break
        return found

    return lazily


def _differ(sides: Sequence[Side], arrays: Arrays) -> bool:
    return bool(differing(sides[0].output(arrays), sides[1].output(arrays)).any())


def _fewest(dot: Dots, formats: Formats, fails: Callable[[Dots], Array]) -> tuple[Dots, bool]:
    """Return the smallest failing dot product, and whether it was rebuilt.

    A 16-bit result shows a difference only while its sum lies beside a tie, which takes most of the terms. So if many
    are left, try cases in which two terms cancel, and all that remains is the rounding error of a third.
    """
    small = shrinker.shrink(dot, formats, fails, _FIRST_ROUNDS)
    rng = np.random.default_rng(0)
    if len(shrinker.terms_of(small)) > _FEW_TERMS:
        for _ in range(_BATCHES):
            tries = shrinker.cancelling(dot, formats, rng)
            if (failing := np.flatnonzero(fails(tries))).size:
                return shrinker.shrink(tries[failing[:1]], formats, fails, None), True
    return shrinker.shrink(small, formats, fails, None), False


def _cut(sides: Sequence[Side], arrays: Arrays) -> tuple[tuple[Side, ...], Arrays]:
    """Cut K, and then the batch, M and N. A cut stands only if both sides keep their bits, as kernels may change."""
    results = [side.output(arrays) for side in sides]

    def keeps(index: int, side: Side, given: Arrays) -> bool:
        with contextlib.suppress(BadValue):
            return not differing(side.output(given), results[index]).any()
        return False

    def narrowest(index: int, side: Side) -> Side:
        for axis in range(3):
            sizes = side.operator.grid.shape
            for size in (each for each in _NARROWEST if each < sizes[axis]):
                narrower = side.resized((*sizes[:axis], size, *sizes[axis + 1 :]), side.issued.call.k)
                if keeps(index, narrower, arrays):
                    side = narrower
                    break
        return side

    while True:
        for kept in _shorter(dot_of(arrays)):
            fewer: Arrays = {**arrays, "a": arrays["a"][..., kept], "b": arrays["b"][:, kept]}
            smaller = [side.resized(side.operator.grid.shape, len(kept)) for side in sides]
            if all(keeps(i, side, fewer) for i, side in enumerate(smaller)):
                sides, arrays = smaller, fewer
                break
        else:
            return tuple(narrowest(i, side) for i, side in enumerate(sides)), arrays


def _shorter(dot: Dots) -> Iterator[Array]:
    """Yield the places along K that remain when some zeros between two terms are removed, the largest cut first."""
    edges = [-1, *shrinker.terms_of(dot).tolist(), dot.k]
    gaps = [(edges[i] + 1, edges[i + 1] - edges[i] - 1) for i in range(len(edges) - 1)]
    cuts = {(count, start) for start, size in gaps for count in (size, *(1 << i for i in range(size.bit_length())))}
    for count, start in sorted(cuts, reverse=True):
        if 0 < count < dot.k:
            yield np.delete(np.arange(dot.k), slice(start, start + count))
