"""Run the instructions that multiply 8-bit integers. Their registers are laid out as fp8's are."""

import itertools

import numpy as np

from samebits.devices import ptx
from samebits.devices.cuda import Cuda, target
from samebits.devices.forms import forms
from samebits.devices.instruction import Instruction
from samebits.runtime import nvrtc
from tests.helpers import seeded

LIKE_FP8 = [
    form
    for form in forms()
    if form.back_end == "cuda" and str(form.formats) == "e4m3 x e4m3 + fp32" and not form.variant
]
CASES = list(itertools.product(LIKE_FP8, ["int8", "uint8"], ["int8", "uint8"], [False, True]))


def name_of(form, a, b, saturates):
    return f"{form.instruction} {form.shape} {a} x {b}{', saturating' * saturates}"


def compiled(form, a, b, saturates, architecture="sm_90"):
    of_a, of_b = ("s8" if each == "int8" else "u8" for each in (a, b))
    types = f"{'.satfinite' * saturates}.s32.{of_a}.{of_b}"
    text = ptx.source(form).replace(".f32.e4m3.e4m3.f32", f"{types}.s32").replace(".f32.e4m3.e4m3", types)
    return nvrtc.cubin(text.replace(", 1, 1, 1;", ", 1;"), {}, target(architecture))


def device(form, a, b, saturates):
    found = Instruction(Cuda(), form)
    code = compiled(form, a, b, saturates)
    found.machine.code = lambda _: code
    return found


def inputs(form, a, b, outputs):
    """Return a, b and c. Most c lie so near a limit of int32 that a partial sum passes it, and some come back."""
    rng, (m, n) = seeded("integers", form.name, a, b, outputs), (max(form.m, 32), 16)
    tiles, operands = -(-outputs // (m * n)), []
    for shape, dtype in (((tiles, m, form.k), a), ((tiles, form.k, n), b)):
        limits = np.iinfo(dtype)
        drawn = rng.integers(limits.min, limits.max + 1, shape)
        operands.append(
            np.where(rng.random(shape) < 0.2, rng.choice([limits.min, limits.max], shape), drawn).astype(dtype)
        )
    gap = rng.integers(0, 1 << rng.choice([1, 14, 16, 18, 20, 31], (tiles, m, n)))
    return *operands, np.where(rng.random(gap.shape) < 0.5, 2**31 - 1 - gap, gap - 2**31).astype(np.int32)
