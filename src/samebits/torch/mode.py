"""The dispatch mode behind `emulate` and `reproduce`. PyTorch hands it every operator that a program calls."""

import contextlib
import functools
import os
from collections import deque
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from samebits import ops
from samebits.base.errors import BadValue
from samebits.ops.base.call import SameEverywhere
from samebits.ops.base.numbers import MASKED
from samebits.ops.base.operator import Operator, Target
from samebits.torch import doubts, draws, experts, moving, process, races
from samebits.torch.building import is_building_a_model
from samebits.torch.calls import Arguments
from samebits.torch.computing import REFUSALS, Computer
from samebits.torch.generators import Generators
from samebits.torch.keys import has_kernel, recorder_sees
from samebits.torch.report import Emulation, KnownCall
from samebits.torch.shortcuts import Shortcuts
from samebits.units.unit import Unit

AUTOCAST = (
    "CUDA's autocast does not apply to CPU tensors, so products that a GPU would compute in 16 bits were emulated in "
    'float32; convert the model, or use torch.autocast("cpu", dtype)'
)
PADDING = (
    "attention's first keys are masked, as by left padding or a sliding window; that moves the other terms to other "
    "blocks of the sum, so the bits depend on the amount of padding; pad on the right"
)
BUILT_ON_HOST = "a model was built or loaded with this CPU's own arithmetic, as it is before it moves to a GPU"
_KEYS = torch._C.DispatchKey
_TRACERS = torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY
WHOLE_ON_CUDA = ("_fused_rms_norm",)  # only a CPU takes these apart
_BUILT_OF_OTHERS = (
    "logsumexp",
    "_safe_softmax",
    "_native_batch_norm_legit_no_training",
    "celu",
    "celu_",
    "_euclidean_dist",
    "binary_cross_entropy_with_logits",
)


class NotReproduced(BadValue):
    """Under `strict=True`, the program called an operator whose bits samebits cannot give."""


class Mode(TorchDispatchMode):
    """Computes some operators of the table as a GPU would, and reports on the rest.

    Attributes:
        operators: The operators that it takes from PyTorch.
        takes_all: Whether those are all of them, as under `reproduce`.
        strict: Whether any other operator that rounds is an error.
        recent: The latest calls that it took, which the recorder reads. None stands for one that it left to PyTorch.
    """

    supports_higher_order_operators = True

    def __init__(self, target: Target, operators: Collection[type[Operator[Any]]], strict: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.target, self.operators, self.strict = target, operators, strict
        self.report = Emulation(target.gpu.name if isinstance(target.gpu, Unit) else str(target.gpu))
        self.report.uncertain = target.doubts
        self.takes_all = set(operators) == set(ops.table().values())
        self.recent = deque[KnownCall | None](maxlen=64)
        self.generators = Generators(self.doubt)
        self._computer = Computer(target, self.report, self.generators)
        self._shortcuts = Shortcuts()
        self._scalars = doubts.Scalars()
        self._process = os.getpid()

    autocast_device = "cpu"
    has_host_tensors = False  # every CPU tensor stands for one of the GPU's
    """The device whose autocast state says whether CUDA's rules apply."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Spare each call PyTorch's guard against compiling this mode, since compiling is off while it is open."""
        return False

    @property
    def is_active(self) -> bool:
        """False in a forked process, which could not report back, and in a tracer, whose tensors hold no numbers."""
        return os.getpid() == self._process and not any(map(torch._C._get_dispatch_mode, _TRACERS))

    @property
    def last(self) -> KnownCall | None:
        """The latest call that it computed."""
        return next(filter(None, reversed(self.recent.copy())), None)

    def takes(self, name: str) -> bool:
        return ops.find(name) in self.operators

    def is_on_host(self, args: Sequence[Any]) -> bool:
        """Whether the GPU's host would make a call with these arguments, so that this CPU's bits are right."""
        return is_building_a_model()

    def __torch_dispatch__(self, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not types:
            if moving.only_moves(func):
                return func(*args, **kwargs)
            shortcut = self._shortcuts.find(func, args, kwargs)
            if shortcut and self.is_active and not self.is_on_host(args):
                self.recent.append(shortcut.known)
                return shortcut.run(args) if shortcut.known else func(*args, **kwargs)
        if not self.is_active or func.namespace == "samebits":  # sb.kernels names its GPU in each call
            return func(*args, **kwargs)
        if isinstance(func, torch._ops.HigherOrderOperator):
            self.skip(func.__name__, "it runs functions of its own")
            return func(*args, **kwargs)
        if any(each.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for each in types):  # type: ignore[attr-defined]
            return NotImplemented  # a subclass first turns it into operators on plain tensors
        name, is_aten = func.overloadpacket.__name__, func.namespace == "aten"
        is_ours = is_aten and self.takes(name)
        if name == "_grouped_mm" and self.takes_all:
            experts.decode_as_on_a_gpu(open_mode)
        if _is_composite(func) and not (is_ours and name in WHOLE_ON_CUDA):
            if not any(torch.is_tensor(x) and x.is_nested for x in args):
                return self._decomposed(func, args, kwargs)
        elif self.takes_all and not func.is_view and self.is_on_host(args):
            self.note(BUILT_ON_HOST)
            self.recent.append(None)
            return func(*args, **kwargs)
        elif is_aten and self.takes_all and (_is_built_of_others(name, args) or draws.calls_a_fill(func)):
            with self, recorder_sees(), forward_ad._set_fwd_grad_enabled(False):  # the whole has its own tangent
                return func.redispatch(torch._C.DispatchKeySet(_KEYS.CPU), *args, **kwargs)
        elif is_aten and self.takes_all and draws.is_normal_of_tensors(func):
            with self, recorder_sees():
                return draws.normal_of_tensors(*args, **kwargs)
        elif is_aten and self.takes_all and races.only_writes(func, args, kwargs):
            return self._write(name, func, args, kwargs)
        if is_ours:
            return self._take(name, func, args, kwargs)

        with recorder_sees() if is_aten and calls_our_operators(func) else contextlib.nullcontext():
            result = func(*args, **kwargs)
        if ops.hides_an_operator(name):
            self.skip(name, "its kernels are not modelled" if is_aten else "it is not PyTorch's own")
        elif moving.computes(func, args, kwargs, result):
            self._refuse_if_strict(name, "samebits does not have this operator")
            self.report.others[name] += 1
        if self.target.batch_invariant and name in ("_softmax", "_safe_softmax") and _masks_first_keys(args[0]):
            self.note(PADDING)
        return result

    def note(self, text: str) -> None:
        if text not in self.report.notes:
            self.report.notes.append(text)

    def doubt(self, text: str) -> None:
        """Give a reason why the whole run may differ from the GPU's. It is warned of as the context ends."""
        if text not in self.report._doubts:
            self.report._doubts.append(text)

    def skip(self, name: str, reason: object) -> None:
        self._refuse_if_strict(name, reason)
        self.report.skipped[f"{name}, since {reason}"] += 1

    def _refuse_if_strict(self, name: str, reason: object) -> None:
        if self.strict:
            raise NotReproduced(f"{name} cannot be reproduced, since {reason}; without strict=True it runs on this CPU")

    def _decomposed(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Take apart an operator such as `linear`, which arrives whole under `inference_mode`.

        It must call the same operators as it would with no mode open, so the caller's dispatch state is restored.
        Autocast is switched off for the operators that it has rules for, since it has already cast their inputs.
        Under `reproduce` the CPU's rules do not count.
        """
        with self, torch.overrides.enable_reentrant_dispatch(), contextlib.ExitStack() as state:
            for device in ("cuda",) if self.takes_all else ("cpu", "cuda"):
                if torch.is_autocast_enabled(device) and has_kernel(func.name(), f"Autocast{device.upper()}"):
                    state.enter_context(torch.autocast(device, enabled=False))
            return func._op_dk(_KEYS.CompositeImplicitAutograd, *args, **kwargs)

    def _write(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        if lost := races.lost_writes(func, args, kwargs, result):
            self.report.uncertain[races.REASON.format(name)] += lost
        return result

    def _take(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        """Compute one of our operators. If it declines the call, let PyTorch compute it, and report why."""
        arguments = Arguments.of(func, args, kwargs)
        known = self._computer.look_up(arguments)
        if isinstance(known, SameEverywhere):
            self._shortcuts.leave_to_pytorch(func, args, kwargs)
        if isinstance(known, KnownCall):
            try:
                result = self._computer.compute(known, arguments)
            except REFUSALS as refusal:
                known = refusal
            else:
                self.recent.append(known)
                if self._report_on(name, known, arguments, result) and known.count > 1:  # it is likely to come again
                    self._shortcuts.add(func, args, kwargs, known, self._computer.prepare(known, arguments), result)
                return result
        result = func(*args, **kwargs)  # which raises PyTorch's own error for bad arguments
        self.recent.append(None)
        if not isinstance(known, SameEverywhere):
            self.skip(name, known)
        return result

    def _report_on(self, name: str, known: KnownCall, arguments: Arguments, result: Any) -> bool:
        """Report the doubts of a computed call. Return whether the same call again would need no such look."""
        for note in known.operator.notes:
            self.note(note)
        tensors = arguments.tensors
        if not self.takes_all:
            first = next(iter(tensors.values()))
            if first.dtype == torch.float32 and first.is_cpu:
                self._note_autocast()
                return False
        elif count := self._scalars.outputs_in_doubt(name, tensors, result):
            self.report.uncertain[doubts.HOST_SCALAR] += count
        elif name in doubts.HAVE_DETERMINISTIC_KERNELS and torch.are_deterministic_algorithms_enabled():
            self.doubt(doubts.DETERMINISTIC.format(name))
        return torch.is_tensor(result) and all(x.is_cpu and x.ndim for x in (result, *tensors.values()))

    def _note_autocast(self) -> None:
        is_ignored = process.is_cuda_autocast_ignored()
        if is_ignored:
            self.note(AUTOCAST)
        elif is_ignored is None:
            self.note(f"{AUTOCAST}, unless that autocast was made with enabled=False")


def open_mode() -> Mode | None:
    """Return the innermost `emulate` or `reproduce` of this thread."""
    modes = reversed(_get_current_dispatch_mode_stack())
    return next((mode for mode in modes if isinstance(mode, Mode) and mode.is_active), None)


@functools.cache
def _is_composite(func: Any) -> bool:
    """Whether PyTorch computes this operator only by calling others."""
    if func.namespace != "aten" or not torch._C._dispatch_has_kernel(func.name()):
        return False
    return has_kernel(func.name(), "CompositeImplicitAutograd") and not has_kernel(func.name(), "CPU")


@functools.cache
def calls_our_operators(func: Any) -> bool:
    """Whether PyTorch builds this operator of others, on a CPU as on CUDA. Those are reproduced in its place."""
    return (
        func.overloadpacket.__name__ in _BUILT_OF_OTHERS or draws.calls_a_fill(func) or draws.is_normal_of_tensors(func)
    )


def _is_built_of_others(name: str, args: Any) -> bool:
    """Whether this call only calls other operators, on a CPU as on CUDA. Those are then reproduced one by one."""
    is_a_loop = name == "_grouped_mm" and args[0].dtype != torch.bfloat16
    return bool((is_a_loop or name in _BUILT_OF_OTHERS) and args[0].is_cpu)


def _masks_first_keys(scores: Any) -> bool:
    """Whether some query has its first key masked and a later one not."""
    if scores.ndim < 3 or not scores.numel() or scores.is_meta:
        return False
    return bool(((scores[..., 0] < MASKED) & (scores.amax(-1) >= MASKED)).any())
