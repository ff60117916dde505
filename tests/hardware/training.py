"""Random backward passes and optimiser steps, which follow from a seed.

On an H100, `python -m tests.hardware.training FOLDER` records the hashes in h100-training.json again.
"""

import contextlib
import json
import math
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

from tests.hardware import operators
from tests.hardware.operators import Draw, attend, digest

RECORDED = Path(__file__).parent / "data" / "h100-training.json"
RECORDED_CALLS = 150  # of each family


def activation(r):
    names = {"x": r.view(1 << 13, scale=r.choice([1.3, 4])), "s": r.uniform(0.05, 2)}
    calls = """
        F.silu(x); F.gelu(x); F.gelu(x, approximate='tanh'); x.tanh(); x.sigmoid(); F.relu(x); F.mish(x);
        F.leaky_relu(x, s); F.elu(x, s); F.elu(x * 1, s, inplace=True); F.selu(x); F.softplus(x, s, 3);
        F.hardtanh(x, -s, s); F.hardsigmoid(x); F.hardswish(x); F.logsigmoid(x); F.glu(torch.cat([x, x * s], -1));
        x.exp(); x.abs().log(); x.abs().sqrt(); x.abs().rsqrt(); x.sin(); x.erf(); x.reciprocal(); x ** 3;
        x.abs().log1p(); x.expm1(); F.dropout(x, s / 2.1); F.dropout(x * 1, s / 2.1, inplace=True);
        F.prelu(x.flatten()[:, None], x.flatten()[:1])
    """
    return r.choice(calls.split(";")).strip(), names


def norm(r):
    """As the forward family, but with enough rows for each kernel of the parameters' gradients."""
    rows = r.choice([r.size(1, 64), r.size(60, 300), r.size(250, 3000)])
    length = r.size(2, 400000 // (rows + 40))
    length = max(4, length - length % 4) if r.random() < 0.7 else length
    names = {"x": r.normal([rows, length], shift=r.choice([0, 1])), "n": [length]}
    names |= {name: r.normal([length]) for name in "wb"}
    calls = """
        F.layer_norm(x, n, w, b); F.layer_norm(x, n, w, b); F.layer_norm(x, n, w); F.layer_norm(x, n);
        F.layer_norm(x, n, None, b); F.rms_norm(x, n, w, 1e-6); F.rms_norm(x, n, w, 1e-6); F.rms_norm(x, n)
    """
    return r.choice(calls.split(";")).strip(), names


def loss(r):
    rows, classes = r.size(1, 3000), r.size(2, 60)
    labels = torch.tensor([r.choice([-100, *range(classes)]) for _ in range(rows)], device=r.device)
    names = {name: r.normal([rows, classes]) for name in "xy"} | {"i": labels, "s": r.uniform(0.1, 0.9)}
    names |= {"w": r.normal([classes]).abs(), "how": r.choice(["mean", "mean", "sum", "none"])}
    calls = """
        F.cross_entropy(x, i, reduction=how); F.cross_entropy(x, i, w.detach(), reduction=how);
        F.cross_entropy(x, i, reduction=how, label_smoothing=s); F.cross_entropy(x, y.softmax(-1), reduction=how);
        F.cross_entropy(x[0], i[0].clamp(min=0), reduction=how); F.mse_loss(x, y, reduction=how);
        F.l1_loss(x, y, reduction=how); F.smooth_l1_loss(x, y, reduction=how, beta=s);
        F.huber_loss(x, y, reduction=how, delta=s); F.binary_cross_entropy_with_logits(x, y.sigmoid(), reduction=how);
        F.binary_cross_entropy(x.sigmoid(), y.detach().sigmoid(), reduction=how);
        F.kl_div(x.log_softmax(-1), y.detach().softmax(-1), reduction='sum')
    """
    return r.choice(calls.split(";")).strip(), names


def embedding(r):
    words, count = r.size(2, 3000), r.choice([r.size(1, 3072), r.size(2500, 20000)])
    indices = torch.tensor([r.size(1, words) - 1 for _ in range(count)], device=r.device)
    names = {"w": r.normal([words, r.size(1, 100)]), "i": indices}
    calls = """
        F.embedding(i, w); F.embedding(i, w); F.embedding(i.int(), w, 1); F.embedding(i, w, scale_grad_by_freq=True);
        w[i]
    """
    return r.choice(calls.split(";")).strip(), names


def scattering(r):
    rows, count, width = r.size(1, 200), r.size(1, 3000), r.choice([1, r.size(2, 32), r.size(30, 90)])
    index = torch.tensor([r.size(1, rows) - 1 for _ in range(count)], device=r.device)
    names = {"x": r.normal([rows, width]), "y": r.normal([count, width]), "i": index}
    calls = """
        x.index_add(0, i, y); x.T.index_add(1, i, y.T); x.scatter_add(0, i[:, None].expand_as(y), y);
        x.index_select(0, i); x.gather(0, i[:, None].expand_as(y)); x.index_put([i], y, accumulate=True);
        x[:, 0].scatter_add(0, i, y[:, 0])
    """
    return r.choice(calls.split(";")).strip(), names


def without_cudnn(x, weight, bias, mean, variance, momentum):
    with torch.backends.cudnn.flags(enabled=False):
        return F.batch_norm(x, mean, variance, weight, bias, True, momentum)


def own_batch_norm(r):
    """Training with cuDNN off. Several blocks share a large channel, and gradients come in both layouts."""
    batch, channels = r.size(2, 24), r.choice([r.size(1, 70), r.size(30, 70)])
    side = max(2, math.isqrt(r.choice([3000, 60000, 500000]) // (batch * channels)))
    x = r.normal([batch, channels, side, side + 1], r.choice([torch.float32, None]), shift=r.choice([0, 1]))
    last = x.contiguous(memory_format=torch.channels_last)
    x = r.choice([x, last, last, x[..., 1:], last[:, :, 1:], last.permute(0, 2, 3, 1).flatten(0, 2)])
    wide = r.choice([x.dtype, torch.float32])
    names = {"x": x, "s": r.uniform(0.05, 0.9)} | {name: r.normal([channels], wide) for name in "wbuv"}
    given = r.choice(
        ["x, w, b", "x, w, b", "x, w, b", "x, None, None", "x, w.detach(), b.detach()", "x.detach(), w, b"]
    )
    call = f"without_cudnn({given}, (m := u.detach().clone()), (n := v.detach().abs()), s)"
    return f"({call}{r.choice(['', '.movedim(1, -1)'])}, m, n)", names


def batch_norm(r):
    x = r.image()
    x = r.choice([x, x, x, x.flatten(2), x[:, :, 0, 0].repeat(3, 1) * r.normal([3 * len(x), 1])])
    wide = r.choice([x.dtype, torch.float32])
    names = {"x": x} | {name: r.normal([x.shape[1]], wide) for name in "wbuv"}
    return "(F.batch_norm(x, (m := u.detach().clone()), (s := v.detach().abs()), w, b, True), m, s)", names


def attention(r, backend):
    """With few enough keys, no back end's atomic additions can come in two orders."""
    if backend != "EFFICIENT_ATTENTION":
        r.dtype = r.choice([torch.float16, torch.float16, torch.bfloat16])
    keys = r.choice([r.size(2, 64), r.size(30, 128), r.size(100, 500)])
    queries = r.choice([keys, keys, r.size(2, 300)])
    batch, heads, size = r.size(1, 2), r.size(1, 3), r.choice([32, 64, 64, 64, 80, 128, 128, 256])
    group = 1 if backend == "EFFICIENT_ATTENTION" else r.choice([1, 1, 3])
    shapes = (queries, heads * group), (keys, heads), (keys, heads)
    names = {name: r.normal([batch, *shape, size]).transpose(1, 2) for name, shape in zip("qkv", shapes, strict=True)}
    options = ["enable_gqa=True"] if group > 1 else []
    if queries == keys and r.random() < 0.6:
        options.append("is_causal=True")
    elif backend != "FLASH_ATTENTION" and r.random() < 0.4:
        names["m"] = r.normal([batch, 1, queries, keys])
        options.append(r.choice(["attn_mask=m.detach()", "attn_mask=m > -0.5"]))
    return f"attend({backend!r}, {', '.join(['q, k, v', *options])})", names


def steps(optimiser, parameters, gradients, **options):
    """Return the parameters and the optimiser's state after a step for each set of gradients."""
    parameters = [x.clone() for x in parameters]
    optimiser = getattr(torch.optim, optimiser)(parameters, **options)
    for each in gradients:
        for parameter, gradient in zip(parameters, each, strict=True):
            parameter.grad = gradient.clone()
        optimiser.step()
    states = [optimiser.state[x] for x in parameters]
    return parameters, [state[name] for state in states for name in sorted(state.keys() - {"step"})]


def optimiser(r):
    shapes = [[r.size(1, 70), r.size(1, 70)] for _ in range(2)]
    names = {"p": [r.normal(shape) for shape in shapes], "g": [[r.normal(shape) for shape in shapes] for _ in range(3)]}
    kind, options = r.choice(["SGD", "Adam", "AdamW", "AdamW"]), {"lr": round(r.uniform(1e-3, 0.3), 5)}
    options |= r.choice([{}, {"foreach": False}, {"foreach": True}, {"fused": True}, {"fused": True}])
    options |= r.choice([{}, {"weight_decay": 0.13}]) | r.choice([{}, {}, {}, {"maximize": True}])
    if kind == "SGD":
        options |= r.choice([{}, {"momentum": 0.9, "dampening": 0.1}, {"momentum": 0.8, "nesterov": True}])
    else:
        options |= r.choice([{}, {"betas": (0.4, 0.95), "eps": 1e-4}, {"amsgrad": True}])
    return f"steps({kind!r}, p, g, **{options})", names


def clipped(gradients, how, *arguments, **options):
    parameters = [torch.empty_like(x) for x in gradients]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient.clone()
    total = getattr(torch.nn.utils, how)(parameters, *arguments, **options)
    return [x.grad for x in parameters] + ([] if total is None else [total])


def unscaled(gradients, scale):
    gradients, found = [x.clone() for x in gradients], gradients[0].new_zeros(1, dtype=torch.float32)
    torch._amp_foreach_non_finite_check_and_unscale_(gradients, found, found.new_full((1,), 1 / scale))
    return gradients, found


def clipping(r):
    sizes = [r.choice([r.size(1, 3000), 4 * r.size(1, 60000)]) for _ in range(r.size(1, 5))]
    names = {"g": [r.normal([size]) for size in sizes], "s": r.uniform(0.1, 3)}
    calls = """
        clipped(g, 'clip_grad_norm_', s); clipped(g, 'clip_grad_norm_', s); clipped(g, 'clip_grad_norm_', s, 1);
        clipped(g, 'clip_grad_norm_', s, math.inf); clipped(g, 'clip_grad_norm_', s, foreach=False);
        clipped(g, 'clip_grad_value_', s); unscaled([x.half() for x in g], s); unscaled([x.float() for x in g], s)
    """
    return r.choice(calls.split(";")).strip(), names


_AS_FORWARD = ("arithmetic", "reduction", "scan", "softmax", "channel_norm", "resampling")
BACKWARD = {
    **{name: operators.FAMILIES[name] for name in _AS_FORWARD},
    **{f.__name__: f for f in (activation, norm, loss, embedding, scattering, batch_norm, own_batch_norm)},
    "cudnn": lambda r: attention(r, "CUDNN_ATTENTION"),
    "flash": lambda r: attention(r, "FLASH_ATTENTION"),
    "efficient": lambda r: attention(r, "EFFICIENT_ATTENTION"),
}
FAMILIES = BACKWARD | {"optimiser": optimiser, "clipping": clipping}
WITH_ATOMICS = ("embedding", "flash", "efficient", "scattering")


def random_call(family, seed, device="cpu", draw=Draw):
    """Return a function that gives a call's results and then its operands' gradients, and the call in words."""
    text, names = FAMILIES[family](draw(f"training {family}", seed, device))
    used = {name: names[name] for name in compile(text, "<call>", "eval").co_names if name in names}
    floats = [name for name, x in used.items() if family in BACKWARD and torch.is_tensor(x) and x.is_floating_point()]
    floats = [name for name in floats if not (family == "channel_norm" and name in "uv")]  # the running statistics
    scope = {"torch": torch, "F": F, "math": math}
    scope |= {f.__name__: f for f in (attend, steps, clipped, unscaled, without_cudnn)}

    def call():
        torch.manual_seed(seed)
        leaves = {name: used[name].detach().requires_grad_() for name in floats}
        results = tree_leaves(eval(text, scope | used | leaves))
        if not (out := results[0]).requires_grad:
            return results
        given = draw("upstream", seed, device).normal(out.shape, out.dtype)
        gradients = torch.autograd.grad(out, list(leaves.values()), given, allow_unused=True)
        return [x.detach() for x in (*results, *gradients) if x is not None]

    tensors = [(name, x) for name, value in used.items() for x in tree_leaves(value)[:1] if torch.is_tensor(x)]
    described = [f"{name} = {x.dtype} {tuple(x.shape)} {x.stride()} +{x.storage_offset()}" for name, x in tensors]
    described += [f"{name} = {x}" for name, x in used.items() if name not in dict(tensors)]
    return call, f"{text} with {'; '.join(described)}"


@contextlib.contextmanager
def deterministic(is_on=True):
    torch.use_deterministic_algorithms(is_on)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def real_digest(family, seed, is_deterministic=False, draw=Draw):
    """Return the GPU's hash, or None if it refuses the call or does not repeat."""
    call, _ = random_call(family, seed, "cuda", draw)
    try:
        with deterministic(is_deterministic):
            found = {digest(call()) for _ in range(3)}
    except (RuntimeError, ValueError):
        return None
    return found.pop() if len(found) == 1 else None


if __name__ == "__main__":
    about = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
    for key, families in (("hashes", FAMILIES), ("deterministic", WITH_ATOMICS)):
        about[key] = {x: [real_digest(x, n, key == "deterministic") for n in range(RECORDED_CALLS)] for x in families}
    Path(sys.argv[1], RECORDED.name).write_text(json.dumps(about) + "\n")
