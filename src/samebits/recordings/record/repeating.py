"""Notice the kernels that do not give the same bits each time."""

import contextlib
from typing import Any

import torch
from torch.utils._pytree import tree_map

from samebits.formats.arrays import words_of
from samebits.recordings.format.entries import Entry
from samebits.recordings.record.results import results_of
from samebits.recordings.record.watching import Watched

_RUNS = 3
_KEEPS_STATE = ("rnn", "dropout")


def can_be_tried(watched: Watched, scalars: dict[str, Any]) -> bool:
    """Whether running a call again, on copies of the tensors that it changes, leaves the program's state alone."""
    is_attention = "attention" in watched.name and not scalars.get("dropout_p")
    draws = torch.Tag.nondeterministic_seeded in watched.overload.tags and not is_attention
    changes_lists = any(isinstance(x, list | tuple) for x in watched.changed)  # an optimiser's step, too large to copy
    return not (draws or changes_lists or any(word in watched.name for word in _KEEPS_STATE))


def repeats(watched: Watched) -> bool:
    """Run a call a few times, and return False if its floating-point results differ."""

    def run() -> list[Any]:
        copies = {id(x): x.clone() for x in watched.changed if torch.is_tensor(x)}
        args, kwargs = tree_map(lambda x: copies.get(id(x), x), (watched.args, watched.kwargs))
        results = results_of(watched._replace(changed=list(copies.values())), watched.overload(*args, **kwargs))
        return [words_of(x) for x in results if x.is_floating_point()]

    with contextlib.suppress(Exception):  # the real call raises its own error, and needs less memory
        first = run()
        return all(all(map(torch.equal, first, run())) for _ in range(_RUNS - 1))
    return True


class Outcomes:
    """The results of a program's calls, by their setups and operands."""

    def __init__(self) -> None:
        self._results: dict[int, int] = {}

    def differ_from_earlier(self, entry: Entry) -> bool:
        operands = hash((entry.setup, *(x.sha256 for x in entry.reads)))
        results = hash(tuple(x.sha256 for x in entry.makes))
        return self._results.setdefault(operands, results) != results
