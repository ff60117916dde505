"""Share a range of elements or rows among threads. Each is computed alone, so the split cannot change a bit."""

import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from samebits.compiled import BUILDS

_WORK_PER_TASK = 1 << 23  # about a millisecond; Ctrl-C is seen between tasks
_ALIGNMENT = 256

count = contextvars.ContextVar("count", default=1)
"""The number of threads that formulas and trees may use."""
build = contextvars.ContextVar("build", default=BUILDS[0])
"""The instruction set that formulas and trees run on. All give the same bits."""


def is_one_task(items: int, work_each: int) -> bool:
    return items * work_each <= _WORK_PER_TASK


def in_tasks(run: Callable[[int, int], None], items: int, work_each: int) -> None:
    """Call `run(first, end)` for ranges that cover the items, each of which costs `work_each` instructions."""
    if is_one_task(items, work_each):
        run(0, items)
        return
    step = max(_WORK_PER_TASK // work_each, 1)
    step += -step % (_ALIGNMENT if step > _ALIGNMENT else 16)
    firsts = range(0, items, step)
    ends = [*firsts[1:], items]
    if count.get() == 1 or not threading.main_thread().is_alive():  # pools take no work once Python has begun to exit
        for first, end in zip(firsts, ends, strict=True):
            run(first, end)
        return
    pool = ThreadPoolExecutor(min(count.get(), len(firsts)), "samebits")
    try:
        list(pool.map(run, firsts, ends))
    finally:
        pool.shutdown(cancel_futures=True)
