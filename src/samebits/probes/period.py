"""The instruction's K of a device that takes sums of any length."""

from collections.abc import Iterator

from samebits.devices.device import Device, DeviceError, Dots, same_or_nan
from samebits.probes.inputs import Source
from samebits.units.arithmetic import MAX_K

LONG = 1024
"""No sum that tests a chain is much longer than this, or than two instructions."""

_PERIODS = [*range(1, 129), *range(132, MAX_K + 1, 4)]
_BEYOND_ANY_BLOCK = 160


def find_period(device: Device, source: Source) -> int | None:
    """The least K at which a sum can be cut, and carried on in another call, with no change to its bits."""
    for k in _PERIODS if device.takes_c else _PERIODS[:128]:
        try:
            if all(_cuts(device, k, dots) for dots in _trials(device, source, k)):
                return k
        except DeviceError:  # it takes no such length
            continue
    return None


def _trials(device: Device, source: Source, k: int) -> Iterator[Dots]:
    """Few at first, since most lengths fail at once."""
    short = 2 * k if device.takes_c else k * (1 + -(-_BEYOND_ANY_BLOCK // k))
    long = k << max(1, (LONG // k).bit_length() - 1)

    def dense(count: int, length: int) -> Dots:
        return Dots.joined(Dots.of(source.hard((count, 1, 1), length, kind)) for kind in ("cancelling", "wide range"))

    yield dense(4, short)
    yield dense(8, long)
    yield source.dots(128, short)
    yield Dots.joined([source.dots(max(256, (1 << 15) // short), short), source.corners(short)[::2]])
    yield source.dots(128, short + k)
    yield Dots.joined([source.dots(48, long), source.zeros(long)[::7]])


def _cuts(device: Device, k: int, dots: Dots) -> bool:
    """With no c to carry a sum on, the part that is cut off must be zeros."""
    first, rest = Dots(dots.a[:, :k], dots.b[:, :k], dots.c), Dots(dots.a[:, k:], dots.b[:, k:], dots.c)
    if device.takes_c:
        rest = Dots(rest.a, rest.b, device.dots(first))
    else:
        first.a[:] = first.b[:] = 0
    return bool(same_or_nan(device.dots(dots), device.dots(rest), device.formats.accumulator).all())
