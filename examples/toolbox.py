"""An experiment for Khattak and Mikaitis's MATLAB toolbox, in Python: the error of A B + C on three tensor cores and
a custom one as the inner dimension grows, with the matrices and the params struct read from a .mat file. The custom
one is an H100 that rounds each block to nearest. Run `python examples/toolbox.py`; it needs the `mat` extra.
"""

import tempfile
from pathlib import Path

import numpy as np
from scipy.io import loadmat, savemat

import samebits as sb
from samebits.compat import A100TC, H100TC, V100TC, CustomTC

# In place of MATLAB's save. The formats hold the values exactly, so every error is the tensor core's own.
rng = np.random.default_rng(0)
workspace = {
    "A": sb.cast(rng.random((16, 16384)), "fp16").astype(float),
    "B": sb.cast(rng.random((16384, 16)), "fp16").astype(float),
    "C": sb.cast(rng.random((16, 16)), "fp32").astype(float),
    "params": {"fma": 16.0, "neab": 2.0, "frmode": "rne"},
}
with tempfile.TemporaryDirectory() as folder:
    savemat(Path(folder, "experiment.mat"), workspace)
    saved = loadmat(Path(folder, "experiment.mat"), simplify_cells=True)  # so that the struct becomes a dict
C, params = saved["C"], saved["params"]

print("Relative error against float64, in the Frobenius norm")
print(f"{'k':>6}", *(f"{name:>9}" for name in ("V100TC", "A100TC", "H100TC", "CustomTC")))
for k in 16, 64, 256, 1024, 4096, 16384:
    A, B = saved["A"][:, :k], saved["B"][:k]
    results = [
        V100TC(1, A, B, 1, C, "binary32"),  # its inputs are always binary16
        A100TC(1, A, B, 1, C, "binary16", "binary32"),
        H100TC(1, A, B, 1, C, "binary16", "binary32"),
        CustomTC(1, A, B, 1, C, "binary16", "binary32", params),
    ]
    reference = A @ B + C
    print(f"{k:6}", *(f"{np.linalg.norm(D - reference) / np.linalg.norm(reference):9.2e}" for D in results))

truncating = CustomTC(1, A, B, 1, C, "binary16", "binary32", params | {"frmode": "rz"})
sb.testing.assert_bits_equal(truncating, H100TC(1, A, B, 1, C, "binary16", "binary32"))
print("With frmode = rz, CustomTC has every bit of H100TC.")
