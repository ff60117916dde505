"""The result of `shrink` for an operator that is not a product: in words, as data, as a script and as a recording."""

import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from samebits.base.wording import amount
from samebits.formats.arrays import Array, words_of
from samebits.formats.casting import round_to
from samebits.formats.compare import Gap
from samebits.formats.format import FP64, format_of
from samebits.recordings.format.entries import Setup
from samebits.recordings.models import Emulator
from samebits.recordings.shrink import scripts
from samebits.recordings.shrink.operators import CallSide
from samebits.recordings.shrink.saving import SavedCall, save

_SHOWN = 16


@dataclass(frozen=True, repr=False, eq=False)
class ShrunkCall:
    """What `sb.shrink` returns for an operator that is not a matrix product. Print it to read it.

    It is one call on which two sides differ, with as many zeros in its inputs as the difference allows.

    Attributes:
        gap: Where and by how much the sides' outputs differ.
        origin: The call that it came from, in words.
        is_minimal: Whether no other value can become zero. If not, the search ran out of trials.
    """

    _sides: Sequence[CallSide]
    gap: Gap
    origin: str
    is_minimal: bool
    _sources: tuple[Path, ...] = ()

    @property
    def inputs(self) -> dict[str, Array]:
        """The inputs, by their names in PyTorch's schema. If the sides' shapes differ, these are the smaller."""
        smaller = min(self._sides, key=lambda side: sum(x.size for x in side.inputs.values()))
        return {name: np.array(x) for name, x in smaller.inputs.items()}

    @property
    def sides(self) -> tuple[str, ...]:
        """The two sides, in words."""
        back_ends = (side.back_end for side in self._sides)
        return tuple(f"{x if isinstance(x, Emulator) else f'the live {x.name}'}, {x.operator}" for x in back_ends)

    def _values(self) -> Iterator[tuple[str, float]]:
        for name, x in self.inputs.items():
            if format_of(x.dtype) and name != "attn_bias":
                kept = words_of(x) != 0
                for index, value in zip(np.argwhere(kept).tolist(), round_to(x[kept], FP64).tolist(), strict=True):
                    yield f"{name}{index}", value

    def __str__(self) -> str:
        count = sum(1 for _ in self._values())
        lines = [f"{amount(count, 'value')} other than zero, in {self._sides[0].back_end.operator.name}:"]
        lines += [f"  {name} = {value!r}" for name, value in itertools.islice(self._values(), _SHOWN)]
        if count > _SHOWN:
            lines.append(f"  and {count - _SHOWN:,} more")
        lines += [
            f"{x} at {list(self.gap.first)} from {side}" for x, side in zip(self.gap.values, self.sides, strict=True)
        ]
        lines.append(f"Shrunk from {self.origin}.")
        if not self.is_minimal:
            lines.append("The search ran out of trials, so more values might go.")
        return "\n".join(lines)

    __repr__ = __str__

    def trace(self) -> str:
        """Return no text, since only products have their steps traced."""
        return ""

    def script(self) -> str:
        """Return a Python program that computes both sides. It is also a pytest test that they give these bits."""
        return scripts.call_script(self._sides, str(self))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write this case to a file. It never replaces a recording that it was shrunk from, or a file of other arrays.

        Args:
            path: A .py file gets the script. A .safetensors file gets a recording, with a call for each side.
        """
        save(path, self._sources, self.script, map(_saved, self._sides))

    def as_data(self) -> dict[str, Any]:
        """Return the case as JSON values. Numbers are exact hexadecimal strings, which `float.fromhex` reads."""
        return {
            "operator": self._sides[0].back_end.operator.name,
            "values": {name: [value.hex()] for name, value in self._values()},
            "sides": [{"side": side, "result": x} for side, x in zip(self.sides, self.gap.values, strict=True)],
            "gap": vars(self.gap),
            "origin": self.origin,
            "is_minimal": self.is_minimal,
        }


def _saved(side: CallSide) -> SavedCall:
    by = side.back_end
    is_emulated = isinstance(by, Emulator)
    setup = Setup(by.operator.call, by.name, is_emulated, recipe=by.recipe if isinstance(by, Emulator) else None)
    return SavedCall(setup, side.piece())
