"""One open `invariant` context: where its kernels run, and what it has found."""

import contextlib
import threading
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from samebits.base.wording import amount, listed
from samebits.kernels.invariant import VERSION
from samebits.torch.keys import without_autocast, without_invariant

DROPOUT = "draws by a sequence's place in the batch, though a seeded run still repeats"


class InvarianceWarning(UserWarning):
    """Something ran under `invariant` whose bits may still depend on the batch, the padding or the cache."""


@dataclass(eq=False, repr=False)
class Invariance:
    """What `invariant` yields. It fills as the run goes on. Print it for a summary.

    Attributes:
        gpu: The GPU whose bits CPU tensors get, if one was named.
        version: The version of the orders in which the kernels sum.
        operators: How often each of PyTorch's operators was replaced.
        gaps: Each reason why some results may not be invariant. Each was also given as an `InvarianceWarning`.

    Example:
        >>> import torch
        >>> with sb.torch.invariant("h100") as run:
        ...     y = torch.ones(2, 8).mean(-1)
        >>> run.operators, run.gaps
        (Counter({'mean': 1}), [])
    """

    gpu: str | None
    version: int = VERSION
    operators: Counter[str] = field(default_factory=Counter)
    gaps: list[str] = field(default_factory=list)
    _engine: str = field(default="auto", init=False)
    _is_simulated: bool = field(default=False, init=False)  # whether the tensors pose as CUDA's, under `simulate`
    _is_quiet: bool = field(default=False, init=False)

    def __repr__(self) -> str:
        names = listed(sorted(self.operators), "and") if self.operators else "any operator"
        summary = f"{amount(self.operators.total(), 'call')} of {names} in the invariant orders, version {self.version}"
        return "\n".join([summary, *(f"not invariant: {gap}" for gap in self.gaps)])

    def _warn(self, gap: str) -> None:
        if gap not in self.gaps:
            self.gaps.append(gap)
            if not self._is_quiet:
                warnings.warn(f"not invariant: {gap}", InvarianceWarning, stacklevel=2)


class Uncovered(Exception):
    """The kernels do not take this call, so PyTorch computes it. The message says why."""


_open: list[tuple[int, Invariance]] = []


@contextlib.contextmanager
def opened(run: Invariance) -> Iterator[None]:
    _open.append(entry := (threading.get_ident(), run))
    try:
        yield
    finally:
        _open.remove(entry)


def current() -> Invariance | None:
    """Return this thread's innermost context. A thread that computes gradients has none, and gets the latest."""
    entries, own = _open[::-1], threading.get_ident()
    for thread, run in entries:
        if thread == own:
            return run
    return entries[0][1] if entries else None


def running() -> Invariance:
    """Return `current()` in a kernel, which is called only while there is one."""
    run = current()
    assert run
    return run


@contextlib.contextmanager
def ourselves() -> Iterator[None]:
    """Keep our own work from `invariant`, autocast and any mode. Outside the kernels it is exact on every device."""
    modes = _disable_current_modes() if torch._C._len_torch_dispatch_stack() else contextlib.nullcontext()
    with without_invariant(), without_autocast(), modes, torch._C.DisableTorchFunction():
        yield


def gpu_for(x: Any) -> str | None:
    """Return the `gpu` argument of a kernel that is to run where x is."""
    return running().gpu if x.is_cpu else None


def launch(kernel: Any, first: Any, *others: Any) -> None:
    kernel(first, *others, gpu=gpu_for(first))


def may_wait() -> bool:
    """Whether the host may look at a tensor's values. It cannot while a CUDA graph is being captured."""
    return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())  # type: ignore[no-untyped-call]
