"""Loads, stores, copies and atomic operations. A copy is complete at once, so nothing needs to wait for one."""

import numpy as np

from samebits.base.errors import NotReproduced
from samebits.formats.arrays import Array
from samebits.ptx.instructions.floats import computed, flushed
from samebits.ptx.instructions.integers import OPERATIONS
from samebits.ptx.instructions.table import BLOCK, handles
from samebits.ptx.memory import loaded, store
from samebits.ptx.parsing import Operand, names_in, width_of
from samebits.ptx.threads import WARP, WINDOWS, Threads, dtypes

_SPACE = r"(?:\.(?P<space>global|shared|local|param|const)(?:::cta)?)?"
_HINTS = r"(?:\.(?:nc|ca|cg|cs|cv|lu|wb|wt|L[12]::\w+))*"
_ORDER = r"(?:\.(?:relaxed|acquire|release|acq_rel|cta|gpu|sys))*"
_TYPE = r"(?:\.v[248])?\.(?P<type>[bsuf](?:8|16|32|64))"


@handles(r"cp\.async(?:\.bulk)?\.(?:commit_group|wait_group(?:\.read)?|wait_all)")
@handles(r"(?:fence|membar|griddepcontrol|prefetch|createpolicy|wgmma\.(?:fence|commit_group|wait_group))\b.*")
@handles(r"mbarrier\.(?:init|inval|arrive\.expect_tx|expect_tx)\.shared(?:::cta)?\.b64")
@handles(r"bar\.warp\.sync", together=WARP)
def _nothing(*_: object) -> None:
    pass


@handles(r"mbarrier\.try_wait\.parity\.shared(?:::cta)?\.b64")
def _wait(t: Threads, d: Operand, *_: Operand) -> None:
    t.write(d, t.read(1, "pred"))


@handles(r"bar(?:rier)?(?:\.cta)?\.sync(?:\.aligned)?", together=BLOCK)
def _barrier(t: Threads, *operands: Operand) -> None:
    if operands != (0,):
        raise NotReproduced("barriers for some of a block's warps, as in warp specialisation, are not modelled")


@handles(r"cvta(?P<back>\.to)?\.(?P<space>global|shared|local|param|const)(?:::cta)?\.u64")
def _generic(t: Threads, d: Operand, a: Operand, *, back: str, space: str) -> None:
    x, start = t.read(a, "u64"), WINDOWS.get(space, 0)
    t.write(d, x - start if back else x + start)


@handles(rf"ld{_SPACE}{_HINTS}{_TYPE}")
def _load(t: Threads, d: Operand, address: Operand, *_: Operand, space: str, type: str) -> None:
    size = width_of(type) // 8 * (len(d) if isinstance(d, list) else 1)
    t.write_all(d, loaded(*t.place(space, address), size).view(dtypes(type)[1]))


@handles(rf"st{_SPACE}{_HINTS}{_TYPE}")
def _store(t: Threads, address: Operand, a: Operand, *_: Operand, space: str, type: str) -> None:
    store(*t.place(space, address), t.read_all(a, type))


@handles(rf"cp\.async\.c[ag]\.shared(?:::cta)?\.global{_HINTS}")
def _copy(t: Threads, to: Operand, source: Operand, size: int, taken: Operand | None = None, *_: Operand) -> None:
    """It reads as many bytes as `taken` says, and fills the rest with zeros."""
    addresses, counts = t.address(source), t.read(size if taken is None else taken, "u32")
    values = np.zeros((len(addresses), size), np.uint8)
    values[counts == size] = loaded(t.space("global"), addresses[counts == size], size)
    thread, byte = np.nonzero((np.arange(size) < counts[:, None]) & (counts[:, None] < size))
    values[thread, byte] = loaded(t.space("global"), addresses[thread] + byte, 1)[:, 0]
    store(*t.place("shared", to), values)


def _updated(name: str, old: Array, x: Array, y: Array) -> Array:
    if name in ("exch", "cas"):
        return x if name == "exch" else np.where(old == x, y, old)
    if old.dtype.kind in "iu":
        return OPERATIONS[name](old, x)
    ftz = old.dtype == np.float32
    return flushed(computed(name, [flushed(old, ftz), flushed(x, ftz)]), ftz)


@handles(
    rf"atom{_ORDER}(?:\.(?P<space>global|shared))?{_ORDER}\.(?P<name>add|min|max|and|or|xor|exch|cas)(?:\.noftz)?{_ORDER}"
    r"(?:\.v[248])?\.(?P<type>[bsuf](?:16|32|64)|bf16|b?f16x2)"
)
def _atomic(
    t: Threads, d: Operand, address: Operand, a: Operand, b: Operand = 0, *, space: str, name: str, type: str
) -> None:
    """Threads may meet at an address only if no order of theirs could change what they leave there or read."""
    where, addresses = t.place(space, address)
    x = np.stack([t.read(each, type).reshape(len(addresses), -1) for each in (a if isinstance(a, list) else [a])], 1)
    x = x.reshape(len(addresses), -1)
    is_read = not t.launch.read_names.isdisjoint(names_in(d))
    if x.dtype.kind in "iu" and name in OPERATIONS and not is_read:
        memory, places = where.locate(addresses, x.itemsize)
        OPERATIONS[name].at(memory.view(x.dtype), places, x[:, 0])  # type: ignore[attr-defined]
        return
    if space == "shared":
        raise NotReproduced("in shared memory, it is modelled only where its order cannot matter")
    each_value = addresses[:, None] + x.itemsize * np.arange(x.shape[1])
    t.launch.memory.claim(each_value.ravel(), t.numbers.repeat(x.shape[1]))
    old = loaded(where, addresses, x[0].nbytes).view(x.dtype)
    store(where, addresses, _updated(name, old, x, t.read(b, type)[: len(x), None]))
    t.write(d, old)


@handles(
    rf"red{_ORDER}(?:\.(?P<space>global|shared))?{_ORDER}\.(?P<name>add|min|max|and|or|xor)(?:\.noftz)?"
    r"(?:\.v[248])?\.(?P<type>[bsuf](?:16|32|64)|bf16|b?f16x2)"
)
def _reduce_into(t: Threads, address: Operand, a: Operand, **modifiers: str) -> None:
    _atomic(t, "_", address, a, **modifiers)
