"""Record a whole, unchanged program. One half starts it, and the other half runs inside it."""

import atexit
import contextlib
import json
import os
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from samebits.base.errors import BadFile
from samebits.base.programs import run_program
from samebits.recordings.record import session
from samebits.recordings.record.destination import Destination
from samebits.recordings.record.filters import Filters

_until_exit = contextlib.ExitStack()


def record_program(command: Sequence[str], path: Path, filters: Filters, output: int | None = None) -> int:
    """Run and record a program, and return its exit status. `output` is a file descriptor for what it prints."""
    with Destination(path) as destination:
        calls = None if filters.calls is None else (filters.calls.start, filters.calls.stop)
        request = [str(path.absolute()), str(destination.spare), vars(filters) | {"calls": calls}]
        status = run_program(command, {"SAMEBITS_RECORD": json.dumps(request)}, output)
        if not destination.spare.exists():
            ended = f"was ended by {signal.strsignal(-status)!r}" if status < 0 else f"exited with {status}"
            hint = "" if status else ", with no PyTorch operator or launch that the filters keep in its main thread"
            raise BadFile(f"{path} was not written: the program {ended}{hint}")
        destination.deliver()
    return status


def join(request: str) -> None:
    """Start recording. startup/sitecustomize.py calls this in the program, once that has loaded samebits or PyTorch."""
    path, spare, given = json.loads(request)
    if not (current := session.current):
        filters = Filters.of(**given | {"calls": range(*given["calls"]) if given["calls"] else None})
        current = _until_exit.enter_context(session.opened(Path(path), filters))
        sys.excepthook = _Hook(sys.excepthook)
    if "torch" in sys.modules and not current.observer:
        _until_exit.enter_context(session.watching_torch(current))
    atexit.unregister(_finish)
    atexit.register(_finish, current, Path(spare))  # the last to be registered runs first, while PyTorch still works


class _Hook:
    """Wraps `sys.excepthook`, to learn whether an exception ended the program."""

    def __init__(self, inner: Callable[..., object]) -> None:
        self.inner, self.called = inner, False

    def __call__(self, *error: object) -> None:
        self.called = True
        self.inner(*error)


def _finish(current: session.Session, spare: Path) -> None:
    hook = sys.excepthook  # test runners also set last_value, for errors that they catch
    if (error := getattr(sys, "last_value", None)) and (not isinstance(hook, _Hook) or hook.called):
        current.unfinished = current.unfinished or f"the program raised {type(error).__name__}"
    with _until_exit:
        try:
            if current.entries or current.failure:
                current.finish(spare)
        except BadFile as failure:
            print(f"samebits: {failure}", file=sys.stderr)
            sys.stdout.flush()
            os._exit(2)
