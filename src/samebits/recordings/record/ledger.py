"""Decide, once a program has ended, which of its arrays the recording can leave out."""

from collections.abc import Sequence
from typing import NamedTuple

from samebits.recordings.format.container import Writer
from samebits.recordings.format.entries import Entry

_HEADER_BYTES = 160  # that each array adds to the file


class _Step(NamedTuple):
    """A view or a call. If it `rearranges`, any machine computes it at next to no cost, and without PyTorch."""

    setup: int | None
    rearranges: bool
    reads: tuple[str, ...]
    makes: tuple[str, ...]


class Ledger:
    """What each entry reads and makes. Arrays go by their hashes.

    Attributes:
        obtainable: The arrays that were stored or named, or that some entry which can be computed again makes.
        parameters: The modules' parameters.
        named: Those of them that calls read, but that are named and not stored.
        pinned: The arrays that stay in the file in any case.
    """

    def __init__(self) -> None:
        self.obtainable: set[str] = set()
        self.parameters: set[str] = set()
        self.named: set[str] = set()
        self.pinned: set[str] = set()
        self._steps: list[_Step] = []

    def add(self, entry: Entry) -> None:
        self.pinned.update(each.rows.sha256 for each in entry.digests if each.rows)
        reads, makes = (tuple(x.sha256 for x in each) for each in (entry.reads, entry.makes))
        if launch := entry.launch:
            self.pinned.add(launch.image.sha256)
            self.pinned.update(x.sha256 for each in launch.buffers for x in (each.before, each.after) if x)
        elif entry.selection:
            self.pinned.update(reads + makes)
        elif makes:
            self.obtainable.update(makes)
            self._steps.append(_Step(entry.setup, bool(entry.view) or entry.name == "cat", reads, makes))

    def left_out(self, writer: Writer, is_sure: Sequence[bool], budget: float) -> set[str]:
        """Return the stored arrays that a replay can compute, except for the first `budget` bytes of them.

        `is_sure` says of each setup whether a replay is known to give its bits.
        """
        kept = set(self.pinned)
        # For each array that a replay will have by now, whether that takes no arithmetic.
        is_at_hand = dict.fromkeys(self.named, True)
        for step in self._steps:
            for name in step.reads:
                if name not in is_at_hand and writer.size(name) is not None:
                    kept.add(name)
                    is_at_hand[name] = True
            can_compute = (step.setup is None or is_sure[step.setup]) and all(name in is_at_hand for name in step.reads)
            is_free = can_compute and step.rearranges and all(is_at_hand[name] for name in step.reads)
            for name in step.makes:
                size = writer.size(name)
                if size is not None and name not in kept and not is_free:
                    budget -= size + _HEADER_BYTES if can_compute else 0
                    if budget >= 0 or not can_compute:
                        kept.add(name)
                if name in kept or name in self.named or can_compute:
                    is_at_hand[name] = is_free or name in kept or name in self.named
                else:
                    is_at_hand.pop(name, None)
        return writer.names() - kept
