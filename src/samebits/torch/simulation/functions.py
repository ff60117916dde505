"""The function mode that shows a program its tensors as CUDA's, and reads its `device` arguments."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device

from samebits.torch.simulation import places

_C: Any = torch._C
_Tensor: Any = Tensor
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
_ONLY_READ_DEVICES = (torch.device, _C._nn._parse_to)
_NO_NUMPY = "can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() to copy it to host memory first."
_ON_GPU = {
    _Tensor.device.__get__: places.GPU,
    _Tensor.is_cuda.__get__: True,
    _Tensor.is_cpu.__get__: False,
    Tensor.get_device: 0,
}
"""What these give for a tensor on the GPU."""
_ANYWHERE = {getattr(_Tensor, name).__get__ for name in ("shape", "dtype", "ndim", "requires_grad", "layout")}
_ANYWHERE |= {Tensor.size, Tensor.dim, Tensor.stride, Tensor.numel, *_ONLY_READ_DEVICES}


class Devices(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _ANYWHERE:
            return func(*args, **kwargs)
        if func in _ON_GPU:
            return _ON_GPU[func] if places.is_on_gpu(args[0]) else func(*args)
        if own := _OWN.get(func):
            return own(*args, **kwargs)
        is_given_gpu = any(map(places.is_on_gpu, places.tensors_in([*args, *kwargs.values()])))
        if is_given_gpu and func in (Tensor.__repr__, Tensor.__format__) and (func is Tensor.__repr__ or args[0].ndim):
            with self:  # PyTorch's printer asks for the device
                return torch._tensor_str._str(args[0], **kwargs)  # type: ignore[no-untyped-call]
        if is_given_gpu and func in (Tensor.numpy, Tensor.__array__) and not kwargs.get("force"):
            raise TypeError(_NO_NUMPY)

        kwargs = {name: value for name, value in kwargs.items() if name != "pin_memory"}
        device = kwargs.get("device")
        if device is None and _device.CURRENT_DEVICE is not None and func in _device._device_constructors():
            device = _device.CURRENT_DEVICE
        asked = None if device is None else places.names_the_gpu(device)
        if asked:
            kwargs["device"] = "cpu"
        if func in _FROM_DATA:
            return _from_data(func, args, kwargs, asked, is_given_gpu)
        before, places.this_thread.implied = places.this_thread.implied, is_given_gpu
        try:
            if asked is None:
                return func(*args, **kwargs)
            with places.asking_for(asked):
                return func(*args, **kwargs)
        finally:
            places.this_thread.implied = before


def _from_data(func: Any, args: Any, kwargs: Any, asked: bool | None, is_given_gpu: bool) -> Any:
    """Make a tensor of Python's or NumPy's values on the host, as PyTorch does, and then move it."""
    is_one_tensor = any(map(torch.is_tensor, (*args, *kwargs.values())))  # a list of tensors gives one on the host
    to_gpu = is_given_gpu and is_one_tensor if asked is None else asked
    needs_gradient = kwargs.pop("requires_grad", False)
    made = func(*args, **kwargs)
    if places.is_on_gpu(made) != to_gpu and not made.is_meta:
        made = places.moved(made, to_gpu)
    return made.requires_grad_() if needs_gradient else made


def _to(x: Any, *args: Any, copy: bool = False, **kwargs: Any) -> Any:
    if args and torch.is_tensor(args[0]):
        args = places.GPU if places.is_on_gpu(args[0]) else args[0].device, args[0].dtype, *args[1:]
    if kwargs.get("dtype", ...) is None:
        del kwargs["dtype"]
    if isinstance(kwargs.get("device"), int):
        kwargs["device"] = f"cuda:{kwargs['device']}"
    if args and type(args[0]) is int:
        args = f"cuda:{args[0]}", *args[1:]
    if len(flags := [each for each in args if isinstance(each, bool)]) == 2:
        copy, args = flags[1], args[:-1]
    device, dtype, _, memory_format = _C._nn._parse_to(*args, **kwargs)
    how = {"dtype": dtype or x.dtype, "memory_format": memory_format or torch.preserve_format}
    is_on_gpu = places.is_on_gpu(x)
    to_gpu = is_on_gpu if device is None else places.names_the_gpu(device)
    here = x.device if device is None else "cpu" if to_gpu else device
    if to_gpu == is_on_gpu or (not to_gpu and device.type != "cpu"):
        return x.to(here, copy=copy, **how)
    # A copy between devices converts its values on the host.
    return places.moved(x.to(here, **how), True) if to_gpu else places.moved(x, False).to(**how)


def _cuda(x: Any, device: Any = None, non_blocking: bool = False, **how: Any) -> Any:
    return _to(x, places.GPU if device is None else device, **how)


def _type(x: Any, dtype: Any = None, non_blocking: bool = False, **how: Any) -> Any:
    if dtype is None:
        return x.type().replace("torch.", "torch.cuda.") if places.is_on_gpu(x) else x.type()
    if isinstance(dtype, torch.dtype):
        return x.type(dtype, **how)
    name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
    return _to(x, "cuda" if ".cuda." in name else "cpu").type(name.replace(".cuda.", "."), **how)


def _deep_copy(x: Any, memo: dict[int, Any]) -> Any:
    with places.asking_for(False):
        twin = copy.deepcopy(x, memo)
    if places.is_on_gpu(x):
        for each in places.tensors_in([twin, twin.grad]):
            places.put_on_gpu(each)
    return twin


_OWN: dict[Any, Callable[..., Any]] = {
    Tensor.to: _to,
    Tensor.cuda: _cuda,
    Tensor.cpu: lambda x, **how: _to(x, "cpu", **how),
    Tensor.type: _type,
    Tensor.type_as: lambda x, other: _to(x, other),
    Tensor.__deepcopy__: _deep_copy,
    Tensor.pin_memory: lambda x, device=None: x.clone(),
}
"""The methods that move a tensor or depend on where it is."""
