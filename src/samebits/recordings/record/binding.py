"""Read each distinct call of a program once, to learn whether a replay can compute it, and by which setup."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from samebits.base.errors import BadValue
from samebits.formats.tensors import ALIGNMENT, TensorLayout
from samebits.ops.base.call import OpCall
from samebits.ops.base.operator import Operator, Target
from samebits.recordings import kernels
from samebits.recordings.flow import exact
from samebits.recordings.format.entries import Setup, check_layout
from samebits.recordings.record.watching import Watched, is_plain
from samebits.runtime.settings import settings_now
from samebits.torch.calls import Arguments
from samebits.torch.mode import Mode
from samebits.torch.report import KnownCall
from samebits.units import catalog
from samebits.units.catalog import Gpu

_MOST_REPEATED = 1 << 22  # elements
_PLACING = ("device", "pin_memory", "non_blocking", "gpu")  # arguments that say where a call runs


class Computer(NamedTuple):
    """What computed a call: a device, or the emulator of `gpu`, in which the call may be `known` to a context."""

    device: str
    known: KnownCall | None = None
    gpu: Gpu | None = None


@dataclass(eq=False)
class Bound:
    """A distinct call. It has an `operator`, or `is_exact`, or else is kept only by the hashes of its results.

    Attributes:
        count: How often the program has made it.
        numbers: The numbers of its setups, by what computed it.
    """

    call: OpCall | None = None
    operator: Operator[Any] | None = None
    is_exact: bool = False
    count: int = 0
    numbers: dict[Computer, int] = field(default_factory=dict)


class Binder:
    def __init__(self) -> None:
        self._bound: dict[object, Bound] = {}

    def bind(self, watched: Watched) -> tuple[Arguments | None, Bound]:
        """Return a call's arguments, unless some tensor is not a plain one, and what is known of such calls."""
        arguments = Arguments.of(watched.overload, watched.args, watched.kwargs)
        tensors = [*arguments.tensors.values(), *arguments.outs.values()]
        if not all(map(is_plain, tensors)) or any(map(_is_negative_nan, arguments.scalars.values())):
            return None, Bound()
        settings = settings_now(arguments.device.type)
        key = arguments.signature(), *settings.items(), *(x.data_ptr() % ALIGNMENT for x in tensors)
        if key not in self._bound:
            try:
                self._bound[key] = _bound(watched.name, arguments, settings)
            except BadValue:
                self._bound[key] = Bound()
        self._bound[key].count += 1
        return arguments, self._bound[key]


def _is_negative_nan(x: object) -> bool:
    """JSON would lose its sign."""
    return isinstance(x, float) and math.isnan(x) and math.copysign(1, x) < 0


def _bound(name: str, arguments: Arguments, settings: dict[str, Any]) -> Bound:
    call = arguments.call(settings, as_on_gpu=False)
    call = dataclasses.replace(call, name=name, scalars={k: x for k, x in call.scalars.items() if k not in _PLACING})
    for role, layout in (call.tensors | call.outs).items():
        check_layout(role, layout)
    is_repeated = any(math.prod(x.shape) > max(16 * x.extent, _MOST_REPEATED) for x in call.tensors.values())
    if exact.is_exact(call):
        tensors, outs = (
            {role: TensorLayout.dense(x.dtype, x.shape) for role, x in each.items()}
            for each in (call.tensors, call.outs)
        )
        settings = {key: value for key, value in call.settings.items() if key == "default_dtype"}
        bare = OpCall(name, call.overload, tensors, outs, call.scalars, settings)
        return Bound() if is_repeated else Bound(bare, is_exact=True)

    arguments.check()
    if torch.device(arguments.scalars.get("device", arguments.device)).type != arguments.device.type:
        return Bound()  # either device might do the rounding
    if catalog.is_path(arguments.scalars.get("gpu", "")):
        return Bound()
    operator = kernels.bind(call)
    # With no grid, an input that is mostly repeats could only be stored whole.
    return Bound() if is_repeated and not operator.grid else Bound(call, operator)


def computer_of(bound: Bound, arguments: Arguments, mode: Mode | None) -> Computer | None:
    """Return what has just computed a call, or None if that is not known.

    Autograd may make other calls around the one that the program made, and checkpointing may answer it from a cache.
    """
    call, operator = bound.call, bound.operator
    if not (call and operator):
        return Computer("")
    if mode and mode.takes(call.name):
        recent = list(mode.recent)
        if known := next((each for each in recent if each and _is_the_call(each.operator.call, call)), None):
            return Computer(mode.report.gpu, known, mode.target.gpu)
        if recent != [None]:
            return None
    if arguments.device.type == "cuda":
        return Computer(str(arguments.device))
    if gpu := arguments.scalars.get("gpu"):  # one of our kernels, in the interpreter
        return Computer(gpu, gpu=gpu)
    return None if operator.draws else Computer(arguments.device.type)


def _is_the_call(emulated: OpCall, call: OpCall) -> bool:
    """Compare all but alignments, settings and devices, which an emulating context sees in its own way."""

    def essence(x: OpCall) -> object:
        tensors = {role: (each.dtype, each.shape, each.strides) for role, each in x.tensors.items()}
        return (
            x.name,
            x.overload,
            tensors,
            {name: repr(value) for name, value in x.scalars.items() if name not in _PLACING},
        )

    return essence(emulated) == essence(call)


def setup_of(bound: Bound, computer: Computer) -> Setup:
    device, known, gpu = computer
    assert bound.call
    if not bound.operator:
        return Setup(bound.call, "", is_exact=True)
    if gpu and known:
        emulated = known.operator
        call = dataclasses.replace(emulated.call, settings=bound.call.settings | emulated.call.settings)
        unit = None if isinstance(gpu, str) and not catalog.is_path(gpu) else emulated.unit(known.recipe, gpu)
        return Setup(call, unit.name if unit else device, True, unit, known.recipe)
    if gpu:
        return Setup(bound.call, device, emulated=True, recipe=bound.operator.choose(Target(gpu)))
    return Setup(bound.call, torch.cuda.get_device_name(device) if device.startswith("cuda") else device)


def generator_state(arguments: Arguments, mode: Mode | None) -> tuple[int, int] | None:
    """Return the seed and the offset that a call is about to draw from, if its generator is a GPU's."""
    if mode and mode.takes_all:
        generator: Any = mode.generators.find(arguments.generator)
    elif arguments.device.type == "cuda":
        index = torch.cuda.current_device() if arguments.device.index is None else arguments.device.index
        generator = arguments.generator or torch.cuda.default_generators[index]
    else:
        return None
    return None if generator is None else (generator.initial_seed(), generator.get_offset())
