"""`sb.kernels` under autograd, against PyTorch in float64."""

import contextlib

import numpy as np
import pytest

import samebits as sb
from samebits import tile
from samebits.kernels import attention, dropout_add_layer_norm, gemm, rotary
from tests.helpers import seeded

torch = pytest.importorskip("torch")
F, same = torch.nn.functional, sb.testing.assert_bits_equal


def leaves(*shapes, dtype=torch.bfloat16, device="cpu"):
    rng = seeded("leaves", str(shapes))
    return [torch.from_numpy(rng.standard_normal(shape)).to(device, dtype).requires_grad_() for shape in shapes]


def results(function, inputs):
    """Return a function's outputs, and then its inputs' gradients."""
    outputs = function(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    upstream = [x.detach().to(y) for x, y in zip(leaves(*((*y.shape, 1) for y in outputs)), outputs, strict=True)]
    return [*(x.detach() for x in outputs), *torch.autograd.grad(outputs, inputs, [x[..., 0] for x in upstream])]


def assert_near_exact(ours, exact, inputs, roundings=2, context=contextlib.nullcontext):
    """Gradients have no reference to the bit but the GPU. So here they are held to a few roundings of their format."""
    wide = [x.detach().double().requires_grad_() for x in inputs]
    with context():
        computed = results(ours, inputs)
    for found, wanted in zip(computed, results(exact, wide), strict=True):
        assert found.shape == wanted.shape
        assert (found - wanted).norm() <= roundings * torch.finfo(inputs[0].dtype).eps / 2 * wanted.norm()


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((530, 70), (70, 24)),
        ((2, 3, 9, 70), (70, 24)),
        ((2, 1, 9, 70), (3, 70, 24)),
        ((9, 70), (2, 70, 24)),
        ((70,), (2, 70, 24)),
        ((2, 9, 70), (70,)),
        ((70,), (70,)),
        ((0, 70), (70, 24)),
        ((9, 0), (0, 24)),
    ],
)
def test_a_product_of_any_shapes(a, b):
    inputs = leaves(a, b, b[-1:] if len(b) > 1 else (1,))
    assert_near_exact(lambda a, b, c: gemm(a, b, bias=c, gpu="h100"), lambda a, b, c: a @ b + c.squeeze(), inputs)


def test_a_products_gradients_are_products_in_their_operands_layouts():
    x, weight, upstream = leaves((300, 70), (24, 70), (300, 24))
    d_x, d_weight = torch.autograd.grad(gemm(x, weight.T, gpu="h100"), (x, weight), upstream.detach())
    same(d_x, sb.matmul(upstream, weight, gpu="h100"))
    same(d_weight, sb.matmul(upstream.T, x, gpu="h100"))
    assert d_weight.is_contiguous()


@pytest.mark.parametrize(
    ("ours", "exact"),
    [
        ("relu", F.relu),
        ("gelu", F.gelu),
        ("gelu_tanh", lambda x: F.gelu(x, approximate="tanh")),
        ("silu", F.silu),
        ("sigmoid", torch.sigmoid),
        (tile.relu, F.relu),
        (lambda x: x * tile.sigmoid(1.702 * x), lambda x: x * torch.sigmoid(1.702 * x)),
        (lambda x: tile.sqrt(tile.maximum(x - 0.01, 0)), lambda x: (x - 0.01).clamp(min=0).sqrt()),
        (
            lambda x: tile.where(x > 1, tile.sqrt(x), x / (2 + abs(x))),
            lambda x: torch.where(x > 1, x.clamp(min=1).sqrt(), x / (2 + x.abs())),
        ),
        (lambda x: tile.exp2(-tile.minimum(x * x, 3)).to("bf16") - x, lambda x: (-(x * x).clamp(max=3)).exp2() - x),
    ],
)
def test_an_activations_slope_at_every_scale(ours, exact):
    x = torch.cat([torch.linspace(-12, 12, 193), torch.tensor([-6e4, -200, 200, 6e4])]).half()[:, None].requires_grad_()
    gemm(x, x.new_ones(1, 1), activation=ours, out_dtype="fp32", gpu="h100").sum().backward()
    exact(wide := x.detach().double().requires_grad_()).sum().backward()
    torch.testing.assert_close(x.grad.double(), wide.grad, rtol=2**-10, atol=1e-5)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys", "size"), [(200, 200, 128), (2, 130, 64), (70, 300, 64), (300, 70, 64)])
def test_attention_with_grouped_heads(queries, keys, size, causal):
    inputs = leaves((2, 4, queries, size), *[(2, 2, keys, size)] * 2, dtype=torch.float16)
    assert_near_exact(
        lambda *x: attention(*x, causal=causal, gpu="h100"),
        lambda *x: F.scaled_dot_product_attention(*x, is_causal=causal, enable_gqa=True),
        inputs,
    )


def test_attention_has_the_same_bits_by_either_operator():
    inputs = leaves(*[(1, 2, 140, 64)] * 3)
    found = results(lambda *x: attention(*x, causal=True, gpu="h100"), inputs)
    others = results(lambda *x: torch.ops.samebits.attention(*x, True, "h100"), inputs)
    for one, other in zip(found, others, strict=True):
        same(one, other)


def turned(x, cos, sin):
    first, second = x.chunk(2, -1)
    cos, sin = cos.double().unsqueeze(-3), sin.double().unsqueeze(-3)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


@pytest.mark.parametrize("table", [(50, 3), (1, 50, 32), (2, 50, 64)])
def test_rotary(table):
    x, angles = leaves((2, 50, 3, 2 * table[-1]), table)
    cos, sin = angles.detach().float().cos(), angles.detach().sin()
    assert_near_exact(
        lambda x: rotary(x.transpose(1, 2), cos, sin, gpu="h100"), lambda x: turned(x.transpose(1, 2), cos, sin), [x], 1
    )


@pytest.mark.parametrize(
    ("shape", "p"), [((3, 200, 72), 0.25), ((5, 1500), 0.0), ((3, 4200), 0.5), ((9,), 0.1), ((0, 8), 0.1)]
)
def test_dropout_add_layer_norm(shape, p):
    inputs, options = leaves(shape, shape, shape[-1:], shape[-1:]), {"p": p, "seed": 3, "gpu": "h100"}
    ones = torch.ones(shape)
    shares = dropout_add_layer_norm(ones, 0 * ones, inputs[2].detach(), **options)[1]
    assert set(shares.unique().tolist()) <= {0, np.float32(1 / (1 - p)).item()}
    assert abs((shares == 0).sum() - p * shares.numel()) <= 2 * shares.numel() ** 0.5

    def exact(x, residual, weight, bias):
        return F.layer_norm(sums := residual + x * shares, shape[-1:], weight, bias), sums

    assert_near_exact(lambda *x: dropout_add_layer_norm(*x, **options), exact, inputs)
    with sb.torch.invariant("h100"), torch.no_grad():
        out, sums = dropout_add_layer_norm(*inputs, **options)
        same(out, F.layer_norm(sums, shape[-1:], *inputs[2:]))


def test_a_seed_is_an_integer_or_an_array_and_each_drops_other_elements():
    x = np.ones((64, 64), np.float32)
    first, again, other = (
        dropout_add_layer_norm(x, x, x[0], p=0.5, seed=seed, gpu="h100")[1] for seed in (1, np.int32([1]), 2)
    )
    same(first, again)
    assert 0.45 < (first == other).mean() < 0.55


def block(x, weight, gain, gpu="h100"):
    """Every kernel, in a row."""
    heads = gemm(x, weight.T, bias=gain, activation="gelu", gpu=gpu).view(1, -1, 2, 64).transpose(1, 2)
    table = x.detach()[:, :32]
    mixed = attention(rotary(heads, table, table, gpu=gpu) / 64, heads, heads, causal=True, gpu=gpu)
    return dropout_add_layer_norm(mixed.transpose(1, 2).reshape(x.shape), x, gain, gain, p=0.1, seed=5, gpu=gpu)


@pytest.mark.filterwarnings("ignore")
def test_torch_compile_follows_both_passes():
    inputs = leaves((40, 128), (128, 128), (128,))
    for x, y in zip(
        results(torch.compile(block, backend="aot_eager", fullgraph=True), inputs), results(block, inputs), strict=True
    ):
        same(x, y)


def test_a_recording_replays_both_passes(tmp_path):
    inputs = leaves((40, 128), (128, 128), (128,))
    with sb.torch.reproduce("h100"), sb.record(tmp_path / "run.safetensors"):
        results(block, inputs)
    found = sb.replay(tmp_path / "run.safetensors")
    assert str(found).startswith("same: every bit")
    assert "sb.kernels.attention_backward" in found.operators


def test_a_float32_bias_gets_a_gradient_beyond_the_operands_range():
    (a, b), (bias,) = leaves((64, 8), (8, 8), dtype=torch.float16), leaves((8,), dtype=torch.float32)
    gemm(a, b, bias=bias, out_dtype="fp32", gpu="h100").backward(torch.full((64, 8), 2.0**-30))
    assert bias.grad.tolist() == [2.0**-24] * 8


def test_a_call_that_autograd_cannot_follow_warns():
    (x,), table = leaves((1, 1, 9, 8)), np.ones((9, 4), np.float32)
    with pytest.warns(UserWarning, match="the result has no gradient"):
        rotary(x, table, table, gpu="h100")


def test_what_has_no_derivative_says_so():
    (q,), (x, table) = leaves((1, 1, 9, 64)), leaves((1, 1, 9, 8), (9, 4))
    (d_q,) = torch.autograd.grad(attention(q, q, q, gpu="h100").sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="no derivatives of backward passes"):
        d_q.sum().backward()
    with pytest.raises(NotImplementedError, match="cos and sin"):
        rotary(x, table, table, gpu="h100").sum().backward()
    with pytest.raises(NotImplementedError, match="fp8"):
        gemm(*[q[0, 0, :, :9].to(torch.float8_e4m3fn)] * 2, gpu="h100").sum().backward()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: rotary(x, x, x), r"\(batch, heads, length, D\)"),
        (lambda x: rotary(x[None, None], x, x), r"\(length, D / 2\) = \(4, 3\)"),
        (lambda x: rotary(x[None, None].astype(float), x, x), "x is float64"),
        (lambda x: dropout_add_layer_norm(x, x[0], x[0]), "one shape"),
        (lambda x: dropout_add_layer_norm(x, x, x), "weight must have one value"),
        (lambda x: dropout_add_layer_norm(x, x, x[0], p=0.1), "needs a seed"),
        (lambda x: dropout_add_layer_norm(x, x, x[0], p=1, seed=0), "below 1"),
        (lambda x: dropout_add_layer_norm(x, x, x[0], p="a"), "p must be a number"),
        (lambda x: dropout_add_layer_norm(x, x, x[0], p=0.1, seed=-1), "seed must be a whole number"),
        (lambda x: dropout_add_layer_norm(x, x, x[0], p=0.1, seed=np.ones(1)), "one int32"),
        (lambda x: dropout_add_layer_norm(x, x, x[0], eps=-1), "eps must be"),
        (lambda x: dropout_add_layer_norm(x, x, x[0]), "name the GPU"),
    ],
)
def test_bad_arguments(call, words):
    with pytest.raises(sb.SamebitsError, match=words):
        call(np.ones((4, 6), np.float32))
