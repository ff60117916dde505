"""The result of `diff`, as data and in words."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from samebits.base.wording import amount, first_few
from samebits.explaining.report import Explanation
from samebits.formats.compare import Gap
from samebits.recordings.models import DescribedCall


@dataclass(frozen=True)
class Tensors:
    """How the weights, or the inputs, of two runs' outermost modules compare.

    Attributes:
        identical: How many have the same bytes.
        included: The names of those for which one run has all the other's rows, and more.
        differing: The names of those that differ.
        unknown: The names of those whose shapes do not let them be compared.
        unpaired: The names of those that only one run has.
    """

    identical: int
    included: tuple[str, ...]
    differing: tuple[str, ...]
    unknown: tuple[str, ...]
    unpaired: tuple[str, ...]

    @property
    def compared(self) -> int:
        """How many could be compared."""
        return self.identical + len(self.included) + len(self.differing)

    @property
    def same(self) -> bool:
        """Whether all that both runs have are known to agree."""
        return not (self.differing or self.unknown)

    def __str__(self) -> str:
        groups = (
            (self.differing, "different"),
            (self.included, "where one run's batch contains the other's"),
            (self.unknown, "of shapes that cannot be compared"),
            (self.unpaired, "in one run only"),
        )
        parts = [f"{len(names):,} {what} ({first_few(names)})" for names, what in groups if names]
        if self.identical:
            parts.append(f"{self.identical:,} the same")
        return "; ".join(parts) or "none were recorded"


@dataclass(frozen=True)
class Run(DescribedCall):
    """How one of the two runs computed the operator at which they diverge.

    It also has the call's `description` and its recorded `recipe`, and for a matrix product its `call` and `plan`.

    Attributes:
        device: The device's name, and whether it was emulated.
        operator: PyTorch's name for the operator.
        kernels: The kernels that a real GPU launched.
        plan_holds: Whether the recipe gives this run's bits where the runs differ, or None if that was not tried.
        explanation: For a matrix product, what `sb.explain` says of the outputs that differ most.
    """

    device: str
    operator: str
    kernels: tuple[str, ...]
    plan_holds: bool | None
    explanation: Explanation | None

    def _lines(self) -> Iterator[str]:
        if self.recipe:
            caveat = ", which does not give its bits" if self.plan_holds is False else ""
            yield f"{'plan' if self.plan else 'recipe'}: {self.recipe} ({self.recipe.evidence}){caveat}"
        yield from (f"kernel: {kernel[:160]}" for kernel in self.kernels)
        if self.explanation is None:
            return
        verdict, *details = str(self.explanation).split("\n")
        yield f"explain says {verdict}"
        if self.plan and self.plan_holds:
            settings = (fit.settings for fit in self.explanation.fits if fit.plan.splits == self.plan.splits)
            yield from (f"In PyTorch: {each}." for each in next(settings, ()))
        else:
            yield from details[:1]
            yield from (line for line in details[1:] if line.startswith(("In PyTorch", "Likely")))

    def as_data(self) -> dict[str, Any]:
        """Return this as JSON values."""
        return self._as_data() | {"explanation": self.explanation and self.explanation.as_data()}


@dataclass(frozen=True)
class Divergence:
    """The first operator whose results differ.

    Attributes:
        title: The operator and its module, in words.
        operator: PyTorch's name for it.
        module: The name of the module that it ran in.
        number: Its place among the first run's matrix products, or None if it is another operator.
        rows: How many rows of its result were compared one by one.
        differing_rows: How many of those differ.
        cause: Why they differ, in words.
        gap: Where and by how much they differ, among the outputs that have the same inputs in both runs. It is None
            if only hashes were kept, or if there are no such outputs.
        runs: How each run computed it, unless only hashes were kept.
        settings: The settings and arguments that differ, each with its two values.
    """

    title: str
    operator: str
    module: str
    number: int | None
    rows: int
    differing_rows: int
    cause: str
    gap: Gap | None = None
    runs: tuple[Run, ...] = ()
    settings: dict[str, tuple[Any, Any]] = field(default_factory=dict)

    def _lines(self, paths: Sequence[str]) -> Iterator[str]:
        yield f"First to diverge: {self.title}"
        if self.gap and self.gap.differing:
            yield f"  {self.gap}"
        elif self.differing_rows and self.rows > 1:
            yield f"  in {self.differing_rows:,} of {amount(self.rows, 'row')}"
        yield f"Why: {self.cause}."
        yield from (f"  {name}: {x} against {y}" for name, (x, y) in self.settings.items())
        for path, run in zip(paths, self.runs, strict=False):
            yield f"  {path}: {run.description} on {run.device}"
            yield from (f"    {line}" for line in run._lines())


@dataclass(frozen=True, repr=False)
class Difference:
    """What `sb.diff` returns. It is true if nothing differs. Print it to read it.

    Attributes:
        paths: The two recordings' paths.
        environment: The versions and devices that differ, each with its two values.
        weights: How the weights of the outermost modules compare.
        inputs: How their inputs compare.
        agreeing: How many operators give the same bits, up to the divergence if there is one.
        incomparable: How many more there are whose shapes do not let them be compared.
        unpaired: For each run, the operators that the other lacks.
        divergence: The first operator whose results differ, with its `module` and the `cause`, or None.
        same: Whether nothing differs, every floating-point result was compared, and neither run lacks anything that its
            filters would have kept.
        notes: What the recordings leave out, and advice.
    """

    paths: tuple[str, str]
    environment: dict[str, tuple[str, str]]
    weights: Tensors
    inputs: Tensors
    agreeing: int
    incomparable: int
    unpaired: tuple[tuple[str, ...], tuple[str, ...]]
    divergence: Divergence | None
    same: bool
    notes: tuple[str, ...]

    def __bool__(self) -> bool:
        return self.same

    def __str__(self) -> str:
        lines = [f"{name}: {x} against {y}" for name, (x, y) in self.environment.items()]
        lines += [f"Weights: {self.weights}.", f"Inputs: {self.inputs}."]
        summary = f"{amount(self.agreeing, 'operator')} {'gives' if self.agreeing == 1 else 'give'} the same bits"
        if self.incomparable:
            summary += f", and {self.incomparable:,} cannot be compared"
        lines.append(f"{summary}, up to the first that diverges." if self.divergence else f"{summary}. None diverges.")
        for path, names in zip(self.paths, self.unpaired, strict=True):
            if names:
                lines.append(f"Only {path} runs {first_few(names)}.")
        if self.divergence:
            lines += self.divergence._lines(self.paths)
        return "\n".join([*lines, *(f"Note: {note}." for note in self.notes)])

    __repr__ = __str__

    def as_data(self) -> dict[str, Any]:
        """Return the result as JSON values."""
        data = vars(self) | {"weights": vars(self.weights), "inputs": vars(self.inputs)}
        if found := self.divergence:
            runs = [run.as_data() for run in found.runs]
            data["divergence"] = vars(found) | {"gap": found.gap and vars(found.gap), "runs": runs}
        return data
