import contextlib
import threading
import warnings
from functools import partial

import pytest

import samebits as sb
from samebits.testing import assert_bits_equal

torch = pytest.importorskip("torch")
F = torch.nn.functional

from tests.torch.models import randn  # noqa: E402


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
    x, w, bias = randn(127, 1001), randn(255, 1001), randn(255)
    for how, same in (({}, False), ({"batch_invariant": True}, True), ({"plans": sb.Plan([sb.Split(64)])}, True)):
        with sb.torch.emulate("h100", **how):
            assert torch.equal(F.linear(x, w, bias)[:1], F.linear(x[:1], w, bias)) == same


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


@pytest.fixture
def tf32(set_matmul):
    set_matmul("fp32_precision", "tf32")


@pytest.mark.usefixtures("tf32")
def test_an_mi300x_cuts_float32_operands():
    """The errors that jeffdaily/tf32_analysis measured on one."""
    source = torch.Generator().manual_seed(7)
    _, a, b = (torch.randn(shape, generator=source) for shape in [(10, 25), (10, 8), (8, 25)])
    with sb.torch.emulate("mi300x"):
        d = a @ b
    assert (d - (a.double() @ b.double()).float()).abs().max().item() == 0.0074214935302734375


@pytest.mark.usefixtures("tf32")
@pytest.mark.parametrize("gpu", ["a40", "h100", "mi300x"])
def test_products_with_a_vector_keep_float32_whole(gpu):
    """pytorch/pytorch 78275."""
    z, matrix = torch.tensor([0, 3.14]), torch.full((64, 2), 3.140625)
    with sb.torch.emulate(gpu):
        found = matrix[0] @ z, torch.vdot(matrix[0], z), (matrix @ z)[0], torch.addmv(torch.zeros(64), matrix, z)[0]
    assert [x.item() for x in found] == [(z[1] * 3.140625).item()] * 4


@pytest.mark.parametrize(("scale", "out", "expected"), [(0.5, "e4m3", 8), (100, "e4m3", 448), (0.5, "bf16", 16)])
def test_scale_result_multiplies_an_fp8_result(scale, out, expected):
    """pytorch/pytorch 190449."""
    a, one = torch.ones(16, 16).to(torch.float8_e4m3fn), torch.tensor(1.0)
    with sb.torch.emulate("h100") as run:
        d = torch._scaled_mm(a, a.T, one, one, scale_result=one * scale, out_dtype=sb.cast(one, out).dtype)
    assert (d.float().unique().tolist(), "scale_result" in str(run)) == ([expected], out == "e4m3")


def shifted(x, elements):
    return torch.cat([x.new_zeros(elements), x.flatten()])[elements:].view(x.shape)


@pytest.mark.parametrize(
    ("evidence", "product"),
    [
        ("recorded", lambda x, w, bias: torch.addmm(bias, x, w.T)),
        ("recorded", lambda x, w, bias: torch.addmm(bias, shifted(x, 128), w.T, out=x.new_empty(8, 768))),
        ("predicted", lambda x, w, bias: torch.addmm(bias, torch.cat([x, x], 1)[:, :3072], w.T)),
        ("predicted", lambda x, w, bias: torch.bmm(x[None], w.T[None])),
        ("assumed", lambda x, w, bias: torch.addmm(bias.repeat(2)[::2], x, w.T)),
        ("predicted", lambda x, w, bias: torch.addmm(bias[None], x, w.T)),
        ("predicted", lambda x, w, bias: torch.baddbmm(bias, x[None], w.T[None])),
        ("predicted", lambda x, w, bias: torch.addmm(bias, x, w.T, out=x.new_empty(768, 8).T)),
        ("predicted", lambda x, w, bias: torch.mm(x, w.T, out=x.new_empty(768, 8).T)),
        ("predicted", lambda x, w, bias: torch.addmm(bias[None].float(), x.float(), w.T.float())),
        ("assumed", lambda x, w, bias: x[0].float() @ w[0].float()),
        ("assumed", lambda x, w, bias: torch.addmm(bias, shifted(x, 1), w.T)),
        ("assumed", lambda x, w, bias: torch.addmm(shifted(bias, 1), x, w.T)),
        ("assumed", lambda x, w, bias: torch.addmm(bias, F.pad(x, (0, 1))[:, :-1], w.T)),
    ],
)
@pytest.mark.parametrize("captured", [False, True])
def test_only_the_very_call_is_labelled_recorded(evidence, product, captured):
    calls = [sb.Call("linear", 8, 768, 3072, "bf16", bias=bias) for bias in (False, True)]
    plans = {call: sb.plan_for("linear", 8, 768, 3072, "bf16", gpu="h100", bias=call.bias) for call in calls}
    with sb.torch.emulate("h100", plans if captured else None) as run:
        product(randn(8, 3072), randn(768, 3072), randn(768))
    assert [plan.evidence for _, plan in run.products] == [evidence]


@pytest.mark.parametrize(
    ("name", "program"),
    [
        ("index_add", lambda x, i: x.index_add(0, i, x)),
        ("index_put", lambda x, i: x.index_put((i,), x, accumulate=True)),
        ("scatter", lambda x, i: x.scatter(0, i[:, None], 2.0, reduce="add")),
        ("embedding_dense_backward", lambda x, i: F.embedding(i, x.requires_grad_()).backward(torch.ones(4, 4))),
        ("_foreach_mul_", lambda x, i: torch._foreach_mul_([x], 3)),
        ("_to_copy", lambda x, i: x.bfloat16()),
        ("_fft_r2c", lambda x, i: torch.fft.rfft(x)),
        (None, lambda x, i: (x.double(), x[i], x.index_put((i,), x), F.embedding(i, x), torch.cat([x, x]).triu())),
    ],
)
def test_whatever_computes_is_reported_as_left_to_pytorch(name, program):
    x, index = randn(4, 4).float(), torch.tensor([0, 1, 0, 1])
    with sb.torch.emulate("h100") as run:
        program(x, index)
    assert list(run.others) == ([name] if name else [])


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_mode_differentiates_a_dot_product():
    x = torch.arange(16.0)
    with sb.torch.emulate("h100"):
        assert torch.func.jvp(lambda y: torch.dot(y, x), (x,), (torch.ones(16),))[1] == x.sum()


def test_a_tensor_with_no_memory_is_never_read():
    ones = torch.ones(4, 4, dtype=torch.bfloat16)
    zeros = torch._efficientzerotensor((4, 4), dtype=torch.bfloat16)
    assert_bits_equal(sb.matmul(zeros, ones, gpu="h100"), ones * 0)
    with pytest.raises(sb.SamebitsError, match="holds its data"):
        sb.matmul(torch._subclasses.FakeTensorMode().from_tensor(ones), ones, gpu="h100")
    with pytest.raises(sb.SamebitsError, match="holds its data"):
        torch.vmap(lambda row: sb.matmul(row, ones, gpu="h100"))(ones)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_model_is_emulated_as_the_model_is(strict):
    model, x = torch.nn.Linear(1001, 255).bfloat16(), randn(127, 1001)
    with sb.torch.emulate("h100") as run:
        exported = torch.export.export(model, (x,), strict=strict)
        assert_bits_equal(exported.module()(x), model(x))
    assert run.products.total() == 2


def square(batch):
    return batch[0] @ batch[0].T


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_is_left_alone():
    loader = torch.utils.data.DataLoader([randn(8, 512, dtype=torch.float32)], collate_fn=square, num_workers=1)
    (expected,) = loader
    with sb.torch.emulate("h100"):
        (found,) = loader
    assert_bits_equal(found, expected)


def test_threads_that_overlap_leave_pytorch_as_it_was():
    graphs, opened, may_close = [], threading.Event(), threading.Event()

    def other():
        with sb.torch.emulate("a100"):
            opened.set()
            may_close.wait(60)

    before = torch.autocast.__init__
    with sb.torch.emulate("h100"):
        (thread := threading.Thread(target=other)).start()
        opened.wait(60)
    may_close.set()
    thread.join()
    torch.compile(lambda x: x + 2, backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(1))
    assert (len(graphs), torch.autocast.__init__) == (1, before)


def test_our_own_kernels_give_the_bits_that_they_are_asked_for():
    a, b = randn(4, 64), randn(64, 8)
    with sb.torch.emulate("a100") as run:
        found = sb.kernels.gemm(a, b, gpu="h100", out_dtype="fp32")
    assert_bits_equal(found, sb.matmul(a, b, gpu="h100", out_dtype="fp32"))
    assert run.skipped == run.others == {}


@pytest.mark.filterwarnings("ignore:.*Disabling")
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("inside", [False, True])
def test_cuda_autocast_on_cpu_tensors_gives_a_warning(dtype, inside):
    def program():
        with contextlib.ExitStack() as blocks:
            for make in (partial(sb.torch.emulate, "h100"), partial(torch.autocast, "cuda", dtype))[
                :: 1 if inside else -1
            ]:
                blocks.enter_context(make())
            torch.ones(2, 2) @ torch.ones(2, 2)

    with pytest.warns(sb.torch.NotEmulatedWarning, match="autocast does not apply to CPU tensors"):
        program()


@pytest.mark.parametrize("enabled", [True, False])
@pytest.mark.parametrize("inside", [False, True])
def test_the_warning_is_given_on_a_machine_with_a_gpu_too(monkeypatch, inside, enabled):
    """There the block stays enabled, but PyTorch hides that from a dispatch mode."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    block = torch.autocast("cuda", enabled=enabled)
    outer, inner = (contextlib.nullcontext(), block) if inside else (block, contextlib.nullcontext())
    with warnings.catch_warnings(action="ignore"), outer, sb.torch.emulate("h100") as run, inner:
        torch.ones(2, 2) @ torch.ones(2, 2)
    assert ("autocast does not apply" in str(run)) == enabled


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_an_autocast_that_is_switched_off_gives_none(device):
    with sb.torch.emulate("h100") as run, torch.autocast(device, torch.bfloat16, enabled=False):
        torch.ones(2, 2) @ torch.ones(2, 2)
    assert not run.notes


@pytest.mark.filterwarnings("ignore:.*Disabling")
def test_autocast_blocks_are_followed_in_and_out():
    x = torch.ones(2, 2)
    decorated = torch.autocast("cuda")(torch.mm)
    with sb.torch.emulate("h100") as run:
        with torch.autocast("cuda"), torch.autocast("cuda", enabled=False):
            x @ x
        with torch.autocast("cpu", enabled=False):
            x @ x
    assert not run.notes
    with warnings.catch_warnings(action="ignore"), sb.torch.emulate("h100") as run:
        decorated(x, x)
    assert "autocast" in str(run)


def test_a_batch_in_which_only_the_addend_differs(tmp_path):
    a, b, c = randn(4, 16), randn(16, 5), randn(3, 4, 5)
    with sb.torch.emulate("h100", sb.Plan()), sb.record(path := tmp_path / "run.safetensors"):
        found = torch.baddbmm(c, a.expand(3, -1, -1), b.expand(3, -1, -1))
        assert_bits_equal(found, torch.baddbmm(c, a.repeat(3, 1, 1), b.repeat(3, 1, 1)))
        assert_bits_equal(torch.bmm(a.expand(3, -1, -1), b.expand(3, -1, -1))[2], a @ b)
    assert (sb.replay(path).same, sb.replay(path, samples=20).same) == (True, True)


def test_a_row_joins_the_first_slice_where_a_vector_does(torch):
    """CUTLASS's float32 kernel adds its slices into the result one after another, as an H100 showed at 384x777x4096."""
    plan = sb.Plan((sb.Split(64),), instruction="fma", bias="first", kernel="cutlass")
    x, w, c = (torch.randn(shape, generator=torch.Generator().manual_seed(0)) for shape in ((8, 256), (9, 256), (9,)))
    with sb.torch.emulate("h100", {sb.Call("linear", 8, 9, 256, "fp32", bias=True): plan}):
        assert torch.equal(torch.addmm(c[None], x, w.T), torch.addmm(c, x, w.T))
