"""How one GPU's result stands to the exact product and to another GPU's."""

import hashlib
from dataclasses import dataclass

import numpy as np

from samebits.formats.arrays import Array, differing
from samebits.formats.casting import round_to
from samebits.formats.format import FP64, Format, as_format


@dataclass(frozen=True)
class Comparison:
    """Errors are taken over the outputs that are finite both here and in the exact product.

    Attributes:
        max_error: The largest absolute error.
        relative_error: The error's Frobenius norm over the exact product's; None if only that is zero.
        not_finite: Outputs that are Inf or NaN.
        differing: Outputs whose bits differ from the other result's.
        max_ulps: The most steps of the format between two such outputs, NaNs aside.
        sha256: The result's hash.
    """

    max_error: float
    relative_error: float | None
    not_finite: int
    differing: int
    max_ulps: int
    sha256: str


def compare(result: Array, other: Array, exact: Array) -> Comparison:
    format, values = as_format(result.dtype), round_to(result, FP64)
    finite = np.isfinite(values) & np.isfinite(exact)
    wrong = differing(result, other)
    numbers = wrong & ~np.isnan(values) & ~np.isnan(round_to(other, FP64))
    return Comparison(
        *error_sizes(values[finite] - exact[finite], norm(exact[finite])),
        not_finite=int(np.count_nonzero(~np.isfinite(values))),
        differing=int(np.count_nonzero(wrong)),
        max_ulps=int(ulps(result[numbers], other[numbers], format).max(initial=0)),
        sha256=sha256(result),
    )


def error_sizes(errors: Array, exact_norm: float) -> tuple[float, float | None]:
    """The largest and the relative one, as `Comparison` has them."""
    error = norm(errors)
    return float(np.abs(errors).max(initial=0)), error / exact_norm if exact_norm else None if error else 0.0


def norm(x: Array) -> float:
    """Frobenius's, scaled so that no square overflows."""
    top = float(np.abs(x).max(initial=0))
    return top * float(np.linalg.norm(x / top)) if top else 0.0


def sha256(x: Array) -> str:
    """Of the array's bytes, row-major and little-endian."""
    return hashlib.sha256(np.ascontiguousarray(x.view(f"u{x.itemsize}"), f"<u{x.itemsize}").ravel().data).hexdigest()


def ulps(x: Array, y: Array, format: Format) -> Array:
    """The steps of the format between each two numbers."""
    ranks = _rank(x, format), _rank(y, format)
    return np.asarray(np.maximum(*ranks) - np.minimum(*ranks))


def _rank(x: Array, format: Format) -> Array:
    """Each value's place among the format's values, with both zeros in the middle."""
    codes = x.view(format.word).astype(np.uint64)
    size = codes & (format.sign_bit - 1)
    return np.where(codes == size, format.sign_bit + size, format.sign_bit - size)
