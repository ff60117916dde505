"""Work that outgrows a core or a machine: tasks on any Executor, a bounded number at a time."""

import contextlib
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future
from typing import TypeVar

from samebits.errors import BadType, Unavailable, optional

T = TypeVar("T")
R = TypeVar("R")

_MOST_TASKS, _MOST_BYTES = 512, 1 << 28  # that wait at once
_BYTES_FOR_EACH = 1 << 26
_CONNECT_SECONDS = 10


def in_order(
    executor: Executor,
    work: Callable[[T], R],
    tasks: Iterable[T],
    size: Callable[[T], int] = lambda _: 0,
    workers: int | None = None,
) -> Generator[R, None, None]:
    """As `executor.map`, but tasks are drawn only as results are taken. `size` gives the bytes that one holds.

    Where `workers` are known to be few, fewer bytes wait, since memory that is used again costs less than new.
    """
    most = min(_MOST_BYTES, workers * _BYTES_FOR_EACH) if workers else _MOST_BYTES
    waiting: deque[tuple[Future[R], int]] = deque()
    held = 0
    try:
        for task in tasks:
            held += (own := size(task))
            while waiting and (held > most or len(waiting) >= _MOST_TASKS or waiting[0][0].done()):
                held -= waiting[0][1]
                yield waiting.popleft()[0].result()
            waiting.append((executor.submit(work, task), own))
        while waiting:
            yield waiting.popleft()[0].result()
    finally:
        for future, _ in waiting:
            future.cancel()


def chosen(
    executor: Executor | None, local: contextlib.AbstractContextManager[Executor]
) -> contextlib.AbstractContextManager[Executor]:
    """The caller's, which stays open, or else a local one."""
    if executor is not None and not isinstance(executor, Executor):
        hint = "; a Dask client's is client.get_executor()" * hasattr(executor, "get_executor")
        raise BadType(f"executor must be a concurrent.futures.Executor, not {type(executor).__name__}{hint}")
    return local if executor is None else contextlib.nullcontext(executor)


@contextlib.contextmanager
def dask_executor(address: str | None) -> Iterator[Executor | None]:
    """None with no address. The scheduler gives a lost worker's tasks to the others."""
    if address is None:
        yield None
        return
    distributed = optional("distributed", "dask")
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise Unavailable(f"there is no Dask scheduler at {address[:80]}: {error}") from None
    with client, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        try:
            client.wait_for_workers(1, timeout=_CONNECT_SECONDS)
        except TimeoutError:
            raise Unavailable(f"the Dask scheduler at {address[:80]} has no workers") from None
        try:
            yield client.get_executor(pure=False)
        except (distributed.KilledWorker, distributed.client.FutureCancelledError) as error:
            raise Unavailable(f"the Dask cluster gave up: {str(error).partition('. ')[0]}") from None
