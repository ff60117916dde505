"""Layouts: the table against the PTX manual's wording, and the experiment against the table."""

import numpy as np
import pytest

import samebits as sb
from samebits.devices.device import DeviceError
from samebits.devices.forms import forms, known_layout
from samebits.devices.instruction import Instruction, find_layout
from samebits.units.layout import Fragment
from tests.devices.registers import Registers, unit_for
from tests.helpers import assert_same_bits, bits, hard_inputs, seeded

FORMS = {form.name: form for form in forms()}
FP16 = FORMS["mma m16n8k16 fp16 x fp16 + fp32"]


def name(form):
    return form.name


# The manual's g is groupID, t is threadID_in_group, and i numbers a lane's elements.
MANUAL = {
    "mma m16n8k16 fp16 x fp16 + fp32": (
        lambda g, t, i: (g if i < 2 or 4 <= i < 6 else g + 8, t * 2 + (i & 1) + (8 if i >= 4 else 0)),
        lambda g, t, i: (t * 2 + (i & 1) + (8 if i >= 2 else 0), g),
    ),
    "mma m16n8k8 bf16 x bf16 + fp32": (
        lambda g, t, i: (g if i < 2 else g + 8, t * 2 + (i & 1)),
        lambda g, t, i: (t * 2 + i, g),
    ),
    "mma m16n8k8 tf32 x tf32 + fp32": (
        lambda g, t, i: (g if i in (0, 2) else g + 8, t if i < 2 else t + 4),
        lambda g, t, i: (t if i == 0 else t + 4, g),
    ),
    "mma m16n8k32 e4m3 x e5m2 + fp16": (
        lambda g, t, i: (g if i < 4 or 8 <= i < 12 else g + 8, t * 4 + (i & 3) + (16 if i >= 8 else 0)),
        lambda g, t, i: (t * 4 + (i & 3) + (16 if i >= 4 else 0), g),
    ),
}


@pytest.mark.parametrize("form", MANUAL)
def test_the_table_is_the_manuals(form):
    rules = (*MANUAL[form], lambda g, t, i: (g if i < 2 else g + 8, t * 2 + (i & 1)))
    for fragment, rule in zip(known_layout(FORMS[form])[0], rules, strict=True):
        _, first, second = fragment.places.values()
        for lane, i in np.ndindex(first.shape):
            assert (first[lane, i], second[lane, i]) == rule(lane >> 2, lane % 4, i)


def test_every_known_layout_covers_its_matrices_and_is_its_own_formulas():
    for form in filter(known_layout, forms()):
        sizes = (form.m * form.k, form.k * form.n, form.m * form.n)
        for fragment, size in zip(known_layout(form)[0], sizes, strict=True):
            assert len({*zip(*(x.flat for x in fragment.places.values()), strict=True)}) == size * form.products
            lane, e = np.indices(fragment.places["product"].shape)
            for axis, formula in fragment.formulas().items():
                assert (eval(formula, {"lane": lane, "e": e}) == fragment.places[axis]).all()


def test_a_table_that_is_no_formula_says_so():
    rows = np.array([[0], [1], [3], [2]])
    assert Fragment({"product": 0 * rows, "row": rows, "k": 0 * rows}, 1).formulas() == {"row": None, "k": "0"}


@pytest.mark.parametrize(("gpu", "back_end", "count"), [("hopper", "cuda", 8), ("cdna3", "hip", 2), ("m4", "metal", 1)])
def test_the_experiment_finds_the_known_layouts(gpu, back_end, count):
    machine = Registers(gpu, back_end)
    own = (f for f in machine.forms() if known_layout(f) and unit_for(f, machine.units) and f.instruction != "wmma")
    some = {(form.shape, form.formats.a.word): form for form in own}.values()
    assert len(some) >= count
    for form in some:
        assert find_layout(machine, form) == known_layout(form)[0], form.name


def test_a_layout_that_no_manual_has_still_gives_the_instructions_bits():
    rng, (a, b, d) = seeded("layout"), known_layout(FP16)[0]
    slots = rng.permutation(128).reshape(32, 4)
    shuffled = Fragment({axis: x.flat[slots] for axis, x in d.places.items()}, 1)
    device = Instruction(Registers(layout=known_layout(FP16)[0]._replace(d=shuffled)), FP16)
    assert (device.layout.d != d, device.layout.d.formulas()["row"]) == (True, None)
    unit = sb.unit("h100", "fp16")
    a, b, c = hard_inputs("wide range", rng, unit, 32, 16, 16, (3,))
    assert_same_bits(device.run(bits(a), bits(b), bits(c)), bits(sb.mma(a, b, c, unit=unit)))


def test_an_instruction_that_multiplies_nothing():
    machine = Registers()
    machine.issue = lambda form, a, b, c: c
    with pytest.raises(DeviceError, match="do not hold the operands"):
        Instruction(machine, FP16)
