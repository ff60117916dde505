"""The result of `replay`, as data and in words."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from samebits.base.wording import amount
from samebits.formats.compare import Gap
from samebits.recordings.flow.origins import Origins
from samebits.recordings.models import DescribedCall
from samebits.recordings.replay.relaunch import Relaunch
from samebits.recordings.replay.spots import SpotCheck

_SHOWN = 8
_BY_HASH = "the hashes differ, and the recorded values were not stored; a larger budget stores more"


@dataclass(frozen=True)
class Mismatch(DescribedCall):
    """A call whose recorded outputs differ from the replayed ones.

    It also has the call's `description` and the emulator's `recipe`, and for a matrix product its `call` and `plan`.
    On a live device there is no recipe.

    Attributes:
        number: Its place among the program's matrix products, from 0, or None if it is another operator.
        module: The name of the module that it ran in.
        title: The operator and its module, in words.
        gap: Where and by how much they differ. The recorded values come first.
        altered: Whether the stored outputs fail their hash, and so were changed after they were recorded.
        remark: Why the recorder found no recipe for it, if it tried and failed.
        by_hash: Whether only the hash of its outputs was stored. The gap then counts one that differs, which is the
            fewest that can.
    """

    number: int | None
    module: str
    title: str
    gap: Gap
    altered: bool
    remark: str
    by_hash: bool = False

    def __str__(self) -> str:
        lines = [
            f"{self.title}: {self.description}",
            f"recorded against replayed: {_BY_HASH if self.by_hash else self.gap}",
        ]
        if self.recipe:
            lines.append(f"replayed as {self.recipe} ({self.recipe.evidence})")
        if self.remark:
            lines.append(f"the recorder found no {'plan' if self.call else 'recipe'}: {self.remark}")
        if self.altered:
            lines.append("its stored outputs were altered after they were recorded")
        return "\n  ".join(lines)


@dataclass(frozen=True, repr=False)
class Replay:
    """What `sb.replay` returns. It is true if nothing differs. Print it to read it.

    Attributes:
        path: The recording's path.
        sha256: A hash that identifies the recording, with all that it holds.
        provenance: The machine and the libraries that the recording was made with.
        replayed_on: The emulators and devices that were used, in words.
        calls: How many calls were checked.
        operators: How many of those there were of each operator.
        outputs: How many output values were compared.
        stored_outputs: How many the recording has for the calls that can be replayed.
        mismatches: The calls that differ, in the order in which they ran.
        skipped: How many calls were not checked, for each reason.
        spot_check: What may have been missed, if only `samples` outputs were checked.
        launches: The result for each recorded kernel that was run.
        notes: What the recording leaves out, and which of its kernels do not repeat.
        origins: Where the calls' operands come from, and which of them nothing accounts for.
    """

    path: str
    sha256: str
    provenance: dict[str, str]
    replayed_on: tuple[str, ...]
    calls: int
    operators: dict[str, int]
    outputs: int
    stored_outputs: int
    mismatches: tuple[Mismatch, ...]
    skipped: dict[str, int]
    spot_check: SpotCheck | None
    launches: tuple[Relaunch, ...]
    notes: tuple[str, ...]
    origins: Origins

    @property
    def same(self) -> bool:
        """Whether everything that was checked has the recorded bits."""
        return not self.mismatches and all(each.same for each in self.launches)

    def __bool__(self) -> bool:
        return self.same

    def _verdict(self) -> str:
        calls = amount(self.calls, "call")
        if self.mismatches:
            wrong = sum(each.gap.differing for each in self.mismatches)
            least = "at least " if any(each.by_hash for each in self.mismatches) else ""
            outputs = f"{least}{wrong:,} of {amount(self.outputs, 'output')}"
            return f"different: {len(self.mismatches):,} of {calls}, in {outputs}"
        sampled = f"{self.outputs:,} of " if self.spot_check or self.outputs < self.stored_outputs else ""
        return f"same: every bit of {sampled}{amount(self.stored_outputs, 'output')}, in {calls}"

    def __str__(self) -> str:
        lines = [self._verdict()] if self.calls else []
        lines += map(str, self.mismatches[:_SHOWN])
        if len(self.mismatches) > _SHOWN:
            lines.append(f"and {len(self.mismatches) - _SHOWN:,} more")
        lines += map(str, self.launches)
        lines += [f"Replayed on {each}." for each in self.replayed_on]
        if self.spot_check:
            lines.append(str(self.spot_check))
        lines += self.origins.sentences()
        lines += [f"{count:,} not checked: {reason}." for reason, count in self.skipped.items()]
        return "\n".join([*lines, *(f"Note: {note}." for note in self.notes)])

    __repr__ = __str__

    def as_data(self) -> dict[str, Any]:
        """Return the result as JSON values."""
        return {
            "same": self.same,
            **vars(self),
            "mismatches": [each._as_data() | {"gap": vars(each.gap)} for each in self.mismatches],
            "spot_check": self.spot_check and vars(self.spot_check),
            "origins": vars(self.origins),
            "launches": [dataclasses.asdict(each) | {"same": each.same} for each in self.launches],
        }
