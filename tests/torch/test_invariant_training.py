"""Backward passes under `invariant`, against PyTorch in float64 and against an H100's recorded steps."""

import functools
import json
import math

import pytest

import samebits as sb

torch = pytest.importorskip("torch")

from torch.utils.checkpoint import checkpoint  # noqa: E402

from tests.kernels.test_gradients import assert_near_exact, leaves, results  # noqa: E402

F, same = torch.nn.functional, sb.testing.assert_bits_equal
INVARIANT = functools.partial(sb.torch.invariant, "h100")
SDPA = F.scaled_dot_product_attention


def masked(q, k, v):
    """A window, with left padding in one sequence, whose first queries see no key."""
    places = torch.arange(q.shape[2], device=q.device)
    seen = (places <= places[:, None]) & (places > places[:, None] - 290)
    return SDPA(q, k, v, seen & (places >= places.new_tensor([0, 150]).view(2, 1, 1, 1)), enable_gqa=True)


def biased(q, k, v):
    return SDPA(q, k, v, q.detach()[0, :, :, : k.shape[2]], scale=0.2)


def grouped(a, b):
    if a.dtype == torch.float64:
        return torch.cat([a[:70] @ b[0], a[70:] @ b[2]])
    return torch._grouped_mm(a, b.mT.contiguous().mT, a.new_tensor([70, 70, 90], dtype=torch.int32))


def embedded(weight, **options):
    """Index 0 has several runs."""
    return F.embedding(
        torch.arange(700, device=weight.device).view(2, -1) ** 2 // 70 % 200 // 7 % 11, weight, **options
    )


CASES = {
    "linear": (F.linear, [(2, 90, 70), (24, 70), (24,)]),
    "matmul": (torch.matmul, [(2, 1, 9, 70), (3, 70, 24)]),
    "mv": (torch.mv, [(9, 70), (70,)]),
    "baddbmm": (lambda c, a, b: torch.baddbmm(c, a, b, beta=0.5, alpha=3), [(9, 1), (2, 9, 70), (2, 70, 24)]),
    "batched bias": (torch.baddbmm, [(24,), (2, 9, 70), (2, 70, 24)]),
    "experts": (grouped, [(90, 32), (3, 32, 16)]),
    "mean": (lambda x: x.mean((0, 2)), [(3, 4, 50)]),
    "sum": (lambda x: x.sum(-1, keepdim=True, dtype=torch.promote_types(x.dtype, torch.float32)), [(3, 50)]),
    "softmax": (lambda x: x.softmax(0), [(50, 3)]),
    "log_softmax": (lambda x: x.log_softmax(-1, torch.promote_types(x.dtype, torch.float32)), [(3, 50)]),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, w.shape, w, b), [(600, 3, 24), (3, 24), (3, 24)]),
    "bare layer_norm": (lambda x: F.layer_norm(x.T, [1100]), [(1100, 3)]),
    "rms_norm": (lambda x, w: F.rms_norm(x, w.shape, w, 1e-3), [(2, 9, 1100), (1100,)]),
    "embedding": (embedded, [(13, 64)]),
    "scaled embedding": (lambda w: embedded(w, padding_idx=3, scale_grad_by_freq=True), [(13, 5)]),
    "causal": (
        lambda *x: SDPA(*x, is_causal=True, enable_gqa=True),
        [(1, 6, 140, 40), (1, 2, 140, 40), (1, 2, 140, 24)],
    ),
    "masked": (masked, [(2, 2, 530, 32), (2, 1, 530, 32), (2, 1, 530, 32)]),
    "biased": (biased, [(2, 2, 70, 48), (2, 2, 45, 48), (2, 2, 45, 48)]),
    "learned mask": (SDPA, [(2, 2, 70, 48), (2, 2, 145, 48), (2, 2, 145, 48), (2, 1, 145)]),
    "wide heads": (SDPA, [(2, 40, 256), (2, 70, 256), (2, 70, 256)]),
    "two groups": (lambda *x: SDPA(*x, enable_gqa=True), [(1, 2, 1, 16), (1, 1, 4200, 16), (1, 1, 4200, 16)]),
}


@pytest.mark.parametrize("name", CASES)
def test_gradients_are_near_the_exact_ones(name):
    function, shapes = CASES[name]
    assert_near_exact(function, function, leaves(*shapes), context=INVARIANT)


@pytest.mark.parametrize("name", CASES)
def test_a_cpu_is_certain_of_every_gradient_and_they_change_no_result(name):
    function, shapes = CASES[name]
    inputs = leaves(*shapes)
    with sb.torch.reproduce("h100", strict=True) as reproduced, sb.torch.invariant() as run:
        out = results(function, inputs)[0]
        with torch.no_grad():
            same(out, function(*inputs))
    assert (reproduced.is_certain, run.gaps) == (True, [])
    assert not {"mm", "bmm", "embedding_dense_backward", "native_layer_norm_backward"} & set(reproduced.operators)


def test_the_soft_caps_slope_reaches_the_gradients():
    from samebits.torch.invariance import attention, masks
    from samebits.torch.invariance.run import ourselves

    def ours(*inputs):
        with ourselves():
            return attention.attend(*inputs, masks.Keys(), False, 0.5, 2.0)

    assert_near_exact(
        ours,
        lambda q, k, v: (2 * (q @ k.mT / 4).tanh()).softmax(-1) @ v,
        leaves(*[(1, 2, 70, 32)] * 3),
        context=INVARIANT,
    )


def test_attentions_dropout_drops_the_same_weights_in_both_passes():
    def dropped(q, k, v, mask=None):
        with INVARIANT():
            torch.manual_seed(1)
            with pytest.warns(sb.torch.InvarianceWarning, match="attention's dropout"):
                return SDPA(q, k, v, mask, dropout_p=0.25)

    inputs = leaves(*[(2, 2, 150, 32)] * 3, (150, 150))
    shares = (dropped(0 * inputs[0], inputs[1], torch.eye(150).bfloat16().expand(2, 2, -1, -1)) > 0) / 0.75
    assert all(math.isclose(each.mean(), 1, abs_tol=0.02) for each in shares.flatten(0, 1))
    assert len(shares.flatten(0, 1).unique(dim=0)) == 4
    assert_near_exact(
        dropped, lambda q, k, v, m: ((q @ k.mT / 32**0.5 + m).softmax(-1) * shares) @ v, inputs, 2, INVARIANT
    )


@pytest.mark.parametrize("name", ["linear", "experts", "mean", "softmax", "layer_norm", "rms_norm"])
def test_second_derivatives(name):
    function, shapes = CASES[name]

    def first(*inputs):
        return torch.autograd.grad(function(*inputs).square().sum(), inputs, create_graph=True)[-1]

    assert_near_exact(first, first, leaves(*shapes), 6, INVARIANT)


def test_attention_refuses_a_second_derivative():
    (q,) = leaves((1, 1, 9, 16))
    with sb.torch.invariant("h100"):
        (d_q,) = torch.autograd.grad(SDPA(q, q, q).sum(), q, create_graph=True)
        with pytest.raises(NotImplementedError, match="attention has no second derivative"):
            d_q.sum().backward()


@pytest.mark.filterwarnings("ignore::samebits.torch.NotEmulatedWarning")
def test_a_backward_pass_that_may_not_repeat_is_named():
    (x,) = leaves((4, 9))
    with INVARIANT():
        x.gather(1, torch.tensor([[0, 1]] * 4)).sum().backward()
        torch.nn.utils.clip_grad_norm_([x], 1, foreach=False)
        with pytest.warns(sb.torch.InvarianceWarning, match="scatter_add.* an order that does not repeat"):
            x.gather(1, torch.tensor([[1, 1]] * 4)).sum().backward()
        with pytest.warns(sb.torch.InvarianceWarning, match="nll_loss2d_forward adds with atomics"):
            F.cross_entropy(x[None], torch.zeros(1, 9, dtype=torch.long))
        loss = x.softmax(0)[0, 0]
    with pytest.warns(sb.torch.InvarianceWarning, match="backward was called outside"):
        loss.backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_code_without_gradients_by_the_same_kernels(reentrant):
    def routed(x):
        with torch.no_grad():
            chosen, shares = (2 * x).round().topk(2).indices, x.softmax(-1) + x.sum(-1, keepdim=True)
        return (x * shares).gather(1, chosen)

    x, y = (leaves((200, 8), dtype=torch.float32)[0] for _ in "xy")
    with INVARIANT():
        routed(x).sum().backward()
        checkpoint(routed, y, use_reentrant=reentrant).sum().backward()
    same(x.grad, y.grad)


def test_a_frozen_layer_keeps_no_input():
    x, weight = leaves((40, 16), (16, 16))
    with INVARIANT():
        hidden = x * 1
        hidden += F.linear(hidden, weight.detach())
        hidden.sum().backward()
        with pytest.raises(NotImplementedError, match="no batch of gradients"):
            torch.autograd.functional.jacobian(lambda x: F.linear(x, weight), x, vectorize=True)
    assert x.grad.shape == x.shape


@pytest.mark.parametrize("name", ["linear", "softmax", "layer_norm", "learned mask", "embedding"])
def test_checkpoints_on_a_simulated_gpu(name):
    function, shapes = CASES[name]
    with INVARIANT():
        expected = results(function, leaves(*shapes))
    with sb.torch.simulate("h100"), sb.torch.invariant():
        found = results(functools.partial(checkpoint, function, use_reentrant=False), leaves(*shapes, device="cuda"))
        assert all(x.is_cuda for x in found)
        found = [x.cpu() for x in found]
    for x, y in zip(found, expected, strict=True):
        same(x, y)


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma2", "mixtral"])
def test_steps_end_with_an_h100s_weights(name):
    pytest.importorskip("transformers")
    from tests.hardware import invariant_steps

    with sb.torch.reproduce("h100", strict=True) as run:
        assert invariant_steps.train(name) == json.loads(invariant_steps.RECORDED.read_text())["hashes"][name]
    assert run.is_certain
