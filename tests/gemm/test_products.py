import tracemalloc

import numpy as np
import pytest

import samebits as sb
from samebits.compiled import BUILDS
from samebits.formats.format import BF16, E4M3, E5M2, FP16, FP32
from tests.helpers import KINDS, assert_same_bits, bits, hard_inputs, normal, seeded

UNIT = sb.unit("h100", "fp16")


def whole(rng, shape, dtype=np.float16):
    """Small whole numbers, whose products every unit sums exactly."""
    return rng.integers(-8, 9, shape).astype(dtype)


@pytest.mark.parametrize("engine", ["reference", *BUILDS])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((5,), (5,)),
        ((5,), (5, 3)),
        ((4, 5), (5,)),
        ((5,), (2, 5, 3)),
        ((2, 4, 5), (5,)),
        ((3, 4, 5), (5, 2)),
        ((3, 4, 5), (1, 1, 5, 2)),
        ((2, 70, 3), (3, 2)),
        ((4, 5), (3, 5, 2)),
        ((2, 1, 4, 5), (3, 5, 6)),
        ((7, 1, 11, 2, 5), (3, 1, 5, 3)),
        ((0, 5), (5, 3)),
        ((4, 5), (5, 0)),
        ((4, 0), (0, 3)),
        ((0,), (0,)),
        ((0, 4, 5), (5, 3)),
        ((3, 3), (2, 3, 0)),
        ((3, 0), (2, 0, 3)),
        ((3, 3), (0, 3, 2)),
        ((9, 1, 0), (9, 0, 1)),
        ((3, 2, 0), (0, 4)),
    ],
)
def test_shapes_follow_numpy(left, right, engine):
    rng = seeded(left, right)
    a, b = whole(rng, left), whole(rng, right)
    expected = np.matmul(a.astype(int), b.astype(int))
    c = whole(rng, expected.shape, np.float32)
    assert_same_bits(sb.mma(a, b, c, unit=UNIT, engine=engine), np.float32(expected + c))
    assert_same_bits(sb.mma(a, b, unit=UNIT, engine=engine), np.float32(expected))
    bias = whole(rng, expected.shape[-1:])
    assert_same_bits(sb.matmul(a, b, gpu="h100", bias=bias, engine=engine), np.float16(expected + bias))


def misaligned(x):
    moved = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    moved[...] = x
    return moved


def read_only(x):
    return np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)


LAYOUTS = {
    "fortran": np.asfortranarray,
    "rows reversed": lambda x: x[::-1].copy()[::-1],
    "columns reversed": lambda x: x[:, ::-1].copy()[:, ::-1],
    "fortran, reversed": lambda x: np.asfortranarray(x[:, ::-1])[:, ::-1],
    "every other": lambda x: x.repeat(2, 0).repeat(3, 1)[::2, ::3],
    "a window": lambda x: np.pad(bits(x), 3, constant_values=0x7F).view(x.dtype)[3:-3, 3:-3],
    "other byte order": lambda x: bits(x).byteswap().view(x.dtype.newbyteorder()),
    "misaligned": misaligned,
    "read only": read_only,
}


@pytest.mark.parametrize("dtype", ["fp16", "bf16", "tf32", "e4m3"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(layout, dtype):
    unit = sb.unit("h100", dtype)
    for m, k, n in [(19, 45, 70), (70, 45, 3), (1, 45, 1)]:
        plain = hard_inputs("wide range", seeded(), unit, m, k, n)
        given = [LAYOUTS[layout](x) for x in plain]
        before = [x.tobytes() for x in given]
        for build in BUILDS:
            assert_same_bits(sb.mma(*given, unit=unit, engine=build), sb.mma(*plain, unit=unit))
        assert [x.tobytes() for x in given] == before


def test_broadcast_operands():
    a, b = np.broadcast_to(np.float16(3), (20, 33)), np.broadcast_to(np.arange(40, dtype=np.float16), (33, 40))
    assert_same_bits(sb.mma(a, b, 1, unit=UNIT), np.tile(99 * np.arange(40, dtype=np.float32) + 1, (20, 1)))


def test_a_broadcast_batch_is_not_copied():
    a, b = np.broadcast_to(np.ones((8, 4096), np.float16), (500, 8, 4096)), np.ones((4096, 1), np.float16)
    tracemalloc.start()
    d = sb.matmul(a, b, gpu="h100", bias=np.ones((8, 1), np.float32))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (d.min(), d.max(), peak < 1 << 20) == (4096, 4096, True)


def test_with_no_terms_c_comes_back_untouched():
    c = np.array([[0x80000000, 0x7F800001, 0x3F800001]], np.uint32).view(np.float32)
    got = sb.mma(np.zeros((1, 0), E4M3.dtype), np.zeros((0, 3), E4M3.dtype), c, unit=sb.unit("h100", "e4m3"))
    assert_same_bits(got, c)
    assert not np.shares_memory(got, c)


@pytest.mark.parametrize(("dtype", "out"), [("fp16", FP16), ("bf16", BF16), ("tf32", FP32), ("e4m3", FP32)])
def test_dtype_rounds_operands_and_bias_and_sets_the_result(dtype, out):
    rng = seeded()
    a, b, bias = rng.standard_normal((9, 50)), rng.standard_normal((50, 7)), rng.standard_normal(7)
    chain = sb.mma(sb.cast(a, dtype), sb.cast(b, dtype), unit=sb.unit("h100", dtype))
    assert_same_bits(sb.matmul(a, b, gpu="h100", dtype=dtype), sb.cast(chain, out))
    expected = sb.cast(chain + sb.cast(bias, out).astype(np.float32), out)
    assert_same_bits(sb.matmul(a, b, gpu="h100", dtype=dtype, bias=bias), expected)


def test_float32_and_float64_chains():
    x = 1 + 2.0**-12
    a, b = np.float32([-1, x]), np.float32([1, x])
    assert sb.matmul(a, b, gpu="mi300x") == sb.matmul(a, b, gpu="h100", dtype="fp32") == 2.0**-11 + 2.0**-24
    x = 1 + 2.0**-30
    assert_same_bits(
        sb.matmul([-1, x], [1, x], gpu="h100", dtype="fp64", bias=2.0**-70), np.float64(2.0**-29 + 2.0**-60 + 2.0**-70)
    )
    assert sb.matmul(np.array([x]), np.array([x]), gpu=sb.unit("a100", "fp64"), out_dtype="fp16").dtype == np.float16


def test_matmul_rounds_to_tf32_and_mma_cuts():
    a, b = np.float32([1025.75]), np.float32([1])
    assert sb.matmul(a, b, gpu="a100", dtype="tf32") == 1026
    assert sb.mma(a, b, unit=sb.unit("a100", "tf32")) == 1025


@pytest.mark.parametrize("out", ["fp32", "fp16", "bf16", "e4m3", "e5m2", "e4m3fnuz"])
@pytest.mark.parametrize("kind", KINDS)
def test_bias_is_added_in_fp32_before_the_one_rounding(kind, out):
    unit = sb.unit("a100", "bf16")
    a, b, bias = hard_inputs(kind, seeded(kind), unit, 5, 20, 6)
    with np.errstate(all="ignore"):
        total = sb.mma(a, b, unit=unit) + bias
    bits(total)[np.isnan(total)] = 0x7FFFFFFF
    for engine in ("reference", *BUILDS):
        got = sb.matmul(a, b, gpu="a100", bias=bias, out_dtype=out, engine=engine)
        assert_same_bits(got, sb.cast(total, out, saturate=out.startswith("e")), engine)


def test_mixed_fp8_and_a_unit_in_place_of_a_gpu():
    a, b = normal(seeded(1), (4, 70), E4M3), normal(seeded(2), (70, 5), E5M2)
    assert_same_bits(sb.matmul(a, b, gpu="h100"), sb.mma(a, b, unit=sb.unit("h100", "e4m3", b_dtype="e5m2")))
    unit = sb.unit("h100", "e4m3", b_dtype="e5m2", instruction="mma", accumulator="fp16")
    assert_same_bits(sb.matmul(a, b, gpu=unit), sb.mma(a, b, unit=unit).astype(np.float32))


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_torch_in_torch_out(torch, name):
    x, w = seeded().standard_normal((2, 6, 40))
    a, b = (sb.cast(torch.from_numpy(y), name).requires_grad_() for y in (x, w))
    got = sb.matmul(a, b.T, gpu="h100")
    assert got.dtype == (a.dtype if a.element_size() == 2 else torch.float32)
    assert_same_bits(got.float().numpy(), sb.cast(sb.matmul(x, w.T, gpu="h100", dtype=name), "fp32"))
    assert sb.mma(a[0], b[0], unit=sb.unit("h100", a.dtype)).shape == ()
    assert sb.matmul(a[:0], b.T, gpu="h100").shape == (0, 6)
    with pytest.raises(TypeError, match="dense tensor"):
        sb.matmul(a.to("meta"), b.T, gpu="h100")


H = np.ones((2, 2), np.float16)


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: sb.matmul(H, np.ones((3, 2), np.float16), gpu="h100"), ValueError, "K = 2.*K = 3; is b transposed"),
        (lambda: sb.matmul(H, H[0, 0], gpu="h100"), ValueError, "b is a scalar"),
        (lambda: sb.matmul(np.stack([H] * 2), np.stack([H] * 3), gpu="h100"), ValueError, "do not broadcast"),
        (lambda: sb.matmul(np.ones((2, 2)), H, gpu="h100"), TypeError, "a is float64.*dtype="),
        (lambda: sb.matmul(H, np.float32(H), gpu="h100"), TypeError, "b is float32.*dtype='tf32'"),
        (lambda: sb.matmul(np.int8(H), H, gpu="h100"), TypeError, "a is int8.*dtype="),
        (lambda: sb.matmul(sb.cast(H, "bf16"), H, gpu="h100"), ValueError, "no unit for bf16 x fp16.*dtype="),
        (lambda: sb.matmul(sb.cast(H, "bf16"), sb.cast(H, "bf16"), gpu="v100"), ValueError, "it has fp16.*dtype="),
        (lambda: sb.matmul(H, H, gpu="h1000"), ValueError, "did you mean h100"),
        (lambda: sb.matmul(H, H, gpu="h100", bias=np.ones(2)), TypeError, "bias is float64.*dtype="),
        (lambda: sb.matmul(H, H, gpu="h100", bias=0.1), ValueError, "0.1, which is not a value of fp32"),
        (lambda: sb.matmul(H, H, gpu="h100", bias=[1, 2, 3]), ValueError, r"bias has shape \(3,\)"),
        (lambda: sb.matmul(H, H, gpu="h100", out_dtype="fp64"), ValueError, "out_dtype must be"),
        (lambda: sb.matmul(H, H, gpu="h100", plan="split"), TypeError, "plan must be a Plan"),
        (lambda: sb.matmul(H, H, gpu="h100", engine="fast"), ValueError, "no engine 'fast'"),
        (lambda: sb.matmul(H, H, gpu="h100", threads=0), ValueError, "threads must be"),
        (lambda: sb.mma(H, H, unit="h100"), TypeError, "must be a Unit"),
        (lambda: sb.mma(np.float64(H), H, unit=UNIT), TypeError, "takes fp16.*dtype='fp16'"),
        (lambda: sb.mma(bits(H), H, unit=UNIT), TypeError, "bit patterns"),
        (lambda: sb.mma(H, H, H, unit=UNIT), TypeError, "c is float16, but the unit takes fp32"),
        (lambda: sb.mma([0.1], [1], unit=UNIT), ValueError, "0.1, which is not a value of fp16"),
        (lambda: sb.mma([1], [1], 2**60 + 1, unit=UNIT), ValueError, "not a value of fp32"),
        (lambda: sb.mma([1 + 2**-20], [1], unit=sb.unit("h100", "tf32")), ValueError, "not a value of tf32"),
        (lambda: sb.mma(H, H, np.zeros((3, 2, 2), np.float32), unit=UNIT), ValueError, "c has shape"),
        (lambda: sb.mma(np.zeros((2**40, 0), "f2"), np.zeros((0, 2**40), "f2"), unit=UNIT), ValueError, "larger than"),
    ],
)
def test_bad_arguments(call, kind, words):
    with pytest.raises(kind, match=words) as caught:
        call()
    assert isinstance(caught.value, sb.SamebitsError)
    assert "\n" not in str(caught.value)
