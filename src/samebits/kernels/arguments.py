"""Taking the kernels' arguments from any array library, and allocating results in the same one."""

import sys
from typing import Any

import numpy as np

from samebits.base.errors import BadType
from samebits.base.wording import listed
from samebits.formats.arrays import check_dense, is_mlx, is_tensor, to_numpy
from samebits.formats.format import Format, format_of, type_name


def taken(x: Any, name: str, formats: tuple[Format, ...], dry: bool) -> tuple[Any, Format]:
    """Return an argument as an array or tensor, with its format, which must be one of `formats`."""
    if not is_tensor(x):
        x = x if is_mlx(x) else to_numpy(x, name)
    elif not dry:
        check_dense(x, name)
    if (format := format_of(x.dtype)) is None or format not in formats:
        raise BadType(f"{name} is {type_name(x.dtype)}, but must be {listed(formats)}; convert it first")
    return x, format


def new(shape: tuple[int, ...], format: Format, *given: Any) -> Any:
    """Allocate an array of the same library, and on the same device, as the given ones."""
    for x in filter(is_tensor, given):
        return x.new_empty(shape, dtype=getattr(sys.modules["torch"], format.type_name))
    if any(map(is_mlx, given)):
        return (mx := sys.modules["mlx.core"]).zeros(shape, getattr(mx, format.type_name))
    return np.empty(shape, format.dtype)
