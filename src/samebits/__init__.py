"""A GPU's matrix product, bit for bit, on any machine."""

from samebits import compat
from samebits.errors import SamebitsError
from samebits.formats.casting import cast
from samebits.formats.scaling import quantize
from samebits.gemm.multiword import multiword_matmul
from samebits.gemm.products import matmul, mma
from samebits.gemm.tracing import Trace, trace
from samebits.units.catalog import unit
from samebits.units.unit import Unit

__version__ = "0.1.0"
__all__ = [
    "SamebitsError",
    "Trace",
    "Unit",
    "cast",
    "compat",
    "matmul",
    "mma",
    "multiword_matmul",
    "quantize",
    "trace",
    "unit",
]
