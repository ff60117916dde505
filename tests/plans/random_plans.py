"""Plans that no kernel has, and a plain second reading of what a plan means."""

import functools

import numpy as np

import samebits as sb
from samebits.formats.format import BF16, FP16, FP32
from tests.helpers import seeded

FORMS = [
    ("h100", "bf16", {}),
    ("h100", "fp16", {"instruction": "mma", "k": 8}),
    ("h100", "fp16", {"accumulator": "fp16"}),
    ("h100", "e4m3", {}),
    ("h100", "e5m2", {"instruction": "mma"}),
    ("h100", "tf32", {"conversion": "toward_zero"}),
    ("h100", "bf16", {"instruction": "fma"}),
    ("mi300x", "e4m3fnuz", {}),
    ("mi250", "fp16", {}),
    ("mi300x", "fp32", {}),
]


def random_case(seed, kind, m, n, k, batch=()):
    """a, b and the keywords of `matmul`."""
    rng = seeded("plan", seed, kind, m, n, k)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def split():
        ways, formats = pick(None, None, 2, 3, 5, 32), [pick(FP32, FP32, FP32, BF16, FP16) for _ in range(2)]
        folds, order = pick((), (), (2,), (4, 2), (3,)), pick("ascending", "descending", "last_first")
        return sb.Split(pick(1, 3, 8, 20, 64, 128, 300), ways, pick(False, bool(ways)), folds, order, *formats)

    gpu, dtype, choices = FORMS[seed % len(FORMS)]
    scaling = pick(None, None, None, "joint", "a_first", "b_first")
    place = pick("sum", "rounded", *() if scaling else ("start", "first", "last"))
    splits = sorted((split() for _ in range(pick(0, 1, 1, 2, 2, 3))), key=lambda each: -each.size)
    plan = sb.Plan(splits, k_tile=pick(None, None, 32, 20), bias=place, scaling=scaling, **choices)
    a, b, c = sb.testing.hard_inputs(m, n, k, dtype, kind=kind, seed=rng, batch=batch)
    how = {
        "gpu": gpu,
        "plan": plan,
        "bias": pick(None, c, c[..., :1, :]),
        "out_dtype": pick("fp32", "fp32", "bf16", "fp16"),
    }
    if scaling:
        how |= {"scale_a": rng.standard_normal((m, 1), np.float32), "scale_b": rng.standard_normal((1, n), np.float32)}
    return a, b, how


def by_the_book(a, b, unit, plan, bias, out_dtype, scale_a=None, scale_b=None):
    """One `mma` for each chain, and NumPy's float32 between them."""
    place, ks = plan.bias if bias is not None else None, list(range(a.shape[-1]))
    place = "sum" if place in ("first", "last") and not plan.splits else place

    def to(format, x):
        return sb.cast(x, format).astype(np.float32)

    def chain(terms):
        c = sb.cast(bias, unit.accumulator) if place == "start" and terms[:1] == first_chain[:1] else None
        cut = len(terms) % plan.k_tile if plan.k_tile else 0
        for run in (terms[:cut], terms[cut:]):
            c = sb.mma(a[..., run], b[..., run, :], c, unit=unit)
        return c.astype(np.float32)

    def parts(terms, split):
        pieces = [terms[i : i + split.size] for i in range(0, len(terms), split.size)] or [[]]
        ways = split.ways or len(pieces)
        if split.balanced:
            groups = [pieces[len(pieces) * i // ways : len(pieces) * (i + 1) // ways] for i in range(ways)]
        else:
            groups = [pieces[i::ways] for i in range(ways)]
        return [[k for piece in group for k in piece] for group in groups if group], ways

    def leaders(count, ways, split):
        """The parts in the order that the total takes them, each with those folded into it."""
        nested = list(range(count))
        aside = [nested.pop()] if split.order == "last_first" and count == ways else []
        for width in split.folds:
            nested = [nested[i::width] for i in range(min(width, len(nested)))]
        return nested[::-1] if split.order == "descending" else aside + nested

    def total(terms, splits, top=False):
        if not splits:
            return chain(terms)
        each, ways = parts(terms, splits[0])
        sums = [total(part, splits[1:]) for part in each]
        if top and place in ("first", "last"):
            sums[-(place == "last")] += bias

        def value(x):
            return to(splits[0].partial, sums[x]) if isinstance(x, int) else functools.reduce(np.add, map(value, x))

        start, *rest = map(value, leaders(len(each), ways, splits[0]))
        return functools.reduce(lambda x, y: to(splits[0].running, x + y), rest, to(splits[0].running, start))

    first_chain = ks
    for split in plan.splits:
        each, ways = parts(first_chain, split)
        first = leaders(len(each), ways, split)
        while not isinstance(first, int):
            first = first[0]
        first_chain = each[first]

    x = total(ks, plan.splits, top=True)
    if plan.scaling:
        x = {"joint": x * (scale_a * scale_b), "a_first": x * scale_a * scale_b, "b_first": x * scale_b * scale_a}[
            plan.scaling
        ]
    if place in ("sum", "rounded"):
        x = (to(out_dtype, x) if place == "rounded" else x) + bias
    return sb.cast(x, out_dtype)
