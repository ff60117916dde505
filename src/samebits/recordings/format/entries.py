"""The records in a recording's index, which is a `Head` and then an `Entry` for each thing that happened."""

import dataclasses
import functools
import math
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np

from samebits.base.errors import BadValue
from samebits.base.schema import from_data
from samebits.formats.arrays import MAX_DIMENSIONS, Array, words_of
from samebits.formats.compare import sha256
from samebits.formats.format import FORMATS
from samebits.formats.tensors import ALIGNMENT, Shape, TensorLayout
from samebits.ops.base.call import OpCall, SameEverywhere, Unsupported
from samebits.ops.base.operator import Operator
from samebits.ops.base.pieces import Selection
from samebits.recordings import kernels
from samebits.units.unit import Unit

Key: TypeAlias = tuple[object, ...]

_DTYPES = {format.type_name: format.dtype for format in FORMATS if format.specials != "none"} | {
    name: np.dtype(name) for name in ("bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
}


def can_hold(dtype: str) -> bool:
    return dtype in _DTYPES


def dtype_named(name: str) -> np.dtype[Any]:
    if name not in _DTYPES:
        raise BadValue(f"a recording cannot hold arrays of {name[:40]}")
    return _DTYPES[name]


@functools.cache
def _dtype_name(dtype: np.dtype[Any]) -> str:
    return dtype.name  # which NumPy is slow to work out


def check_layout(name: str, layout: TensorLayout) -> None:
    """Refuse a layout that a recording cannot hold, or that no tensor has."""
    dtype_named(layout.dtype)
    if not len(layout.shape) == len(layout.strides) <= MAX_DIMENSIONS or layout.offset >= ALIGNMENT:
        raise BadValue(
            f"invalid layout of {name:.40}: expected a stride for each of at most {MAX_DIMENSIONS} axes and an offset "
            f"below {ALIGNMENT}, found {len(layout.strides)} for {len(layout.shape)} and {layout.offset}"
        )


@dataclass(frozen=True)
class Stored:
    """An array, named by the hash of its bytes. If it is `transposed`, those have its last two axes swapped.

    The file need not hold it, if it is a weight or an earlier entry makes it.
    """

    sha256: str
    dtype: str
    shape: Shape
    transposed: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * dtype_named(self.dtype).itemsize

    @staticmethod
    def of(x: Array, transposed: bool | None = None) -> tuple["Stored", Array]:
        """Name an array, and return it with its elements in the order that was hashed.

        By default a transposed matrix is taken as it lies, so that it shares its name with the matrix itself.
        """
        if transposed is None:
            transposed = x.ndim > 1 and min(x.shape[-2:]) > 1 and x.strides[-2] < x.strides[-1]
        ordered = np.asarray(words_of(x.mT if transposed else x), order="C").view(x.dtype)
        return Stored(sha256(ordered), _dtype_name(x.dtype), x.shape, transposed), ordered

    def read_from(self, data: Array) -> Array:
        """Return the array, given any contiguous one that has its bytes."""
        if data.nbytes != self.nbytes:
            raise BadValue(f"array {self.sha256[:16]} has {data.nbytes:,} bytes, but is read as {self.nbytes:,}")
        x, shape = data.reshape(-1).view(np.uint8).view(dtype_named(self.dtype)), self.shape
        return x.reshape(*shape[:-2], shape[-1], shape[-2]).mT if self.transposed else x.reshape(shape)


@dataclass(frozen=True)
class Placed:
    """An array in a block of memory. It begins `start` bytes in, and its `strides` are in elements."""

    array: Stored
    strides: Shape
    start: int = 0

    @property
    def layout(self) -> TensorLayout:
        return TensorLayout(self.array.dtype, self.array.shape, self.strides)

    @property
    def end(self) -> int:
        return self.start + self.layout.extent * dtype_named(self.array.dtype).itemsize


@dataclass(frozen=True)
class View:
    """Says that an array is what a block of zeros holds at some place, once earlier arrays are written into it."""

    written: tuple[Placed, ...]
    result: Placed


@dataclass(frozen=True)
class Digest:
    """A tensor that is known only by the hash of its row-major bytes.

    Attributes:
        rows: The CRC-32 of each row along its last axis. With these, a batch of one is found inside a larger batch.
        few_rows: The same in hexadecimal, each little-endian, if there are too few to be worth an array.
    """

    sha256: str
    dtype: str
    shape: Shape
    rows: Stored | None = None
    few_rows: str = ""


@dataclass(frozen=True)
class Setup:
    """Everything that decides how a call is computed, except its values. Many entries share one.

    Attributes:
        device: The driver's name for the GPU, or `cpu`, or the name of the GPU that was `emulated`.
        unit: The matrix unit that was emulated, if it was not that of a shipped GPU.
        recipe: The recipe that the device followed, of the operator's `recipe_type`, if it is known.
        kernels: The names of the kernels that the device launched.
        remark: Why no recipe was found, if the recorder looked for one.
        is_exact: Whether the call rounds nothing, as when it only moves data, and so has the same bits on any device.
    """

    call: OpCall
    device: str
    emulated: bool = False
    unit: Unit | None = None
    recipe: Any = None
    kernels: tuple[str, ...] = ()
    remark: str = ""
    is_exact: bool = False

    @functools.cached_property
    def operator(self) -> Operator[Any] | None:
        """None if the call is exact, or if this release cannot compute it, as when a later one recorded it."""
        try:
            return None if self.is_exact else kernels.bind(self.call)
        except (Unsupported, SameEverywhere):
            return None

    def checked(self) -> "Setup":
        """Check a setup that was read from a file, and turn its recipe from JSON values into a record."""
        for name, layout in (self.call.tensors | self.call.outs).items():
            check_layout(name, layout)
        if self.operator is None or self.recipe is None:
            return self
        return dataclasses.replace(self, recipe=from_data(self.operator.recipe_type, self.recipe, "the recipe"))


@dataclass(frozen=True)
class Argument:
    """A parameter of a user's kernel: either bytes in hexadecimal, or the address of the buffer with this index."""

    value: str = ""
    buffer: int | None = None


@dataclass(frozen=True)
class Buffer:
    """A buffer of a user's kernel. If it has no `before`, the kernel is meant to write all of it and read none."""

    before: Stored | None
    after: Stored


@dataclass(frozen=True)
class KernelLaunch:
    """A user's own kernel, as `sb.launch` started it. `image` is its machine code or PTX."""

    image: Stored
    architecture: str
    grid: Shape
    block: Shape
    shared: int
    arguments: tuple[Argument, ...]
    buffers: tuple[Buffer, ...]


@dataclass(frozen=True)
class Entry:
    """A weight or an input of an outermost module, a call of an operator, a view, or a launch of a user's kernel.

    All but views have the hashes of their results. A call that can be computed again also has a setup, and names its
    inputs and outputs. Those names tie each call to the earlier ones.

    Attributes:
        turn: The number of earlier entries with the same kind, name and module. It pairs the entries of two runs.
        number: A product's place among the program's products, from 0, whether or not the others were kept.
        setup: An index into the head's setups.
        selection: The matrices, rows and columns that the arrays were cut down to, if they were.
        inside: The operator that called this one, such as `randn`, which has an entry of its own.
        changed: The inputs whose memory was written, since an operator last did, by something that was not seen.
    """

    kind: Literal["weight", "input", "operator", "product", "launch", "view"]
    name: str
    digests: tuple[Digest, ...]
    module: str = ""
    backward: bool = False
    turn: int = 0
    number: int | None = None
    setup: int | None = None
    inputs: dict[str, Stored] = field(default_factory=dict)
    outputs: dict[str, Stored] = field(default_factory=dict)
    selection: Selection = ()
    launch: KernelLaunch | None = None
    view: View | None = None
    inside: str = ""
    changed: tuple[str, ...] = ()

    @property
    def reads(self) -> list[Stored]:
        return [each.array for each in self.view.written] if self.view else list(self.inputs.values())

    @property
    def makes(self) -> list[Stored]:
        return [self.view.result.array] if self.view else list(self.outputs.values())

    @property
    def family(self) -> str:
        """One name for the operators that stand for each other in two runs, as `mm` and `bmm` do."""
        if self.kind == "product":
            return ""
        return "attention" if self.name.startswith("_scaled_dot_product") else self.name

    @property
    def key(self) -> Key:
        """What pairs it with an entry of another run."""
        return self.kind, self.family, self.module, self.backward, self.turn

    def __str__(self) -> str:
        text = self.name if self.number is None else f"call {self.number} ({self.name})"
        if self.module:
            text += f" in {self.module}"
        return f"{text}, backward" if self.backward else text


@dataclass(frozen=True)
class Head:
    """What holds for the whole recording.

    Attributes:
        unrecorded: For each operator that holds matrix products, how often only its hashes were kept.
        unhashed: For each operator, how many of its calls gave tensors that are not plain, such as sparse ones.
        unfinished: Why this is only the first part of a run, if it is.
        filters: What was left out on purpose, in words.
        drops_entries: Whether the filters leave out whole operators.
        unmatched: The patterns of modules that matched none.
        unsteady: Says of each kernel that does not repeat how that is known, by the name of its operator.
        names_weights: Whether the file leaves out the modules' parameters.
    """

    provenance: dict[str, str]
    setups: tuple[Setup, ...]
    unrecorded: dict[str, int]
    unfinished: str = ""
    filters: str = ""
    drops_entries: bool = False
    unmatched: tuple[str, ...] = ()
    unsteady: dict[str, str] = field(default_factory=dict)
    names_weights: bool = False
    unhashed: dict[str, int] = field(default_factory=dict)

    @property
    def notes(self) -> list[str]:
        """What the recording leaves out, and which of its kernels do not repeat, as sentences."""
        notes = []
        if self.unfinished:
            notes.append(f"this is only the first part of a run: {self.unfinished}")
        if self.filters:
            notes.append(f"it keeps only {self.filters}")
        notes += [f"no module that ran matches {pattern!r:.80}" for pattern in self.unmatched]
        if self.unrecorded:
            hidden = ", ".join(f"{count:,} x {name}" for name, count in self.unrecorded.items())
            notes.append(f"the products inside these are not in it: {hidden}")
        if self.unhashed:
            unread = ", ".join(f"{count:,} x {name}" for name, count in self.unhashed.items())
            notes.append(f"the results of these are not in it, since they are not plain tensors: {unread}")
        return [*notes, *self.unsteady.values()]
