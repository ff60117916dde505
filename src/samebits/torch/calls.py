"""Turn the arguments that PyTorch's dispatcher gives into an `OpCall` and its tensors."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from samebits import ops
from samebits.formats.arrays import MAX_DIMENSIONS
from samebits.formats.format import type_name
from samebits.formats.tensors import ALIGNMENT, TensorLayout
from samebits.ops.base.call import Malformed, OpCall, SameEverywhere, Unsupported
from samebits.ops.base.operator import Operator
from samebits.ops.base.pieces import Arrays
from samebits.runtime.settings import Setting


class Arguments(NamedTuple):
    """One call's arguments, by their names in PyTorch's schema and sorted as in `OpCall`."""

    overload: Any
    tensors: Arrays
    outs: Arrays
    scalars: dict[str, Any]
    generator: Any = None

    @staticmethod
    def of(overload: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Arguments":
        names, out_names = _argument_names(overload)
        found = Arguments(overload, {}, {}, {})
        for name, value in (*zip(names, args, strict=False), *kwargs.items()):
            tensors = found.outs if name in out_names else found.tensors
            if isinstance(value, torch.Tensor):
                tensors[name] = value
            elif isinstance(value, list | tuple) and any(isinstance(x, torch.Tensor) for x in value):
                tensors |= {f"{name}.{index}": x for index, x in enumerate(value) if x is not None}
            elif name == "generator":
                found = found._replace(generator=value)
            elif value is not None:
                found.scalars[name] = _as_json(value)
        return found

    def signature(self) -> tuple[object, ...]:
        """Return a key that is cheap to make, and that two calls share only if `check` and `call` treat them alike."""
        tensors = [*self.tensors.items(), *self.outs.items()]
        return self.overload, repr(self.scalars), torch.get_default_dtype(), *map(_signature, tensors)

    def check(self) -> None:
        """Raise the reason to leave the call to PyTorch, if its tensors are not ordinary ones."""
        tensors = [*self.tensors.values(), *self.outs.values()]
        if any(x.layout != torch.strided or x.is_nested or x.is_quantized for x in tensors):
            raise Unsupported("an operand is not dense")
        if any(x.ndim > MAX_DIMENSIONS for x in tensors):
            raise Unsupported(f"an operand has more than {MAX_DIMENSIONS} dimensions")
        if self.device.type == "meta" or any(x.is_meta or x._is_zerotensor() for x in tensors):
            raise SameEverywhere("it has no values to read")
        if any(x.device != self.device for x in tensors):
            raise Malformed("its tensors are on different devices")

    @property
    def operator_type(self) -> type[Operator[Any]]:
        return ops.table()[self.overload._opname.removesuffix("_")]

    @property
    def device(self) -> Any:
        for x in (*self.tensors.values(), *self.outs.values()):
            return x.device
        return torch.device(self.scalars.get("device", "cpu"))

    def call(self, settings: dict[str, Setting], *, as_on_gpu: bool) -> OpCall:
        """Return the call. With `as_on_gpu`, each tensor's storage counts as aligned, as a GPU's always is."""

        def layouts(tensors: Arrays) -> dict[str, TensorLayout]:
            return {name: _layout(x, as_on_gpu) for name, x in tensors.items()}

        if (default := torch.get_default_dtype()) != torch.float32:
            settings = settings | {"default_dtype": type_name(default)}
        name, overload = self.overload.overloadpacket.__name__, self.overload._overloadname
        return OpCall(name, overload, layouts(self.tensors), layouts(self.outs), self.scalars, settings)


@functools.cache
def _argument_names(overload: Any) -> tuple[list[str], set[str]]:
    """Return the names of an overload's arguments in order, and the names of those that receive its results."""
    arguments = overload._schema.arguments
    return [each.name for each in arguments], {each.name for each in arguments if each.is_out}


def _as_json(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_as_json(each) for each in value]
    return value if isinstance(value, bool | int | float | str) else str(value)


def _signature(named: tuple[str, Any]) -> tuple[object, ...]:
    name, x = named
    if x.layout != torch.strided or x.is_nested:
        return name, None
    return (
        name,
        x.dtype,
        x.shape,
        x.stride(),
        x.storage_offset() % ALIGNMENT,
        torch._C._dispatch_keys(x).raw_repr(),
        x.device,
    )


def _layout(x: Any, as_on_gpu: bool) -> TensorLayout:
    address = x.storage_offset() * x.element_size() if as_on_gpu else x.data_ptr()
    return TensorLayout(type_name(x.dtype), tuple(x.shape), x.stride(), address % ALIGNMENT)
