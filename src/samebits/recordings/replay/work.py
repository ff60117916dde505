"""Stream a recording's calls through the emulator or a live device, with only a few in memory at a time."""

import contextlib
import itertools
from collections import Counter, deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from typing import NamedTuple

from samebits.base import parallel
from samebits.capture.live import CallRefused
from samebits.formats.arrays import Array
from samebits.formats.compare import Gap, joined
from samebits.ops.base.live import LiveCall
from samebits.ops.base.pieces import Piece
from samebits.recordings.flow.origins import Tracer
from samebits.recordings.flow.values import ALTERED, BackEnd, Missing, Values
from samebits.recordings.format.entries import Entry
from samebits.recordings.models import Emulator
from samebits.recordings.replay.blocks import Block, blocks
from samebits.recordings.replay.spots import Spots

_OTHER_HOST = "this CPU gives other bits than the recording's host did, which is no fault of the GPU's"


class Job(NamedTuple):
    """One call to check. A view or an exact call, which every device computes alike, has no back end.

    Attributes:
        position: Its place among the entries.
        chosen: The indices of the outputs to check, or None for all.
        held: Those of its arrays that the file lacks.
    """

    position: int
    entry: Entry
    back_end: BackEnd | None
    chosen: Array | None = None
    held: Mapping[str, Array] | None = None

    def nbytes(self) -> int:
        return sum(x.nbytes for x in (*self.entry.reads, *self.entry.makes))


class Checked(NamedTuple):
    job: Job
    gap: Gap
    by_hash: bool = False


class Work:
    """The calls of one replay.

    A call whose outputs are stored is checked on any thread or machine. Any other is computed here and in its turn,
    since later calls may read its outputs, and is checked by their hashes.

    Attributes:
        sizes: The number of outputs of each call that can be checked.
        skipped: How many calls are not checked, for each reason.
        launches: The number of launches of users' kernels.
    """

    def __init__(self, values: Values, back_ends: Sequence[BackEnd | str | None]) -> None:
        """For each of the recording's setups, `back_ends` has what checks it, or else a reason to skip it.

        It has None where the calls only lead from one checked call to the next, and are computed as they were recorded.
        """
        self._values, self._recording, self._back_ends = values, values.recording, back_ends
        self._done: deque[Checked] = deque()
        self.sizes: list[int] = []
        self.skipped: Counter[str] = Counter()
        self.launches, self.tracer = 0, Tracer()
        for entry in self._recording.entries():
            values.survey(entry)
            self.tracer.add(entry)
            self.launches += entry.kind == "launch"
            if isinstance(back_end := self._back_end(entry), str):
                self.skipped[back_end] += 1
            elif back_end:
                self.sizes.append(_size(entry))

    def _back_end(self, entry: Entry) -> BackEnd | str | None:
        return None if entry.setup is None else self._back_ends[entry.setup]

    def checked(
        self, spots: Spots | None, local: Executor, pool: Executor, threads: int
    ) -> Generator[Checked, None, None]:
        """Check the emulated calls on `pool`, and the live ones here, while the `local` threads read ahead.

        For a spot check, `spots` says which outputs to check.
        """
        with contextlib.closing(parallel.in_order(local, self._load, self._jobs(spots), Job.nbytes, threads)) as loaded:
            workers = threads if pool is local else None  # the size of a user's own pool is unknown
            for each in self._on_emulator(self._for_the_emulator(loaded), pool, workers):
                self._done.append(each)
                while self._done:
                    yield self._done.popleft()
        yield from self._done

    def _jobs(self, spots: Spots | None) -> Iterator[Job]:
        """Go through the entries, computing what the file lacks, and yield the calls that are still to be compared."""
        numbers = itertools.count()
        for position, entry in enumerate(self._values.sweep(self._recording.entries())):
            back_end = self._back_end(entry)
            if isinstance(back_end, str):
                self._recover(entry)
                continue
            job = Job(position, entry, back_end)
            if back_end and spots and spots.counts[number := next(numbers)] < self.sizes[number]:
                job = job._replace(chosen=spots.outputs(number))
            try:
                if not back_end:
                    self._follow(job)
                elif self._needs_comparing(job):
                    yield job._replace(held=self._values.held([*entry.reads, *entry.makes]))
            except Missing as reason:
                self.skipped[str(reason)] += 1

    def _recover(self, entry: Entry) -> bool:
        """Compute a call as it was recorded, if the file lacks its outputs. Return whether they are now at hand."""
        with contextlib.suppress(Missing):
            return self._values.are_stored(entry.makes) or self._values.recompute(entry)
        return False

    def _follow(self, job: Job) -> None:
        """Compute a view, an exact call or a call on the host."""
        if not job.entry.makes or self._values.recompute(job.entry):
            return
        if (setup := self._recording.setup(job.entry)) and not setup.is_exact:
            raise Missing(_OTHER_HOST)
        self._done.append(Checked(job, Gap(_size(job.entry), differing=1), by_hash=True))

    def _needs_comparing(self, job: Job) -> bool:
        """Check a call by its hashes if its outputs are not stored. Return whether its values are to be compared."""
        entry, count = job.entry, _size(job.entry) if job.chosen is None else len(job.chosen)
        if self._values.are_stored(entry.makes):
            return count > 0
        try:
            is_same = self._values.recompute(entry, job.back_end)
        except Missing:
            self._recover(entry)
            raise
        if is_same:
            if count:
                self._done.append(Checked(job, Gap(count)))
            return False
        if self._recover(entry):
            return count > 0
        self._done.append(Checked(job, Gap(max(count, 1), differing=1), by_hash=True))
        return False

    def _load(self, job: Job) -> tuple[Job, Piece]:
        """Read a call's arrays. If a stored output was altered, all of it is checked, so as to say where."""
        piece = self._recording.piece(job.entry, job.held, strict=False)
        if any(x.sha256 in self._recording.altered for x in job.entry.makes):
            job = job._replace(chosen=None)
        return job._replace(held=None), piece

    def _for_the_emulator(self, loaded: Iterable[tuple[Job, Piece]]) -> Iterator[tuple[Job, Piece]]:
        """Check the live calls, and pass the others on."""
        for job, piece in loaded:
            if any(x.sha256 in self._recording.altered for x in job.entry.reads):
                self.skipped[ALTERED] += 1
            elif not isinstance(job.back_end, LiveCall):
                yield job, piece
            else:
                try:
                    outputs = job.back_end.compute(piece.inputs, job.entry.selection)
                except CallRefused as reason:
                    self.skipped[str(reason)] += 1
                else:
                    self._done.append(Checked(job, piece.compare(outputs, job.chosen)))

    def _on_emulator(
        self, loaded: Iterable[tuple[Job, Piece]], pool: Executor, workers: int | None
    ) -> Iterator[Checked]:
        """Send each call's blocks to the pool, and join their results."""
        waiting: deque[Job] = deque()  # the job of each block that was sent; results come back in the same order

        def tasks() -> Iterator[Block]:
            for job, piece in loaded:
                assert isinstance(job.back_end, Emulator)
                for block in blocks(job.back_end, piece, job.chosen):
                    waiting.append(job)
                    yield block

        results = parallel.in_order(pool, Block.check, tasks(), lambda block: block.piece.nbytes, workers)
        by_block = ((waiting.popleft(), result) for result in results)
        for _, group in itertools.groupby(by_block, key=lambda each: each[0].position):
            jobs, parts = zip(*group, strict=True)
            if reasons := [part for part in parts if isinstance(part, str)]:
                self.skipped[reasons[0]] += 1
            else:
                yield Checked(jobs[0], joined(parts))


def _size(entry: Entry) -> int:
    return sum(x.size for x in entry.makes)
