"""The host's side of a launch: the C++ launcher with a made-up driver, and shortcuts with a made-up kernel."""

import ctypes
import struct
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p

import pytest

from samebits.compiled import core
from samebits.runtime import cuda
from samebits.runtime.functions import MapLayout
from samebits.tile import tuning
from samebits.tile.launches import shortcuts
from samebits.tile.launches.tensors import Launcher

CONTEXT, FUNCTION = 77, 88
MAP = MapLayout(1, 2, [64, 3], [128], [32, 3], 3, 3)


class Driver:
    def __init__(self, current=CONTEXT, status=0):
        self.calls, self.current, self.status = [], current, status
        longs, words = POINTER(c_uint64), POINTER(c_uint32)
        self.functions = [
            CFUNCTYPE(c_int, c_int, POINTER(c_char_p))(self.name),
            CFUNCTYPE(c_int, POINTER(c_size_t))(lambda found: found.__setitem__(0, self.current) or 0),
            CFUNCTYPE(c_int, c_size_t)(lambda context: self.calls.append(("push", context)) or 0),
            CFUNCTYPE(c_int, c_void_p)(lambda _: self.calls.append(("pop",)) or 0),
            CFUNCTYPE(c_int, longs, c_int, c_uint32, c_size_t, longs, longs, words, words, *[c_int] * 4)(self.encode),
            CFUNCTYPE(c_int, c_void_p, c_size_t, POINTER(longs), c_void_p)(self.launch),
        ]

    def name(self, status, found):
        found[0] = b"CUDA_ERROR_MADE_UP"
        return 0

    def encode(self, made, type, rank, address, sizes, strides, box, steps, *flags):
        made[0] = address + 1
        self.calls.append(("encode", type, sizes[:rank], strides[: rank - 1], box[:rank], steps[:rank], *flags))
        return ctypes.addressof(made.contents) % 64

    def launch(self, configuration, function, parameters, extra):
        *_, stream, attributes, count = struct.unpack("7IPPI", ctypes.string_at(configuration, 52))
        self.configuration = ctypes.string_at(configuration, 28), count, ctypes.string_at(attributes, 72)
        self.calls.append(("launch", stream, function, parameters[0][:2], parameters[1][:3], parameters[2][0]))
        return self.status

    def bound(self, maps=(MAP,)):
        addresses = [ctypes.cast(each, c_void_p).value for each in self.functions]
        return core.Launch(
            addresses,
            CONTEXT,
            FUNCTION,
            132,
            384,
            4096,
            True,
            [struct.pack("2Q", 0, 5), struct.pack("3Q", 0, 6, 7)],
            maps,
        )


def test_each_launch_gets_its_own_addresses_and_maps():
    launch = (driver := Driver()).bound()
    launch.start(9, [16, 2**47])
    launch.start(10, [32, 48])
    encoded = "encode", 2, [64, 3], [128], [32, 3], [1, 1], 0, 3, 3, 0
    assert driver.calls == [
        encoded,
        ("launch", 9, FUNCTION, [16, 5], [2**47, 6, 7], 2**47 + 1),
        encoded,
        ("launch", 10, FUNCTION, [32, 5], [48, 6, 7], 49),
    ]


def test_the_configuration_is_the_one_that_nvidias_bindings_make():
    pytest.importorskip("cuda.bindings.driver")
    made = cuda.configuration([132], [384], 4096, 9, early=True)
    *_, stream, attributes, count = struct.unpack("7IPPI", ctypes.string_at(made.getPtr(), 52))
    (driver := Driver()).bound().start(stream, [16, 32])
    assert driver.configuration == (ctypes.string_at(made.getPtr(), 28), count, ctypes.string_at(attributes, 72))
    assert driver.calls[-1][:2] == ("launch", 9)


def test_a_failed_launch_is_named_and_restores_the_threads_context():
    with pytest.raises(RuntimeError, match="cuLaunchKernelEx gave CUDA_ERROR_MADE_UP"):
        (driver := Driver(current=0, status=1)).bound().start(9, [16, 32])
    assert (driver.calls[0], driver.calls[-1]) == (("push", CONTEXT), ("pop",))


def test_the_launcher_refuses_what_does_not_match():
    for wrong in (MAP._replace(array=2), MAP._replace(strides=[]), MAP._replace(box=[1])):
        with pytest.raises(ValueError, match="does not match"):
            Driver().bound([wrong])
    with pytest.raises(ValueError, match="one address"):
        Driver().bound().start(9, [16])


class Copying(Launcher):
    def __init__(self, size):
        self.size = size

    def start(self, addresses):
        ctypes.memmove(addresses[1], addresses[0], self.size)


def copied(x, out=None):
    out = x.new_empty(x.shape) if out is None else out
    (launcher := Copying(x.nbytes))([x, out])
    shortcuts.note(launcher, [x, out], frozenset([1]))
    return out


def runs_of(function, *calls):
    """Return how many of the calls ran the function, after checking their results."""
    runs = []

    def counted(*arguments):
        runs.append(arguments)
        return function(*arguments)

    for arguments in calls:
        got, expected = shortcuts.called(counted, *arguments), function(*arguments)
        assert (got.tolist(), got.stride(), got.dtype) == (expected.tolist(), expected.stride(), expected.dtype)
    return len(runs)


def test_a_call_of_views_and_launches_runs_once_for_each_layout(torch):
    def function(x, y, second):
        return copied(copied((y if second else x).view(-1))).view(x.shape).T

    def pair(*shape):
        return torch.randn(shape), torch.randn(shape)

    assert runs_of(function, *[(*pair(2, 4), second) for second in (False, True) * 3], (*pair(4, 2), True)) == 3
    with tuning():
        assert runs_of(function, *[(*pair(2, 4), True)] * 2) == 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: copied(x + y),
        lambda x, y: copied(x) + y,
        lambda x, y: copied(x[4:]),
        lambda x, y: copied(x)[:4],
        lambda x, y: copied(x)[4:],
        lambda x, y: copied(x, y),
        lambda x, y: copied(x[:4], y.clone()[4:]),
    ],
)
def test_any_other_work_leaves_no_shortcut(torch, function):
    assert runs_of(function, *[(torch.randn(8), torch.randn(8)) for _ in range(3)]) == 3


def test_arguments_at_one_address_are_not_confused(torch):
    x, y = torch.randn(8), torch.randn(8)
    assert runs_of(lambda first, _: copied(first), (x, x), (x, y), (y, x), (y, y)) == 2
