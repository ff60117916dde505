"""AMD's recordings, and the figures that others published for Apple's units."""

import json

import numpy as np
import pytest

import samebits as sb
from samebits.compiled import BUILDS
from samebits.formats.format import FP32
from tests.helpers import ALL_UNITS, assert_same_bits, bits, from_hex

ENGINES = ["reference", *BUILDS]


def mi300x(recordings):
    for case in json.loads((recordings / "mi300x.json").read_text())["cases"]:
        a, b = (from_hex(case[name], FP32) for name in "ab")
        unit = sb.unit("mi300x", case["a_format"], b_dtype=case["b_format"], k=len(a))
        yield case, unit, *(x if unit.a.padding else sb.cast(x, f) for x, f in ((a, unit.a), (b, unit.b)))


def rdna(recordings):
    """A v_dot2 or v_dot4 is one step of the matrix unit, with one group."""
    for case in json.loads((recordings / "rdna.json").read_text())["cases"]:
        instruction = "wmma_w32" if case.get("wave") == 32 else "wmma"
        unit = sb.unit(case["arch"], case["a_format"], b_dtype=case["b_format"], instruction=instruction)
        a, b = from_hex(case["a"], unit.a), from_hex(case["b"], unit.b)
        yield case, unit if "wmma" in case["instruction"] else unit.replace(k=len(a)), a, b


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("source", "count"), [(mi300x, 74), (rdna, 76)])
def test_amds_recordings(recordings, source, count, engine):
    cases = list(source(recordings))
    assert len(cases) >= count
    for case, unit, a, b in cases:
        c, d = (from_hex(case[name], FP32)[0] for name in "cd")
        assert_same_bits(sb.mma(a, b, c, unit=unit, engine=engine), d, case)


def test_amd_units_called_published_have_a_recording(recordings):
    checked = {unit for source in (mi300x, rdna) for _, unit, _, _ in source(recordings)}
    assert [u for u in ALL_UNITS if u.evidence == "published" and u.instruction != "mma" and u not in checked] == []


@pytest.mark.parametrize("engine", ENGINES)
def test_cdna3_keeps_32_bits_and_then_cuts_to_31(engine):
    unit = sb.unit("mi300x", "fp16", k=8)
    a, b = (
        from_hex("bb54 414b 32fa b7cf 3b00 bcb6 8000 3f70", unit.a),
        from_hex("0 0 baa3 3de0 35e3 4209 b765 b3fb", unit.b),
    )
    assert bits(sb.mma(a, b, 2.0**20, unit=unit, engine=engine)) == 0x497FFFB7


def sareks_inputs():
    state, draws = 12345, []
    for i in range(3 * 65536):
        state = (state * 1103515245 + 12345) % 2**32
        exponent = (state >> 19 & 31) % 21 - 10 if i % 3 == 2 else (state >> 19 & 15) % 11 - 5
        draws.append((1024 + (state >> 7 & 1023)) * 2.0 ** (exponent - 10) * (-1 if state & 64 else 1))
    return (np.float16(draws[i::3]).reshape(1024, 8, 8) for i in range(3))


def test_the_m4_unit_gives_sareks_counts():
    """SAREK counted the M4's outputs that equal each of its models; our unit must give the same counts."""
    a, b, c = sareks_inputs()
    p = [np.float32(a[:, :, k, None]) * np.float32(b[:, None, k, :]) for k in range(8)]

    def chain(terms, through=np.float32):
        total = terms[0]
        for term in terms[1:]:
            total = through(np.float32(total) + np.float32(term))
        return total

    single = sb.mma(a, b, np.float32(c), unit=sb.unit("m4", "fp16"))
    pairwise = ((p[0] + p[1]) + (p[2] + p[3])) + ((p[4] + p[5]) + (p[6] + p[7]))
    exact = np.float64(a) @ np.float64(b) + np.float64(c)
    models = [chain([c, *p]), chain([*p, c]), pairwise + np.float32(c), exact]
    assert [np.count_nonzero(single == model) for model in models] == [65536, 51850, 34914, 538]

    half = sb.mma(a, b, c, unit=sb.unit("m4", "fp16", accumulator="fp16"))
    halves = [chain(p[i : i + 4], np.float16) for i in (0, 4)]
    models = [chain([c, *p], np.float16), chain([*halves, c], np.float16)]
    assert [np.count_nonzero(half == model) for model in models] == [65520, 32712]


@pytest.mark.parametrize("engine", ENGINES)
def test_forges_vector_for_the_m5(engine):
    b = np.zeros(16, np.float16)
    b[[0, 1, 2, 3, 8, 10]] = 2.0**-24
    assert sb.mma([1] * 16, b, 1, unit=sb.unit("m5", "fp16"), engine=engine) == 1 + 8 * 2.0**-24
