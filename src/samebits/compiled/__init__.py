"""The C++ core, built from csrc/."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from samebits.compiled import _core as core

__all__ = ["BUILDS", "core", "in_default_fp_state"]

P = ParamSpec("P")
T = TypeVar("T")

BUILDS = tuple(core.builds())
"""The builds of the kernels that this CPU can run, fastest first."""


def in_default_fp_state(function: Callable[P, T]) -> Callable[P, T]:
    """Run a function with subnormals kept and rounding to nearest, whatever another library has set."""

    @functools.wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
        return core.in_default_fp_state(lambda: function(*args, **kwargs))

    return guarded
