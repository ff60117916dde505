"""Make the fused multiply-adds that the assembler made.

PTX lets the assembler fuse a multiplication with an addition if neither names a rounding, and no rule says when it
does. So the kernel is assembled once more, with a line number of its own for each such instruction, and its listing
says what became of each.
"""

import collections
import dataclasses
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from samebits.base.errors import NotReproduced
from samebits.ptx.parsing import Instruction, Kernel, Name

_TYPE = r"(?:\.ftz)?\.(?P<type>f32|f64|b?f16(?:x2)?)"
_SUM = re.compile(rf"(?:add|sub){_TYPE}")
_PRODUCT = re.compile(rf"(?:mul|div\.full|div\.approx)(?:\.constant)?{_TYPE}")
_SCALING = re.compile(r", (?:0\.25|16777216) *$")  # a quotient begins with such multiplications
_PASSING = ("mov.", "neg.")
_FIRST_LINE = 1_000_000  # the line numbers of the kernel's own source are lower

Lister = Callable[[str], str]
"""Assembles PTX, and returns the listing of its machine code with line numbers."""


class _Candidate(NamedTuple):
    """An operand of a sum that is the result of a product, perhaps negated."""

    operand: int
    product: int
    is_negated: bool


def as_assembled(kernel: Kernel, ptx: str, listing_of: Lister) -> Kernel:
    """Return the kernel with an `fma` for each sum that the assembler fuses."""
    flow = _Flow(kernel)
    sums = [place for place, each in enumerate(kernel.instructions) if _SUM.fullmatch(each.opcode)]
    reached = {place: found for place in sums if (found := flow.products_reaching(place))}
    if not reached:
        return kernel
    marked = sorted({*reached, *(product for found in reached.values() for product in found)})
    became = _machine_instructions(listing_of(_with_lines(kernel, ptx, marked)))
    kinds = {place: {_is_fused(each) for each in became[place]} - {None} for place in reached}
    if not any(True in each for each in kinds.values()):
        return kernel
    fused = {}
    for place in (place for place in reached if kinds[place] != {False}):
        candidates = list(flow.candidates(place))
        if len(candidates) > 1:  # the product that is left is the one that was not fused
            candidates = [each for each in candidates if all(map(_SCALING.search, became[each.product]))]
        if kinds[place] != {True} or len(candidates) != 1:
            origin = kernel.instructions[place].origin
            raise NotReproduced(
                f"how the assembler fuses the addition at {origin} is undetermined; see enable_fp_fusion"
            )
        fused[place] = candidates[0]
    return _rewritten(kernel, fused)


class _Flow:
    """Where each register's values come from."""

    def __init__(self, kernel: Kernel) -> None:
        self._instructions = kernel.instructions
        self._writers: dict[Name, list[int]] = collections.defaultdict(list)
        for place, each in enumerate(kernel.instructions):
            for name in each.results:
                self._writers[name].append(place)

    def products_reaching(self, place: int) -> set[int]:
        """Return the products whose results can reach an instruction unchanged but for their sign, by any path."""
        seen: set[int] = set()
        found, names = set(), self._instructions[place].inputs
        while names:
            for writer in set(self._writers[names.pop()]) - seen:
                seen.add(writer)
                if _PRODUCT.fullmatch(self._instructions[writer].opcode):
                    found.add(writer)
                elif self._instructions[writer].opcode.startswith(_PASSING):
                    names += self._instructions[writer].inputs
        return found

    def candidates(self, place: int) -> Iterator[_Candidate]:
        """Yield each operand of a sum that always is the latest result of one product of the same type."""
        type = self._instructions[place].opcode.rpartition(".")[2]
        for operand in (1, 2):
            name, is_negated = self._instructions[place].operands[operand], False
            while isinstance(name, str) and len(writers := self._writers[name]) == 1:
                writer = self._instructions[writers[0]]
                if writer.guard or writer.operands[0] != name:
                    break
                if (found := _PRODUCT.fullmatch(writer.opcode)) and found["type"] == type:
                    yield _Candidate(operand, writers[0], is_negated)
                if not writer.opcode.startswith(_PASSING):
                    break
                name, is_negated = writer.operands[1], is_negated != writer.opcode.startswith("neg")


def _with_lines(kernel: Kernel, ptx: str, marked: list[int]) -> str:
    """Give each marked instruction its own line number, and what follows it another."""
    parts, done = [], 0
    for place in marked:
        start = kernel.instructions[place].offset
        end = ptx.index(";", start) + 1
        parts += [ptx[done:start], f"\n.loc 1 {_FIRST_LINE + place} 0\n", ptx[start:end], "\n.loc 1 1 0\n"]
        done = end
    return "".join([*parts, ptx[done:]])


def _machine_instructions(listing: str) -> dict[int, list[str]]:
    """Return the floating-point arithmetic in a listing, by the place of the marked instruction that it came from."""
    became, place = collections.defaultdict(list), -1
    for line, text in re.findall(r'//## File "[^"]*", line (\d+)|\b([FDH](?:ADD|MUL|FMA)2?\b[^;]*);', listing):
        if line:
            place = int(line) - _FIRST_LINE
        else:
            became[place].append(text)
    return became


def _is_fused(text: str) -> bool | None:
    """Say whether an addition became a real multiply-add. In 16 bits, a plain one may be a multiply-add with 1."""
    if text[1:4] == "MUL" or "-RZ, RZ," in text:
        return None
    return text[1:4] == "FMA" and not re.search(r"^\S+ [^,]+, [^,]+, -?1, -?1, ", text)


def _rewritten(kernel: Kernel, fused: dict[int, _Candidate]) -> Kernel:
    """Keep the two factors of each fused product in registers of their own, for the sums that take them."""
    products, widths = {each.product for each in fused.values()}, dict(kernel.widths)
    instructions: list[Instruction] = []
    moved = []
    for place, each in enumerate(kernel.instructions):
        moved.append(len(instructions))
        if place in products:
            instructions += _keeping_factors(each, place, widths)
        instructions += _multiply_add(each, fused[place], widths) if place in fused else [each]
    labels = {name: [*moved, len(instructions)][place] for name, place in kernel.labels.items()}
    return dataclasses.replace(kernel, instructions=instructions, labels=labels, widths=widths)


def _keeping_factors(product: Instruction, place: int, widths: dict[Name, int]) -> Iterator[Instruction]:
    result, *operands = product.operands
    for number, part in enumerate(("dividend", "reciprocal")):
        name = f"factor {number} of {place}"
        widths[name] = widths[str(result)]
        if product.opcode.startswith("div"):
            opcode = re.sub(r"^div\.\w+", rf"\g<0>.{part}", product.opcode)
            yield dataclasses.replace(product, opcode=opcode, operands=(name, *operands))
        else:
            yield dataclasses.replace(product, opcode=f"mov.b{widths[name]}", operands=(name, operands[number]))


def _multiply_add(total: Instruction, candidate: _Candidate, widths: dict[Name, int]) -> Iterator[Instruction]:
    name, _, type = total.opcode.partition(".")
    left, right = (f"factor {number} of {candidate.product}" for number in (0, 1))
    result, other = total.operands[0], total.operands[3 - candidate.operand]
    negated = {"left": (left, candidate.is_negated != (name == "sub" and candidate.operand == 2))}
    negated["other"] = other, name == "sub" and candidate.operand == 1  # type: ignore[assignment]
    operands = []
    for role, (operand, is_negated) in negated.items():
        if is_negated:
            widths[spare := f"negated {role} {type}"] = widths[left]
            yield dataclasses.replace(total, opcode=f"neg.{type}", operands=(spare, operand))
        operands.append(spare if is_negated else operand)
    yield dataclasses.replace(total, opcode=f"fma.rn.{type}", operands=(result, operands[0], right, operands[1]))
