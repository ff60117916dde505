"""Each family of generated kernels compiles to the instruction that it is meant to."""

import re

import pytest

from samebits.devices import hip
from samebits.probes.doctor import forms_for, machine_code


def compiled(target, name):
    pytest.importorskip("cuda.bindings.nvrtc")
    problem, opcodes = machine_code(target, next(form for form in forms_for(target) if form.name.startswith(name)))
    if not problem and opcodes is None:
        pytest.skip("no nvdisasm")
    return problem or " ".join(opcodes)


@pytest.mark.parametrize(
    ("target", "name", "expected"),
    [
        ("sm_75", "mma m16n8k8 fp16", r"HMMA.1688.F32"),
        ("sm_75", "mma m8n8k4 fp16", r"(HMMA.884\S+ ?){4}"),
        ("sm_75", "wmma m16n16k16 fp16", r"(HMMA.1688.F32 ?){4}"),
        ("sm_75", "mma m16n8k16 bf16", r"does not compile: .*sm_80.*"),
        ("sm_80", "mma m16n8k8 tf32", r"HMMA.1688.F32.TF32"),
        ("sm_80", "wmma m8n8k4 fp64", r"DMMA.884"),
        ("sm_86", "wmma m32n8k16 bf16", r"(HMMA.16816.F32.BF16 ?){2}"),
        ("sm_89", "mma m16n8k32 e4m3 x e5m2", r"QMMA.16832.F32.E4M3.E5M2"),
        ("sm_89", "wgmma m64n8k16 fp16", r"does not compile: .*"),
        ("sm_90", "mma m16n8k32 e4m3", r"(F2FP\S+ |HMMA.16816.F32 |FADD ?)+"),
        ("sm_90", "wgmma m64n8k16 bf16", r"HGMMA.64x8x16.F32.BF16"),
        ("sm_90", "wgmma m64n8k32 e5m2", r"QGMMA.64x8x32.F32.E5M2.E5M2"),
        ("sm_90", "fma m1n1k1 fp32", r"FFMA"),
        ("sm_100", "mma m16n8k16 fp16 x fp16 + fp16", r"HMMA.16816.F16"),
        ("sm_120", "mma m16n8k32.kind::f8f6f4 e2m1 x e3m2", r"QMMA.16832.F32.E2M1.E3M2"),
    ],
)
def test_cuda(target, name, expected):
    assert re.fullmatch(expected, compiled(target, name))


@pytest.mark.parametrize(
    ("target", "name", "expected"),
    [
        ("gfx90a", "mfma m16n16k16 fp16", "v_mfma_f32_16x16x16f16"),
        ("gfx90a", "mfma m32n32k8 bf16", "v_mfma_f32_32x32x8bf16_1k"),
        ("gfx90a", "mfma_legacy m16n16k8", "v_mfma_f32_16x16x8bf16"),
        ("gfx90a", "mfma m16n16k4 fp64", "v_mfma_f64_16x16x4f64"),
        ("gfx942", "mfma m16n16k8 tf32", "v_mfma_f32_16x16x8_xf32"),
        ("gfx942", "mfma m32n32k2 fp32", "v_mfma_f32_32x32x2_f32"),
        ("gfx942", "mfma m16n16k32 e4m3fnuz x e5m2fnuz", "v_mfma_f32_16x16x32_fp8_bf8"),
        ("gfx950", "mfma m16n16k32 bf16", "v_mfma_f32_16x16x32_bf16"),
        ("gfx950", "mfma m32n32k16 e5m2 x e5m2", "v_mfma_f32_32x32x16_bf8_bf8"),
    ],
)
def test_hip(target, name, expected):
    pytest.importorskip("ziglang")
    form = next(form for form in forms_for(target) if form.name.startswith(name))
    assert machine_code(target, form) == ("", [expected])
    assembly, code = hip.compiled(form, target)
    assert (code[:4], code[8]) == (b"\x7fELF", 3)  # the ABI version of code objects of version 5
    assert set(re.findall(r"private_segment_fixed_size: (\d+)", assembly)) == {"0"}


def test_hip_refuses_what_a_chip_lacks():
    pytest.importorskip("ziglang")
    assert machine_code("gfx90a", forms_for("gfx90a")[0])[0].startswith("does not compile: ")
