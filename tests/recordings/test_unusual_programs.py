"""Programs that make PyTorch run other calls than they ask for, and results that are easily passed over."""

import functools
import itertools

import pytest

import samebits as sb
from tests.recordings.runs import entries

torch = pytest.importorskip("torch")

from torch.autograd import forward_ad  # noqa: E402
from torch.utils import checkpoint  # noqa: E402

from tests.recordings import programs  # noqa: E402

nn = torch.nn


@pytest.fixture
def recorded(tmp_path):
    paths = (tmp_path / f"{number}.safetensors" for number in itertools.count())

    def record(program, context="reproduce", **options):
        torch.manual_seed(0)
        with programs.recording(path := next(paths), context, **options):
            program()
        return path

    return record


def forward_derivative(x):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x.cos())
        return forward_ad.unpack_dual((dual * dual).exp() @ dual).tangent


def with_saved_tensors_packed(x):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.half, torch.Tensor.float):
        return torch.autograd.grad((x.requires_grad_() @ x).tanh().sum(), x)[0]


def with_products_cached(x):
    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    y = checkpoint.checkpoint(lambda x: (x @ x).sin(), x.requires_grad_(), use_reentrant=False, context_fn=contexts)
    return torch.autograd.grad(y.sum(), x)[0]


def with_subnormals_flushed(x):
    torch.set_flush_denormal(True)
    try:
        return x * 1e-20 * 1e-20
    finally:
        torch.set_flush_denormal(False)


PROGRAMS = {
    "vmap of a number": torch.vmap(lambda row: (row + 1).sin()),
    "grad of a number": torch.func.grad(lambda x: (x * 0.5).sum()),
    "RMS norm's gradient": lambda x: torch.autograd.grad(torch.rms_norm(x.requires_grad_(), [32]).sum(), x)[0],
    "a negative NaN": lambda x: x.masked_fill(x > 0, -float("nan")),
    **{
        f.__name__: f
        for f in (forward_derivative, with_saved_tensors_packed, with_products_cached, with_subnormals_flushed)
    },
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("context", ["cpu", "emulate", "reproduce"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_program_runs_and_its_recording_is_honest(recorded, name, context):
    x = torch.randn(32, 32, generator=torch.Generator().manual_seed(0))
    found = sb.replay(recorded(lambda: PROGRAMS[name](x.sin()), context))
    assert (found.mismatches, found.skipped, [note for note in found.notes if "stopped" in note]) == ((), {}, [])


def test_a_cpus_recording_replays_inside_a_context(recorded):
    x = torch.randn(16, 300)
    path = recorded(lambda: (x @ x.T).flip(0).tanh(), "cpu")
    with sb.torch.reproduce("h100"):
        assert sb.replay(path).same


def test_what_checkpointing_runs_again_keeps_its_module(recorded):
    class Model(nn.Sequential):
        def forward(self, x):
            return self[1](checkpoint.checkpoint(self[0], x, use_reentrant=False))

    model, x = Model(nn.Sequential(nn.Tanh(), nn.Linear(4, 4), nn.Sigmoid()), nn.Linear(4, 4)), torch.ones(2, 4)
    path = recorded(lambda: model(x).sum().backward(), "cpu")
    assert [str(each) for each in entries(path) if each.name == "tanh"] == ["tanh in 0.0", "tanh in 0.0, backward"]


class After(nn.Module):
    """Calls a function on its input, so that the runs have inputs to compare."""

    def forward(self, x, function):
        return function(x)


def silu_gradient(x, scale):
    return torch.ops.aten.silu_backward(torch.tensor([scale] * 8), x[0])


@pytest.mark.parametrize(
    ("function", "given"),
    [
        (silu_gradient, (1.0, 2.0)),
        (lambda x, scale: x.to_sparse() * scale, (2, 3)),
        (lambda x, rows: x[:rows].exp(), (4, 8)),
        (lambda x, count: torch._foreach_mul(list(x[:count]), 2), (1, 2)),
    ],
)
def test_results_that_differ_are_never_the_same(recorded, function, given):
    x = torch.randn(8, 8)
    runs = [recorded(lambda y=y: After()(x, lambda x: function(x.cos(), y)), "cpu") for y in given]
    assert not sb.diff(*runs)


def test_random_integers_that_cannot_be_compared_are_not_the_same(recorded):
    x = torch.randn(8, 8)
    runs = [recorded(lambda n=n: After()(x[:n], lambda x: (x.cos(), torch.randint(9, (len(x),))))) for n in (4, 8)]
    assert "not shown to be the same, since random_" in str(sb.diff(*runs))


def test_a_sort_along_the_batch_is_no_divergence(recorded):
    x = torch.randn(12, 8)
    runs = [recorded(lambda n=n: After()(x[:n], lambda x: x.cos().argmax(1).sort())) for n in (4, 12)]
    assert sb.diff(*runs).divergence is None


def test_one_repeated_input_does_not_hide_that_others_cannot_be_compared(recorded):
    class Model(nn.Embedding):
        def forward(self, tokens, start):
            return super().forward(tokens), super().forward(start)

    model, tokens = Model(9, 16), torch.tensor([[0, 1, 2], [3, 4, 5]])
    runs = [recorded(lambda x=x: model(x, torch.zeros(len(x), 1, dtype=int))) for x in (tokens[:1, 1:], tokens)]
    assert sb.diff(*runs).divergence is None


def test_what_was_in_memory_before_a_write_is_no_divergence(recorded):
    x, index = torch.randn(2, 8), torch.tensor([0, 2])
    runs = [recorded(lambda old=old: old.index_copy_(0, index, x.cos())[::2].exp()) for old in torch.randn(2, 4, 8)]
    assert (sb.diff(*runs).divergence, sb.diff(*runs).incomparable) == (None, 1)


def test_shrink_says_when_the_arguments_differ(recorded):
    x = torch.randn(8)
    with pytest.raises(sb.SamebitsError, match="the runs give it other arguments"):
        sb.shrink(*(recorded(lambda n=n: x * n) for n in (2, 3)))
