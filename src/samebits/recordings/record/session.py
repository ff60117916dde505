"""`record`, and the state of a recording while it is being made."""

import contextlib
import dataclasses
import importlib.util
import json
import os
import platform
import sys
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from samebits.base.errors import BadFile, BadValue
from samebits.base.paths import as_path
from samebits.base.schema import to_data
from samebits.base.wording import listed
from samebits.formats.arrays import Array
from samebits.recordings.format.container import Full, Writer
from samebits.recordings.format.entries import Entry, Head, Key, Setup, Stored
from samebits.recordings.record.destination import Destination
from samebits.recordings.record.filters import Filters
from samebits.recordings.record.ledger import Ledger
from samebits.runtime import cuda, provenance

_LIBRARIES = ("samebits", "numpy", "torch", "triton", "transformers", "nvidia-cublas", "nvidia-cublas-cu12")
_VARIABLES = ("CUBLAS_WORKSPACE_CONFIG", "CUBLASLT_WORKSPACE_SIZE", "NVIDIA_TF32_OVERRIDE", "MKL_CBWR")

current: "Session | None" = None


class Session:
    """A recording that is being made. At the first trouble it stops recording, and lets the program go on.

    Attributes:
        products: How many matrix products the program has computed, whether or not they were kept.
        entries: How many entries have been written.
        devices: Provenance that launches of the user's kernels have added.
        observer: What watches PyTorch, if that is loaded.
        ledger: What each entry reads and makes.
        unsteady: Says of each kernel that does not repeat how that is known, by the name of its operator.
        unfinished: Why recording stopped early, if it did. What came before is still written.
        failure: Why nothing can be written, as when the disk is full.
    """

    def __init__(self, writer: Writer, filters: Filters) -> None:
        self.writer, self.filters = writer, filters
        self.products, self.entries = 0, 0
        self.setups: list[Setup] = []
        self.unrecorded: Counter[str] = Counter()
        self.unhashed: Counter[str] = Counter()
        self.devices: dict[str, str] = {}
        self.observer: Any = None
        self.ledger = Ledger()
        self.unsteady: dict[str, str] = {}
        self.unfinished, self.failure = "", ""
        self._turns: Counter[Key] = Counter()
        self._modules: set[str] = set()
        self._setup_numbers: dict[str, int] = {}
        self._process, self._lock = os.getpid(), threading.RLock()

    @property
    def is_open(self) -> bool:
        """False once recording has stopped, and in a forked process, which inherits the session but must not write."""
        return os.getpid() == self._process and not (self.unfinished or self.failure)

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Hold the lock, and turn any error into the end of the recording, so that the program never sees it."""
        with self._lock:
            try:
                yield
            except Full as error:
                self.unfinished = str(error)
            except OSError as error:
                self.failure = error.strerror or str(error)
                self.writer.__exit__()  # which gives the program its disk space back
            except Exception as error:
                first_line = str(error).partition("\n")[0]
                self.unfinished = f"recording stopped at {type(error).__name__}: {first_line:.200}"

    def admitted(self, entry: Entry) -> Entry | None:
        """Count an entry, and return it with its turn and number if the filters keep it.

        The filter of calls keeps the other operators with the product that comes before them.
        """
        turn, number = self._turns[entry.key], None
        self._turns[entry.key] += 1
        self._modules.add(entry.module)
        if entry.kind == "product":
            number = self.products
            self.products += 1
        keeps = self.filters.keeps if entry.kind == "weight" else self.is_keeping
        is_kept = entry.kind == "input" or keeps(entry.module)
        return dataclasses.replace(entry, turn=turn, number=number) if is_kept else None

    def is_keeping(self, module: str) -> bool:
        """Whether the filters keep the operators that a module runs now."""
        calls = self.filters.calls
        return (calls is None or max(self.products - 1, 0) in calls) and self.filters.keeps(module)

    def add(self, entry: Entry) -> None:
        self.writer.add(to_data(entry))
        self.ledger.add(entry)
        self.entries += 1

    def keep(self, stored: Stored, ordered: Array) -> None:
        """Store what `Stored.of` returned, unless it is a weight that is only to be named."""
        if stored.sha256 in self.ledger.parameters and not self.filters.weights:
            self.ledger.named.add(stored.sha256)
        else:
            self.writer.put(ordered, stored.sha256)
        self.ledger.obtainable.add(stored.sha256)

    def numbered(self, setup: Setup) -> int:
        """Return a setup's index in the head, adding it if it is new."""
        number = self._setup_numbers.setdefault(json.dumps(to_data(setup)), len(self.setups))
        if number == len(self.setups):
            self.setups.append(setup)
        return number

    def finish(self, path: Path) -> bool:
        """Write the recording to this path. A forked process writes nothing, and gets False."""
        if os.getpid() != self._process:
            return False
        if self.failure:
            raise BadFile(f"cannot write {self.writer.path}: {self.failure}")
        if self.observer:
            self.observer.identify()
        head = Head(
            provenance=provenance_of(self.setups) | self.devices,
            setups=tuple(self.setups),
            unrecorded={name: count for name, count in self.unrecorded.items() if count},
            unhashed=dict(+self.unhashed),
            unfinished=self.unfinished,
            filters=str(self.filters),
            drops_entries=bool(self.filters.modules or self.filters.calls),
            unmatched=self.filters.unmatched(self._modules),
            unsteady=self.unsteady,
            names_weights=bool(self.ledger.named),
        )
        left_out = self.ledger.left_out(self.writer, list(map(self._is_sure, self.setups)), self.filters.budget_bytes)
        self.writer.finish(to_data(head), path, left_out)
        return True

    def _is_sure(self, setup: Setup) -> bool:
        """Whether a replay is known to give a setup's bits, so that its results need not be stored."""
        if setup.is_exact or setup.emulated:
            return True
        if setup.call.name in self.unsteady or not setup.operator:
            return False
        is_known = setup.recipe is not None and setup.recipe.evidence != "assumed" and setup.operator.repeats
        return is_known or setup.device == "cpu"


def provenance_of(setups: Iterable[Setup]) -> dict[str, str]:
    """Describe this machine, the real devices among the setups, and the libraries and variables that affect bits."""
    found = {
        "made": provenance.timestamp(),
        "device": listed((setup.device for setup in setups if setup.device and not setup.emulated), "and"),
        "system": provenance.system(),
        "CPU": provenance.cpu_name(),
        "Python": platform.python_version(),
    }
    found |= {name: provenance.package_version(name) for name in _LIBRARIES}
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        found |= {"CUDA": torch.version.cuda, "ROCm": torch.version.hip, "driver": cuda.driver_release()}
    found |= {name: os.environ.get(name, "") for name in _VARIABLES}
    return {name: value for name, value in found.items() if value}


@contextlib.contextmanager
def opened(path: Path, filters: Filters) -> Iterator[Session]:
    """Make a new session the current one. Nothing is written unless the caller calls `finish`."""
    global current
    if current:
        raise BadValue(f"{current.writer.path} is being recorded already, and recordings do not nest")
    with Writer(path) as writer:
        current = Session(writer, filters)
        try:
            yield current
        finally:
            current = None


def watching_torch(session: Session) -> contextlib.AbstractContextManager[None]:
    from samebits.recordings.record.observer import Observer
    from samebits.recordings.record.watching import watching

    session.observer = Observer(session)
    return watching(session.observer, lambda name: session.unhashed.update([name]))


@contextlib.contextmanager
def record(
    path: str | os.PathLike[str],
    *,
    modules: str | Iterable[str] | None = None,
    calls: range | None = None,
    lines: int | None = None,
    weights: bool = True,
    budget: float | None = None,
) -> Iterator[None]:
    """Record what PyTorch computes while this context is open, without changing any result.

    Each call of an operator that samebits has is kept so that it can be computed again, and so are the kernels that
    `sb.launch` starts. Other operators are kept by the hashes of their results.

    Args:
        path: A .safetensors file, which appears whole when the block ends. After an exception it says that it is only
            the first part of a run. An earlier recording is replaced. A file of other arrays never is, nor a file
            that is read or written in the block; the error then says where the recording went instead.
        modules: Keep only these modules and what is inside them. Give names as in `named_modules`, or patterns such
            as `*.mlp`.
        calls: Keep only these matrix products, counted from 0, and the operators that follow each.
        lines: Keep only this many rows and columns of each product, and matrices of each batch.
        weights: If False, the modules' parameters are only named by their hashes, and `replay` must be given them.
        budget: How many megabytes to store of the results that `replay` could compute again. The default is 24, or 2
            without the weights. With `math.inf`, every product can be checked apart from the others.

    Example:
        >>> import torch
        >>> x = torch.ones(4, 16, dtype=torch.float16)
        >>> with sb.torch.emulate("h100"), sb.record("run.safetensors"):
        ...     y = x @ x.T
        >>> sb.replay("run.safetensors").calls
        1
    """
    filters = Filters.of(modules, calls, lines, weights, budget)
    with Destination(as_path(path, "a recording")) as destination, opened(destination.path, filters) as session:

        def finish() -> None:
            if session.finish(destination.spare):
                destination.deliver()

        try:
            with watching_torch(session) if importlib.util.find_spec("torch") else contextlib.nullcontext():
                yield
        except BaseException as error:
            is_clean_exit = isinstance(error, SystemExit) and not error.code
            if not (is_clean_exit or session.unfinished):
                session.unfinished = f"the program raised {type(error).__name__}"
            try:
                finish()
            except BadFile as failure:
                error.add_note(str(failure))
            raise
        finish()
