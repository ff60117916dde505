"""How cuBLAS's kernels join a finished sum to c, as alpha * sum + beta * c."""

from samebits.formats.format import FP64
from samebits.plans.choosing import Issued
from samebits.plans.plan import Plan
from samebits.scalar.formulas import Real, fma


def is_fused(issued: Issued, plan: Plan) -> bool:
    """Whether the plan is that of one of cuBLAS's kernels, and the call has an alpha that the kernel fuses."""
    is_blas = issued.call.op != "scaled_mm" and issued.call.dtype != FP64
    return is_blas and issued.alpha != 1 and bool(plan.kernel) and plan.bias == "sum"


def fused(total: Real, alpha: Real, c: Real, beta: Real) -> Real:
    return fma(alpha, total, beta * c)
