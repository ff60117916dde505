"""Turn the operators that a PyTorch program runs into a recording's entries."""

import dataclasses
import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from samebits import ops
from samebits.formats.arrays import to_numpy
from samebits.ops.base.elementwise import Elementwise
from samebits.ops.base.live import as_arrays
from samebits.ops.base.pieces import Arrays
from samebits.recordings.flow import exact
from samebits.recordings.format.entries import Digest, Entry, Stored
from samebits.recordings.format.recording import store_all
from samebits.recordings.record import repeating
from samebits.recordings.record.binding import Binder, Bound, Computer, computer_of, generator_state, setup_of
from samebits.recordings.record.identifying import identified
from samebits.recordings.record.memory import Memory
from samebits.recordings.record.placing import Placer
from samebits.recordings.record.results import can_follow, digest_of, outputs_of, results_of
from samebits.recordings.record.session import Session
from samebits.recordings.record.watching import (
    COPIES,
    Watched,
    converts,
    is_moving_a_model,
    is_plain,
    is_wrapped,
    unseen,
)
from samebits.torch import doubts
from samebits.torch.building import is_building_a_model
from samebits.torch.calls import Arguments
from samebits.torch.mode import Mode, open_mode

_SMALL = 1 << 18  # bytes; an array of this size is stored without a second thought


@dataclass
class _Running:
    """A call between its start and its end. Its entry is None if the filters drop it.

    Attributes:
        is_followed: Whether its entry names its operands, so that it can be computed again.
        is_stored: Whether its arrays are written out, for the file to keep if it needs them or has room.
        doubts: Those that an emulating context had before the call.
    """

    entry: Entry | None
    arguments: Arguments | None = None
    bound: Bound = field(default_factory=Bound)
    is_followed: bool = False
    is_stored: bool = False
    doubts: Counter[str] = field(default_factory=Counter)


class _Enclosing(threading.local):
    name = ""


class Observer:
    """Is called for each operator in the watched thread, runs it, and adds its entry to the session."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._placer, self._binder, self._memory = Placer(self._add_tensor), Binder(), Memory(session)
        self._outcomes, self._enclosing = repeating.Outcomes(), _Enclosing()
        self._on_gpu: defaultdict[str, dict[int, None]] = defaultdict(dict)  # the setups that ran on each GPU

    def __call__(self, watched: Watched, run: Callable[[], Any]) -> Any:
        session, name = self._session, watched.name
        if not session.is_open or name == self._enclosing.name:  # a dispatch mode may make the same call again
            return run()
        if where := _where_nothing_can_be_read():
            session.unrecorded[f"an operator {where}"] += ops.hides_an_operator(name)
            return run()

        mode, running = open_mode(), None
        with session.guarded(), unseen():
            running = self._started(watched, mode)
        if mode:
            mode.recent.clear()
        outer = self._enclosing.name
        self._enclosing.name = name
        try:
            result = run()
        finally:
            self._enclosing.name = outer
        if running and session.is_open:
            with session.guarded(), unseen():
                self._ended(watched, running, result, mode)
        return result

    def module(self) -> str:
        return self._placer.module()

    def _started(self, watched: Watched, mode: Mode | None) -> _Running:
        """Read a call's operands, before it can write over them."""
        session, name = self._session, watched.name
        is_setting_up = is_building_a_model() or is_moving_a_model()
        if name in COPIES and is_setting_up:
            return _Running(None)
        if not session.filters.lines:
            for x in filter(can_follow, tree_leaves(watched.changed)):
                self._memory.will_write(x)
        if name in COPIES and not converts(watched):
            return _Running(None)

        entry = dataclasses.replace(self._placer.placed(name), inside=self._enclosing.name)
        arguments, bound = self._binder.bind(watched)
        operator = bound.operator
        running = _Running(session.admitted(dataclasses.replace(entry, kind=operator.kind) if operator else entry))
        if not (running.entry and arguments):
            return running
        running.arguments, running.bound = arguments, bound
        running.doubts = mode.report.uncertain.copy() if mode else Counter()
        if arguments.device.type == "cuda" and bound.count == 1 and not (is_setting_up or bound.is_exact):
            self._try_again(watched, running.entry, arguments, bound)

        if session.filters.lines:
            if operator and operator.grid:
                selection = session.filters.selection(operator.grid)
                arrays = as_arrays(operator, operator.inputs_of(arguments.tensors), selection)
                inputs = store_all(session.writer, arrays)
                running.entry = dataclasses.replace(running.entry, selection=selection, inputs=inputs)
                running.is_followed = running.is_stored = True
        elif bound.call and (not is_setting_up or running.entry.kind == "product"):
            self._read_operands(running, running.entry, arguments, mode)
        return running

    def _read_operands(self, running: _Running, entry: Entry, arguments: Arguments, mode: Mode | None) -> None:
        call, operator = running.bound.call, running.bound.operator
        assert call
        tensors, inputs = arguments.tensors, {}
        if operator:
            tensors = operator.inputs_of(tensors)
            is_on_host = arguments.device.type == "cpu" and not (mode and mode.takes(call.name))
            if call.name in COPIES and is_on_host and not _all_small_or(self._memory.is_obtainable, tensors):
                return  # its result is the smaller array to store
            if operator.draws:
                if (state := generator_state(arguments, mode)) is None:
                    return
                inputs["generator"], ordered = Stored.of(np.array(state, np.uint64))
                self._session.keep(inputs["generator"], ordered)
            # The first call of each kind is where two runs most often part.
            is_first = running.bound.count == 1 and all(x.nbytes <= 16 * _SMALL for x in tensors.values())
            running.is_stored = operator.is_stored or not operator.repeats or is_first
        else:
            tensors = {name: tensors[name] for name in exact.read_tensors(call)}
            if not _all_small_or(self._memory.is_followed, tensors):
                return  # it may pick a few rows from a whole dataset

        changed = []
        for name, x in tensors.items():
            operand = self._memory.read(x, entry.module, keep=running.is_stored or call.name == "cat")
            inputs[name] = operand.stored
            if operand.changed:
                changed.append(name)
        running.entry, running.is_followed = dataclasses.replace(entry, inputs=inputs, changed=tuple(changed)), True

    def _ended(self, watched: Watched, running: _Running, result: Any, mode: Mode | None) -> None:
        session, entry, results = self._session, running.entry, list(results_of(watched, result))
        if entry is None:
            self._ended_with_no_entry(watched, results)
            return
        bound, arguments, hashes = running.bound, running.arguments, {}
        computer = computer_of(bound, arguments, mode) if arguments and running.is_followed else None
        outputs = outputs_of(watched, bound, result) if computer else None
        if not (arguments and computer and outputs):
            entry = dataclasses.replace(entry, kind="operator", number=None, inputs={}, selection=(), changed=())
            session.unrecorded[watched.name] += ops.hides_an_operator(watched.name)
        else:
            setup = self._setup(bound, arguments, computer)
            entry = dataclasses.replace(entry, outputs=self._named(outputs, running), setup=setup)
            hashes = {_place(x): entry.outputs[name] for name, x in outputs.items() if not entry.selection}
            if self._outcomes.differ_from_earlier(entry) and not entry.selection:
                self._note_unsteady(entry, "gave other bits when it was called again on the same operands")
        if mode and not watched.is_opened:
            for reason in mode.report.uncertain - running.doubts:
                if reason != doubts.HOST_SCALAR:
                    self._note_unsteady(entry, f"would not repeat on the GPU, since {reason}")

        session.unhashed[watched.name] += any(map(_is_unhashable, tree_leaves(result)))
        digests = []
        for x in results:
            digests.append(digest_of(x, session.writer, hashes.get(_place(x))))
            if _place(x) not in hashes:
                self._wrote(x, digests[-1])
        if digests:
            session.add(dataclasses.replace(entry, digests=tuple(digests)))

    def _ended_with_no_entry(self, watched: Watched, results: list[Any]) -> None:
        if self._session.filters.lines:
            return
        is_copy = watched.name in COPIES and not (converts(watched) or is_building_a_model() or is_moving_a_model())
        source = watched.args[1 if watched.name == "copy_" else 0] if is_copy else None
        for x in filter(can_follow, results):
            module = self.module() if can_follow(source) else None
            if module is not None and self._session.is_keeping(module):
                self._memory.copied(source, x, module)
            else:
                self._memory.forget(x)

    def _named(self, outputs: Arrays, running: _Running) -> dict[str, Stored]:
        operator, session = running.bound.operator, self._session
        if session.filters.lines and operator and running.entry:
            return store_all(session.writer, as_arrays(operator, outputs, running.entry.selection))
        named = {}
        for name, x in outputs.items():
            named[name], ordered = Stored.of(to_numpy(x, name))
            self._memory.wrote(x, named[name])
            if running.is_stored:
                session.keep(named[name], ordered)
        return named

    def _setup(self, bound: Bound, arguments: Arguments, computer: Computer) -> int:
        """Return the number of the setup for a call that has just run."""
        if computer not in bound.numbers:
            setup = setup_of(bound, computer)
            bound.numbers[computer] = number = self._session.numbered(setup)
            if arguments.device.type == "cuda" and not (setup.emulated or setup.is_exact):
                self._on_gpu[str(arguments.device)][number] = None
        return bound.numbers[computer]

    def _try_again(self, watched: Watched, entry: Entry, arguments: Arguments, bound: Bound) -> None:
        if isinstance(bound.operator, Elementwise) or watched.name in COPIES or watched.name in self._session.unsteady:
            return
        if repeating.can_be_tried(watched, arguments.scalars) and not repeating.repeats(watched):
            self._note_unsteady(entry, "gave other bits when the recorder ran it again on the same operands")

    def _note_unsteady(self, entry: Entry, how: str) -> None:
        self._session.unsteady.setdefault(entry.name, f"a kernel does not repeat: {entry} {how}")

    def _add_tensor(self, kind: Literal["weight", "input"], name: str, module: str, x: Any) -> None:
        if is_plain(x) and (entry := self._session.admitted(Entry(kind, name, (), module))):
            digest = digest_of(x, self._session.writer, by_row=kind == "input")
            self._session.add(dataclasses.replace(entry, digests=(digest,)))
            if kind == "weight" and isinstance(x, torch.nn.Parameter):
                self._session.ledger.parameters.add(digest.sha256)
            if kind == "weight" or not self._memory.is_followed(x):
                self._wrote(x, digest)

    def _wrote(self, x: Any, digest: Digest) -> None:
        if can_follow(x) and not self._session.filters.lines:
            self._memory.wrote(x, Stored(digest.sha256, digest.dtype, digest.shape))

    def identify(self) -> None:
        """Find the kernels and recipes of the calls that ran on a GPU. This waits until the program is done."""
        setups = self._session.setups
        for device, numbers in self._on_gpu.items():
            with unseen():
                for number, setup in zip(numbers, identified([setups[i] for i in numbers], device), strict=True):
                    setups[number] = setup
                    if setup.recipe and setup.operator and not setup.operator.repeats:
                        text = f"a kernel may not repeat: {setup.operator} sums in an order that depends on timing"
                        self._session.unsteady.setdefault(setup.call.name, text)


def _is_unhashable(x: Any) -> bool:
    """Whether x holds numbers that the recorder cannot read, as a sparse tensor does."""
    return torch.is_tensor(x) and not (is_plain(x) or is_wrapped(x) or x.is_meta or x._is_zerotensor())


def _all_small_or(holds: Callable[[Any], bool], tensors: Arrays) -> bool:
    return all(x.nbytes <= _SMALL or holds(x) for x in tensors.values())


def _place(x: Any) -> tuple[object, ...]:
    """Return a key that a tensor shares with a reshaped view of it, whose elements are in the same order."""
    return (x.data_ptr(), x.numel()) if x.is_contiguous() else (x.data_ptr(), x.shape, x.stride())


def _where_nothing_can_be_read() -> str:
    """Say where the program is if its operators are only being captured, and not run. Otherwise return nothing."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():  # type: ignore[no-untyped-call]
        return "in a CUDA graph"
    return "under torch.jit.trace" if torch._C._is_tracing() else ""
