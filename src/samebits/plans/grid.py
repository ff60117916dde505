"""What cuBLASLt's heuristic chose on one GPU for a grid of layer sizes, at every number of rows.

The grid has a sheet for each kind of call. A layer that lies between its sizes gets the answer of the next larger one,
which has as many tiles or a few more.
"""

import bisect
import functools
import io
import itertools
import json
import math
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from samebits.base.atomic import write_file
from samebits.formats.arrays import Array
from samebits.formats.format import BF16, FP16
from samebits.plans.call import Call, natural_output
from samebits.plans.kernels import GemmKernel
from samebits.plans.table import recipe_from

ALIGNMENT = 8
"""cuBLAS has other kernels for an N or a K that is not a multiple of this."""

NARROWEST_TILE = 64
"""For such an N, nearly every further tile changes the choice, so only an N with as many tiles can stand for it."""

Runs: TypeAlias = Sequence[tuple[int, GemmKernel | None]]
"""A layer's kernels, each after the last number of rows that gets it. The final one holds for any more rows too."""


class Sheet(NamedTuple):
    """The sizes of a sheet, and the runs of each layer, with K changing fastest."""

    ns: Sequence[int]
    ks: Sequence[int]
    layers: Sequence[Runs]


def sheet_name(call: Call) -> str | None:
    """Return the name of the sheet that would hold a call, if any would."""
    if call.batch > 1 or call.transposed_a or call.k % ALIGNMENT or call.out_dtype != natural_output(call.dtype):
        return None
    alignment = math.gcd(call.n, ALIGNMENT)
    dtype = BF16 if call.dtype == FP16 and alignment == ALIGNMENT else call.dtype  # they differ in 3 calls of 1,000
    return f"{call.op}-{dtype}-{'biased' if call.bias else 'plain'}-{alignment}"


class KernelGrid:
    def __init__(self, path: Path) -> None:
        self._path = path
        with np.load(path) as archive:
            about = json.loads(archive["about"].tobytes())
        self.gpu: str = about["gpu"]
        self.library: str = about["library"]
        self._sizes: dict[str, list[list[int]]] = about["sheets"]
        self._kernels = [fields and recipe_from(fields) for fields in about["kernels"]]

    def get(self, call: Call) -> GemmKernel | None:
        name = sheet_name(call)
        if name is None or name not in self._sizes:
            return None
        ns, ks = self._sizes[name]
        if call.n > ns[-1] or call.k > ks[-1]:
            return None
        row = bisect.bisect_left(ns, call.n)
        if call.n % ALIGNMENT and ns[row] // NARROWEST_TILE != call.n // NARROWEST_TILE:
            return None
        firsts, lengths, kernels = _columns(self._path, name)
        layer = row * len(ks) + bisect.bisect_left(ks, call.k)
        first, end = firsts[layer : layer + 2]
        run = np.searchsorted(lengths[first : end - 1].cumsum(dtype=np.int64), call.m)
        kernel: GemmKernel | None = self._kernels[kernels[first + run]]
        return kernel

    def has_one_kernel(self, call: Call) -> bool:
        """Whether the layers on every side of this call's have one and the same kernel at every number of rows."""
        name = sheet_name(call)
        if name is None or not self.get(call):
            return False
        (ns, ks), (firsts, _, kernels) = self._sizes[name], _columns(self._path, name)
        row, column = bisect.bisect_left(ns, call.n), bisect.bisect_left(ks, call.k)
        layers = [max(row - i, 0) * len(ks) + max(column - j, 0) for i in (0, 1) for j in (0, 1)]
        return len({int(kernel) for layer in layers for kernel in kernels[firsts[layer] : firsts[layer + 1]]}) == 1


@functools.lru_cache(maxsize=8)
def _columns(path: Path, sheet: str) -> tuple[Array, Array, Array]:
    """Return where each layer's runs begin, and each run's number of rows and its kernel."""
    with np.load(path) as archive:
        counts, lengths, kernels = (archive[f"{sheet}/{column}"] for column in ("counts", "lengths", "kernels"))
    return np.append(0, counts.cumsum(dtype=np.int64)), lengths, kernels


def add_sheet(path: Path, gpu: str, library: str, name: str, sheet: Sheet) -> None:
    """Add a sheet to a file, or replace one. A file for another GPU or library is begun anew."""
    about: dict[str, Any] = {"gpu": gpu, "library": library, "sheets": {}, "kernels": []}
    arrays = {}
    if path.exists():
        with np.load(path) as archive:
            before = json.loads(archive["about"].tobytes())
            if (before["gpu"], before["library"]) == (gpu, library):
                about, arrays = before, dict(archive)

    places = {fields and recipe_from(fields): place for place, fields in enumerate(about["kernels"])}
    lengths, kernels = [], []
    for runs in sheet.layers:
        lengths += [last - earlier for earlier, last in itertools.pairwise([0, *(last for last, _ in runs[:-1])])] + [0]
        kernels += [places.setdefault(kernel, len(places)) for _, kernel in runs]
    for column, values in {"counts": list(map(len, sheet.layers)), "lengths": lengths, "kernels": kernels}.items():
        arrays[f"{name}/{column}"] = np.array(values, np.min_scalar_type(max(values)))
    about["sheets"][name], about["kernels"] = [list(sheet.ns), list(sheet.ks)], list(places)
    arrays["about"] = np.frombuffer(json.dumps(about).encode(), np.uint8)

    whole = io.BytesIO()
    with zipfile.ZipFile(whole, "w", zipfile.ZIP_LZMA) as packed:  # an .npz, but smaller than NumPy's own would be
        for key, array in arrays.items():
            with packed.open(f"{key}.npy", "w") as member:
                np.save(member, array)
    write_file(path, whole.getvalue())
