"""Read each distinct call of a program once, to learn whether a replay can compute it, and by which setup."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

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
from samebits.units import catalog

_MOST_REPEATED = 1 << 22  # elements
_PLACING = ("device", "pin_memory", "non_blocking", "gpu")  # arguments that say where a call runs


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
    numbers: dict[object, int] = field(default_factory=dict)


class Binder:
    def __init__(self) -> None:
        self._bound: dict[object, Bound] = {}

    def bind(self, watched: Watched) -> tuple[Arguments | None, Bound]:
        """Return a call's arguments, unless some tensor is not a plain one, and what is known of such calls."""
        arguments = Arguments.of(watched.overload, watched.args, watched.kwargs)
        tensors = [*arguments.tensors.values(), *arguments.outs.values()]
        if not all(map(is_plain, tensors)):
            return None, Bound()
        settings = settings_now(arguments.device.type)
        key = arguments.signature(), *settings.values(), *(x.data_ptr() % ALIGNMENT for x in tensors)
        if key not in self._bound:
            try:
                self._bound[key] = _bound(watched.name, arguments, settings)
            except BadValue:
                self._bound[key] = Bound()
        self._bound[key].count += 1
        return arguments, self._bound[key]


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


def computer_of(bound: Bound, arguments: Arguments, mode: Mode | None) -> object:
    """Return a key for what has just computed a call: an emulated GPU, a real one, or this CPU."""
    if bound.is_exact:
        return None
    return mode.last if mode and mode.last else (arguments.device, arguments.scalars.get("gpu"))


def setup_of(bound: Bound, arguments: Arguments, mode: Mode | None) -> Setup:
    """Return the setup of a call that has just run."""
    assert bound.call
    if not bound.operator:
        return Setup(bound.call, "", is_exact=True)
    if mode and mode.last:
        emulated, recipe, gpu = mode.last.operator, mode.last.recipe, mode.target.gpu
        call = dataclasses.replace(emulated.call, settings=bound.call.settings | emulated.call.settings)
        unit = None if isinstance(gpu, str) and not catalog.is_path(gpu) else emulated.unit(recipe, gpu)
        return Setup(call, unit.name if unit else mode.report.gpu, True, unit, recipe)
    if arguments.device.type == "cuda":
        return Setup(bound.call, torch.cuda.get_device_name(arguments.device))
    if named := arguments.scalars.get("gpu"):  # one of our kernels, in the interpreter
        return Setup(bound.call, named, emulated=True, recipe=bound.operator.choose(Target(named)))
    return Setup(bound.call, arguments.device.type)
