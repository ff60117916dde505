"""Builds that Python cannot load here: Arm's under an emulator, and this CPU's under sanitizers."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from samebits.compiled import BUILDS
from samebits.engines import cpu, reference
from samebits.engines.product import Coded
from samebits.formats.format import BF16, E4M3, FP16, ROUNDINGS
from samebits.gemm.shapes import arrange
from tests.helpers import DISTINCT_UNITS, KINDS, assert_same_bits, bits, hard_inputs, label, seeded

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.skipif(
    not os.environ.get("SAMEBITS_STANDALONE"), reason="SAMEBITS_STANDALONE is not set; these build the core again"
)


def numbers(*values):
    return np.array(values, np.int64).tobytes()


def format_bytes(f):
    return numbers(
        f.exponent_bits, f.fraction_bits, f.bias, f.padding, ["ieee", "fn", "fnuz"].index(f.specials), f.max_code
    )


def operand_bytes(x):
    low, high = np.lib.array_utils.byte_bounds(x.words)
    data = np.ctypeslib.as_array((np.ctypeslib.as_ctypes_type(np.uint8) * (high - low)).from_address(low)).tobytes()
    batch, row, column = (0, *x.words.strides)[-3:]
    head = numbers(row, column, x.words.itemsize, batch) + format_bytes(x.format)
    return head + numbers(len(data)) + data + numbers(x.words.ctypes.data - low)


def product_bytes(p):
    u, s = p.unit, p.unit.sum
    return b"".join(
        [
            numbers(s.block, s.alignment_bits, s.exponent_floor, s.result_bits, ROUNDINGS.index(s.rounding)),
            *map(format_bytes, (*u.adder_formats, u.accumulator)),
            numbers(u.k, getattr(u.arithmetic, "run", 0), *(1, *p.d.words.shape)[-3:], p.a.words.shape[-1]),
            *map(operand_bytes, (p.a, p.b, p.d, p.c)),
            numbers(1) + operand_bytes(p.bias) if p.bias else numbers(0),
            numbers(p.saturates),
        ]
    )


@pytest.fixture(scope="module")
def cases():
    """The input of every case, and each one's name and expected result."""
    stream, expected = [], []
    layouts = [np.ascontiguousarray, lambda x: x.mT.copy().mT, lambda x: x[..., ::-1, :], lambda x: x[..., ::-1]]
    for unit in DISTINCT_UNITS:
        for kind in KINDS:
            rng = seeded(kind, label(unit))
            for m, k, n, batch in [
                (*rng.integers(1, [4, 70, 7]), ()),
                (1, 19, 2, (5,)),
                (*rng.integers(1, [30, 300, 90]), ()),
            ]:
                a, b, c = (layouts[rng.integers(4)](bits(x)) for x in hard_inputs(kind, rng, unit, m, k, n, batch))
                start, out = (
                    Coded(c, unit.accumulator),
                    [unit.accumulator, BF16, FP16, E4M3][max(rng.integers(-6, 4), 0)],
                )
                _, product = arrange(unit, a, b, start, None if out == unit.accumulator else start, out)
                product.d.words[...] = 0x55
                stream.append(product_bytes(product))
                reference.run(product, 1) if m * n * k < 1500 else cpu.run(BUILDS[0], product, 1)
                expected.append((f"{label(unit)} {kind} {m}x{k}x{n} {out}", product.d.words))
    return b"".join(stream), expected


def build(folder, *options):
    subprocess.run(["cmake", "-S", ROOT, "-B", folder, "-DCMAKE_BUILD_TYPE=Release", *options], check=True)
    subprocess.run(["cmake", "--build", folder, "--parallel", "4"], check=True)
    return folder / "standalone"


def assert_gives_the_expected_bits(command, cases):
    stream, expected = cases
    output, at = subprocess.run(command, input=stream, stdout=subprocess.PIPE, check=True).stdout, 0
    for name, d in expected:
        assert_same_bits(np.frombuffer(output, d.dtype, d.size, at).reshape(d.shape), d, f"{command[-1]} {name}")
        at += d.nbytes
    assert at == len(output)


def test_arm_under_qemu(cases, tmp_path):
    cross = [
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
        "-DCMAKE_EXE_LINKER_FLAGS=-static",
    ]
    program = build(tmp_path, *cross)
    for name in ("neon", "baseline"):
        assert_gives_the_expected_bits(["qemu-aarch64", program, name], cases)


def test_clang_with_sanitizers(cases, tmp_path):
    flags = "-DCMAKE_CXX_FLAGS_RELEASE=-O1 -fsanitize=address,undefined -fno-sanitize-recover=all"
    program = build(tmp_path, "-DCMAKE_CXX_COMPILER=clang++", flags)
    for name in BUILDS:
        assert_gives_the_expected_bits([program, name], cases)
