"""One call of a PyTorch operator, without its values."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from samebits.base.errors import BadValue
from samebits.formats.arrays import MAX_DIMENSIONS
from samebits.formats.tensors import TensorLayout
from samebits.runtime.settings import Setting

_DTYPE_PREFIX = "torch."


class Unsupported(BadValue):
    """samebits cannot give a GPU's bits for this call. The message completes "not emulated, since ..."."""


class Malformed(BadValue):
    """The arguments make no sense. In a program, PyTorch is left to raise its own error for them."""


class SameEverywhere(BadValue):
    """PyTorch gives this call the same bits on every device, as when its operands are empty or are integers."""


@dataclass(frozen=True)
class OpCall:
    """Everything that decides an operator's bits, except the values in its tensors.

    Arguments go by their names in PyTorch's schema. Those that are None or have their defaults may be absent. A call
    may come from a file, so operators read its arguments through the methods here, which check their types.

    Attributes:
        name: The operator's name in `torch.ops.aten`, such as `sum` or `addmm_`.
        overload: Its overload, such as `dim_IntList`.
        tensors: The tensors that it reads. Those of a list are named as in `self.0`.
        outs: The tensors that the program gave for the results, as in `out=`.
        scalars: The other arguments, as JSON values. A dtype is text, such as `torch.float32`.
        settings: The settings under `torch.backends` that choose kernels.
    """

    name: str
    overload: str = "default"
    tensors: dict[str, TensorLayout] = field(default_factory=dict)
    outs: dict[str, TensorLayout] = field(default_factory=dict)
    scalars: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Setting] = field(default_factory=dict)

    def __hash__(self) -> int:
        return hash((self.name, repr(self.scalars), *self.tensors.values()))

    @property
    def is_in_place(self) -> bool:
        return self.name.endswith("_")

    def tensor(self, name: str) -> TensorLayout:
        if name not in self.tensors:
            raise Malformed(f"expected a tensor named {name}, found only {list(self.tensors)!r:.80}")
        return self.tensors[name]

    @property
    def default_dtype(self) -> str:
        """The type that `torch.set_default_dtype` had set."""
        return str(self.settings.get("default_dtype", "float32"))

    def has(self, name: str) -> bool:
        return name in self.tensors or name in self.scalars

    def flag(self, name: str, default: bool = False) -> bool:
        return bool(self._scalar(name, default, (bool,), "true or false"))

    def text(self, name: str, default: str = "") -> str:
        return str(self._scalar(name, default, (str,), "text"))

    def integer(self, name: str, default: int | None = None) -> int:
        return int(self._scalar(name, default, (int,), "an integer"))

    def axis(self, name: str, rank: int, default: int | None = None) -> int:
        """Return an argument that names an axis, counted from 0. PyTorch lets a scalar be treated as having one."""
        axis, most = self.integer(name, default), max(rank, 1)
        if not -most <= axis < most:
            raise Malformed(f"expected {name} to be from {-most} to {most - 1}, found {axis}")
        return axis % most

    def number(self, name: str, default: float | None = None) -> float:
        value = self._scalar(name, default, (bool, int, float), "a real number")
        if isinstance(value, int) and value.bit_length() > 64:
            raise Malformed(f"expected {name} to fit in 64 bits, found {value.bit_length():,}")
        return float(value)

    def integers(self, name: str) -> list[int]:
        """Return an argument that is one integer or a list of them. An absent one gives an empty list."""
        value = self.scalars.get(name, [])
        values = value if isinstance(value, list) else [value]
        if not all(type(each) is int for each in values):
            raise Malformed(f"expected {name} to be integers, found {value!r:.40}")
        return values

    def dtype(self, name: str) -> str | None:
        """Return a dtype argument as a layout names it, such as `float32`, or None if it is absent."""
        return self.text(name).removeprefix(_DTYPE_PREFIX) or None

    def _scalar(self, name: str, default: Any, types: tuple[type, ...], expected: str) -> Any:
        value = self.scalars.get(name, default)
        if type(value) not in types:
            raise Malformed(f"expected {name} to be {expected}, found {value!r:.40}")
        return value


def aten_overload(torch: Any, call: OpCall) -> Any:
    packet = getattr(torch.ops.aten, call.name, None)
    if packet is None or call.overload not in packet.overloads():
        raise ValueError(f"it has no operator {call.name:.40}.{call.overload:.40}")
    return getattr(packet, call.overload)


def keywords_for(torch: Any, overload: Any, call: OpCall, tensors: Mapping[str, Any], device: Any) -> dict[str, Any]:
    """Return the arguments with which PyTorch's operator makes a call on these tensors, and on this device."""
    schema = overload._schema.arguments
    keywords: dict[str, Any] = {each.name: None for each in schema if not each.has_default_value()}
    keywords |= {name: _named(torch, value) for name, value in call.scalars.items()}
    if any(each.name == "device" for each in schema):
        keywords["device"] = device
    lists: defaultdict[str, dict[int, Any]] = defaultdict(dict)
    for name, x in tensors.items():
        list_name, dot, place = name.partition(".")
        if dot:
            lists[list_name][int(place)] = x
        else:
            keywords[name] = x
    for name, items in lists.items():  # a list of indices may have gaps
        keywords[name] = [items.get(place) for place in range(min(max(items) + 1, len(items) + MAX_DIMENSIONS))]
    return keywords


def _named(torch: Any, scalar: Any) -> Any:
    """Turn text such as `torch.float32` back into what it names."""
    if isinstance(scalar, str) and scalar.startswith(_DTYPE_PREFIX):
        named = vars(torch).get(scalar.removeprefix(_DTYPE_PREFIX))
        if isinstance(named, torch.dtype | torch.layout | torch.memory_format):
            return named
    return scalar
