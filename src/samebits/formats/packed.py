"""PyTorch's `float4_e2m1fn_x2`, in which each byte holds two values, the first in its low four bits."""

import sys
from typing import Any

import numpy as np

from samebits.base.errors import BadValue
from samebits.formats.arrays import Array, is_tensor, to_numpy, with_data, words_of
from samebits.formats.format import E2M1, type_name

TYPE_NAME = "float4_e2m1fn_x2"


def is_packed(x: object) -> bool:
    return is_tensor(x) and type_name(x.dtype) == TYPE_NAME


def unpacked(x: Any, name: str) -> Array:
    """Return one value a byte. Pairs lie along the last axis, or along the one before it in a transposed matrix."""
    pairs = np.atleast_1d(to_numpy(with_data(x, name).view(sys.modules["torch"].uint8), name))
    axis = -2 if x.ndim > 1 and x.stride(-2) == 1 != x.stride(-1) else -1
    codes = np.stack([pairs & 15, pairs >> 4], axis)
    shape = list(pairs.shape)
    shape[axis] *= 2
    return codes.reshape(shape).view(E2M1.dtype)


def packed(x: Array, device: Any) -> Any:
    """Pack e2m1 values along their last axis."""
    if not x.ndim or x.shape[-1] % 2:
        raise BadValue(f"{TYPE_NAME} packs pairs along the last axis, so that must be even; found shape {x.shape}")
    torch, codes = sys.modules["torch"], words_of(x)
    pairs = np.ascontiguousarray(codes[..., ::2] | codes[..., 1::2] << 4)
    return torch.from_numpy(pairs).to(device).view(getattr(torch, TYPE_NAME))
