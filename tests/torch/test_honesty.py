"""Under `reproduce`, whatever could differ from the GPU is named, and whatever is exact is not."""

import pytest

import samebits as sb

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402
from torch import nn  # noqa: E402

X = torch.rand(4, 8, generator=torch.Generator().manual_seed(0))


@torch.library.custom_op("honesty::buckets", mutates_args=())
def buckets(x: torch.Tensor) -> torch.Tensor:
    return (x * 3.3).long()


@torch.library.custom_op("honesty::double_into", mutates_args=["out"])
def double_into(n: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_(n * 2.2)


class Gamma(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.lgamma()


def run(program):
    """x is a 4 x 8 matrix, n holds integers, and i has four indices, two of which are equal."""
    x = X.clone()
    names = {"x": x, "n": (x * 9).long(), "i": torch.tensor([0, 1, 1, 3]), "image": x.view(1, 4, 2, 4)}
    return eval(program, globals() | names | {"leaf": x.clone().requires_grad_(), "F": F, "nn": nn})


NAMED = {
    # Draws that are not modelled.
    "torch.rand(3, generator=torch.Generator())": "uniform_, since it was given a generator of the CPU's",
    "torch.randn(3, dtype=torch.float64)": "normal_",
    "x.cauchy_()": "cauchy_",
    "torch.poisson(x.abs())": "poisson",
    "F.scaled_dot_product_attention(image, image, image, dropout_p=0.5)": "attention, since it has dropout",
    # Whole numbers that depend on rounding, or on the order of ties.
    "n.median(1)": "median",
    "n.mode(1)": "mode",
    "n.kthvalue(2)": "kthvalue",
    "x.unique()": "unique",
    "x.histc(7)": "histc",
    "torch.linspace(0, 1 << 25, 7, dtype=torch.int64)": "linspace",
    "torch.logspace(0, 9, 7, dtype=torch.int64)": "logspace",
    "(x * 999).to(torch.uint8)": "cannot hold",
    "x.sum(dtype=torch.int32)": "sum, since it casts",
    "F.interpolate(image.to(torch.uint8), 5, mode='bilinear')": "upsample_bilinear2d",
    "torch.full([200], -torch.nan).sort(stable=True)": "negative NaN",
    "torch.full([200], -torch.nan).topk(150)": "negative NaN",
    # What a CPU builds of operators that we have, where CUDA has a kernel of its own.
    "nn.GRU(8, 8)(x)": "gru",
    "nn.RNN(8, 8)(x)": "rnn_tanh",
    "nn.LSTM(8, 8, proj_size=4)(x)": "lstm",
    "nn.LSTMCell(8, 8)(x)": "lstm_cell",
    "nn.GRUCell(8, 8)(x)": "gru_cell",
    # Custom operators.
    "buckets(x)": "buckets",
    "double_into(n, x)": "double_into",
    "Gamma.apply(x)": "lgamma",
    # Backward passes.
    "torch.batch_norm(image, *x.T[:4], True, 0.1, 1e-5, False)": "batch_norm, since cuDNN",
    "nn.BatchNorm2d(4)(image).sum().backward()": "batch_norm, since cuDNN takes the batch's statistics",
    "F.interpolate(leaf[None, None], 9, mode='bilinear').sum().backward()": "atomics.*use_deterministic_algorithms",
    "F.adaptive_avg_pool2d(leaf[None], 3).sum().backward()": "atomics, and no setting",
    "F.conv_transpose2d(image, leaf.view(4, 1, 2, 4)).sum().backward()": "convolution_backward",
    # Other types and forms.
    "x.double().exp()": "exp, since its result is float64",
    "x.double().cumsum(0)": "cumsum, since its result is float64",
    "torch.complex(x, x) * 1j": "mul, since it is complex",
    "torch.complex(x, x).abs()": "abs, since it is complex",
    "torch.complex(x, x).sum(dtype=torch.int64)": "sum, since its input is complex64",
    "x.to_sparse() * 2": "not dense",
    "x[0, 0].index_add(0, i[:1], x[0, 1])": "index_add",
    "x.scatter_reduce(0, i[:, None], x, 'sum')": "scatter_reduce",
    "torch.cdist(x, x)": "cdist",
    "F.conv_transpose2d(image, image.transpose(0, 1))": "convolution, since it is transposed",
}


@pytest.mark.filterwarnings("ignore:.*(discards the imaginary|projections is not supported)")
@pytest.mark.parametrize("program", NAMED)
def test_it_is_named_in_a_warning_and_refused_if_strict(program):
    with pytest.warns(sb.torch.NotEmulatedWarning, match=NAMED[program]), sb.torch.reproduce("h100"):
        run(program)
    with pytest.raises(sb.SamebitsError, match="cannot be reproduced"), sb.torch.reproduce("h100", strict=True):
        run(program)


EXACT = """
    x.argmax(1); x.argmin(); x.max(1); x > 0.3; x.isnan(); (x > 0.5).nonzero(); x.any(); torch.equal(x, x);
    torch.bucketize(x, x[0].sort()[0]); torch.isin(n, i); n.unique(); n.median(); n.cumsum(0); n * n // 3;
    i.bincount(); i.float().histc(4, 0, 3); F.one_hot(i); F.dropout(x, training=False); torch.rand(0);
    F.pad(image, [1] * 4, 'reflect'); F.pad(image, [1] * 4, 'replicate'); F.pixel_shuffle(image, 2);
    F.unfold(image, 2); F.max_pool2d(image, 2); x.diag_embed(); x.rot90(); torch.view_copy(x, [32]); x.double();
    x.scatter(0, i[:, None], 1.0); x.index_copy(0, i[:2], x[2:]); x.index_put([i], x[i]);
    x.index_put([x > 0.5], x[0, 0]);
    x.scatter(1, n // 2, x.gather(1, n // 2)); x.index_put([i], x * torch.nan);
    torch.index_add(x, 0, i[:2], x[:2], out=x * 1)
"""


@pytest.mark.parametrize("program", [each.strip() for each in EXACT.split(";")])
def test_what_is_exact_raises_no_alarm(program):
    with sb.torch.reproduce("h100", strict=True) as report:
        found = run(program)
    assert not report.uncertain
    torch.testing.assert_close(found, run(program), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("program", "outputs"),
    [
        ("x.index_put([i], x + 1)", 8),
        ("x.T.__setitem__((slice(None), i), x.T + 1)", 8),
        ("x.index_copy_(0, i, x + 1)", 8),
        ("x.scatter(0, i[:, None], x + 1)", 1),
        ("x.put(i, x[0, :4])", 1),
        ("x.index_add(0, i, x)", 8),
        ("torch.index_add(x, 0, i, x, out=x.new_empty(0))", 8),
        ("x.scatter_add(0, i[:, None], x)", 1),
    ],
)
def test_outputs_that_the_gpus_threads_race_for_are_counted(program, outputs):
    with sb.torch.reproduce("h100", strict=True) as report:
        run(program)
    assert report.uncertain.total() == outputs


def test_a_profilers_labels_are_not_operators():
    with sb.torch.reproduce("h100", strict=True) as report, torch.profiler.record_function("step"):
        X + 1
    assert report.operators == {"add": 1}
