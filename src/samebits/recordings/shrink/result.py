"""The result of `shrink`: in words, as data, as a script and as a recording."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from samebits.base.schema import to_data
from samebits.base.wording import amount
from samebits.compiled import in_default_fp_state
from samebits.devices.shrinker import terms_of
from samebits.formats.arrays import Array, words_of
from samebits.formats.casting import round_to
from samebits.formats.compare import shown
from samebits.formats.format import FP64, TF32
from samebits.gemm.tracing import sparse_trace
from samebits.ops.base.pieces import Arrays, Piece
from samebits.plans.scheduling import chains
from samebits.recordings.format.entries import Setup
from samebits.recordings.shrink import scripts
from samebits.recordings.shrink.saving import SavedCall, save
from samebits.recordings.shrink.sides import Side, dot_of
from samebits.units.unit import Unit

_SHOWN = 16


@dataclass(frozen=True, repr=False, eq=False)
class Shrunk:
    """What `sb.shrink` returns: one dot product on which two sides differ. Print it to read it.

    Attributes:
        origin: The output that it came from, in words.
        rebuilt: Whether that output needed many terms, so that this case was made of two of them, rescaled, and the
            negative of one.
    """

    _sides: tuple[Side, ...]
    _arrays: Arrays
    _outputs: Sequence[Array]
    origin: str
    rebuilt: bool
    _sources: tuple[Path, ...] = ()

    @property
    def a(self) -> Array:
        """The row. It has zeros between its terms, since their places decide how they are summed."""
        return np.array(self._arrays["a"].ravel())

    @property
    def b(self) -> Array:
        """The column."""
        return np.array(self._arrays["b"].ravel())

    @property
    def bias(self) -> Any:
        """The value that is added, or None if the call has no bias."""
        return self._arrays["c"].ravel()[0] if "c" in self._arrays else None

    @property
    def terms(self) -> tuple[int, ...]:
        """The places along K whose products are not zero."""
        return tuple(terms_of(dot_of(self._arrays)).tolist())

    @property
    def sides(self) -> tuple[str, ...]:
        """The two sides, in words."""
        return tuple(map(str, self._sides))

    @property
    def results(self) -> tuple[Any, ...]:
        """Each side's result, as a NumPy scalar."""
        return tuple(x.ravel()[0] for x in self._outputs)

    def _values(self) -> Iterator[tuple[str, list[float]]]:
        for k in self.terms:
            yield f"k={k}", [round_to(self._arrays[role].ravel()[k : k + 1], FP64).item() for role in ("a", "b")]
        for role in sorted(self._arrays.keys() - {"a", "b"}):
            yield "bias" if role == "c" else role, [round_to(self._arrays[role], FP64).item()]

    def __str__(self) -> str:
        call, values = self._sides[0].issued.call, list(self._values())
        lines = [f"{amount(len(self.terms), 'term')} of {call.dtype}, in a sum of {call.k:,}:"]
        lines += [f"  {name}: {' * '.join(map(repr, numbers))}" for name, numbers in values[:_SHOWN]]
        if len(values) > _SHOWN:
            lines.append(f"  and {len(values) - _SHOWN:,} more")
        lines += [f"{shown(np.array(x))} from {side}" for side, x in zip(self.sides, self.results, strict=True)]
        lines.append(f"Shrunk from {self.origin}.")
        if self.rebuilt:
            lines.append(
                "That output needs many terms, so this case is two of them, rescaled, and the negative of one."
            )
        return "\n".join(lines)

    __repr__ = __str__

    @in_default_fp_state
    def trace(self) -> str:
        """Return each emulated side's steps as text, for every chain of instructions that has a term."""
        parts = []
        for side in self._sides:
            if side.gpu and (plan := side.plan):
                unit = side.operator.unit(plan, side.gpu)
                rounding = plan.conversion or "nearest_even"
                a, b = (round_to(x, TF32, rounding) if unit.a == TF32 else x for x in (self.a, self.b))
                bias = side.operator.keywords(self._arrays)["bias"]
                start = round_to(bias.ravel(), unit.accumulator) if bias is not None and plan.bias == "start" else 0
                parts.append(f"== {side}")
                for index, ks in enumerate(chains(plan, unit, len(a))):
                    if np.isin(ks, self.terms).any():
                        parts.append(str(sparse_trace(a, b, 0 if index else start, ks, unit)))
        return "\n\n".join(parts)

    def script(self) -> str:
        """Return a Python program that computes both sides. It is also a pytest test that they give these bits."""
        return scripts.script(self._sides, self._arrays, self.results, str(self), self.trace())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write this case to a file. It never replaces a recording that it was shrunk from, or a file of other arrays.

        Args:
            path: A .py file gets the script. A .safetensors file gets a recording, with a product for each side.
        """
        save(path, self._sources, self.script, map(self._saved, self._sides, self._outputs))

    def _saved(self, side: Side, d: Array) -> SavedCall:
        if side.emulator:
            unit = side.gpu if isinstance(side.gpu, Unit) else None
            setup = Setup(side.operator.call, side.emulator.name, emulated=True, unit=unit, recipe=side.plan)
        else:
            setup = Setup(side.operator.call, side.live.name)
        return SavedCall(setup, Piece(self._arrays, {"d": d}), tuple((index,) for index in side.place))

    def as_data(self) -> dict[str, Any]:
        """Return the case as JSON values. Numbers are exact hexadecimal strings, which `float.fromhex` reads."""
        sides = [
            {
                "side": str(side),
                "call": to_data(side.issued.call),
                "plan": to_data(side.plan),
                "result": round_to(x, FP64).item().hex(),
                "bits": hex(words_of(x).item()),
            }
            for side, x in zip(self._sides, self._outputs, strict=True)
        ]
        values = {name: [x.hex() for x in numbers] for name, numbers in self._values()}
        return {
            "terms": self.terms,
            "values": values,
            "sides": sides,
            "origin": self.origin,
            "rebuilt": self.rebuilt,
            "trace": self.trace(),
        }
