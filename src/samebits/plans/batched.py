"""A decision tree that predicts cuBLAS's kernel for a batched product. tools/plans/fit_batched.py grows it.

These kernels are chosen by sharp thresholds on the sizes, which a tree follows better than a neural network does.
"""

import json
from pathlib import Path

import numpy as np

from samebits.formats.arrays import Array
from samebits.formats.format import BF16, FP16, FP32, TF32
from samebits.plans import model, table
from samebits.plans.call import Call, natural_output
from samebits.plans.kernels import GemmKernel

_TILES = ((32, 32), (64, 64), (128, 32), (128, 128), (8, 1), (32, 1), (128, 1))


def features(keys: Array) -> Array:
    """Describe each call by its sizes, their alignments and products, and its number of tiles of several sizes."""
    x = dict(zip(table.COLUMNS, keys.T.astype(np.float64), strict=True))
    batch, m, n, k = x["batch"], x["m"], x["n"], x["k"]
    of_m, of_n, of_k = (np.gcd(size.astype(np.int64), 8) for size in (m, n, k))
    of_both = np.minimum(of_n, of_k)
    columns = [model.group(keys), x["op"], x["transposed_a"], batch, m, n, k, of_m, of_n, of_k, of_both]
    columns += [np.where(x["op"] == 0, of_both, of_k), n / k, m / n, n * k]
    columns += [batch * each for each in (m, n, k, m * n, n * k, n / k)]
    columns += [batch * np.ceil(n / across) * np.ceil(m / down) for across, down in _TILES]
    return np.stack(columns, axis=1, dtype=np.float32)


class KernelTree:
    """Each node's left child follows it. A leaf has no feature, and its `right` is the number of its kernel."""

    def __init__(self, path: Path) -> None:
        with np.load(path) as archive:
            self._kernels = [table.recipe_from(fields) for fields in json.loads(archive["kernels"].tobytes())]
            self._feature, self._threshold, self._right = (archive[key] for key in ("feature", "threshold", "right"))

    def get(self, call: Call) -> GemmKernel | None:
        is_ordinary = call.dtype in (BF16, FP16, FP32, TF32) and call.out_dtype == natural_output(call.dtype)
        if call.batch == 1 or call.bias or not is_ordinary:
            return None
        values, node = features(np.array([table.key(call)]))[0], 0
        while self._feature[node] >= 0:
            node += 1 if values[self._feature[node]] <= self._threshold[node] else int(self._right[node])
        kernel: GemmKernel = self._kernels[self._right[node]]
        return kernel
