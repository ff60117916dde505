"""The function mode that shows a program its tensors as CUDA's, and reads its `device` arguments."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device

from samebits.torch.simulation import places

_C: Any = torch._C
_Tensor: Any = Tensor
_overrides: Any = torch.overrides
_FROM_DATA: tuple[Any, ...] = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new)
_FROM_DATA += (torch.sparse_coo_tensor, torch.sparse_csr_tensor, torch.sparse_csc_tensor)
_PINNED = "_is_pinned_for_the_simulated_gpu"
_NO_NUMPY = "can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() to copy it to host memory first."
_ON_GPU = {
    _Tensor.device.__get__: places.GPU,
    _Tensor.is_cuda.__get__: True,
    _Tensor.is_cpu.__get__: False,
    Tensor.get_device: 0,
}
"""What these give for a tensor on the GPU."""
_ANYWHERE = {getattr(_Tensor, name).__get__ for name in ("shape", "dtype", "ndim", "requires_grad", "layout")}
_ANYWHERE |= {Tensor.size, Tensor.dim, Tensor.stride, Tensor.numel}


class Devices(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _ANYWHERE:
            return func(*args, **kwargs)
        if func in _ON_GPU:
            return _ON_GPU[func] if places.is_on_gpu(args[0]) else func(*args)
        if own := _OWN.get(func):
            return own(*args, **kwargs)
        given = list(places.tensors_in([*args, *kwargs.values()]))
        is_given_gpu = any(map(places.is_on_gpu, given))
        if is_given_gpu and func in (Tensor.__repr__, Tensor.__format__) and (func is Tensor.__repr__ or args[0].ndim):
            with self:  # PyTorch's printer asks for the device
                return torch._tensor_str._str(args[0], **kwargs)  # type: ignore[no-untyped-call]
        if is_given_gpu and func in (Tensor.numpy, Tensor.__array__):
            if not kwargs.get("force"):
                raise TypeError(_NO_NUMPY)
            return func(*args, **kwargs).copy()

        if kwargs.get("pin_memory"):
            return _pinned(self.__torch_function__(func, types, args, kwargs | {"pin_memory": False}))
        kwargs = {name: value for name, value in kwargs.items() if name != "pin_memory"}
        device = kwargs.get("device")
        if device is None and _device.CURRENT_DEVICE is not None and func in _device._device_constructors():
            device = _device.CURRENT_DEVICE
        asked = None if device is None else places.names_the_gpu(device)
        if asked:
            kwargs["device"] = "cpu"
        if func in _FROM_DATA:
            return _from_data(func, args, kwargs, asked, is_given_gpu)
        with places.calling(given, is_given_gpu):
            if asked is None:
                return func(*args, **kwargs)
            with places.asking_for(asked):
                return func(*args, **kwargs)


@contextlib.contextmanager
def in_hooks() -> Iterator[None]:
    """Show the GPU to the code that autograd calls. PyTorch takes a mode away while that handles a function."""
    autograd: Any = torch.autograd
    push = _C._autograd._push_saved_tensors_default_hooks

    def push_shown(*hooks: Any) -> None:
        push(*map(_shown, hooks))

    with (
        mock.patch.object(autograd, "_engine_run_backward", _shown(autograd._engine_run_backward)),
        mock.patch.object(_C._autograd, "_push_saved_tensors_default_hooks", push_shown),
    ):
        yield


def _shown(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        is_open = any(isinstance(each, Devices) for each in _overrides._get_current_function_mode_stack())
        with contextlib.nullcontext() if is_open else Devices(), places.calling((), None), places.asking_for(None):
            return function(*args, **kwargs)

    return call


def _named(device: Any) -> Any:
    """A number alone names a GPU."""
    return f"cuda:{device}" if type(device) is int else device


def _reading_a_device(func: Any) -> Callable[..., Any]:
    def read(*args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = _named(kwargs["device"])
        if args and torch.is_tensor(args[0]) and places.is_on_gpu(args[0]):
            args = places.GPU, args[0].dtype, *args[1:]
        return func(*map(_named, args[:1]), *args[1:], **kwargs)

    return read


_parse_to = _reading_a_device(_C._nn._parse_to)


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
    if kwargs.get("dtype", ...) is None:
        del kwargs["dtype"]
    if len(flags := [each for each in args if isinstance(each, bool)]) == 2:
        copy, args = flags[1], args[:-1]
    device, dtype, _, memory_format = _parse_to(*args, **kwargs)
    how = {"dtype": dtype or x.dtype, "memory_format": memory_format or torch.preserve_format}
    is_on_gpu = places.is_on_gpu(x)
    to_gpu = is_on_gpu if device is None else places.names_the_gpu(device)
    here = x.device if device is None else "cpu" if to_gpu else device
    if to_gpu == is_on_gpu or (not to_gpu and device.type != "cpu"):
        return x.to(here, copy=copy, **how)
    # A copy between devices converts its values on the host.
    if x.layout != torch.strided:
        del how["memory_format"]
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


def _pinned(x: Any) -> Any:
    if x.layout == torch.strided:
        setattr(x.untyped_storage(), _PINNED, True)
    return x


def _is_pinned(x: Any) -> bool:
    return x.layout == torch.strided and hasattr(x.untyped_storage(), _PINNED)


_OWN: dict[Any, Callable[..., Any]] = {
    torch.device: _reading_a_device(torch.device),
    _C._nn._parse_to: _parse_to,
    Tensor.to: _to,
    Tensor.cuda: _cuda,
    Tensor.cpu: lambda x, **how: _to(x, "cpu", **how),
    Tensor.type: _type,
    Tensor.type_as: lambda x, other: _to(x, other),
    Tensor.__deepcopy__: _deep_copy,
    Tensor.pin_memory: lambda x, device=None: x if _is_pinned(x) else _pinned(x.clone()),
    Tensor.is_pinned: lambda x, device=None: _is_pinned(x),
}
"""The methods that move a tensor or depend on where it is."""
