"""A CUDA device for a machine that has none.

Every tensor really lies on the CPU. Those that the program puts on the GPU have their storage marked, say that they are
on `cuda:0`, and are computed as under `reproduce`.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from samebits.base.checks import check_choice, plain
from samebits.base.errors import BadValue
from samebits.ops.base.captured import Capture
from samebits.plans.library import PlanSource
from samebits.torch import process
from samebits.torch.emulation import nvidia_target, reproducing_mode
from samebits.torch.report import Emulation
from samebits.torch.routing import register_autocast, routed
from samebits.torch.simulation import cuda
from samebits.torch.simulation.dispatch import SimulatedMode
from samebits.torch.simulation.functions import Devices, in_hooks

_is_open = threading.Lock()


@contextlib.contextmanager
def simulate(
    gpu: str | os.PathLike[str] | Capture, plans: PlanSource | Capture = None, *, strict: bool = False
) -> Iterator[Emulation]:
    """Give this process one CUDA device, whose results are those of an NVIDIA GPU. `samebits run` opens this.

    Code that was written for CUDA runs unchanged. Work on CPU tensors stays the CPU's. It applies to this thread and to
    those that start meanwhile. The arguments and the report are those of `reproduce`.

    Example:
        >>> import torch
        >>> with sb.torch.simulate("h100"):
        ...     _ = torch.manual_seed(0)
        ...     print(torch.randn(3, device="cuda"))
        tensor([-0.9247, -0.4253, -2.6438], device='cuda:0')
    """
    check_choice("strict", plain(strict), (False, True))
    mode = reproducing_mode(SimulatedMode, nvidia_target(gpu, plans), strict)
    if not _is_open.acquire(blocking=False):
        raise BadValue("a simulated GPU is open already, and a process can have only one")
    with contextlib.ExitStack() as undo:
        undo.callback(_is_open.release)
        undo.callback(mode.close)
        undo.enter_context(process.prepared())
        undo.enter_context(cuda.patched(mode))
        undo.enter_context(in_hooks())
        undo.enter_context(_in_new_threads(mode))
        undo.enter_context(_in_this_thread(mode))
        yield mode.report


@contextlib.contextmanager
def _in_this_thread(mode: SimulatedMode) -> Iterator[None]:
    with routed(), process.watching_autocast(register_autocast), mode, Devices():
        yield


def _in_new_threads(mode: SimulatedMode) -> contextlib.AbstractContextManager[Any]:
    start = threading.Thread.start

    def run_simulated(run: Callable[[], None]) -> None:
        with _in_this_thread(mode.for_another_thread()):
            run()

    def started(thread: Any) -> None:
        if not thread.name.startswith("samebits"):  # our own threads use no tensors
            thread.run = functools.partial(run_simulated, thread.run)
        start(thread)

    return mock.patch.object(threading.Thread, "start", started)
