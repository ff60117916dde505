"""Name the module that each operator runs in, and notice each call of an outermost module."""

import weakref
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch.utils._pytree import tree_leaves

from samebits.recordings.format.entries import Entry
from samebits.recordings.record.watching import running_modules

_MARK = "<recorded>"


class Placer:
    """Calls `found` with the kind, the name, the module and the tensor of each weight and input that it meets."""

    def __init__(self, found: Callable[[Literal["weight", "input"], str, str, Any], None]) -> None:
        self._found = found
        self._names: dict[int, dict[int, str]] = {}  # by the id of an outermost module, and then of each module in it
        self._made_in: dict[int, str] = {}  # the module that made each node of the autograd graph

    def placed(self, name: str) -> Entry:
        """Start an entry in the running module. A backward operator belongs to the module of its forward one."""
        if node := torch._C._current_autograd_node():
            modules = reversed(running_modules(in_backward=True)[0])
            run_again = (names[id(each)] for each in modules for names in self._names.values() if id(each) in names)
            return Entry(
                "operator", name, (), next(run_again, self._made_in.get(node._sequence_nr(), "")), backward=True
            )
        module = self.module()
        self._made_in[torch.autograd._get_sequence_nr()] = module  # type: ignore[attr-defined]
        return Entry("operator", name, (), module)

    def module(self) -> str:
        """Return the name of the innermost running module.

        The first time that this is asked during a call of an outermost module, that call's inputs are recorded, and
        so are the module's weights if they have not been.
        """
        modules, frame = running_modules()
        if not frame:
            return ""
        root = modules[0]
        if id(root) not in self._names:
            self._names[id(root)] = {id(each): name or type(root).__name__ for name, each in root.named_modules()}
            weakref.finalize(root, self._names.pop, id(root))
            for name, x in (*root.named_parameters(), *root.named_buffers()):
                self._found("weight", name, name.rpartition(".")[0], x)
        if _MARK not in (variables := frame.f_locals):
            variables[_MARK] = True
            is_called = frame.f_code.co_name == "_call_impl"  # or else the program called `forward` itself
            given = dict(enumerate(variables["args"])) | variables["kwargs"] if is_called else dict(variables)
            for name, each in given.items():
                for x in tree_leaves(each):
                    self._found("input", f"{type(root).__name__}'s argument {name}", "", x)
        names = self._names[id(root)]
        return next(names[id(each)] for each in reversed(modules) if id(each) in names)
