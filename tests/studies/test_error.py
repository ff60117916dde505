import numpy as np

import samebits as sb
from samebits.studies.error import Losses, break_down


def test_each_stage_gets_its_own_error():
    a, b = np.array([1 + 2.0**-20, 2.0**-12, 2.0**-12]), np.array([1, 1, 2.0**-14])
    errors = break_down(a, b, sb.unit("v100", "fp16"), dtype="fp16").errors
    assert [part.max_error for part in errors.values()] == [
        2.0**-20,
        2.0**-26,
        2.0**-12,
        2.0**-20 + 2.0**-26 + 2.0**-12,
    ]
    assert errors["accumulation"].relative_error == 2.0**-26 / (a @ b)


def test_flushed_and_overflowed_are_counted():
    a = np.array([[1e-9, 1, 0], [1e6, 1, 1], [0, 6e4, 6e4], [0, 0, 1e-4]])
    b = np.array([[1, 0], [1, 1e-6], [1, 1e-4]])
    found = break_down(a, b, sb.unit("h100", "fp16"), dtype="fp16")
    assert found.losses == {
        "entries of A": Losses(12, 1, 1),
        "entries of B": Losses(6, 0, 0),
        "terms": Losses(24, 1, 2),
        "sums": Losses(8, 0, 0),
        "outputs": Losses(8, 1, 1),
    }
    assert found.left_out == 3
    assert break_down(a, b, sb.unit("mi250", "fp16"), dtype="fp16").losses["entries of B"] == Losses(6, 1, 0)


def test_saturation_and_the_units_own_products_count_too():
    def study(value, gpu, dtype, **options):
        return break_down(np.full((2, 2), value), np.full((2, 2), value), sb.unit(gpu, dtype), dtype=dtype, **options)

    assert study(30, "h100", "fp16", out_dtype="e4m3").losses["outputs"] == Losses(4, 0, 4)
    assert study(1e5, "b200", "nvfp4").losses["entries of A"] == Losses(4, 0, 4)
    assert study(6.5, "b200", "e2m1").losses["entries of A"] == Losses(4, 0, 0)
    assert study(1e-25, "mi250", "bf16").losses["terms"] == Losses(8, 8, 0)
    huge = study(1e25, "mi300x", "bf16")
    assert (huge.losses["terms"], huge.errors["total"].max_error) == (Losses(8, 0, 8), None)
