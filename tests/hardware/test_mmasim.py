"""Agreement with PyPI's mmasim on 100,000 hard vectors for every unit that both have.

It takes some minutes, so it runs only with SAMEBITS_MMASIM=1.
"""

import os

import numpy as np
import pytest

import samebits as sb
from samebits.formats.arrays import like, to_numpy
from samebits.formats.format import E2M1, E8M0, FP32, TF32
from tests.helpers import ALL_UNITS, KINDS, assert_same_bits, bits, hard_case, label, seeded

pytestmark = pytest.mark.skipif(not os.environ.get("SAMEBITS_MMASIM"), reason="SAMEBITS_MMASIM is not set")

ARCHITECTURES = {
    **{name.lower(): name for name in ("Volta", "Turing", "Ampere", "Hopper", "Blackwell", "CDNA1", "CDNA2", "CDNA3")},
    "ada": "Ada Lovelace",
    "rtx-blackwell": "RTX Blackwell",
}
NAMES = {
    "float64": "f64",
    "float32": "f32",
    "float16": "f16",
    "bfloat16": "bf16",
    "float8_e4m3fnuz": "fp8",
    "float8_e5m2fnuz": "bf8",
}


def both_have(u):
    """mmasim has neither the ordinary cores' FMA nor the fp8 mma.sync that compilers build from fp16."""
    return u.architecture in ARCHITECTURES and u.instruction != "fma" and u.arithmetic.kind != "widened"


def name(f):
    return "tf32" if f == TF32 else NAMES.get(f.type_name) or f.type_name.split("_")[1].removesuffix("fn")


def their_instruction(u):
    from mmasim import amd, nv_ptx

    arch, a, b, d = ARCHITECTURES[u.architecture], name(u.a), name(u.b), name(u.accumulator)
    if u.instruction.startswith("mfma"):
        kind = f"{a}_{b}" if u.a.specials == "fnuz" else a.replace("tf32", "xf32")
        kind += "_1k" if (arch, a, u.instruction) == ("CDNA2", "bf16", "mfma") else ""
        shapes = [f"{d}_{n}x{n}x{u.k}{gap}{kind}" for n in (4, 16, 32) for gap in ("", "_", "_2b_", "_4b_", "_16b_")]
        return amd.MFMA(arch, next(shape for shape in shapes if shape in amd.isa_mfma.arch_mfma_suffix[arch]))
    if u.a.scale:
        kind = "mxf8f6f4" if u.k == 32 else "mxf4" if u.a.scale_block == 32 else "mxf4nvf4"
        start, scale = (
            f"k{u.k}.kind::{kind}.block{u.a.scale_block}.f32.{a}.{b}",
            "ue8m0" if u.a.scale == E8M0 else "ue4m3",
        )
        if u.instruction == "mma":
            return nv_ptx.MMABlockScale(arch, f"m16n8{start}.f32.{scale}")
        return nv_ptx.TCGen05MMABlockScale(arch, f"m128n8{start}.{scale}")
    if u.instruction == "wgmma":
        return nv_ptx.WGMMA(arch, f"m64n8k{u.k}.{d}.{a}.{b}")
    if u.instruction == "tcgen05":
        kind = {1: "f8f6f4", 2: "f16", 4: "tf32"}[u.a.word.itemsize]
        return nv_ptx.TCGen05MMA(arch, f"m64n8k{u.k}.kind::{kind}.{d}.{a}.{b}")
    small = u.k == 4 and a in ("f16", "f64")
    kind = ".kind::f8f6f4" if "none" in (u.a.specials, u.b.specials) else ""
    return nv_ptx.MMA(arch, f"{'m8' if small else 'm16'}n8k{u.k}{kind}.{d}.{a}.{b}.{d}")


def their_operand(torch, x, f, k):
    """Short formats travel in bytes: fp4 in bits 5 to 2, or two to a byte where K is 64."""
    x = np.ascontiguousarray(x.reshape(len(x), -1))
    if f.specials != "none":
        return like(x, torch.zeros(()))
    codes = bits(x)
    return torch.from_numpy(codes[:, ::2] << 4 | codes[:, 1::2] if k == 64 else codes << 2 * (f.dtype == E2M1.dtype))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("unit", [u for u in ALL_UNITS if both_have(u)], ids=label)
def test_hard_vectors(torch, unit):
    pytest.importorskip("mmasim")
    theirs = their_instruction(unit)
    for kind in KINDS:
        case = hard_case(kind, seeded(kind), unit, 1, unit.k, 1, (-(-100_000 // len(KINDS)),))
        ours, c = sb.mma(**case).ravel(), case["c"].ravel()
        operands = [their_operand(torch, case[x], getattr(unit, x), unit.k) for x in "ab"]
        scales = [their_operand(torch, case[x], FP32, 0) for x in ("scale_a", "scale_b") if x in case]
        expected = to_numpy(theirs.dpa(*operands, like(c.copy(), operands[0]), *scales), "d").copy()

        if unit.architecture == "cdna3" or "NaN" in unit.unknown:  # its word is wrong there, or nobody's is known
            both = np.isnan(ours) & np.isnan(expected)
            expected[both] = ours[both]
        if unit.a.specials == "fnuz":  # it drops an Inf or NaN in c beside a large product, in either block
            half = sb.mma(case["a"][..., :16], case["b"][:, :16], case["c"], unit=unit).ravel()
            sound = np.isfinite(half if unit.k > 16 else c)
            ours, expected = ours[sound], expected[sound]
        assert_same_bits(ours, expected, kind)
