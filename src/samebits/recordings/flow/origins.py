"""Tell where the operands of a recording's calls come from."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from samebits.base.wording import amount, first_few
from samebits.recordings.format.entries import Entry


@dataclass(frozen=True)
class Origins:
    """Where operands come from. Each is named by its hash, so one that has an earlier result's name is that result.

    Attributes:
        traced: How many operands are weights, inputs of an outermost module or earlier results, or views of those.
        given: The operands that are none of those, each named where it is first read. They were made before the
            recording began, or by something that it does not see.
        changed: The operands whose memory had an earlier result, but which hold other bits.
        unchecked: For each operator whose calls cannot be computed again, how many of its results a later call reads.
    """

    traced: int
    given: tuple[str, ...]
    changed: tuple[str, ...]
    unchecked: dict[str, int]

    def sentences(self) -> Iterator[str]:
        if self.traced and not (self.given or self.changed):
            yield "Every operand is a weight, an input or an earlier result."
        if self.given:
            given = f"{amount(len(self.given), 'array')} that no recorded operator made"
            yield f"Taken as given: {given} ({first_few(self.given)})."
        if self.changed:
            changed = f"{amount(len(self.changed), 'operand')} changed between operators"
            yield f"Not an earlier result: {changed}, by something unrecorded ({first_few(self.changed)})."
        if self.unchecked:
            counts = ", ".join(f"{count:,} x {name}" for name, count in self.unchecked.items())
            yield f"Read by later calls, but not computed again: the results of {counts}."


class Tracer:
    """Is shown every entry in order. It relies on hashes, and not on what the recorder says, except for `changed`."""

    def __init__(self) -> None:
        self._known: set[str] = set()
        self._unchecked_results: dict[str, str] = {}
        self._traced, self._unchecked = 0, Counter[str]()
        self._given: list[str] = []
        self._changed: list[str] = []

    def add(self, entry: Entry) -> None:
        if entry.selection:  # samples have hashes of their own
            return
        roles = ["a part"] * len(entry.reads) if entry.view else entry.inputs
        for role, x in zip(roles, entry.reads, strict=True):
            if role == "generator" or not x.size:  # a seed and an offset, or nothing at all
                continue
            if role in entry.changed:
                self._changed.append(f"{role} of {entry}")
            elif x.sha256 in self._known:
                self._traced += 1
            elif x.sha256 in self._unchecked_results:
                self._traced += 1
                self._unchecked[self._unchecked_results.pop(x.sha256)] += 1
            else:
                self._given.append(f"{role} of {entry}")
            self._known.add(x.sha256)
        self._known.update(x.sha256 for x in entry.makes)
        if entry.kind in ("weight", "input"):
            self._known.update(x.sha256 for x in entry.digests)
        elif not entry.makes:
            self._unchecked_results |= {x.sha256: entry.name for x in entry.digests}

    def origins(self) -> Origins:
        return Origins(self._traced, tuple(self._given), tuple(self._changed), dict(self._unchecked))
