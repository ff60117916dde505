"""Every operator of the table behaves as plain PyTorch's does. Its exact bits are checked in tests/hardware."""

import contextlib
import math
import re

import pytest

import samebits as sb
from samebits import ops
from tests.helpers import assert_same_bits, seeded

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402

from samebits.formats.arrays import to_numpy  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom is <= 0")


def calls(text):
    return [each.strip() for each in text.split(";")]


# x and y have one shape, r broadcasts against them, p is positive, and n is integers.
UNARY = "exp exp2 expm1 sin cos tanh sinh cosh atan erf erfc sigmoid neg abs sign floor ceil round trunc frac relu"
ANY_SHAPE = calls(
    """
    x + y; x.add(r, alpha=2); x - r; 2 - x; torch.rsub(x, y); x * r; x * n; n * 0.5;
    x / p; x / 3; n / 2; x // 2; x.div(2, rounding_mode='trunc'); x % 2; x.fmod(2); x.addcmul(y, r); x + y.float();
    x.addcdiv(y, p, value=2); x.lerp(y, 0.3); x.lerp(y, p); p ** x; x ** 2; 2 ** x; p ** 1.5; x.maximum(r);
    x.minimum(y); x.fmax(y); x.fmin(r); x.logaddexp(y); x.clamp(-1, 1); x.clamp(y, p); x.clamp_min(0); x.clamp_max(y);
    n.clamp(0.5); F.hardtanh(x); p.log(); p.log2(); p.log10(); p.log1p(); p.sqrt(); p.rsqrt(); p.reciprocal(); n.exp();
    (p / 8).tan(); (p / 8).asin(); (p / 8).acos(); F.silu(x); F.mish(x); F.hardsigmoid(x); F.hardswish(x); F.gelu(x);
    F.gelu(x, approximate='tanh'); F.softplus(x); F.leaky_relu(x); F.elu(x); F.celu(x);
    F.prelu(x, x.new_full([1], 0.25)); x.half(); x.bfloat16(); x.float(); x.long(); p.to(torch.uint8);
    x.to(torch.half, memory_format=torch.contiguous_format); torch.empty_like(x, dtype=torch.half).copy_(r);
    x.sum(); x.sum(-1); x.sum(0, keepdim=True, dtype=torch.float32); x.nansum(0); (p / 8).prod(-1); x.cumsum(0);
    x.cumsum(-1, dtype=torch.float32); (p / 8).cumprod(-1); x.logcumsumexp(-1); x.logsumexp(-1); x.softmax(0);
    x.log_softmax(-1); x.softmax(-1, dtype=torch.float32); x.sort()[0]; x.sort(dim=0, stable=True, descending=True);
    n.sort(0)[0]; torch.linalg.vector_norm(x); torch.linalg.vector_norm(x, 3, -1); F.logsigmoid(x.contiguous());
    x.cumsum(0, dtype=torch.int32); p.cumprod(-1, dtype=torch.int64);
    torch._int_mm(n.reshape(1, -1).to(torch.int8), n.reshape(-1, 1).to(torch.int8))
    """
) + [f"x.{name}()" for name in UNARY.split()]
# A CPU lays out the results of logsigmoid, group_norm and batch_norm as CUDA does only for the inputs given here.
# x has the shape (2, 6, 5, 8), c has a value for each channel, w one for each column, and i is distinct channels.
IMAGES = calls(
    """
    x * torch.tensor(2.0).double();
    x.mean((1, 3)); x.var(1); x.std((2, 3), keepdim=True); torch.var_mean(x, 1); torch.std_mean(x); x.amax(1);
    x.amin((0, 2)); x.max(); x.min(); x.topk(3)[0]; x.topk(2, 1, largest=False)[0]; n.topk(4, 2)[0]; F.glu(x, 1);
    x.to(torch.half, memory_format=torch.channels_last); F.layer_norm(x, [8], w, w); F.layer_norm(x, [5, 8]);
    F.rms_norm(x, [8], w); F.group_norm(x.contiguous(), 3, c, c); F.group_norm(x.contiguous(), 2);
    F.batch_norm(x.contiguous(), c, c * c + 1, c, c);
    F.batch_norm(x.contiguous(memory_format=torch.channels_last), *[c.float().exp()] * 4);
    F.prelu(x, c); F.avg_pool2d(x, 2); F.avg_pool2d(x, 3, 2, 1, True, False); F.avg_pool2d(x[0], (2, 3), 1, 1);
    F.avg_pool2d(x, 2, divisor_override=3); F.avg_pool1d(x[0], 3); F.adaptive_avg_pool2d(x, (3, 5));
    F.adaptive_avg_pool2d(x[0], (7, 2)); F.avg_pool2d(x[:0], 2); F.interpolate(x, (7, 3)); F.interpolate(x[:0], 3);
    F.interpolate(x, None, 2, 'nearest-exact'); F.interpolate(x[0], 11); F.interpolate(x[0], 3, None, 'nearest-exact');
    F.interpolate(p.to(torch.uint8), (7, 3)); F.interpolate(x[0], 11, None, 'linear');
    F.interpolate(x, (7, 3), None, 'bilinear', True); F.interpolate(x, None, 1.7, 'bicubic');
    x.index_add(1, i, y[:, :3], alpha=2); x.scatter_add(1, i.view(1, 3, 1, 1).expand(2, 3, 4, 8), y);
    x.index_put([i[:1] * 0, i[:1]], w, accumulate=True); x.index_put([n > 0], w[0], accumulate=True);
    torch.ops.aten._index_put_impl_(x.clone(), [i[:1] * 0], w, True); F.nll_loss(x[0, :3, 0], i);
    F.cross_entropy(x[0, :3, 0], i, reduction='none', ignore_index=4); F.nll_loss(x[0, :3, 0], i, reduction='sum');
    x[0, 0] @ y[0, 0].T; x[0] @ y[0].mT; F.linear(x[0, 0], y[0, 0], w[:5]); x[0, :, :, :5].baddbmm(x[0], y[0].mT);
    x[0, 0] @ w; w[:5].addmv(x[0, 0], w); w @ w; w.vdot(w); torch.arange(0.5, 9, 0.75, dtype=x.dtype);
    torch.arange(3, -2, -1, dtype=x.dtype); torch.arange(0.0); torch.linspace(-1, 2, 7, dtype=x.dtype);
    torch.linspace(1, 2, 1); x.xlogy(p); F.mse_loss(x, y); F.smooth_l1_loss(x, y, reduction='none');
    torch.ops.aten._unsafe_index_put(x, [None, i], w, True); F.huber_loss(x, y, delta=0.5);
    F.binary_cross_entropy(x.sigmoid(), y.sigmoid())
    """
)
# Only the gradients of these are compared. A convolution's results in float32 are as coarse as tf32.
GRADIENTS = calls(
    """
    F.embedding(i, x[0, 0]); F.max_pool2d(x, 3, 2, 1); F.conv2d(x, y[:, :, :2, :3].round(), padding=1); x[:, i % 4];
    x[0, :5, :, 0][:, [1, 1, 0, 4, 2]]; x[:, i, :, i]; x[:, :, i, i]; x[:, n[0, :, :, 0] > 0]; x[..., [1, 1, 3]]
    """
)
# xs, ys and ps are lists of tensors like x, y and p.
LISTS = [f"torch._foreach_{name}(ps)" for name in ("sqrt", "rsqrt", "neg", "abs", "reciprocal", "sign", "norm")]
LISTS += [f"torch._foreach_{name}(xs, ps)" for name in ("add", "sub", "mul", "div", "maximum", "minimum")]
LISTS += [f"torch._foreach_{name}(xs, 0.5)" for name in ("add", "mul", "div", "clamp_min", "clamp_max")]
LISTS += [f"torch._foreach_{name}(xs, ys, ps)" for name in ("addcmul", "addcdiv", "lerp")]
# These have tests of their own, or no counterpart on a CPU, or are reached only through another name.
ELSEWHERE = r"_scaled_|_grouped_mm|log_sigmoid_backward|_logcumsumexp"
ELSEWHERE += r"|multinomial|rand|bernoulli|uniform|(log_)?normal|exponential|native_dropout|_fused_(adam|sgd)|_amp_"
ELSEWHERE += r"|(upsample_(linear|bi)|_?adaptive_).*_backward"  # always refused, with a reason
WITHOUT_OUTS = r"(mse|l1|huber)_loss|binary_cross_entropy"  # an out is refused for these

SHAPE = (2, 6, 5, 8)
LAYOUTS = {
    "dense": lambda x: x,
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.mT.contiguous().mT,
    "gaps": lambda x: x.repeat_interleave(2, -1)[..., 1::2],
    "expanded": lambda x: x[:1].expand(SHAPE),
    "scalar": lambda x: x[0, 0, 0, 0],
    "empty": lambda x: x[:, :0],
}
TOLERANCES = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 4e-2}


def operands(layout="dense", dtype=torch.float32):
    rng = seeded("operands")
    x, y, r, c, w = (torch.tensor(rng.standard_normal(each)).to(dtype) for each in (SHAPE, SHAPE, SHAPE, 6, 8))
    shaped = {"x": x, "y": y, "p": y.abs() + 0.5, "n": (x * 3).long()}
    named = {name: LAYOUTS[layout](each) for name, each in shaped.items()}
    row = r[0, 0, 0, 0] if layout == "scalar" else r[0, 0, :1]
    lists = {f"{name}s": [named[name], named[name][..., None]] for name in "xyp"}
    return named | lists | {"r": row, "c": c, "w": w, "i": torch.tensor([4, 0, 2])}


def results_of(call, named):
    return tree_leaves(eval(call, {"torch": torch, "F": F, "math": math, **named}))


def assert_identical(found, expected, context):
    for ours, theirs in zip(found, expected, strict=True):
        assert_same_bits(to_numpy(ours, "a result"), to_numpy(theirs, "a result"), context)


def strides_that_matter(x):
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1 and x.numel()]


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_results_have_pytorchs_types_layouts_and_nearly_its_values(layout, dtype):
    named = operands(layout, dtype)
    for call in ANY_SHAPE if layout in ("scalar", "empty") else ANY_SHAPE + IMAGES + LISTS:
        expected = results_of(call, named)
        with sb.torch.reproduce("h100", strict=True):
            found = results_of(call, named)
        for ours, theirs in zip(found, expected, strict=True):
            assert strides_that_matter(ours) == strides_that_matter(theirs), call
            tolerance = max(TOLERANCES[dtype], TOLERANCES.get(ours.dtype, 0)) if ours.is_floating_point() else 0
            torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, msg=f"{call}: {{}}".format)
    assert_identical(tree_leaves(named), tree_leaves(operands(layout, dtype)), "an input was changed")


def gradients(call, dtype):
    if re.search("//|dtype=torch.int|sort|topk", call):  # no gradient, or one that follows the order of ties
        return ()
    named = operands(dtype=dtype)
    x, y = named["x"].requires_grad_(), operands()["y"].flatten()
    out = results_of(call, named)[0]
    weights = y.repeat(8)[: out.numel()].view(out.shape).to(out.dtype)
    return torch.autograd.grad(out, x, weights) if out.requires_grad else ()


@pytest.mark.filterwarnings("ignore:not emulated")
def test_the_calls_above_reach_every_operator():
    with sb.torch.reproduce("h100") as run:
        for dtype in (torch.float32, torch.bfloat16):
            for call in ANY_SHAPE + IMAGES + LISTS:
                results_of(call, operands(dtype=dtype))
            for call in ANY_SHAPE + IMAGES + GRADIENTS:
                gradients(call, dtype)
    assert [name for name in ops.table() if name not in run.operators and not re.match(ELSEWHERE, name)] == []


class Calls(TorchDispatchMode):
    """Lists the calls of our operators that a program makes."""

    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ops.table():
            self.made.append((func, args, kwargs or {}))
        return func(*args, **(kwargs or {}))


def variant(func, packet_name, has_outs):
    """Return the overload that takes the same arguments as `func`, in place or with outs, if there is one."""

    def inputs(overload):
        return [(each.name, str(each.type)) for each in overload._schema.arguments if not each.is_out]

    packet = getattr(torch.ops.aten, packet_name, None)
    for overload in (getattr(packet, name) for name in (packet.overloads() if packet else [])):
        is_generated = torch.Tag.generated in overload.tags
        if inputs(overload) == inputs(func) and overload._schema.arguments[-1].is_out == has_outs and not is_generated:
            return overload
    return None


@pytest.mark.parametrize("layout", ["dense", "transposed"])
def test_in_place_and_out_variants_give_the_same_bits(layout):
    with Calls() as seen:
        for call in ANY_SHAPE + IMAGES:
            results_of(call, operands(layout))
    every = set()
    for func, args, kwargs in seen.made:
        name, context = func.overloadpacket.__name__, f"{func} {kwargs}"
        tried = set()
        with sb.torch.reproduce("h100", strict=True) as run:
            expected = tree_leaves(func(*args, **kwargs))
            if not re.search(WITHOUT_OUTS, name) and (with_outs := variant(func, name, has_outs=True)):
                outs = {each.name: None for each in with_outs._schema.arguments if each.is_out}
                outs = {key: x.new_empty(0) for key, x in zip(outs, expected, strict=True)}
                with_outs(*args, **kwargs, **outs)
                assert_identical(outs.values(), expected, context)
                tried.add(with_outs)
            in_place = variant(func, f"{name}_", has_outs=False)
            if in_place and (args[0].dtype, args[0].shape) == (expected[0].dtype, expected[0].shape):
                x = args[0].clone()
                assert in_place(x, *args[1:], **kwargs) is x
                assert_identical([x], expected, context)
                tried.add(in_place)
        assert run.operators[name] in (0, 1 + len(tried)), context
        every |= tried
    assert len(every) > 150


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def test_the_number_of_threads_changes_no_bit(monkeypatch):
    monkeypatch.setattr("samebits.scalar.threads._WORK_PER_TASK", 1 << 10)  # so that small tensors are shared out too
    named, found = operands(), {}
    for count in (1, 2):
        with threads(count), sb.torch.reproduce("h100", strict=True):
            found[count] = [results_of(call, named) for call in ANY_SHAPE + IMAGES]
    for call, one, two in zip(ANY_SHAPE + IMAGES, found[1], found[2], strict=True):
        assert_identical(one, two, call)


def test_inference_mode_changes_no_bit():
    named = operands(dtype=torch.bfloat16)
    with sb.torch.reproduce("h100", strict=True):
        for call in [*ANY_SHAPE, *IMAGES, "x.chunk(2, 1)", "x.narrow(1, 1, 2)"]:
            with torch.inference_mode():
                found = results_of(call, named)
            assert_identical(found, results_of(call, named), call)


@pytest.mark.filterwarnings("ignore:not emulated")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_gradients_are_nearly_pytorchs(dtype):
    for call in ANY_SHAPE + IMAGES + GRADIENTS:
        expected = gradients(call, dtype)
        with sb.torch.reproduce("h100"):
            found = gradients(call, dtype)
        tolerance = 4 * max(TOLERANCES[dtype], TOLERANCES[torch.float16] if "half" in call else 0)
        torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, msg=f"{call}: {{}}".format)


@pytest.mark.parametrize(
    "call",
    calls(
        """
        x + c; n.add_(x); r.add_(x); x - (x > 0); x.div(y, rounding_mode='up'); x.lerp(y.half(), 0.5); x.clamp();
        torch.add(x, y, out=n); F.gelu(x, approximate='erf'); F.gelu(n); F.glu(x, 2); F.glu(x, 4); x.copy_(c);
        F.prelu(x, c.half()); w.to(torch.half, memory_format=torch.channels_last); x.sum(4); n.mean(); n.var();
        x[:0].amax(0); x[:0].max(); torch.linalg.vector_norm(n); torch.linalg.vector_norm(x[:0], math.inf);
        torch.linalg.vector_norm(x, dtype=torch.half); x.cumsum(4); x.softmax(4); n.softmax(0); x.sort(4); x.topk(9);
        x.topk(-1); (x > 0).topk(1); torch.arange(0, 1, 0.0); torch.arange(1.0, 0); torch.arange(math.inf);
        torch.linspace(0, 1, -1); F.layer_norm(x, [7]); F.layer_norm(x, [8], c); F.rms_norm(x, [2, 8]);
        F.rms_norm(x, []); F.rms_norm(x, [8], c); F.group_norm(x, 4); F.group_norm(x, 2, w); F.batch_norm(x, w, w);
        F.batch_norm(x, w, w, w, w); F.batch_norm(x, None, None); F.avg_pool2d(x, 9); F.avg_pool2d(x, 2, 0);
        F.avg_pool2d(x, 2, 2, 2); F.avg_pool2d(w, 2); F.avg_pool2d(x, 2, divisor_override=0);
        F.avg_pool2d(x[:, :0], 2); F.adaptive_avg_pool2d(x, -1); F.interpolate(x, 0); F.interpolate(x[:, :, :0], 2);
        F.interpolate(n, 2); x.index_add(1, i, y); x.index_add(1, i + 9, y[:, :3]); x.index_add(1, c[:3], y[:, :3]);
        x.scatter_add(1, i, y); x.scatter_add(1, n * 9, y); x.index_put([i], w, accumulate=True);
        x.index_put([i * 0], c, accumulate=True); x.scatter(1, n * 9, y); F.nll_loss(x[0, :3, 0], i + 9);
        F.nll_loss(x[0, :3, 0], i.int()); x @ c; torch.sum(x, 1, dtype=torch.half, out=w);
        torch.cumsum(x, 0, dtype=torch.half, out=x.new_empty(0)); torch.sort(x, out=(x.new_empty(0), x.new_empty(0)))
        """
    ),
)
def test_bad_arguments_get_pytorchs_own_error(call):
    with pytest.raises((RuntimeError, IndexError, ValueError)) as expected:
        results_of(call, operands())
    with pytest.raises(expected.type) as found, sb.torch.reproduce("h100", strict=True):
        results_of(call, operands())
    assert str(found.value) == str(expected.value)
