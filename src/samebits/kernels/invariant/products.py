"""Products other than `kernels.products.gemm`. Like it, they sum each output in one chain, in ascending order of K."""

from samebits import tile
from samebits.tile import Global

EXPERT_ROWS = 64
_DEPTH = 64


@tile.kernel
def grouped_gemm(a: Global, b: Global, experts: Global, out: Global) -> None:
    """Multiply each run of `EXPERT_ROWS` rows by the matrix of b that `experts` names, or by zeros if b has none."""
    rows, columns = tile.grid(rows=out.shape[0], columns=out.shape[1])
    expert = tile.read(experts[rows // EXPERT_ROWS], 0, b.shape[0])
    is_used = tile.minimum(b.shape[0] - expert, 1)
    total = tile.zeros(rows, columns)
    for step in tile.range(tile.cdiv(a.shape[1], _DEPTH) * is_used):
        k = tile.block(step, _DEPTH)
        total = tile.mma(tile.stage(a[rows, k]), tile.stage(b[expert, k, columns]), total)
    tile.store(out[rows, columns], total.to(out.dtype))


@tile.kernel
def float32_gemm(a_by_term: Global, b: Global, out: Global) -> None:
    """Multiply batches of matrices by fused multiply-adds. It is slow, and is meant for the routers of experts."""
    batch, rows, columns = tile.grid(out.shape[0], rows=out.shape[1], columns=out.shape[2])
    total = tile.zeros(rows, columns)
    for k in tile.range(b.shape[1]):
        total = tile.fma(tile.load(a_by_term[batch, k, rows]), tile.load(b[batch, k, columns]), total)
    tile.store(out[batch, rows, columns], total)
