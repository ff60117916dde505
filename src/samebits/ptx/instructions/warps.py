"""The instructions by which the lanes of a warp exchange values."""

import numpy as np

from samebits.base.errors import NotReproduced
from samebits.formats.arrays import Array
from samebits.ptx.instructions.integers import OPERATIONS
from samebits.ptx.instructions.table import handles
from samebits.ptx.memory import loaded, store
from samebits.ptx.parsing import Operand
from samebits.ptx.threads import WARP, Threads

_LANES = np.arange(WARP)
_ROW = 16  # the bytes in a row of the matrices that ldmatrix moves


def in_groups(t: Threads, x: Array, size: int = WARP) -> Array:
    """Split the first axis of the active threads' values into warps, or larger groups."""
    if len(t.active) % size or (t.active[size - 1 :: size] - t.active[::size] != size - 1).any():
        raise NotReproduced("it is modelled only for whole warps")
    return x.reshape(-1, size, *x.shape[1:])


def _check_all_lanes(t: Threads, members: Operand) -> None:
    if (t.read(members, "s32") != -1).any():
        raise NotReproduced("it is modelled only for whole warps")


@handles(r"shfl\.sync\.(?P<mode>up|down|bfly|idx)\.b32", together=WARP)
def _shuffle(t: Threads, d: Operand, a: Operand, b: Operand, c: Operand, members: Operand, *, mode: str) -> None:
    _check_all_lanes(t, members)
    x, given, limits = (in_groups(t, t.read(each, "s32")) for each in (a, b, c))
    given, segment = given % WARP, (limits >> 8) % WARP
    last = _LANES & segment | limits % WARP & ~segment
    lanes = {"up": _LANES - given, "down": _LANES + given, "bfly": _LANES ^ given}
    source = lanes.get(mode, _LANES & segment | given & ~segment)
    is_inside = source >= last if mode == "up" else source <= last
    result, *flag = d if isinstance(d, list) else [d]
    t.write(result, np.take_along_axis(x, np.where(is_inside, source, _LANES), 1))
    if flag:
        t.write(flag[0], is_inside)


@handles(r"redux\.sync\.(?P<name>add|min|max|and|or|xor)\.(?P<type>[bsu]32)", together=WARP)
def _reduce(t: Threads, d: Operand, a: Operand, members: Operand, *, name: str, type: str) -> None:
    _check_all_lanes(t, members)
    x = in_groups(t, t.read(a, type))
    t.write(d, OPERATIONS[name].reduce(x, 1, x.dtype).repeat(WARP))  # type: ignore[attr-defined]


@handles(r"vote\.sync\.(?P<name>all|any|ballot)\.(?:pred|b32)", together=WARP)
def _vote(t: Threads, d: Operand, a: Operand, members: Operand, *, name: str) -> None:
    _check_all_lanes(t, members)
    x = in_groups(t, t.read(a, "pred"))
    t.write(d, {"all": x.all(1), "any": x.any(1), "ballot": (x << _LANES).sum(1)}[name].repeat(WARP))


@handles(r"elect\.sync", together=WARP)
def _elect(t: Threads, d: list[Operand], members: Operand) -> None:
    _check_all_lanes(t, members)
    t.write(d[0], t.read(0, "b32"))
    t.write(d[1], t.active % WARP == 0)


_MATRICES = r"matrix\.sync\.aligned\.m8n8\.x(?P<count>[124])(?P<transposed>\.trans)?\.shared(?:::cta)?\.b16"


@handles(f"ld{_MATRICES}", together=WARP)
def _load_matrices(t: Threads, d: Operand, address: Operand, *, count: str, transposed: str) -> None:
    """Each eight lanes give the rows of one 8 x 8 matrix. Every lane then holds two neighbours from each matrix."""
    rows = in_groups(t, t.address(address))[:, : 8 * int(count)]
    matrices = loaded(t.space("shared", t.active[::WARP]), rows, _ROW).view(np.uint16).reshape(len(rows), -1, 8, 8)
    matrices = np.ascontiguousarray(matrices.swapaxes(2, 3)) if transposed else matrices
    t.write_all(d, matrices.view(np.uint32).reshape(len(rows), -1, WARP).swapaxes(1, 2).reshape(len(t.active), -1))


@handles(f"st{_MATRICES}", together=WARP)
def _store_matrices(t: Threads, address: Operand, a: Operand, *, count: str, transposed: str) -> None:
    rows = in_groups(t, t.address(address))[:, : 8 * int(count)]
    held = np.ascontiguousarray(in_groups(t, t.read_all(a, "b32")).swapaxes(1, 2))
    matrices = held.view(np.uint16).reshape(len(rows), -1, 8, 8)
    matrices = matrices.swapaxes(2, 3) if transposed else matrices
    store(t.space("shared", t.active[::WARP]), rows, matrices.reshape(len(rows), -1, 8))
