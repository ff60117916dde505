"""Find the kernels and the recipe of each recorded setup, by experiment on the device that ran it."""

import dataclasses
from collections.abc import Sequence

from samebits.base.errors import BadValue
from samebits.capture.kernels import ProfiledKernel
from samebits.ops.base.call import Unsupported
from samebits.ops.base.live import LiveCall
from samebits.ops.base.operator import Target
from samebits.recordings.format.entries import Setup
from samebits.recordings.models import operator_of, own_gpu

_PROFILED_AT_ONCE = 256


def identified(setups: Sequence[Setup], device: str) -> list[Setup]:
    """Return each setup with its kernels and its recipe, or with a remark that says why it has none."""
    tried = [index for index, setup in enumerate(setups) if operator_of(setup).suits_trials]
    found = [setup if operator_of(setup).suits_trials else _predicted(setup) for setup in setups]
    for first in range(0, len(tried), _PROFILED_AT_ONCE):
        group = tried[first : first + _PROFILED_AT_ONCE]
        for index, setup in zip(group, _tried([setups[index] for index in group], device), strict=True):
            found[index] = setup
    return found


def _tried(setups: Sequence[Setup], device: str) -> list[Setup]:
    try:
        calls = [LiveCall(operator_of(setup), device) for setup in setups]
        kernels = calls[0].profiled([call.issue_marked for call in calls])
    except (BadValue, RuntimeError) as error:  # the program may have left the device unusable
        return [_with_remark(setup, error) for setup in setups]
    return list(map(_identified, setups, calls, kernels))


def _predicted(setup: Setup) -> Setup:
    """Give a setup the usual recipe, where no trial can confirm it."""
    try:
        return dataclasses.replace(setup, recipe=operator_of(setup).choose(Target(own_gpu(setup))))
    except BadValue as error:
        return _with_remark(setup, error)


def _identified(setup: Setup, live: LiveCall, kernels: Sequence[ProfiledKernel]) -> Setup:
    setup = dataclasses.replace(setup, kernels=tuple(kernel.name for kernel in kernels))
    try:
        return dataclasses.replace(setup, recipe=live.operator.identify(live, kernels, Target(own_gpu(setup))))
    except Unsupported as error:  # as when the GPU would not repeat any output of the trial
        return _with_remark(setup, error) if live.operator.kind == "product" else _predicted(setup)
    except (BadValue, RuntimeError) as error:
        return _with_remark(setup, error)


def _with_remark(setup: Setup, error: Exception) -> Setup:
    return dataclasses.replace(setup, remark=str(error).partition("\n")[0])
