"""The engine as a guest in someone else's process."""

import contextlib
import ctypes
import ctypes.util
import platform
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import samebits as sb
from samebits.compiled import BUILDS
from tests.helpers import KINDS, assert_same_bits, hard_inputs, seeded


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120, check=True).stdout


def mxcsr(value=None):
    libm, environment = ctypes.CDLL(ctypes.util.find_library("m")), (ctypes.c_uint32 * 8)()
    libm.fegetenv(environment)
    if value is not None:
        environment[7] = value
        libm.fesetenv(environment)
    return environment[7] & ~0x3F


@contextlib.contextmanager
def fp_state(value):
    before = mxcsr()
    mxcsr(value)
    try:
        yield
    finally:
        mxcsr(before)


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="sets x86's MXCSR through glibc")
@pytest.mark.parametrize(
    "state", [0x9FC0, 0x3F80, 0x5F80, 0xFFC0], ids=["flush", "down", "up", "flush and toward zero"]
)
def test_the_callers_floating_point_state_changes_nothing_and_is_kept(state):
    units = [sb.unit("h100", "bf16"), sb.unit("h100", "e5m2", instruction="mma", accumulator="fp16")]
    cases = [(u, *hard_inputs(kind, seeded(kind), u, 20, 40, 30)) for u in units for kind in KINDS]
    large = hard_inputs("tiny", seeded(), units[0], 300, 300, 300)

    def results():
        yield sb.mma(*large, unit=units[0], threads=2)
        yield sb.cast([2**62 + 1, 1e-320], "fp64", rounding="up")
        for unit, a, b, c in cases:
            yield from (sb.cast(c, "fp64"), sb.cast(c, "bf16"), sb.trace(a[0], b[:, 0], c[0, 0], unit=unit).result)
            for build in BUILDS:
                yield sb.mma(a, b, c, unit=unit, engine=build)
                yield sb.matmul(a, b, gpu=unit, bias=c, engine=build)

    expected = list(results())
    with fp_state(state):
        got, after = list(results()), mxcsr()
    assert after == state
    for x, y in zip(got, expected, strict=True):
        assert_same_bits(x, y)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("shapes", [((4096, 10**9), (10**9, 4096)), ((8, 1, 10**13), (8, 10**13, 1))])
def test_ctrl_c_stops_a_product_that_would_take_days(threads, shapes):
    """The signal comes from another Python thread, which can only run if the GIL is released."""
    code = f"""
import os, signal, threading, numpy as np, samebits as sb
signal.signal(signal.SIGINT, signal.default_int_handler)
a, b = (np.broadcast_to(np.float16(1), shape) for shape in {shapes})
timer = threading.Timer(0.3, os.kill, (os.getpid(), {signal.SIGINT.value}))
try:
    timer.start()
    sb.matmul(a, b, gpu="h100", threads={threads})
except KeyboardInterrupt:
    timer.join()
    print(threading.active_count(), sb.matmul(a[..., :3], b[..., :3, :], gpu="h100").flat[0])
"""
    assert python(code) == "1 3.0\n"


def test_calls_from_several_threads():
    unit = sb.unit("a100", "fp16")
    cases = [hard_inputs(kind, seeded(kind), unit, 200, 300, 200) for kind in KINDS]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda case: sb.mma(*case, unit=unit, threads=2), cases))
    for case, result in zip(cases, results, strict=True):
        assert_same_bits(result, sb.mma(*case, unit=unit, threads=1))


def test_when_no_thread_can_be_started(monkeypatch):
    unit = sb.unit("a100", "fp16")
    case = hard_inputs("normal", seeded(), unit, 300, 300, 300)
    expected = sb.mma(*case, unit=unit)

    def refuse(self):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert_same_bits(sb.mma(*case, unit=unit, threads=4), expected)


def test_after_a_fork():
    code = """
import os, numpy as np, samebits as sb
a = np.ones((400, 400), np.float16)
sb.matmul(a, a, gpu="h100", threads=2)
if os.fork():
    os.wait()
else:
    print(sb.matmul(a, a, gpu="h100", threads=2).min())
"""
    assert python(code) == "400.0\n"


def test_an_operand_with_more_than_2_to_the_31_elements():
    """Its zeros are never written, so they take no memory."""
    unit = sb.unit("h100", "e4m3")
    rows, b, _ = hard_inputs("normal", seeded(), unit, 3, 1 << 15, 1)
    a, places = np.zeros(((1 << 16) + 1, 1 << 15), np.uint8).view(rows.dtype), [0, 1 << 15, 1 << 16]
    a[places] = rows
    d = sb.mma(a, b, unit=unit)
    assert_same_bits(d[places], sb.mma(rows, b, unit=unit))
    assert np.count_nonzero(d) == 3


def test_import_loads_nothing_heavy():
    loaded = python("import sys, samebits; print(*sys.modules)").split()
    assert "samebits" in loaded
    assert not {"ml_dtypes", "torch", "typer", "rich", "safetensors"} & set(loaded)
