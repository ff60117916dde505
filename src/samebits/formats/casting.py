"""Round values of any real type to a format, with exactly one rounding."""

import functools
import math
from fractions import Fraction
from typing import Any

import numpy as np

from samebits.base.checks import check_choice, plain
from samebits.base.errors import BadValue
from samebits.base.wording import listed
from samebits.compiled import BUILDS, core, in_default_fp_state
from samebits.formats import packed, stochastic
from samebits.formats.arrays import Array, is_literal, is_tensor, like, to_numpy
from samebits.formats.format import (
    E2M1,
    E8M0,
    FP32,
    FP64,
    ROUNDINGS,
    Format,
    Rounding,
    as_format,
    as_rounding,
    format_of,
    type_name,
)

_CHUNK = 1 << 15  # elements at a time: the temporaries stay in cache, and Ctrl-C is seen


def cast(
    x: Any,
    dtype: Any,
    *,
    rounding: str = "nearest_even",
    saturate: bool = False,
    random_bits: Any = None,
    random_width: int | None = None,
) -> Any:
    """Round x to a format in a single step, so that there is no double rounding.

    Args:
        x: A NumPy array, a torch tensor or Python numbers, of any real type.
        dtype: The target format, as a name or a dtype. tf32 values are returned as float32. `e8m0` drops the
            sign, and `torch.float4_e2m1fn_x2` packs pairs along the last axis.
        rounding: `nearest_even`, `nearest_away`, `toward_zero`, `up` or `down`. With `random_bits`, it is
            `stochastic`, `stochastic_odd`, `stochastic_fast` or `stochastic_fastest`.
        saturate: Whether overflow and Inf give the largest finite value. Otherwise they follow IEEE 754, and a format
            that has no Inf gives NaN.
        random_bits: For stochastic rounding, a random integer for each value.
        random_width: The bits in each of those. The default is all the bits of an unsigned type.

    Returns:
        A new tensor if x is one, and otherwise a NumPy array. A NaN becomes quiet, and keeps its sign and the payload
            bits that fit. The 4- and 6-bit formats always saturate, reject NaN, and give NumPy arrays.

    Example:
        >>> sb.cast([0.1, 1e6], "fp16", saturate=True).tolist()
        [0.0999755859375, 65504.0]
    """
    check_choice("saturate", plain(saturate), (False, True))
    name = dtype.__name__ if isinstance(dtype, type) else type_name(dtype).strip().lower()
    is_packed = name == packed.TYPE_NAME and not isinstance(dtype, str)
    format = E2M1 if is_packed else E8M0 if name in (E8M0.name, E8M0.type_name) else as_format(dtype)
    if format.scale:
        raise BadValue(f"{format} needs scales beside its values; sb.quantize makes both")
    values = to_numbers(x, "x")
    if isinstance(rounding, str) and rounding in stochastic.MODES:
        values = stochastic.rounded(round_to(values, FP64, "toward_zero"), format, rounding, random_bits, random_width)
        rounding = "nearest_even"
    elif random_bits is not None or random_width is not None:
        raise BadValue(
            f"random_bits are for stochastic rounding, not {rounding!r:.40}; choose {listed(stochastic.MODES)}"
        )
    if format == E8M0:
        result = to_e8m0(values, as_rounding(rounding), bool(saturate))
    else:
        result = round_to(values, format, as_rounding(rounding), bool(saturate))
    if is_packed:
        return packed.packed(result, x.device if is_tensor(x) else "cpu")
    return like(result) if format.specials == "none" else like(result, x)


@in_default_fp_state
def to_e8m0(x: Array, rounding: Rounding, saturate: bool) -> Array:
    """Round magnitudes to powers of two. A tie goes up, as in PyTorch, and all below 2^-127 gives that."""
    below, above = (np.abs(round_to(x, FP64, each)) for each in ("down", "up"))
    size = np.maximum(below, above) if rounding == "up" else np.minimum(below, above)
    fraction, exponent = np.frexp(np.maximum(size, 2.0**E8M0.min_exponent))
    goes_up = fraction > 0.5 if rounding == "up" else (fraction >= 0.75) & rounding.startswith("nearest")
    codes = np.where(np.isinf(size), E8M0.max_code + 1, exponent - 1 + goes_up + E8M0.bias)
    stays_finite = saturate | np.isfinite(size) & (rounding in ("down", "toward_zero"))
    codes = np.where(np.isnan(size), E8M0.max_code + 1, np.minimum(codes, E8M0.max_code + ~stays_finite))
    return np.asarray(codes, np.uint8).view(E8M0.dtype)


@in_default_fp_state
def to_numbers(x: object, name: str) -> Array:
    """Convert as `to_numpy` does, but unpack fp4, and keep large integers in a list exact."""
    array = packed.unpacked(x, name) if packed.is_packed(x) else to_numpy(x, name)
    if is_literal(x) and array.dtype == np.float64 and (np.abs(array) >= 2.0**53).any():
        return np.array(x, dtype=object)
    return array


@in_default_fp_state
def round_to(
    x: Array, target: Format, rounding: Rounding = "nearest_even", saturate: bool = False, build: str = BUILDS[0]
) -> Array:
    """Round x to the target format, into a new array."""
    source = format_of(x.dtype)
    wide = FP32 if source and FP32.holds(source) and FP32.holds(target) else FP64
    exact = x.dtype.type is np.float64 or x.itemsize <= 4
    out = np.empty_like(x, target.word, subok=False)
    room = min(x.size, _CHUNK)
    words = np.zeros(room + -room % core.MAX_LANES, wide.word)
    flags: Any = ["external_loop", "buffered", "zerosize_ok", "refs_ok"]
    modes: Any = [["readonly"], ["writeonly"]]
    with np.nditer([x, out], flags, modes, buffersize=_CHUNK) as chunks, np.errstate(all="ignore"):
        for values, codes in chunks:
            words[: len(values)].view(wide.dtype)[:] = values if exact else _to_float64(values, target, rounding)
            if target.specials == "none" and np.isnan(words.view(wide.dtype)[: len(values)]).any():
                raise BadValue(f"{target} has no NaN, and there is one among the values")
            core.encode(words, format_fields(target), ROUNDINGS.index(rounding), saturate, build)
            codes[:] = words[: len(values)]
    return out.view(target.dtype)


@in_default_fp_state
def exactly(x: Array, target: Format, name: str, advice: str) -> Array:
    """Convert x to the target format. If a value would change, raise an error that ends with `advice`."""
    if x.dtype == target.dtype:
        return x
    if target.fraction_bits:
        rounded = round_to(x, target)
    else:
        with np.errstate(all="ignore"):
            rounded = round_to(x, FP64).astype(target.dtype)
    above, below, kept = round_to(x, FP64, "up"), round_to(x, FP64, "down"), round_to(rounded, FP64)
    changed = ((above != kept) | (below != kept)) & ~np.isnan(above)
    if changed.any():
        raise BadValue(f"{name} holds {x[changed][0]}, which is not a value of {target}; {advice}")
    return rounded


@functools.cache
def format_fields(f: Format) -> tuple[int, ...]:
    """Encode a format as the integers that csrc/arithmetic/types.hpp reads."""
    specials = ("ieee", "fn", "fnuz", "none").index(f.specials)
    return f.exponent_bits, f.fraction_bits, f.bias, f.padding, specials, f.max_code


def _to_float64(x: Array, target: Format, rounding: Rounding) -> Array:
    """Convert wider numbers to float64. If a second rounding follows, round to odd, which makes it exact."""
    near, excess = _nearest_and_excess(x)
    other = np.nextafter(near, np.copysign(np.inf, excess))
    if target != FP64:
        move = near.view(np.uint64) & 1 == 0
    elif rounding == "nearest_even":
        return near
    elif rounding == "nearest_away":
        move = (np.abs(excess) == 0.5) & (np.abs(other) > np.abs(near))
    else:
        move = {"up": excess > 0, "down": excess < 0, "toward_zero": np.abs(other) < np.abs(near)}[rounding]
    return np.where(move & (excess != 0), other, near)


def _nearest_and_excess(x: Array) -> tuple[Array, Array]:
    """Return the nearest float64, and x's offset from it: 0 if exact, ±0.5 for a tie, and otherwise ±0.25."""
    if x.dtype == object:
        pairs = np.array([_place(number) for number in x])
        return pairs[:, 0].copy(), pairs[:, 1]
    near = x.astype(np.float64)
    if x.dtype.kind == "f":
        rest = np.where(np.isfinite(x), x - near, 0)
    else:
        rest = ((x >> 32 << 32).astype(np.float64) - near) + (x & 0xFFFFFFFF)
    side = np.sign(rest).astype(np.float64)
    tie = np.isfinite(near) & (2 * rest == np.nextafter(near, side * np.inf) - near)
    return near, side * np.where(tie, 0.5, 0.25)


def _place(number: Any) -> tuple[float, float]:
    """`_nearest_and_excess` for one Python number."""
    number = int(number) if isinstance(number, np.integer) else number
    try:
        near = float(number)
    except ValueError:  # a signalling Decimal
        near = math.nan
    except OverflowError:
        near = math.inf if number > 0 else -math.inf
    if math.isnan(near) or near == number:
        return near, 0.0
    side = 1 if number > near else -1
    other = math.nextafter(near, side * math.inf)
    tie = math.isfinite(near) and math.isfinite(other) and number == (Fraction(near) + Fraction(other)) / 2
    return near, side * (0.5 if tie else 0.25)
