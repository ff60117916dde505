"""Matrix products, in which each output is one chain over K, whatever the other sizes."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from samebits.formats.format import as_format
from samebits.gemm.products import mma
from samebits.kernels import products as released
from samebits.kernels.invariant.products import EXPERT_ROWS, float32_gemm, grouped_gemm
from samebits.tile.launches import shortcuts
from samebits.tile.launches.interpreter import unit_for
from samebits.torch.invariance.autograd import differentiated, needs_gradient
from samebits.torch.invariance.run import Uncovered, launch, ourselves, running

_UNIT_DEPTH = 64


def product(a: Any, b: Any, bias: Any = None, dtype: Any = None) -> Any:
    """Return a @ b + bias, rounded once, for two matrices or two batches of them. The bias is a vector."""
    if a.ndim != b.ndim or a.shape[-1] != b.shape[-2] or a.shape[:-2] != b.shape[:-2] or a.dtype != b.dtype:
        raise Uncovered("its operands do not match")
    if not needs_gradient((a, b, bias)):
        return _product(a, b, bias, dtype)
    multiplied, turned = a.dtype, (_is_turned(a), _is_turned(b))

    def forward(a: Any, b: Any, bias: Any) -> tuple[Any, list[Any]]:
        saved = [a if b.requires_grad else None, b if a.requires_grad else None]
        return shortcuts.called(_product, a, b, bias, dtype), saved

    def backward(wanted: Sequence[bool], upstream: Any, a: Any, b: Any) -> list[Any]:
        """A product's gradients are products too. The bias's is PyTorch's sum, which repeats."""
        with ourselves():
            rounded = upstream.to(multiplied)
            d_a = _gradient(rounded, b.mT, turned[0]) if wanted[0] else None
            d_b = _gradient(a.mT, rounded, turned[1]) if wanted[1] else None
        return [d_a, d_b, upstream.flatten(0, -2).sum(0) if wanted[2] else None]

    return differentiated(forward, backward, a, b, bias)


def _is_turned(x: Any) -> bool:
    return bool(x.stride(-2) == 1 != x.stride(-1))


def _gradient(x: Any, y: Any, is_turned: bool) -> Any:
    """Return x @ y in its operand's layout, so that autograd need not copy it."""
    if is_turned:
        return _gradient(y.mT, x.mT, False).mT
    return product(x, y) if needs_gradient((x, y)) else shortcuts.called(_product, x, y, None, None)


def _product(a: Any, b: Any, bias: Any, dtype: Any) -> Any:
    out = a.new_empty((*a.shape[:-1], b.shape[-1]), dtype=dtype or a.dtype)
    if a.dtype != torch.float32 and not a.is_cpu:
        launch(released.gemm, a, b, out, bias, None)
        return out
    sums = _float32_sums(a, b) if a.dtype == torch.float32 else _sums_on_cpu(a, b)
    if bias is not None:
        unbiased, sums = sums, torch.empty_like(sums)
        launch(released.add_bias, unbiased, sums, bias)
    if out.dtype == torch.float32 == a.dtype:
        return sums
    launch(released.activate, sums, out, None)
    return out


def _float32_sums(a: Any, b: Any) -> Any:
    sums = a.new_empty((*a.shape[:-1], b.shape[-1]))
    launch(float32_gemm, *(x if x.ndim == 3 else x[None] for x in (a.mT, b, sums)))
    return sums


def _sums_on_cpu(a: Any, b: Any) -> Any:
    """Return the sums of `gemm` from the engine, which is much faster than the interpreter."""
    run, format = running(), as_format(a.dtype)
    return mma(a, b, unit=unit_for(str(run.gpu), None, format, format, _UNIT_DEPTH), engine=run._engine).contiguous()


def linear(x: Any, weight: Any, bias: Any = None) -> Any:
    if weight.ndim != 2 or not x.ndim:
        return NotImplemented  # PyTorch builds it of other products
    rows = x.reshape(-1, x.shape[-1])
    if bias is not None and bias.ndim > 1:
        return NotImplemented
    found = product(rows, weight.T) if bias is None else addmm(bias, rows, weight.T)
    return found.view(*x.shape[:-1], len(weight))


def mm(a: Any, b: Any, dtype: Any = None) -> Any:
    return product(*_having(2, a, b), dtype=dtype)


def bmm(a: Any, b: Any, dtype: Any = None) -> Any:
    return product(*_having(3, a, b), dtype=dtype)


def mv(a: Any, x: Any) -> Any:
    return mm(a, x[:, None])[:, 0]


def dot(x: Any, y: Any) -> Any:
    return mm(x[None], y[:, None])[0, 0]


def addmm(addend: Any, a: Any, b: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    return _scaled(addend, *_having(2, a, b), beta, alpha)


def baddbmm(addend: Any, a: Any, b: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    return _scaled(addend, *_having(3, a, b), beta, alpha)


def _having(dimensions: int, a: Any, b: Any) -> tuple[Any, Any]:
    if a.ndim != dimensions:
        raise Uncovered("its operands do not match")
    return a, b


def _scaled(addend: Any, a: Any, b: Any, beta: Any, alpha: Any) -> Any:
    """Each multiplication and addition after the product is a float32 operation of its own, and so exact anywhere."""
    if addend.dtype != a.dtype:
        raise Uncovered("its operands do not match")
    if alpha == beta == 1 and addend.shape == b.shape[-1:]:
        return product(a, b, addend)
    sums = product(a, b, dtype=torch.float32) * alpha
    return (sums + addend.float().expand_as(sums) * beta if beta else sums).to(a.dtype)


def grouped_mm(a: Any, b: Any, ends: Any = None, bias: Any = None, dtype: Any = None) -> Any:
    """Multiply the rows of a, which are sorted by expert and end where `ends` says, by their experts' matrices."""
    if (a.ndim, b.ndim) != (2, 3) or ends is None or bias is not None or dtype not in (None, a.dtype):
        raise Uncovered("only rows that are sorted by expert are covered, with no bias or change of type")
    if a.dtype != b.dtype or a.shape[1] != b.shape[1] or ends.shape != b.shape[:1]:
        raise Uncovered("its operands do not match")
    return differentiated(lambda *_: (_grouped(a, b, ends), (a, b, ends)), _grouped_gradients, a, b)


def _grouped_gradients(wanted: Sequence[bool], upstream: Any, a: Any, b: Any, ends: Any) -> list[Any]:
    """Each expert's matrix takes a launch, and the host must wait to learn how many rows it had."""
    with ourselves():
        d_a, d_b = grouped_mm(upstream, b.mT, ends) if wanted[0] else None, None
        if wanted[1]:
            owners = (slice(start, max(start, end)) for start, end in itertools.pairwise([0, *ends.tolist()]))
            parts = (product(upstream[own].T, a[own]) if len(a[own]) else b.new_zeros(b[0].T.shape) for own in owners)
            d_b = torch.stack(list(parts)).mT
    return [d_a, d_b]


def _grouped(a: Any, b: Any, ends: Any) -> Any:
    if a.dtype != torch.float32 and not a.is_cpu:
        return in_one_launch(a, b, ends)
    out, start = a.new_zeros((len(a), b.shape[2])), 0
    for matrix, end in zip(b, ends.tolist(), strict=True):
        if end > start:
            out[start:end] = product(a[start:end], matrix)
        start = end
    return out


def in_one_launch(a: Any, b: Any, ends: Any) -> Any:
    """Give each expert whole runs of `EXPERT_ROWS` rows, so that a tile needs one matrix. The host reads nothing.

    Rows past the last end count as one more expert's, which the kernel fills with zeros.
    """
    count, rows = len(b), torch.arange(len(a), device=a.device)
    ends = torch.cat([ends.long(), rows.new_full((1,), len(a))])
    sizes = torch.diff(ends, prepend=rows.new_zeros(1))
    runs = (sizes + EXPERT_ROWS - 1) // EXPERT_ROWS
    run_ends = runs.cumsum(0)
    expert = torch.searchsorted(ends, rows, right=True)
    places = rows + ((run_ends - runs) * EXPERT_ROWS - (ends - sizes))[expert]

    most_runs = len(a) // EXPERT_ROWS + min(count + 1, len(a))
    experts = torch.searchsorted(run_ends, torch.arange(most_runs, device=a.device), right=True).int()
    spread = a.new_zeros((most_runs * EXPERT_ROWS, a.shape[1])).index_copy_(0, places, a)
    launch(grouped_gemm, spread, b, experts, out := a.new_empty((len(spread), b.shape[2])))
    return out.index_select(0, places)
