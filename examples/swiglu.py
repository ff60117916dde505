"""A gated layer, silu(x @ gate.T) * (x @ up.T), as one kernel. It also runs on a Hopper GPU if there is one."""

import torch

import samebits as sb
from samebits import tile


@tile.kernel
def swiglu(x, gate, up, out):
    rows, columns = tile.grid(rows=out.shape[0], columns=out.shape[1])
    gated, plain = tile.zeros(rows, columns), tile.zeros(rows, columns)
    for step in tile.range(tile.cdiv(x.shape[1], 64)):
        k = tile.block(step, 64)
        inputs = tile.stage(x[rows, k])
        gated = tile.mma(inputs, tile.stage(gate[columns, k]).T, gated)
        plain = tile.mma(inputs, tile.stage(up[columns, k]).T, plain)
    tile.store(out[rows, columns], (tile.silu(gated) * plain).to(out.dtype))


if __name__ == "__main__":
    x, gate, up = (torch.randn(size, 1000).bfloat16() for size in (300, 500, 500))
    predicted = torch.empty(300, 500, dtype=torch.bfloat16)
    swiglu(x, gate, up, predicted, gpu="h100")
    print("an H100 gives", predicted[0, :3])

    if torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0):
        actual = torch.empty_like(predicted, device="cuda")
        swiglu(x.cuda(), gate.cuda(), up.cuda(), actual)
        sb.testing.assert_bits_equal(actual, predicted)
        print("and so does this GPU")
