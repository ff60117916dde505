"""Whole calls against a live H100."""

import ctypes
import json

import numpy as np
import pytest

import samebits as sb
from samebits.cli import run
from tests.hardware import calls

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def h100(torch):
    if not torch.cuda.is_available() or "H100" not in torch.cuda.get_device_name():
        pytest.skip("no H100")


def test_captured_plans_give_every_bit():
    listed = {case.id: case.whole for case in calls.recorded("listed")}
    found = calls.run_all(calls.recorded("listed") + calls.fresh_cases())
    assert sum(same and listed.get(case.id) == case.whole for case, same in found) >= 284
    assert sum(same and case.id not in listed for case, same in found) >= 490


def test_the_command_captures_a_file_and_adds_to_it(tmp_path, capsys):
    path = tmp_path / "plans.json"
    assert run(["plans", "capture", "1,8x768x3072", "127x255x1001", "--bias", "-o", str(path)]) == 0
    capsys.readouterr()
    assert run(["plans", "capture", "16x4096x14336", "--dtype", "e4m3", "--row-scales", "-o", str(path), "--json"]) == 0
    assert "nvjet" in json.loads(capsys.readouterr().out)["plans"][0]["kernels"][0]["name"]
    plans = sb.Plans.load(path)
    assert len(plans) == 4
    assert {(plan.evidence, "H100" in plan.gpu, "cuBLAS" in plan.library) for plan in plans.values()} == {
        ("recorded", True, True)
    }


def test_a_call_whose_order_depends_on_the_place_is_undetermined():
    with pytest.warns(UserWarning, match="depends on an output's place"):
        assert not sb.capture_plans([sb.Call("linear", 333, 32256, 1536, "tf32")])


def test_the_settings_of_the_program_are_captured(torch, request):
    call = sb.Call("mm", 127, 255, 1001, "fp16")
    assert sb.capture_plans([call])[call].splits[0].partial.name == "fp16"
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_fp16_reduced_precision_reduction", True))
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    assert {x.name for split in sb.capture_plans([call])[call].splits for x in (split.partial, split.running)} <= {
        "fp32"
    }


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize(("batch", "length"), [(1, 1), (2, 3), (1, 127)])
def test_an_emulated_model_has_the_real_ones_bits_forward_and_backward(torch, dtype, batch, length):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    from tests.torch.models import step, transformer

    model = transformer(getattr(torch, dtype), "cuda")
    with sdpa_kernel(SDPBackend.MATH):
        real = step(model, batch, length)
        with sb.torch.emulate("h100") as first:
            step(model, batch, length)
        with sb.torch.emulate("h100", sb.capture_plans(first.calls)):
            emulated = step(model, batch, length)
    for got, expected in zip(emulated, real, strict=True):
        sb.testing.assert_bits_equal(got, expected)


def test_attention_is_emulated_alike_on_the_gpu_and_off_it(torch):
    """One key has all the weight, so the softmax, which is each machine's own, is exact."""
    q = (torch.randn(2, 4, 32, 64) * 30).half()
    outs = []
    for x in (q.clone().requires_grad_(), q.cuda().requires_grad_()):
        with sb.torch.emulate("a100") as run:
            outs.append(torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True))
            outs[-1].sum().backward()
        assert run.products.total() == 6
    sb.testing.assert_bits_equal(*outs)


@pytest.mark.parametrize(("m", "k"), [(1, 2), (1, 5000), (64, 64), (4096, 4096)])
def test_products_with_a_vector_ignore_tf32(torch, set_matmul, m, k):
    a, x = torch.randn(m, k, device="cuda"), torch.randn(k, device="cuda")
    whole = a @ x, a[0] @ x
    set_matmul("fp32_precision", "tf32")
    sb.testing.assert_bits_equal(a @ x, whole[0])
    sb.testing.assert_bits_equal(a[0] @ x, whole[1])


def cublas_scaled_product(torch, a, w, scales, bias):
    """cuBLASLt itself, with an fp8 result, since some releases of PyTorch do not pass it `scale_result`."""
    torch.ones(8, 8, device="cuda").mm(torch.ones(8, 8, device="cuda"))  # which loads the library
    library, pointer = ctypes.CDLL(f"libcublasLt.so.{torch.version.cuda.partition('.')[0]}"), ctypes.c_void_p
    (m, k), n, (fp32, bf16, e4m3) = a.shape, len(w), (0, 14, 28)

    def made(name, *arguments):
        handle = pointer()
        assert not getattr(library, f"cublasLt{name}Create")(ctypes.byref(handle), *arguments)
        return handle

    def layout(dtype, rows, columns):
        return made("MatrixLayout", dtype, *map(ctypes.c_int64, (rows, columns, rows)))

    # The numbers are those of cublasLt.h. It is column-major, so it computes the transpose.
    attributes = {3: ctypes.c_int(1)} | {
        key: pointer(x.data_ptr()) for key, x in zip((18, 17, 20), scales, strict=True)
    }
    attributes |= {} if bias is None else {7: ctypes.c_int(4), 8: pointer(bias.data_ptr())}
    product, d = made("MatmulDesc", 68, fp32), a.new_empty(m, n)
    for key, value in attributes.items():
        size = ctypes.c_size_t(ctypes.sizeof(value))
        assert not library.cublasLtMatmulDescSetAttribute(product, key, ctypes.byref(value), size)
    alpha, beta = (ctypes.byref(ctypes.c_float(x)) for x in (1, 0))
    operands = pointer(w.data_ptr()), layout(e4m3, k, n), pointer(a.data_ptr()), layout(e4m3, k, m)
    results = None, layout(bf16, n, m), pointer(d.data_ptr()), layout(e4m3, n, m)
    assert not library.cublasLtMatmul(
        made(""), product, alpha, *operands, beta, *results, None, None, ctypes.c_size_t(0), None
    )
    return d


@pytest.mark.parametrize("biased", [False, True])
def test_scale_result_is_applied_as_cublas_does(torch, biased):
    torch.manual_seed(0)
    a, w = torch.randn(2, 8192, 128, device="cuda").to(torch.float8_e4m3fn)
    scales = [torch.tensor(x, device="cuda") for x in (0.7, 1.3, 9.1)]
    bias = torch.randn(8192, device="cuda").bfloat16() if biased else None
    with sb.torch.emulate("h100"):
        emulated = torch._scaled_mm(a, w.T, *scales[:2], bias, scales[2], a.dtype)
    sb.testing.assert_bits_equal(emulated, cublas_scaled_product(torch, a, w, scales, bias))


@pytest.mark.parametrize("number", range(40))
def test_other_ways_to_issue_a_product_follow_the_nearest_plain_call(torch, number):
    from tests.hardware import variants

    rng = np.random.default_rng(number)
    shape = [int(rng.choice(sizes)) for sizes in ([2, 5, 16, 48, 100, 384], [320, 777, 2048], [512, 1003, 4096, 7168])]
    case = shape, (torch.bfloat16, torch.float16, torch.float32)[number % 3]
    missed = variants.misses(number, case, variants.captured(number, case), variants.hashes(number, case, "cuda"))
    assert all(name.startswith("baddbmm") or (name, case[1]) == ("dot", torch.float32) for name in missed), case
