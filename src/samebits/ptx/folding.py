"""Mark the approximate instructions that the assembler works out itself, with other bits than the GPU would give."""

import collections
import dataclasses
import re

from samebits.ptx.parsing import Kernel, Name, names_in

_PURE = ("mov", "cvt", "neg", "abs", "add", "sub", "mul", "fma", "div", "rcp", "sqrt", "rsqrt", "ex2", "lg2")
_APPROXIMATE = re.compile(r"\w+\.(?:approx|full)")


def with_constants_marked(kernel: Kernel) -> Kernel:
    """Add `.constant` to each approximate instruction whose last operand is known before the kernel runs."""
    writes = collections.Counter(name for each in kernel.instructions for name in each.results)
    constants: set[Name] = set()
    instructions = []
    for each in kernel.instructions:
        if each.opcode.partition(".")[0] in _PURE and not each.guard and constants.issuperset(each.inputs):
            constants.update(name for name in each.results if writes[name] == 1)
        found = _APPROXIMATE.match(each.opcode)
        if found and constants.issuperset(names_in(each.operands[-1])):
            each = dataclasses.replace(each, opcode=each.opcode.replace(found[0], f"{found[0]}.constant"))
        instructions.append(each)
    return dataclasses.replace(kernel, instructions=instructions)
