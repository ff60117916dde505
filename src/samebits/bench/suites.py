"""List the problems of each benchmark suite, and the contenders on each problem."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from samebits.base.errors import BadValue, optional
from samebits.base.wording import listed
from samebits.bench import invariant
from samebits.bench.invariant import Decoding, Prefill, RmsNorm
from samebits.bench.problems import Attention, GemmProblem, by
from samebits.bench.training import AttentionBackward, FusedNorm, Rotary
from samebits.formats.format import BF16, E4M3, FP16, Format
from samebits.kernels import attention, gemm

Problem = GemmProblem | Attention | RmsNorm | AttentionBackward | Rotary | FusedNorm

OURS, YOURS = "samebits", "yours"
_CUBES = [(n, n, n) for n in (1024, 2048, 4096, 8192)]
_LAYERS = [(m, *each) for m in (128, 1024, 8192) for each in ((6144, 4096), (4096, 4096), (14336, 4096), (4096, 14336))]
"""Llama 3 8B's four kinds of projection: queries with keys and values, attention's output, up and down."""
_FEW_ROWS = [
    (m, *each) for m in (1, 4, 16, 32, 64) for each in ((4096, 4096), (1024, 4096), (14336, 4096), (4096, 14336))
]
"""The same projections as transformers computes them, with the keys or the values apart from the queries."""
_PREFILLS = [(4, 16, 4096, 128), (1, 16, 16384, 128)]
_CACHES = [(1, 1024), (1, 4096), (1, 32768), (32, 1024), (32, 8192)]
_AXES = {2: "ROWSxWIDTH", 3: "MxNxK", 4: "BATCHxHEADSxLENGTHxD"}


class Suite(NamedTuple):
    """A suite's shapes, the formats that it runs by default, and the `others` that it accepts."""

    shapes: Sequence[tuple[int, ...]]
    dtypes: Sequence[Format]
    others: Sequence[Format]


SUITES = {
    "gemm": Suite(_CUBES[2:], (BF16, FP16), ()),
    "layers": Suite(_LAYERS, (BF16,), (FP16,)),
    "fp8": Suite(_CUBES[2:], (E4M3,), ()),
    "fused": Suite(_CUBES[:3], (BF16,), (FP16,)),
    "attention": Suite(_PREFILLS, (BF16,), (FP16,)),
    "few-rows": Suite(_FEW_ROWS, (BF16,), (FP16,)),
    "prefill": Suite(_PREFILLS, (BF16,), (FP16,)),
    "decoding": Suite([(batch, 32, keys, 128) for batch, keys in _CACHES], (BF16,), (FP16,)),
    "norm": Suite([(1, 4096), (32, 4096), (4096, 4096), (32768, 4096), (8192, 8192), (32768, 1024)], (BF16,), (FP16,)),
    "backward": Suite(_PREFILLS[:1], (BF16,), (FP16,)),
    "rotary": Suite([(16, 16, 4096, 128), (4, 32, 2048, 128), (8, 32, 2048, 64)], (BF16,), (FP16,)),
    "add-norm": Suite([(65536, 1024), (65536, 2048), (16384, 4096)], (BF16,), (FP16,)),
}


def problems(name: str, shapes: Sequence[tuple[int, ...]] = (), dtype: Format | None = None) -> list[Problem]:
    if name not in SUITES:
        raise BadValue(f"there is no suite {name!r:.40}; choose {listed(SUITES)}")
    suite = SUITES[name]
    if dtype and dtype not in (offered := (*suite.dtypes, *suite.others)):
        raise BadValue(f"the {name} suite takes {listed(offered)}, not {dtype}")
    for shape in shapes:
        if len(shape) != len(suite.shapes[0]):
            raise BadValue(f"a shape in the {name} suite must be {_AXES[len(suite.shapes[0])]}, not {by(shape)}")
        if len(shape) == 4 and shape[3] not in (64, 128):
            raise BadValue(f"attention's head size must be 64 or 128, not {shape[3]}")
    cases = [(shape, each) for shape in shapes or suite.shapes for each in ([dtype] if dtype else suite.dtypes)]
    if name in ("attention", "prefill"):
        kind = Attention if name == "attention" else Prefill
        return [kind(*case, causal) for case in cases for causal in (False, True)]
    if name == "decoding":
        return [Decoding(*case) for case in cases]
    if name == "norm":
        return [RmsNorm(*case) for case in cases]
    if name == "backward":
        return [AttentionBackward(*case, causal) for case in cases for causal in (False, True)]
    if name == "rotary":
        return [Rotary(*case) for case in cases]
    if name == "add-norm":
        return [FusedNorm(*case, p) for case in cases for p in (0.0, 0.1)]
    layouts = (False, True) if name == "gemm" else (True,)
    return [GemmProblem(*case, transposed, name == "fused") for case in cases for transposed in layouts]


def contenders(
    problem: Problem, gpu: str, device: Any, function: Callable[..., Any] | None
) -> dict[str, Callable[..., Any]]:
    """Return the functions to time, by name. The others are compared with the first: the user's, or else ours."""
    torch, out = optional("torch", "torch"), problem.results[0][1]
    found: dict[str, Callable[..., Any]] = {}
    if isinstance(problem, Attention | AttentionBackward):
        function = function and functools.partial(function, causal=problem.causal)
    if isinstance(problem, FusedNorm) and problem.p:
        function = None  # it would drop other elements
    if isinstance(problem, AttentionBackward | Rotary | FusedNorm):
        found = problem.contenders(gpu)
    elif isinstance(problem, Attention):

        def cudnn(q: Any, k: Any, v: Any) -> Any:
            backends = optional("torch.nn.attention", "torch")
            with backends.sdpa_kernel(backends.SDPBackend.CUDNN_ATTENTION):
                options = {"is_causal": problem.causal, "enable_gqa": q.shape[1] != k.shape[1]}
                return torch.nn.functional.scaled_dot_product_attention(q, k, v, **options)

        ours = invariant.attention if isinstance(problem, Prefill | Decoding) else functools.partial(attention, gpu=gpu)
        found = {OURS: functools.partial(ours, causal=problem.causal), "cuDNN": cudnn}
    elif isinstance(problem, RmsNorm):
        found[OURS] = invariant.rms_norm
        found["PyTorch"] = lambda x, weight: torch.nn.functional.rms_norm(x, weight.shape, weight, invariant.EPSILON)
    elif problem.fused:
        found[OURS] = lambda a, b, bias: gemm(a, b, bias=bias, activation="gelu", gpu=gpu)
        found["three kernels"] = lambda a, b, bias: torch.nn.functional.gelu(a @ b + bias)
        found["cuBLASLt"] = lambda a, b, bias: torch._addmm_activation(bias, a, b, use_gelu=True)
    else:
        found[OURS] = functools.partial(gemm, out_dtype=out, gpu=gpu)
        if problem.dtype == E4M3:
            one = torch.ones((), device=device)
            found["_scaled_mm"] = lambda a, b: torch._scaled_mm(a, b, one, one, out_dtype=torch.bfloat16)
        else:
            found["cuBLAS"] = torch.mm
    return ({YOURS: function} if function else {}) | found
