"""Under `reproduce`, autograd keeps the promises that it makes in plain PyTorch."""

import pytest

import samebits as sb

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402
from torch.autograd import forward_ad  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
X = torch.rand(2, 4, 3, 8, generator=torch.Generator().manual_seed(0)) + 0.5
ONES = torch.ones(4)
FUSED = {
    "prod": lambda x: x.prod(-1),
    "prod of all": lambda x: x[0, 0].prod(),
    "rms_norm": lambda x: F.rms_norm(x, [8]),
    "layer_norm": lambda x: F.layer_norm(x.half(), [8]).float(),
    "batch_norm": lambda x: F.batch_norm(x, ONES, ONES, ONES, ONES),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x),
}


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_draws_its_dropout_again(is_reentrant):
    x = torch.ones(64, requires_grad=True)
    with sb.torch.reproduce("h100", strict=True) as run:
        torch.manual_seed(0)
        F.dropout(x), (expected := torch.rand(4))
        torch.manual_seed(0)
        y = checkpoint(F.dropout, x, use_reentrant=is_reentrant)
        y.sum().backward()
        later = torch.rand(4)
    assert (x.grad.tolist(), later.tolist(), run.is_certain) == (y.tolist(), expected.tolist(), True)


def test_a_copied_state_puts_the_next_draw_in_doubt():
    with pytest.warns(UserWarning, match="set_rng_state"), sb.torch.reproduce("h100") as run:  # noqa: PT031
        torch.manual_seed(0)
        torch.set_rng_state(torch.get_rng_state().clone())
        torch.rand(2)
    assert not run.is_certain


@pytest.mark.parametrize("name", FUSED)
def test_second_derivatives_are_right_and_named(name):
    def of_penalty():
        x = X.clone().requires_grad_()
        (gradient,) = torch.autograd.grad((FUSED[name](x) * X.flatten()[:1]).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), x)[0]

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = of_penalty()
    with pytest.warns(sb.torch.NotEmulatedWarning, match="it creates a graph"), sb.torch.reproduce("h100"):
        found = of_penalty()
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0.02 * expected.abs().max())


@pytest.mark.filterwarnings("ignore:not emulated")
@pytest.mark.parametrize("name", FUSED)
def test_transforms_and_forward_mode_work(name):
    def derivatives():
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(X.clone().requires_grad_(), X.cos())
            tangent = forward_ad.unpack_dual(FUSED[name](dual)).tangent
        return tangent, torch.func.grad(lambda x: FUSED[name](x).sin().sum())(X)

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = derivatives()
    with sb.torch.reproduce("h100"):
        found = derivatives()
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("name", ["rms_norm", "batch_norm"])
def test_a_norms_result_may_be_changed_in_place(name):
    x = (X - 1).requires_grad_()
    with sb.torch.reproduce("h100", strict=True):
        in_place, plain = (torch.autograd.grad(F.relu(FUSED[name](x), own).sum(), x)[0] for own in (True, False))
    assert torch.equal(in_place, plain)


def test_16_bit_attention_has_a_gradient_after_the_context():
    x = X.half().requires_grad_()
    with sb.torch.reproduce("h100") as run:
        y = FUSED["attention"](x)
    found, expected = (torch.autograd.grad(each.sum(), x) for each in (y, FUSED["attention"](x)))
    torch.testing.assert_close(found, expected, rtol=0.01, atol=0.01)
    assert "the backward pass of attention" in str(run)


def test_a_step_makes_an_earlier_graph_stale():
    weight = torch.ones(3, requires_grad=True)
    with sb.torch.reproduce("h100", strict=True):
        loss, weight.grad = (weight * weight).sum(), torch.ones(3)
        torch.optim.SGD([weight], lr=0.1).step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_tensor_that_is_listed_twice_is_named():
    x = torch.ones(3)
    with pytest.warns(sb.torch.NotEmulatedWarning, match="one tensor twice"), sb.torch.reproduce("h100"):
        torch._foreach_add_([x, x], 1.0)
    assert x.tolist() == [3, 3, 3]
