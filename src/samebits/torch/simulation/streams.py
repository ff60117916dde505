"""Streams and events. Each operator finishes before the next starts, so there is nothing to wait for."""

import contextlib
import itertools
import time
from collections.abc import Iterator
from typing import Any

from samebits.torch.mode import Mode
from samebits.torch.simulation import places

_NOT_THE_GPUS_TIME = "the times between CUDA events are those of this CPU"


class Stream:
    device, device_index = places.GPU, 0
    _numbers = itertools.count()

    def __init__(self, device: Any = None, priority: int = 0, **kwargs: Any) -> None:
        self.priority = priority
        self.cuda_stream = self.stream_id = next(self._numbers)

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False

    def synchronize(self, *waited_for: Any) -> None:
        pass

    wait_event = wait_stream = synchronize

    def record_event(self, event: Any = None) -> Any:
        event = event or Event()
        event.record(self)
        return event

    def __enter__(self) -> "Stream":
        _current.append(self)
        return self

    def __exit__(self, *error: object) -> None:
        _current.pop()


class Event:
    device = places.GPU

    def __init__(self, enable_timing: bool = False, *args: Any, **kwargs: Any) -> None:
        self._is_timed = enable_timing
        self._time: float | None = None

    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()

    def query(self) -> bool:
        return True

    def synchronize(self, stream: Any = None) -> None:
        pass

    wait = synchronize

    def elapsed_time(self, end_event: "Event") -> float:
        if not (self._is_timed and end_event._is_timed) or self._time is None or end_event._time is None:
            raise ValueError("Both events must be created with 'enable_timing=True', and recorded.")
        return (end_event._time - self._time) * 1000


_default = Stream()
_current = [_default]


@contextlib.contextmanager
def _using(stream: Stream | None) -> Iterator[None]:
    with stream or contextlib.nullcontext():
        yield


def _set_stream(stream: Stream) -> None:
    _current[-1] = stream


def answers(mode: Mode) -> dict[str, Any]:
    """Return these under their names in `torch.cuda`."""

    class NotedEvent(Event):
        def elapsed_time(self, end_event: Event) -> float:
            mode.note(_NOT_THE_GPUS_TIME)
            return super().elapsed_time(end_event)

    return {
        "Stream": Stream,
        "Event": NotedEvent,
        "stream": _using,
        "set_stream": _set_stream,
        "current_stream": lambda device=None: _current[-1],
        "default_stream": lambda device=None: _default,
        "is_current_stream_capturing": lambda: False,
    }
