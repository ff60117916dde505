"""Run a function only once, even if several threads call it together."""

import functools
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def once(function: Callable[[], T]) -> Callable[[], T]:
    """Keep a function's result. `functools.cache` alone lets two threads run it, which a registration cannot bear."""
    lock, cached = threading.RLock(), functools.cache(function)

    @functools.cache
    @functools.wraps(function)
    def locked() -> T:
        with lock:
            return cached()

    return locked
