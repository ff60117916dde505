"""The base class of operators: all that emulating, recording, replaying, diffing and reporting know of them."""

import abc
import contextvars
import dataclasses
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, NamedTuple, Self, TypeAlias, TypeVar

from samebits.base.errors import BadValue
from samebits.base.schema import from_data
from samebits.capture.identify import Undetermined
from samebits.capture.kernels import ProfiledKernel
from samebits.compiled import core
from samebits.engines.choose import thread_count
from samebits.explaining.report import Explanation
from samebits.formats.arrays import differing
from samebits.formats.format import format_of
from samebits.formats.tensors import TensorLayout
from samebits.ops.base.call import OpCall, Unsupported, aten_overload
from samebits.ops.base.captured import Capture
from samebits.ops.base.pieces import Arrays, ArrayType, Grid, Piece
from samebits.ops.base.windows import lined_up
from samebits.perf import chips
from samebits.plans.call import Call
from samebits.plans.plan import Plan, PlanEvidence
from samebits.scalar import approximate, threads
from samebits.units import catalog
from samebits.units.catalog import Gpu
from samebits.units.unit import Unit

if TYPE_CHECKING:
    from samebits.ops.base.live import LiveCall

CHECKED_ON = ("hopper",)
"""The architectures on which the shipped operators were compared with a real GPU."""
CHECKED_WITH = "PyTorch 2.11.0, CUDA 13.0, cuBLAS 13.1.0.3, cuDNN 9.19.0"
_VARIANTS = ("approximate", "rounding_mode", "exponent", "ord")  # arguments that pick a kernel


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The choices that a kernel makes for one call. A subclass adds them as fields, which recordings store.

    Attributes:
        evidence: `recorded` if this very call was tried on the GPU, `predicted` if the rule was checked on other calls
            on such a GPU, and otherwise `assumed`.
    """

    evidence: PlanEvidence = field(default="assumed", compare=False)

    def __str__(self) -> str:
        choices = [f"{each.name}: {getattr(self, each.name)}" for each in dataclasses.fields(self) if each.compare]
        return "; ".join(choices) or "the kernel's one order"


AnyRecipe: TypeAlias = Recipe | Plan
R = TypeVar("R", bound=AnyRecipe)
T = TypeVar("T")


class Repeatable(NamedTuple):
    """A call of the core that takes the addresses of the tensors that it `reads`, and then that of its one result."""

    prepared: core.Prepared
    reads: Sequence[str]


@dataclass(frozen=True)
class Target:
    """The GPU whose bits are wanted, and how to get them.

    Attributes:
        plans: Captured plans, or one plan for every call.
        batch_invariant: Whether to choose a recipe that does not depend on the call's shape.
        threads: The number of CPU threads to compute on. None means all.
        doubts: `compute` adds to this the number of outputs for which the GPU itself may give other bits, by reason.
        capture: What was found on this very card, if it was captured.
        engine: What computes the products, as for `sb.matmul`. By default, the CPU.
    """

    gpu: Gpu
    plans: Mapping[Call, Plan] | Plan = field(default_factory=dict)
    batch_invariant: bool = False
    threads: int | None = None
    doubts: Counter[str] = field(default_factory=Counter)
    capture: Capture | None = None
    engine: str | None = None

    def within(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function with this target's threads and tables, and the CPU's floating-point state at its default."""

        def call() -> T:
            threads.count.set(thread_count(self.threads))
            if self.capture:
                approximate.other_tables.set(self.capture.table_files)
            return function(*arguments)

        return contextvars.copy_context().run(core.in_default_fp_state, call)

    def check_cuda(self) -> None:
        """Raise `Unsupported` unless this is the name of an NVIDIA GPU, where PyTorch runs its CUDA kernels."""
        if not isinstance(self.gpu, str) or catalog.is_path(self.gpu):
            raise Unsupported("a custom unit describes only matrix products")
        if not any(alias.startswith("sm_") for alias in catalog.architecture(self.gpu).aliases):
            raise Unsupported(f"only the matrix products of {self.gpu} are modelled")

    @property
    def multiprocessors(self) -> int:
        if self.capture:
            return self.capture.multiprocessors
        try:
            return chips.card(str(self.gpu)).multiprocessors
        except BadValue:
            unknown = f"which is not known for {self.gpu} until `samebits capture` has run there"
            raise Unsupported(f"its order depends on the number of SMs, {unknown}") from None

    def resident_blocks(self, threads: int) -> int:
        """Return the number of blocks that the GPU runs at once, if each has this many threads."""
        multiprocessors = self.multiprocessors
        limits = chips.limits(self.capture.architecture if self.capture else str(self.gpu))
        return multiprocessors * (limits.warps * limits.lanes // threads)

    @property
    def has_other_libraries(self) -> bool:
        """Whether the card was captured with other libraries than those that the shipped rules and plans are from."""
        return self.capture is not None and self.capture.libraries != CHECKED_WITH

    def evidence(self, checked_on: Collection[str]) -> PlanEvidence:
        """Return the evidence for a rule that was checked on real GPUs of these architectures, such as `hopper`."""
        holds = catalog.architecture(self.gpu).name in checked_on and not self.has_other_libraries
        return "predicted" if holds else "assumed"


class Operator(abc.ABC, Generic[R]):
    """One call of an operator. A subclass reads the call and sets `results`, and defines `choose` and `compute`.

    Any of the three may raise `Unsupported`, `Malformed` or `SameEverywhere` to leave the call to PyTorch. The other
    members have defaults, which are enough for the operator to be recorded, replayed and diffed.

    Attributes:
        names: Its names in `torch.ops.aten`, without the underscore of an in-place variant.
        recipe_type: The class of its recipes.
        results: The layout of each result, in PyTorch's order, by a name that no input has.
        reads_settings: Whether its bits on a GPU depend on the settings under `torch.backends`.
        shape_arguments: Arguments that only say where its values lie, which `shared` sees through.
        kind: The kind of its entries in a recording. Those of the kind `product` are numbered.
        recipe_noun: What messages call its recipes.
        is_stored: Whether a recording prefers to store its arrays, as it should if it is slow to compute again.
        takes_tensors: Whether `compute` also takes tensors, on any device, and then returns tensors.
        draws: Whether it draws random numbers. Its inputs then include `generator`, a seed and an offset.
        replays_unconfirmed: Whether `replay` checks a call for which the recorder found no recipe on the device.
        is_chosen_by_a_library: Whether `choose` can only predict a closed library's choice. A capture then keeps the
            recipe that it found, even if it was the predicted one, since a later release may predict another.
        takes_padding: Whether its outputs mean the same when masked or unused values lengthen an axis.
        axis: The axis that it works along, if there is one.
        repeats: Whether the GPU gives the same bits each time, whatever the values.
        unread: The tensors that it only writes to, or takes a shape from.
        updates: If it changes some of its tensors and returns nothing, the tensor that gets each result.
        grid: How parts of this call can be computed alone, if they can.
        trial_length: The size by which the kernel may still change among the calls of one `form`, if there is one.
        notes: Ways in which the result may still differ from the GPU's.
    """

    names: ClassVar[tuple[str, ...]] = ()
    recipe_type: ClassVar[type[AnyRecipe]] = Recipe
    results: dict[str, TensorLayout]
    reads_settings: ClassVar[bool] = False
    shape_arguments: ClassVar[tuple[str, ...]] = ()
    kind: ClassVar[Literal["operator", "product"]] = "operator"
    recipe_noun: ClassVar[str] = "recipe"
    is_stored: ClassVar[bool] = True
    takes_tensors: ClassVar[bool] = False
    draws: ClassVar[bool] = False
    replays_unconfirmed: ClassVar[bool] = False
    is_chosen_by_a_library: ClassVar[bool] = False
    takes_padding: ClassVar[bool] = False
    axis: int | None = None
    repeats: bool = True
    unread: tuple[str, ...] = ()
    updates: Mapping[str, str] = {}
    grid: Grid | None = None
    trial_length: int = 0
    notes: tuple[str, ...] = ()

    def __init__(self, call: OpCall) -> None:
        self.call = call

    @abc.abstractmethod
    def choose(self, target: Target) -> R:
        """Return the recipe that PyTorch's kernel follows on this GPU, or raise `Unsupported`."""

    @abc.abstractmethod
    def compute(self, inputs: Arrays, recipe: R, target: Target) -> Arrays:
        """Return an array for each of `results`, with any strides. The inputs must not be changed."""

    def recipe_on(self, target: Target) -> R:
        """Return what `choose` does, unless the target's capture knows better."""
        finding = target.capture and target.capture.finding(self.form(target), self.trial_length)
        if not finding:
            return self.choose(target)
        if finding.remark:
            raise Unsupported(f"the capture found no {self.recipe_noun} for such a call")
        if finding.recipe is None:
            return dataclasses.replace(self.choose(target), evidence="predicted")
        recipe: R = from_data(self.recipe_type, finding.recipe, f"the captured {self.recipe_noun} of {self.name}")
        return recipe if finding.length == self.trial_length else dataclasses.replace(recipe, evidence="assumed")

    def is_guess(self, recipe: R) -> bool:
        """Whether the GPU may well follow another recipe. A rule that was checked on such a GPU is not a guess."""
        return recipe.evidence == "assumed"

    def run(self, inputs: Arrays, recipe: R, target: Target) -> Arrays:
        """Call `compute` with the target's threads and tables, and the CPU's floating-point state at its default."""
        return target.within(self.compute, inputs, recipe, target)

    def prepare(self, inputs: Arrays, recipe: R, target: Target) -> Repeatable | None:
        """If `compute` is one brief call of the C++ core, return it, so that later calls are spared its setup."""
        return None

    @classmethod
    def for_call(cls, call: OpCall) -> "Operator[Any]":
        """Return the operator for a call of one of `names`. A class may hand some kinds of call to another."""
        return cls(call)

    def side_effects(self, tensors: Arrays, outputs: Arrays) -> Arrays:
        """Return new values for `unread` tensors that the call changes besides. A recording does not follow them."""
        return {}

    def offset_step(self, target: Target) -> int:
        """Return how far the call moves the generator's offset."""
        return 0

    # Describing a call

    @property
    def name(self) -> str:
        return self.call.name.removesuffix("_")

    @property
    def noun(self) -> str:
        """What a summary calls it when it counts such calls."""
        return f"{self.name} call"

    @property
    def parameters(self) -> Mapping[str, Any]:
        """The arguments, other than tensors, that change what it computes."""
        return self.call.scalars

    def __str__(self) -> str:
        arguments = [*self.input_types().values(), *(f"{name}={x}" for name, x in self.parameters.items())]
        return f"{self.name} of {', '.join(map(str, arguments))}"

    def form(self, target: Target) -> str:
        """Return a name for the calls that run one kernel, so that a capture's trial of a few stands for them all."""
        types = (x.dtype for x in (*self.call.tensors.values(), *self.results.values()))
        variants = (str(value) for name, value in self.call.scalars.items() if name in _VARIANTS)
        chosen = self.choose(target)
        return " ".join([self.name, *types, *variants, *([] if type(chosen) is Recipe else [f"by {chosen}"])])

    @classmethod
    def is_inside(cls, name: str) -> bool:
        """Whether PyTorch's operator of this name does this one's work inside, where samebits cannot reach it."""
        return False

    def overload_in(self, torch: Any) -> Any:
        """Return PyTorch's own operator for this call."""
        return aten_overload(torch, self.call)

    # Between PyTorch's tensors and the arrays that `compute` takes and a recording stores

    def input_types(self) -> dict[str, ArrayType]:
        return {name: ArrayType(x.dtype, x.shape) for name, x in self.call.tensors.items() if name not in self.unread}

    def output_types(self) -> dict[str, ArrayType]:
        return {name: ArrayType(x.dtype, x.shape) for name, x in self.results.items()}

    def inputs_of(self, tensors: Arrays) -> Arrays:
        """Return the inputs as views of the call's tensors."""
        return {name: tensors[name] for name in self.call.tensors if name not in self.unread}

    def outputs_of(self, results: Sequence[Any]) -> Arrays:
        """Return the outputs, given the tensors that PyTorch returned."""
        return dict(zip(self.results, results, strict=True))

    def results_of(self, outputs: Arrays) -> Sequence[Any]:
        """Return the tensors that PyTorch would return, given the outputs as tensors."""
        return [outputs[name] for name in self.results]

    # Recording, replaying and diffing

    def unit(self, recipe: R, gpu: Gpu) -> Unit | None:
        """Return the matrix unit that the recipe uses, if it uses one."""
        return None

    def on_another_card(self, recipe: R, gpu: Gpu) -> R | None:
        """Return a recorded recipe as it holds on a card of the same architecture, or None to choose one again."""
        return None

    @property
    def suits_trials(self) -> bool:
        """Whether random values show what its kernel does. A trial fills integer tensors with zeros."""
        return all(format_of(x.dtype) for x in self.call.tensors.values())

    def identify(self, live: "LiveCall", kernels: Sequence[ProfiledKernel], target: Target) -> R:
        """Find the recipe that a live device follows, or raise `Undetermined`. The chosen one is tried first."""
        chosen, trials = self.choose(target), list(live.trials())
        for recipe in (chosen, *self.alternatives(chosen)):
            if all(self._gives(piece, recipe, target) for piece in trials):
                return dataclasses.replace(recipe, evidence="recorded")
        raise Undetermined(f"on random inputs, {live.library} does not follow the expected recipe ({chosen})")

    def alternatives(self, chosen: R) -> Iterator[R]:
        """Yield the recipes that another card or library might follow."""
        yield from ()

    def _gives(self, piece: Piece, recipe: R, target: Target) -> bool:
        """Whether a recipe gives a piece's outputs, but for as many as the GPU itself does not repeat."""
        target = dataclasses.replace(target, doubts=Counter())
        outputs = self.run(piece.inputs, recipe, target)
        if target.doubts.total() >= sum(x.size for x in outputs.values()):
            raise Unsupported("no output of the trial is certain")
        wrong = sum(int(differing(x, outputs[name]).sum()) for name, x in piece.outputs.items())
        return wrong <= target.doubts.total()

    def is_like(self, other: "Operator[Any]") -> bool:
        """Whether the two compute the same function, so that `shared` can compare them."""
        return type(self) is type(other)

    def shared(self, ours: Piece, other: Self, theirs: Piece) -> Iterator[tuple[Piece, Piece]]:
        """Yield the outputs of two calls that come from the same inputs, as pairs of pieces of one shape."""
        if self.parameters == other.parameters and ours.inputs.keys() == theirs.inputs.keys():
            yield from lined_up(ours, theirs, batched=self.axis != 0, padded=self.takes_padding)

    def explain(self, piece: Piece, gpu: Gpu | None) -> Explanation | None:
        """Search for what gave a piece's outputs, if this operator has such a search."""
        return None


class FixedOperator(Operator[Recipe]):
    """An operator whose kernel makes no choice that depends on the GPU, so that its recipe is only its evidence."""

    is_stored = False

    def choose(self, target: Target) -> Recipe:
        target.check_cuda()
        return Recipe(evidence=target.evidence(CHECKED_ON))
