"""The flags that pick what is tried: some of a GPU's instructions, or a user's function."""

import importlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from samebits.engines.choose import thread_count
from samebits.errors import BadValue, listed
from samebits.formats.format import Format, as_format
from samebits.units.catalog import instruction_named
from samebits.units.unit import Unit

if TYPE_CHECKING:
    from samebits.devices.forms import Form

_MOST_WORKERS = 16  # each holds some hundreds of megabytes of the GPU's memory


class Selection(NamedTuple):
    """None takes any."""

    instruction: str | None
    dtype: Format | None
    b_dtype: Format | None
    accumulator: Format | None
    k: int | None

    @staticmethod
    def of(
        instruction: str | None, a: str | None, b: str | None, accumulator: str | None, k: int | None
    ) -> "Selection":
        fa, fb, total = (as_format(name) if name else None for name in (a, b or a, accumulator))
        return Selection(instruction and instruction_named(instruction), fa, fb, total, k)

    def units(self, owner: str, units: Sequence[Unit]) -> list[Unit]:
        return [units[i] for i in self._kept(owner, [(u.instruction, u.a, u.b, u.accumulator, u.k) for u in units])]

    def forms(self, owner: str, forms: Sequence["Form"]) -> list["Form"]:
        return [forms[i] for i in self._kept(owner, [(f.instruction, *f.formats, f.k) for f in forms])]

    def _kept(self, owner: str, rows: Sequence[tuple[object, ...]]) -> list[int]:
        kept, flags = list(range(len(rows))), ""
        for column, (name, wanted) in enumerate(self._asdict().items()):
            have = [rows[i][column] for i in kept]
            if wanted is not None:
                flags += f" --{name.replace('_', '-')} {wanted}" * (name != "b_dtype" or wanted != self.dtype)
                if wanted not in have:
                    raise BadValue(f"{owner} has nothing for{flags}; it has {listed(have, 'and') or 'none'}")
                kept = [i for i in kept if rows[i][column] == wanted]
        return kept


def worker_count(asked: int | None, tasks: int) -> int:
    return asked or max(1, min(thread_count(None), _MOST_WORKERS, tasks))


def imported(spec: str) -> Any:
    module, _, name = spec.partition(":")
    if not (module and name):
        raise BadValue(f"--function takes MODULE:NAME, such as numpy:matmul, not {spec[:40]!r}")
    sys.path.insert(0, str(Path.cwd()))
    try:
        found: Any = importlib.import_module(module.removesuffix(".py"))
        for part in name.split("."):
            found = getattr(found, part)
    except (Exception, SystemExit) as error:
        raise BadValue(f"cannot load {spec[:80]}: {type(error).__name__}: {error}") from None
    return found
