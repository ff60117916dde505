"""Changes to the whole process that last for as long as any thread needs them."""

import contextlib
import threading
from collections.abc import Callable, Iterator


class Patches:
    """Makes changes when its first user comes, and undoes them when its last user leaves.

    Args:
        apply: Makes the changes, and puts on the given stack what undoes them.
    """

    def __init__(self, apply: Callable[[contextlib.ExitStack], None]) -> None:
        self._apply, self._lock, self._undo, self._users = apply, threading.Lock(), contextlib.ExitStack(), 0

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                with contextlib.ExitStack() as undo:
                    self._apply(undo)
                    self._undo = undo.pop_all()
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._undo.close()
