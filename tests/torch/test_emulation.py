import contextlib
from functools import partial

import pytest

import samebits as sb
from samebits.testing import assert_bits_equal

torch = pytest.importorskip("torch")
F = torch.nn.functional


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def on_h100(op, a, b, **how):
    m, n, k = a.shape[-2], b.shape[-1], a.shape[-1]
    bias = how.pop("bias", None)
    plan = sb.plan_for(op, m, n, k, a.dtype, gpu="h100", bias=bias is not None, **how)
    return sb.matmul(a, b, gpu="h100", bias=bias, plan=plan)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_each_way_to_write_a_product(mode):
    x, w, bias = randn(127, 1001), randn(255, 1001), randn(255)
    b, stack = w.T.contiguous(), randn(3, 1001, 9)
    linear, mm = on_h100("linear", x, w.T, bias=bias), on_h100("mm", x, b)
    assert not torch.equal(mm, sb.matmul(x, b, gpu="h100"))
    with mode(), sb.torch.emulate("h100"):
        pairs = [
            (F.linear(x, w, bias), linear),
            (F.linear(x[None], w, bias)[0], linear),
            (torch.addmm(bias, x, w.T), linear),
            (x @ b, mm),
            (torch.einsum("ik,kj->ij", x, b), mm),
            (torch.mm(x, b, out=torch.empty(0, dtype=x.dtype)), mm),
            (torch.full_like(mm, torch.nan).addmm_(x, b, beta=0), mm),
            (torch.mm(x, b, out_dtype=torch.float32), on_h100("mm", x, b, out_dtype="fp32")),
            (torch.bmm(x.expand(3, -1, -1), stack), on_h100("mm", x, stack, batch=3)),
            (x @ w[0], on_h100("mm", x, b[:, :1])[:, 0]),
            (x[0] @ w[0], on_h100("mm", x[:1], b[:, :1])[0, 0]),
        ]
    for got, expected in pairs:
        assert_bits_equal(got, expected)


def test_backward():
    x, w, grad = randn(127, 1001).requires_grad_(), randn(255, 1001).requires_grad_(), randn(127, 255)
    with sb.torch.emulate("h100"):
        F.linear(x, w).backward(grad)
    assert_bits_equal(x.grad, on_h100("mm", grad, w))
    assert_bits_equal(w.grad, on_h100("mm", grad.T, x, transposed_a=True))


def test_alpha_beta_and_a_matrix_c_are_assumed():
    a, b, c = randn(2, 5, 64), randn(2, 64, 7), randn(2, 5, 7)
    with sb.torch.emulate("a100") as run:
        got = torch.baddbmm(c, a, b, alpha=0.3, beta=2)
    assert_bits_equal(got, (sb.matmul(a, b, gpu="a100", out_dtype="fp32") * 0.3 + 2 * c.float()).bfloat16())
    assert "1 assumed" in str(run)


@pytest.mark.parametrize("fast", [False, True])
def test_scaled_mm(fast):
    a, b = randn(16, 512, dtype=torch.float8_e4m3fn), randn(32, 512, dtype=torch.float8_e4m3fn).T
    rows, columns, plan = randn(16, 1).float(), randn(1, 32).float(), sb.Plan([] if fast else [sb.Split(128)])
    for x, y, kind in ((rows, columns, F.ScalingType.RowWise), (rows[0, 0], columns[0, 0], F.ScalingType.TensorWise)):
        with sb.torch.emulate("h100"):
            old = torch._scaled_mm(a, b, x, y, out_dtype=torch.float32, use_fast_accum=fast)
            new = F.scaled_mm(a, b, x, kind, y, kind, output_dtype=torch.float32, use_fast_accum=fast)
        for got in (old, new):
            assert_bits_equal(got, sb.matmul(a, b, gpu="h100", plan=plan, scale_a=x, scale_b=y))


def test_attention_has_two_products_forward_and_four_back():
    q, k, v = (randn(2, 4, n, 64).requires_grad_() for n in (9, 10, 10))
    with sb.torch.emulate("mi300x") as run:
        out = F.scaled_dot_product_attention(q, k, v, scale=1)
        assert run.products.total() == 2
        out.sum().backward()
    assert run.products.total() == 6
    assert_bits_equal(out, sb.matmul(sb.matmul(q, k.mT, gpu="mi300x").softmax(-1), v, gpu="mi300x"))


def test_a_whole_model_has_nothing_fused_and_settings_are_put_back():
    from tests.torch.models import step, transformer

    def settings():
        cuda = torch.backends.cuda
        return (
            cuda.flash_sdp_enabled(),
            cuda.fp16_bf16_reduction_math_sdp_allowed(),
            torch.backends.mha.get_fastpath_enabled(),
        )

    model, before = transformer(torch.bfloat16), settings()
    with sb.torch.emulate("h100") as run:
        step(model, 2, 3)
        with torch.inference_mode():
            model.eval()(randn(2, 3, 128))
    assert (run.products.total(), dict(run.skipped), settings()) == (23 + 8, {}, before)
    assert "native_layer_norm" in run.others


def test_batch_invariance():
    x, w = randn(127, 1001), randn(255, 1001)
    for how, same in (({}, False), ({"batch_invariant": True}, True), ({"plans": sb.Plan([sb.Split(64)])}, True)):
        with sb.torch.emulate("h100", **how):
            assert torch.equal(F.linear(x, w, w[:, 0])[:1], F.linear(x[:1], w, w[:, 0])) == same


def test_captured_plans_come_first(tmp_path):
    x, w, plan = randn(4, 300), randn(9, 300), sb.Plan([sb.Split(10, running="bf16")])
    sb.Plans({sb.Call("linear", 4, 9, 300, "bf16"): plan}).save(tmp_path / "p.json")
    with sb.torch.emulate("a100", tmp_path / "p.json"):
        got = F.linear(x, w)
    assert_bits_equal(got, sb.matmul(x, w.T, gpu="a100", plan=plan))


def test_pytorchs_settings_are_followed(request):
    settings, a, one = torch.backends.cuda.matmul, torch.full((64, 64), 1024.5), torch.eye(64)
    x, b = randn(127, 1001, dtype=torch.half), randn(1001, 255, dtype=torch.half)
    with sb.torch.emulate("h100") as run:
        assert (a @ one)[0, 0] == 1024.5
        request.addfinalizer(partial(setattr, settings, "fp32_precision", settings.fp32_precision))
        settings.fp32_precision = "tf32"
        assert (a @ one)[0, 0] == 1024
        with torch.autocast("cpu", torch.bfloat16):
            assert (a @ one).dtype == torch.bfloat16
        request.addfinalizer(lambda: setattr(settings, "allow_fp16_reduced_precision_reduction", True))
        settings.allow_fp16_reduced_precision_reduction = False
        x @ b
    _, plan = list(run.products)[-1]
    assert (plan.splits[0].partial.name, plan.evidence) == ("fp32", "assumed")


def test_what_is_not_emulated_is_reported_and_still_runs():
    x, w, whole = randn(1, 2, 9).float(), randn(3, 2, 3).float(), torch.ones(2, 2, dtype=torch.int64)
    with pytest.warns(sb.torch.NotEmulatedWarning, match="convolution"), sb.torch.emulate("h100") as run:
        got = F.conv1d(x, w), whole @ whole
    assert_bits_equal(got[0], F.conv1d(x, w))
    assert list(run.skipped) == ["convolution, since its kernels are not modelled", "mm, since its operands are int64"]


def test_errors_stay_pytorchs_own():
    with sb.torch.emulate("h100"):
        assert (randn(3, 0) @ randn(0, 2)).tolist() == [[0, 0]] * 3
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            randn(2, 3) @ randn(2, 3)
        with pytest.raises(RuntimeError, match="dtype"):
            randn(2, 2) @ randn(2, 2).float()
    with pytest.raises(sb.SamebitsError, match="no unit for bf16"), sb.torch.emulate("v100"):
        randn(2, 2) @ randn(2, 2)


@pytest.mark.parametrize("autocast", [False, True])
def test_inference_mode_makes_the_same_calls_and_leaves_other_operators_alone(autocast):
    layer, x, image = torch.nn.Linear(3072, 768), randn(2, 4, 3072).float(), randn(1, 3, 9, 9).float()
    attention = torch.nn.MultiheadAttention(48, 4, batch_first=True)

    def program():
        y = x[..., :48]
        with torch.autocast("cpu", enabled=autocast):
            products = layer(x.transpose(0, 1)), layer(x[:, -1:]), attention(y, y, y)[0], torch.einsum("abc,adc", x, x)
            return F.interpolate(image, scale_factor=2.3, mode="bicubic"), *products

    with torch.no_grad(), sb.torch.emulate("h100") as plain:
        expected = program()
    with torch.inference_mode(), sb.torch.emulate("h100") as run:
        got = program()
    assert [x.dtype for x in got] == [x.dtype for x in expected]
    if not autocast:  # its copy of a weight needs no gradient here, so PyTorch itself folds the batch differently
        assert run.products == plain.products
        for each, other in zip(got, expected, strict=True):
            assert_bits_equal(each, other)
    assert_bits_equal(got[0], program()[0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_float32_mask(dtype):
    q, mask = randn(2, 5, 16, dtype=dtype), torch.nn.Transformer.generate_square_subsequent_mask(5)
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True, dtype=dtype)
    with sb.torch.emulate("h100"):
        assert_bits_equal(
            F.scaled_dot_product_attention(q, q, q, mask), F.scaled_dot_product_attention(q, q, q, is_causal=True)
        )
        assert_bits_equal(layer(q, mask), layer(q, mask.isinf()))


def test_evidence_does_not_carry_to_another_call_or_gpu():
    call = sb.Call("linear", 8, 768, 3072, "bf16")
    plan = sb.plan_for("linear", 8, 768, 3072, "bf16", gpu="h100")
    for gpu, plans, evidence in (
        ("h100", {call: plan}, "recorded"),
        ("mi300x", {call: plan}, "assumed"),
        ("h100", plan, "assumed"),
    ):
        with sb.torch.emulate(gpu, plans) as run:
            F.linear(randn(8, 3072), randn(768, 3072))
        assert f"1 {evidence}" in str(run)
    assert sb.plan_for("linear", 8, 768, 3072, "bf16", gpu="a100", plans={call: plan}).evidence == "assumed"


def test_compiled_code_is_emulated_and_compiles_afterwards():
    graphs = []
    square = torch.compile(lambda x: x @ x, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    with sb.torch.emulate("h100") as run:
        square(randn(4, 4))
    square(randn(4, 4))
    assert (run.products.total(), len(graphs)) == (1, 1)


@pytest.mark.parametrize(
    ("name", "program"),
    [
        ("_euclidean_dist", lambda x: torch.cdist(x, x)),
        ("linalg_matrix_exp", torch.matrix_exp),
        ("cond", lambda x: torch.cond(x.sum() > 0, lambda y: y @ y, lambda y: -y @ y, (x,))),
    ],
)
def test_hidden_products_are_reported(name, program):
    with pytest.warns(sb.torch.NotEmulatedWarning, match=name), sb.torch.emulate("h100"):
        program(randn(30, 30).float())
