"""`_grouped_mm`, with which a mixture of experts multiplies each group of rows by its own matrix."""

import itertools

import numpy as np

from samebits.formats.format import BF16
from samebits.formats.tensors import TensorLayout
from samebits.gemm.products import matmul
from samebits.ops.base.call import Malformed, OpCall, Unsupported
from samebits.ops.base.operator import CHECKED_ON, Operator, Recipe, Target
from samebits.ops.base.pieces import Arrays
from samebits.units import catalog
from samebits.units.unit import Unit

_ALIGNMENT = 8  # elements; each row of the result starts on 16 bytes


class GroupedMatmul(Operator[Recipe]):
    """On Hopper, one CUTLASS kernel sums every output in one chain."""

    names = ("_grouped_mm",)

    def __init__(self, call: OpCall) -> None:
        super().__init__(call)
        a, b = call.tensor("self"), call.tensor("mat2")
        if (a.dtype, b.dtype, call.dtype("out_dtype") or a.dtype) != (BF16.type_name,) * 3 or call.has("bias"):
            raise Unsupported("only bf16 with no bias has a kernel of its own")
        if len(b.shape) != 3:
            raise Unsupported("its groups are of columns or of terms")
        groups = a.shape[:1] if len(a.shape) == 3 else call.tensor("offs").shape
        if len(a.shape) not in (2, 3) or groups != b.shape[:1] or a.shape[-1] != b.shape[1] or 0 in a.shape + b.shape:
            raise Malformed(f"expected shapes that multiply group by group, found {a.shape} and {b.shape}")
        padded = TensorLayout.dense(a.dtype, (*a.shape[:-1], b.shape[2] + -b.shape[2] % _ALIGNMENT))
        self.results = {"out": TensorLayout(a.dtype, (*a.shape[:-1], b.shape[2]), padded.strides)}

    def choose(self, target: Target) -> Recipe:
        target.check_cuda()
        if catalog.architecture(target.gpu).name not in CHECKED_ON:
            raise Unsupported("its kernels are modelled only on Hopper")
        return Recipe(evidence="predicted")

    def unit(self, recipe: Recipe, gpu: catalog.Gpu) -> Unit:
        return catalog.unit(gpu, BF16)

    def compute(self, inputs: Arrays, recipe: Recipe, target: Target) -> Arrays:
        a, b = inputs["self"], inputs["mat2"]
        if a.ndim == 3:
            return {"out": matmul(a, b, gpu=target.gpu, threads=target.threads)}
        edges = [0, *inputs["offs"].tolist()]
        if edges != sorted(edges) or edges[-1] > len(a):
            raise Unsupported("its offsets do not rise within its rows")
        out = np.zeros(self.results["out"].shape, BF16.dtype)
        for matrix, (first, end) in zip(b, itertools.pairwise(edges), strict=True):
            if first < end:
                out[first:end] = matmul(a[first:end], matrix, gpu=target.gpu, threads=target.threads)
        if edges[-1] < len(a):
            target.doubts["_grouped_mm leaves the rows after its last group unwritten"] += out[edges[-1] :].size
        return {"out": out}
