"""Random calls of every family of operator, with any strides and types, which follow from a seed.

On an H100, `python -m tests.hardware.operators FOLDER` records the hashes in h100-operators.json again.
"""

import json
import math
import random
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

from samebits.formats.arrays import to_numpy
from samebits.formats.compare import sha256
from tests.hardware.calls import operand
from tests.hardware.reductions import FLOATS, random_shape, random_view

RECORDED = Path(__file__).parent / "data" / "h100-operators.json"
RECORDED_CALLS = 200  # of each family


class Draw(random.Random):
    """Makes the operands of one call, which are the same on every device."""

    def __init__(self, family, seed, device):
        super().__init__(f"{family} {seed}")
        self.device, self.dtype = device, self.choice(FLOATS)

    def size(self, least, most):
        return round(least * (most / least) ** self.random())

    def normal(self, shape, dtype=None, scale=1.3, shift=0.0):
        count = math.prod(shape)
        values = operand(self.randrange(60000), range(count // 1024 + 1), range(1024)).reshape(-1)[:count]
        values = values * values.dtype.type(scale) + values.dtype.type(shift)
        return torch.from_numpy(values).reshape(shape).to(dtype or self.dtype).to(self.device).clone()

    def view(self, most=1 << 17, **how):
        return random_view(self, self.normal(random_shape(self, most), **how))

    def partner(self, x, **how):
        """Return an operand that broadcasts against x, and is sometimes of another type."""
        shape = [size if self.random() < 0.8 else 1 for size in x.shape][self.choice([0, 0, 0, 1, x.ndim]) :]
        y = self.normal(shape, self.choice(FLOATS) if self.random() < 0.15 else None, **how)
        return y.mT.contiguous().mT if y.ndim > 1 and self.random() < 0.2 else y

    def image(self):
        x = self.normal([self.size(1, 4), self.size(1, 48), self.size(6, 40), self.size(6, 40)])
        return x.contiguous(memory_format=torch.channels_last) if self.random() < 0.3 else x

    def number(self):
        return self.choice([self.uniform(-3, 3), self.uniform(0, 1), self.randint(1, 13)])


def arithmetic(r):
    x = r.view(1 << 14)
    y, z = r.partner(x), r.partner(x, shift=6)
    names = {"x": x, "y": y, "z": z, "s": r.number(), "t": r.number(), "n": r.normal(x.shape, torch.int64, 900)}
    calls = """
        x + y; x - y; x * y; x / y; x + s; s - x; x * s; x / s; s / x; x.add(y, alpha=s); x.sub(y, alpha=s);
        x.add(s, alpha=t); torch.rsub(x, y, alpha=s); x.addcmul(y, z); x.addcmul(y, z, value=s);
        x.addcdiv(y, z, value=s); x.addcdiv(y, z); x.lerp(y.to(x.dtype), s); x.lerp(y.to(x.dtype), z.to(x.dtype) - 6);
        z ** y; x.abs() ** s; abs(s) ** x; x % z; x % s; x.fmod(z); x // z; x // s; x.div(z, rounding_mode='trunc');
        x.maximum(y); x.minimum(y); x.clamp(s); x.clamp(y, z); x.clamp(max=s); x.clone().mul_(y); x.clone().add_(y);
        x.clone().div_(s); n / s; n * s; x * n; n / (n + 7); n.abs().log(); n.to(x.dtype); (x * 99).long(); x.half();
        x.bfloat16(); (x > 0) * s; x.half().bfloat16(); F.leaky_relu(x, s); F.softplus(x, abs(s), 3); F.elu(x, s);
        F.hardtanh(x, -abs(s), abs(t)); F.glu(torch.cat([x, x * s], -1)); F.gelu(x); x.sigmoid();
        torch.where(x > 0, x, y); x.masked_fill(x > s, t); x.clone().copy_(y); x.nan_to_num(); torch.logaddexp(x, y);
        torch.arange(s, 900 + t, abs(t) + 0.3, dtype=x.dtype, device=x.device);
        torch.arange(3000, dtype=x.dtype, device=x.device); torch.linspace(s, t, 777, dtype=x.dtype, device=x.device)
    """
    return r.choice(calls.split(";")).strip(), names


def reduction(r):
    x = r.view(1 << 19, shift=r.choice([0, 0, 2]))
    dims = r.sample(range(x.ndim), r.choice([1, 1, r.randint(1, x.ndim)]))
    calls = """
        x.var(d); x.var(d, correction=0, keepdim=True); x.std(d); x.var(); torch.var_mean(x, d); torch.std_mean(x, d);
        x.norm(dim=d[0]); torch.linalg.vector_norm(x, 2, d); torch.linalg.vector_norm(x, 1, d); x.norm();
        torch.linalg.vector_norm(x, math.inf, d); torch.linalg.vector_norm(x, 3, d); F.normalize(x, dim=d[0]);
        torch.linalg.vector_norm(x, 2, d, dtype=torch.float32); x.amax(d); x.amin(d); x.max(); x.round().max(d[0]);
        x.round().min(d[0]); x.round().argmax(d[0]); x.round().argmin(); (x / 64 + 1).prod(d[0]); x.logsumexp(d)
    """
    return r.choice(calls.split(";")).strip(), {"x": x, "d": dims}


def overlapping(r):
    """Reductions of views whose axes have length 1, are broadcast or share memory."""
    shape = [r.choice([1, r.size(2, 40), r.size(2, 40)]) for _ in range(r.randint(3, 4))]
    strides = [r.choice([0, 1, r.size(1, 400), r.size(1, 400)]) for _ in shape]
    values = r.normal([1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))])
    dims = r.sample(range(len(shape)), r.randint(2, len(shape)))
    calls = """
        x.sum(d, k, dtype=torch.float32); x.mean(d, k); x.sum(); x.var(d, keepdim=k); x.var(); x.nansum(d, k);
        torch.linalg.vector_norm(x, 2, d, k); torch.var_mean(x, d, keepdim=k); x.mean(); x.norm()
    """
    return r.choice(calls.split(";")).strip(), {
        "x": values.as_strided(shape, strides),
        "d": dims,
        "k": r.random() < 0.3,
    }


def scan(r):
    x = r.view(1 << 15)
    calls = "x.cumsum(d); x.cumsum(-1); x.cumsum(d, dtype=torch.float32); (x / 64 + 1).cumprod(d); x.logcumsumexp(d)"
    return r.choice(calls.split(";")).strip(), {"x": x, "d": r.randrange(x.ndim)}


def ordering(r):
    length = r.choice([r.size(2, 32), r.size(2, 300), r.size(300, 60000)])
    x = r.normal([r.size(1, 100000 // length + 1), length], scale=r.choice([1, 4, 50])).round()
    x = x.to(r.choice([x.dtype, x.dtype, torch.int64]))
    calls = """
        x.sort(); x.sort(descending=True); x.sort(stable=True); x.T.argsort(0, descending=True); x.topk(k);
        x.topk(k, largest=False); x.topk(k, sorted=False); x.T.topk(k, 0)
    """
    return r.choice(calls.split(";")).strip(), {"x": x, "k": r.size(1, min(length, 200))}


def softmax(r):
    if r.random() < 0.6:
        length = r.choice([r.size(1, 2100), r.size(900, 13000), r.size(9000, 160000)])
        length = max(8, length - length % 8) if r.random() < 0.5 else length
        x, dim = r.normal([r.size(1, 200000 // length + 1), length], scale=3)[r.choice([0, 0, -1]) :], -1
    else:
        x = r.view(scale=3)
        dim = r.randrange(x.ndim)
    calls = "x.softmax(d); x.log_softmax(d); x.softmax(d, dtype=torch.float32); x.log_softmax(d, dtype=torch.float32)"
    return r.choice(calls.split(";")).strip(), {"x": x, "d": dim}


def norm(r):
    length = r.size(2, 9000)
    length = max(4, length - length % 4) if r.random() < 0.7 else length
    x = r.normal([r.size(1, 100000 // length + 1), length + 4], shift=r.choice([0, 1]))
    x = x[:, :length] if r.random() < 0.7 else x.reshape(-1)[r.randrange(4) :][: len(x) * length].reshape(-1, length)
    names = {
        "x": x,
        "n": [length],
        "w": r.normal([length]),
        "b": r.normal([length]),
        "e": r.choice([1e-5, 1e-6, 1e-12]),
    }
    calls = """
        F.layer_norm(x, n, w, b, e); F.layer_norm(x, n, w, None, e); F.layer_norm(x, n); F.layer_norm(x, n, None, b);
        torch.native_layer_norm(x, n, w, b, e); F.rms_norm(x, n, w, e); F.rms_norm(x, n)
    """
    return r.choice(calls.split(";")).strip(), names


def channel_norm(r):
    x = r.image()
    x = r.choice([x, x, x, x.flatten(2), x[:, :, 0, 0].repeat(3, 1)])
    channels, wide = x.shape[1], r.choice([x.dtype, torch.float32])
    names = {"x": x, "g": r.choice([g for g in range(1, channels + 1) if channels % g == 0])}
    names |= {name: r.normal([channels]) for name in "wb"} | {name: r.normal([channels], wide) for name in "WBuv"}
    calls = """
        F.group_norm(x, g, w, b); F.group_norm(x, g);
        torch.native_group_norm(x.contiguous(), w, b, len(x), x.shape[1], x[0, 0].numel(), g, 1e-5);
        F.batch_norm(x, u, v.abs(), W, B); F.batch_norm(x, u, v.abs(), W, B); F.batch_norm(x, u, v.abs())
    """
    return r.choice(calls.split(";")).strip(), names


def resampling(r):
    names = {"x": r.image(), "k": r.randint(2, 5), "s": r.randint(1, 3), "n": [r.size(1, 50), r.size(1, 50)]}
    names |= {"f": r.choice([2, 0.5, r.uniform(0.4, 3)]), "c": r.random() < 0.3}
    calls = """
        F.avg_pool2d(x, k, s); F.avg_pool2d(x, k, s, 1, c, False); F.avg_pool2d(x, k, s, 1, c);
        F.avg_pool1d(x[0], k, s); F.max_pool2d(x.round(), k, s, 1, return_indices=True); F.adaptive_avg_pool2d(x, n);
        F.adaptive_avg_pool2d(x, 1); F.adaptive_avg_pool1d(x[0], n[0]); F.adaptive_max_pool2d(x, n);
        F.interpolate(x, n); F.interpolate(x, None, f); F.interpolate(x, n, None, 'nearest-exact');
        F.interpolate(x, n, None, 'bilinear', c); F.interpolate(x[0], n[0]); F.interpolate(x, None, f, 'bilinear', c);
        F.interpolate(x, n, None, 'bicubic', c); F.interpolate(x, None, f, 'bicubic');
        F.interpolate(x[0], n[0], None, 'linear', c)
    """
    return r.choice(calls.split(";")).strip(), names


def channels_last(r):
    """Some kernels for this layout are only chosen when there are enough channels."""
    text, names = resampling(r)
    if r.random() < 0.3:
        text = r.choice(["F.interpolate(x, n, None, 'bilinear', c)", "F.interpolate(x, None, f, 'bilinear', c)"])
    x = r.normal([r.size(1, 3), r.size(6, 20), r.size(6, 20), r.size(8, 200)])
    return text, names | {"x": x.permute(0, 3, 1, 2)}


def attend(backend, *args, **kwargs):
    with sdpa_kernel(getattr(SDPBackend, backend)):
        return F.scaled_dot_product_attention(*args, **kwargs)


def attention(r, backend=None):
    if backend in ("CUDNN_ATTENTION", "FLASH_ATTENTION"):
        r.dtype = r.choice([torch.float16, torch.float16, torch.bfloat16])
    keys = r.size(2, 1100)
    queries = r.choice([1, min(keys, 400), r.size(2, 200)])
    batch, heads, size = r.size(1, 3), r.size(1, 4), r.choice([16, 32, 40, 64, 64, 64, 80, 96, 128, 128, 192, 256])
    group = 1 if backend == "EFFICIENT_ATTENTION" else r.choice([1, 1, 2, 4])
    shapes = (queries, heads * group), (keys, heads), (keys, heads)
    names = {name: r.normal([batch, *shape, size]).transpose(1, 2) for name, shape in zip("qkv", shapes, strict=True)}
    options = ["enable_gqa=True"] if group > 1 else []
    options += [f"scale={r.uniform(0.05, 0.3)}"] if r.random() < 0.3 else []
    if queries == keys and r.random() < 0.7:
        options.append("is_causal=True")
    elif backend != "FLASH_ATTENTION" and r.random() < 0.5:
        names["m"] = r.normal([r.choice([1, batch]), r.choice([1, heads * group]), queries, keys])
        options.append(r.choice(["attn_mask=m", "attn_mask=m > -0.5"]))
    function = f"attend({backend!r}, " if backend else "F.scaled_dot_product_attention("
    return f"{function}{', '.join(['q, k, v', *options])})", names


def decoding(r):
    """One query through each of cuDNN's kernels for it. The shapes are few, since it builds a kernel for each."""
    r.dtype = r.choice([torch.float16, torch.bfloat16])
    keys = r.choice([20, 200, 400, 1000])
    names = {name: r.normal([2, 4, length, 64]) for name, length in zip("qkv", (1, keys, keys), strict=True)}
    return "attend('CUDNN_ATTENTION', q, k, v)", names


def experts(r):
    groups, rows, k, n = r.size(1, 8), r.size(1, 300), 8 * r.size(1, 200), 8 * r.size(1, 60)
    ends = torch.tensor([*sorted(r.randint(0, rows) for _ in range(groups - 1)), rows], dtype=torch.int32)
    names = {
        "x": r.normal([rows, k], torch.bfloat16),
        "w": r.normal([groups, n, k], torch.bfloat16),
        "y": r.normal([rows, n]),
    }
    names |= {"ends": ends.to(r.device), "i": torch.tensor(r.sample(range(rows), rows), device=r.device)}
    calls = """
        torch._grouped_mm(x, w.mT, ends); torch._grouped_mm(x, w.mT.contiguous(), ends); y.index_add(0, i, y * y);
        torch._grouped_mm(x.expand(len(w), -1, -1).contiguous(), w.mT); y.index_put([i], y * y, accumulate=True);
        y.scatter_add(0, i[:, None].expand_as(y), y * y)
    """
    return r.choice(calls.split(";")).strip(), names


def rarer(r):
    """Losses, and other rarer operators and forms."""
    rows, classes = r.size(1, 20000), r.size(2, 40)
    labels = torch.tensor([r.choice([-100, *range(classes)]) for _ in range(rows)], device=r.device)
    x = r.view(1 << 17)
    names = {"x": x, "d": r.randrange(x.ndim), "y": r.normal([rows, classes]), "i": labels, "w": r.normal([classes])}
    names |= {"image": r.image(), "n": [r.size(1, 50), r.size(1, 50)]}
    calls = """
        F.cross_entropy(y, i); F.cross_entropy(y, i, reduction='sum'); F.cross_entropy(y, i, reduction='none');
        x.log().nansum(d); x.log().nansum(); F.prelu(y, w); F.interpolate(image.abs().to(torch.uint8), n);
        F.interpolate(image[0], None, 1.02); x.round().sort(dim=d, stable=True, descending=True);
        10000 ** w[0]
    """
    return r.choice(calls.split(";")).strip(), names


FAMILIES = {
    **{
        f.__name__: f for f in (arithmetic, reduction, scan, ordering, softmax, norm, channel_norm, resampling, experts)
    },
    "attention": attention,
    "cudnn": lambda r: attention(r, "CUDNN_ATTENTION"),
    "flash": lambda r: attention(r, "FLASH_ATTENTION"),
    "efficient": lambda r: attention(r, "EFFICIENT_ATTENTION"),
    "rarer": rarer,
    "overlapping": overlapping,
    "channels_last": channels_last,
    "decoding": decoding,
}


def random_call(family, seed, device="cpu", draw=Draw):
    """Return a function that makes the call and returns its results, and the call in words."""
    text, names = FAMILIES[family](draw(family, seed, device))
    used = {name: names[name] for name in compile(text, "<call>", "eval").co_names if name in names}
    described = (
        f"{name} = {x.dtype} {tuple(x.shape)} {x.stride()} +{x.storage_offset()}"
        if torch.is_tensor(x)
        else f"{name} = {x}"
        for name, x in used.items()
    )
    scope = {"torch": torch, "F": F, "math": math, "attend": attend, **used}
    return lambda: tree_leaves(eval(text, scope)), f"{text} with {'; '.join(described)}"


def digest(results):
    """Return a short hash of the results' values. A reduction's scalar and a vector of one have the same."""
    return "".join(sha256(to_numpy(x, "a result"))[:8] for x in results)


def real_digest(family, seed, draw=Draw):
    """Return the GPU's hash, or None if it refuses the call or does not repeat."""
    call, _ = random_call(family, seed, "cuda", draw)
    try:
        found = {digest(call()) for _ in range(3)}
    except (RuntimeError, ValueError):
        return None
    return found.pop() if len(found) == 1 else None


if __name__ == "__main__":
    hashes = {family: [real_digest(family, seed) for seed in range(RECORDED_CALLS)] for family in FAMILIES}
    about = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "hashes": hashes}
    Path(sys.argv[1], RECORDED.name).write_text(json.dumps(about) + "\n")
