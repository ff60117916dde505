"""The two kernels in the interpreter: their bits, their accuracy, their errors, and PyTorch's view of them."""

import subprocess
import sys

import numpy as np
import pytest

import samebits as sb
from samebits import tile
from samebits.base.errors import BadType, BadValue, Unavailable
from samebits.kernels import attention, gemm
from tests.helpers import KINDS, assert_same_bits, normal, seeded

same = sb.testing.assert_bits_equal
PROMOTED = sb.Plan((sb.Split(128),))


def canonical(x):
    return np.where(x != x, np.uint32(0x7FFFFFFF).view(np.float32), x)


@pytest.mark.parametrize("format", ["fp16", "bf16", "e4m3", "e5m2"])
@pytest.mark.parametrize("gpu", ["h100", "ada"])
def test_gemm_is_one_chain_or_for_fp8_slices_of_128(format, gpu):
    for kind in KINDS:
        a, b, c = sb.testing.hard_inputs(9, 21, 300, format, kind=kind)
        expected = sb.matmul(a, b, gpu=gpu, bias=c[0], out_dtype="fp32", plan=PROMOTED if format[0] == "e" else None)
        assert_same_bits(gemm(a, b, bias=c[0], out_dtype="fp32", gpu=gpu), canonical(expected), kind)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((300, 70), (70, 600)),
        ((70,), (70, 5)),
        ((4, 70), (70,)),
        ((70,), (70,)),
        ((2, 3, 4, 70), (70, 5)),
        ((2, 1, 4, 70), (3, 70, 5)),
        ((70,), (3, 70, 5)),
        ((0, 8), (8, 5)),
        ((2, 1, 1, 2, 4, 8), (3, 1, 1, 8, 5)),
        ((1, 4, 8), (0, 8, 5)),
        ((4, 0), (0, 5)),
        ((4, 8), (8, 0)),
        ((0, 4, 8), (0, 8, 5)),
    ],
)
def test_gemm_has_matmuls_shapes(left, right):
    rng = seeded(left, right)
    a, b = normal(rng, left, "bf16"), normal(rng, right, "bf16")
    expected = sb.matmul(a, b, gpu="h100")
    assert_same_bits(gemm(a, b, gpu="h100"), expected)
    assert_same_bits(gemm(np.asfortranarray(a), b[..., ::-1].copy()[..., ::-1], gpu="h100"), expected)


def test_an_epilogue_sees_the_fp32_sum_with_its_bias():
    rng = seeded("epilogue")
    a, b, bias = normal(rng, (20, 90), "fp16"), normal(rng, (90, 30), "fp16"), normal(rng, 30, "bf16")
    total = sb.matmul(a, b, bias=bias, gpu="h100", out_dtype="fp32")
    for slope in (0.1, 0.3):
        got = gemm(a, b, bias=bias, activation=lambda x, slope=slope: tile.where(x > 0, x, x * slope), gpu="h100")
        assert_same_bits(got, np.where(total > 0, total, total * np.float32(slope)).astype(np.float16))
    assert_same_bits(gemm(a, b, bias=bias, activation="relu", gpu="h100"), np.maximum(total, 0).astype(np.float16))


def heads(length, keys, size, format):
    rng = seeded(length, keys, size)
    return normal(rng, (2, 4, length, size), format), *(normal(rng, (2, 2, keys, size), format) for _ in "kv")


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("length", "keys", "size", "format"),
    [(1, 1, 64, "fp16"), (300, 300, 128, "bf16"), (260, 50, 64, "fp16"), (5, 385, 64, "bf16"), (128, 256, 128, "fp16")],
)
def test_attention_is_within_its_roundings_of_the_exact_one(length, keys, size, format, causal):
    given = heads(length, keys, size, format)
    q, k, v = (np.repeat(x.astype(np.float64), 4 // x.shape[1], 1) for x in given)
    scores = np.where(causal & (np.arange(keys) > np.arange(length)[:, None]), -np.inf, q @ k.mT / size**0.5)
    weights = np.exp(scores) / np.exp(scores).sum(-1, keepdims=True)
    step = 2.0 ** (-11 if format == "fp16" else -8)  # the weights are rounded, and then the result
    error = np.abs(attention(*given, causal=causal, gpu="h100").astype(np.float64) - weights @ v)
    assert (error <= 1.02 * step * (weights @ np.abs(v) + np.abs(weights @ v))).all()


@pytest.mark.parametrize("causal", [False, True])
def test_a_query_depends_on_no_other(causal):
    q, k, v = heads(300, 300, 64, "bf16")
    whole = attention(q, k, v, causal=causal, gpu="h100")
    assert_same_bits(attention(q[1:, 3:, :130], k[1:, 1:], v[1:, 1:], causal=causal, gpu="h100"), whole[1:, 3:, :130])
    if causal:
        assert_same_bits(attention(*(x[:, :, :200] for x in (q, k, v)), causal=True, gpu="h100"), whole[:, :, :200])


def test_bad_arguments():
    a, (q, k, v) = np.ones((4, 4), np.float16), heads(3, 5, 64, "fp16")
    for call, error, words in [
        (lambda: gemm(a, a), BadValue, "gpu='h100'"),
        (lambda: gemm(a.astype(np.float32), a, gpu="h100"), BadType, "a is float32"),
        (lambda: gemm(a, sb.cast(a, "bf16"), gpu="h100"), BadType, "must be fp16"),
        (lambda: gemm(a, a[:3], gpu="h100"), BadValue, "K does not match"),
        (lambda: gemm(a[0, 0], a, gpu="h100"), BadValue, "scalar"),
        (lambda: gemm(a, a, bias=a, gpu="h100"), BadValue, "each of 4 columns"),
        (lambda: gemm(a, a, activation="gleu", gpu="h100"), BadValue, "gelu, gelu_tanh"),
        (lambda: gemm(a, a, activation=lambda x: None, gpu="h100"), BadValue, "must give a tile"),
        (lambda: gemm(a, a, activation=lambda x: x > 0, gpu="h100"), BadValue, "tile of numbers"),
        (lambda: gemm(a, a, activation="mul 0 9", gpu="h100"), BadValue, "gelu, gelu_tanh"),
        (lambda: gemm(a, a, out_dtype="e4m3", gpu="h100"), BadValue, "fp32, fp16 or bf16"),
        (lambda: gemm(*[sb.cast(a, "e4m3")] * 2, gpu="a100"), BadValue, "no unit for e4m3"),
        (lambda: attention(q[0], k, v, gpu="h100"), BadValue, "batch, heads, length, D"),
        (lambda: attention(q, k, v[:, :, :4], gpu="h100"), BadValue, "k and v must have the same shape"),
        (lambda: attention(*(x[..., :32] for x in (q, k, v)), gpu="h100"), BadValue, "64 or 128"),
        (lambda: attention(q[:, :3], k, v, gpu="h100"), BadValue, "multiple of"),
        (lambda: attention(q, k[:, :, :0], v[:, :, :0], gpu="h100"), BadValue, "at least one key"),
        (lambda: attention(q, k, v, causal="yes", gpu="h100"), BadType, "True or False"),
    ]:
        with pytest.raises(error, match=words):
            call()


@pytest.fixture
def tensors(torch):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).bfloat16() for shape in ((2, 20, 96), (128, 96), (128,))]


@pytest.mark.filterwarnings("ignore")
def test_they_are_operators_that_torch_can_check_and_compile(torch, tensors):
    def layer(x, w, bias):
        y = sb.kernels.gemm(x, w.T, bias=bias, activation="silu", out_dtype=torch.bfloat16, gpu="h100")
        y = y.view(2, -1, 2, 64).transpose(1, 2)
        return sb.kernels.attention(y, y, y, causal=True, gpu="h100")

    x, w, bias = tensors
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager", dynamic=True)
    for length in (20, 7):
        same(compiled(x[:, :length], w, bias), layer(x[:, :length], w, bias))
    q = layer(*tensors)
    torch.library.opcheck(torch.ops.samebits.gemm, (x, w.T, bias, "gelu", "fp32", True, "h100"))
    torch.library.opcheck(torch.ops.samebits.attention, (q, q, q, True, "h100"))


@pytest.mark.filterwarnings("ignore")
def test_compiling_never_keeps_a_stale_activation(torch):
    one = torch.ones(1, 1).half()
    compiled = torch.compile(lambda x, f: gemm(x + 0, x, activation=f, gpu="h100") + 0, backend="eager")
    scalings = map(lambda c: lambda x: x * c, (2.0, 3.0, 2.0))
    assert [compiled(one, each).item() for each in scalings] == [2, 3, 2]


@pytest.mark.filterwarnings("ignore")
def test_an_exported_program_holds_its_own_activation(torch):
    class Layer(torch.nn.Module):
        def forward(self, x):
            return gemm(x, x, activation=lambda t: t * 2, gpu="h100")

    exported = torch.export.export(Layer(), (one := torch.ones(1, 1).half(),))
    assert "'constant 0x40000000; mul 0 1; cast fp32 2'" in str(exported)
    assert exported.module()(one).item() == 2


def test_an_activation_that_is_an_object_is_read_afresh():
    class Scale:
        def __call__(self, x):
            return x * self.factor

    scale, one = Scale(), np.ones((1, 1), np.float16)
    assert [gemm(one, one, activation=scale, gpu="h100").item() for scale.factor in (2, 3)] == [2, 3]


def test_keys_that_score_minus_infinity_have_no_weight():
    q, k, v = (x[:1, :1] for x in heads(3, 130, 64, "bf16"))
    q[..., 0], k[..., 128:, 0] = 1, -np.inf
    assert_same_bits(attention(q, k, v, gpu="h100"), attention(q, k[:, :, :128], v[:, :, :128], gpu="h100"))


@pytest.mark.filterwarnings("ignore")
def test_tensors_give_tensors_and_forward_mode_is_refused(torch, tensors):
    x, w, bias = tensors
    result = gemm(x, w.requires_grad_().T, bias=bias, gpu="h100")
    same(result, sb.matmul(x, w.T, bias=bias, gpu="h100"))
    same(gemm(x, w.T, bias=bias, gpu=sb.unit("h100", "bf16")), result)
    with pytest.raises(NotImplementedError, match="no forward mode"):
        torch.func.jvp(lambda a: gemm(a, a.mT, gpu="h100"), (x,), (x,))
    with pytest.raises(BadValue, match="PyTorch cannot take a tile"):
        gemm(x, w.T, activation=torch.nn.functional.gelu, gpu="h100")
    assert gemm(x.to("meta"), w.T.to("meta")).shape == (2, 20, 128)
    with pytest.raises(Unavailable, match="CUDA, HIP and MLX"):
        sb.kernels.products.gemm(*(torch.empty(8, 8, dtype=x.dtype, device="meta") for _ in "abc"))


def test_host_arrays_need_neither_torch_nor_cuda():
    program = "import sys, numpy, samebits as sb; a = numpy.ones((2, 2), 'f2'); sb.kernels.gemm(a, a, gpu='h100');"
    program += "print({'torch', 'cuda'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_a_unit_with_a_narrow_accumulator_is_refused():
    a = np.ones((16, 16), np.float16)
    with pytest.raises(sb.SamebitsError, match="tile programs sum in fp32"):
        sb.kernels.gemm(a, a, gpu=sb.unit("h100", "fp16", accumulator="fp16"))
