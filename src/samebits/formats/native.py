"""Formats and floating-point state as the compiled core sees them."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from samebits import _core
from samebits.formats.format import Format

P = ParamSpec("P")
T = TypeVar("T")

BUILDS = tuple(_core.builds())
"""The builds of the kernels that this CPU can run, fastest first."""


@functools.cache
def native_format(f: Format) -> _core.Format:
    return _core.Format(f.exponent_bits, f.fraction_bits, f.bias, f.padding, _core.Specials[f.specials], f.max_code)


def in_default_fp_state(function: Callable[P, T]) -> Callable[P, T]:
    """Run a function with subnormals kept and rounding to nearest, whatever another library has set."""

    @functools.wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
        return _core.in_default_fp_state(lambda: function(*args, **kwargs))

    return guarded
