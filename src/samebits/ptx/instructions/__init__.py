"""What each instruction of PTX does. One that is not listed here, with all its modifiers, is refused."""

from samebits.ptx.instructions import conversions, floats, integers, moving, products, tensors, warps
from samebits.ptx.instructions.table import execute, scope

__all__ = ["conversions", "execute", "floats", "integers", "moving", "products", "scope", "tensors", "warps"]
