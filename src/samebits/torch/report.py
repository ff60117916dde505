"""What an emulated run did, and what it left to PyTorch."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from samebits.base.wording import amount, listed
from samebits.formats.format import FP64
from samebits.ops.base.call import OpCall
from samebits.ops.base.operator import AnyRecipe, Operator
from samebits.ops.matmul import Matmul
from samebits.plans.call import Call
from samebits.plans.choosing import nearest_call
from samebits.plans.plan import Plan


class NotEmulatedWarning(UserWarning):
    """Part of a run does not have the bits that were asked for, as when a product ran with PyTorch's own arithmetic."""


@dataclass(eq=False)
class KnownCall:
    """One distinct call, the recipe that it was computed by, and how often it was made."""

    operator: Operator[Any]
    recipe: AnyRecipe
    count: int = 0


@dataclass(repr=False)
class Emulation:
    """What `emulate` and `reproduce` yield. It fills as the run goes on. Print it for a summary.

    Attributes:
        gpu: The GPU's name.
        skipped: How often an operator ran with PyTorch's own arithmetic though it holds work that the context
            emulates, as a convolution holds matrix products. Each key is its name and the reason.
        others: How often each other operator that rounds was left to PyTorch.
        uncertain: For each kernel that does not repeat on the GPU itself, how many outputs could have been otherwise.
        libraries: Under `reproduce`, the versions of PyTorch and NVIDIA's libraries whose bits were given.
        notes: Other ways in which the run may differ from the GPU's.
    """

    gpu: str
    skipped: Counter[str] = field(default_factory=Counter)
    others: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)
    uncertain: Counter[str] = field(default_factory=Counter)
    libraries: str = ""
    _doubts: list[str] = field(default_factory=list)
    _calls: dict[OpCall, KnownCall] = field(default_factory=dict)

    @property
    def operators(self) -> Counter[str]:
        """How often each operator was emulated, by its name."""
        counts: Counter[str] = Counter()
        for each in self._calls.values():
            counts[each.operator.name] += each.count
        return counts

    @property
    def products(self) -> Counter[tuple[Call, Plan]]:
        """How often each matrix product was emulated with each plan."""
        counts: Counter[tuple[Call, Plan]] = Counter()
        for each in self._calls.values():
            if isinstance(each.operator, Matmul) and isinstance(each.recipe, Plan):
                counts[each.operator.issued.call, each.recipe] += each.count
        return counts

    @property
    def calls(self) -> list[Call]:
        """The distinct calls whose plans the products followed, as `sb.capture_plans` takes them."""
        products = (each.operator for each in self._calls.values() if isinstance(each.operator, Matmul))
        calls = dict.fromkeys(nearest_call(each.issued) for each in products)
        return [call for call in calls if call.dtype != FP64]

    @property
    def is_certain(self) -> bool:
        """Whether `reproduce` vouches for every bit: nothing was guessed or left out, and the GPU itself repeats."""
        doubts = self._guesses(), self._doubts, self.uncertain, self.skipped, self.others
        return bool(self.libraries) and not any(doubts) and not any(x.operator.notes for x in self._calls.values())

    def _guesses(self) -> list[Operator[Any]]:
        return [each.operator for each in self._calls.values() if each.operator.is_guess(each.recipe)]

    def _summary(self, calls: list[KnownCall]) -> str:
        """Count some calls of one kind, and the evidence for their recipes."""
        evidence: Counter[str] = Counter()
        for each in calls:
            evidence[each.recipe.evidence] += each.count
        nouns = sorted({each.operator.noun for each in calls})
        what = amount(evidence.total(), nouns[0])
        if len(nouns) > 1:
            what = f"{evidence.total():,} calls of {len(nouns)} operators"
        known = ", ".join(f"{count:,} {name}" for name, count in evidence.most_common())
        return f"{what} emulated as {self.gpu} ({calls[0].operator.recipe_noun}s: {known})"

    def __str__(self) -> str:
        by_kind: defaultdict[str, list[KnownCall]] = defaultdict(list)
        for each in self._calls.values():
            by_kind[each.operator.kind].append(each)
        lines = [self._summary(calls) for _, calls in sorted(by_kind.items(), reverse=True)]
        lines = lines or [f"0 products emulated as {self.gpu}"]
        if self.libraries:
            lines.append(f"the bits are those of {self.libraries}")
            if guesses := self._guesses():
                calls = amount(len(guesses), "distinct call")
                lines.append(f"uncertain: the GPU may take another kernel for {calls}, such as {guesses[0]}")
            lines += [f"uncertain: {doubt}" for doubt in self._doubts]
        lines += [f"uncertain: {amount(count, 'output')}, since {why}" for why, count in self.uncertain.items()]
        lines += [f"not emulated: {name} x {count:,}" for name, count in self.skipped.items()]
        if self.others:
            lines.append(f"left to PyTorch: {listed(sorted(self.others), 'and')}")
        return "\n".join([*lines, *(f"note: {note}" for note in self.notes)])

    __repr__ = __str__
