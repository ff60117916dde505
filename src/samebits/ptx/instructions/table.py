"""The table of instructions, each under a regular expression for its opcodes."""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

from samebits.base.errors import NotReproduced
from samebits.ptx.parsing import Instruction
from samebits.ptx.threads import Threads

Handler: TypeAlias = Callable[..., None]
"""Takes the threads, then the operands, and then the named groups of its expression as keywords."""
H = TypeVar("H", bound=Handler)

BLOCK = -1


class _Entry(NamedTuple):
    handler: Handler
    together: int


_TABLE: dict[re.Pattern[str], _Entry] = {}


def handles(pattern: str, together: int = 0) -> Callable[[H], H]:
    """Register a handler. `together` is how many neighbouring threads must all have arrived, or else `BLOCK`."""

    def register(handler: H) -> H:
        _TABLE[re.compile(pattern)] = _Entry(handler, together)
        return handler

    return register


@functools.cache
def _decoded(opcode: str) -> tuple[_Entry, dict[str, Any]]:
    for pattern, entry in _TABLE.items():
        if found := pattern.fullmatch(opcode):
            return entry, found.groupdict()
    return _Entry(_refuse, 0), {}


def _refuse(*_: object) -> None:
    raise NotReproduced("this instruction is not modelled")


def scope(opcode: str, block: int) -> int:
    together = _decoded(opcode)[0].together
    return block if together == BLOCK else together


def execute(threads: Threads, instruction: Instruction) -> None:
    entry, modifiers = _decoded(instruction.opcode)
    entry.handler(threads, *instruction.operands, **modifiers)
