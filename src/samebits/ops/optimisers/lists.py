"""Reading the lists of tensors in a call, whose items are named as in `self.0`."""

from samebits.ops.base.call import Malformed, OpCall, Unsupported


def length_of(call: OpCall, *lists: str) -> int:
    """Return the number of tensors in `self`, after checking that these other lists have the same shapes."""
    count = sum(name.startswith("self.") for name in call.tensors)
    if not count or call.outs:
        raise Unsupported("its first argument is not a list of tensors, or it has an out")
    for name in lists:
        shapes = [[call.tensor(f"{each}.{index}").shape for index in range(count)] for each in ("self", name)]
        if shapes[0] != shapes[1] or call.has(f"{name}.{count}"):
            raise Malformed(f"expected the tensors of {name} to have the shapes of the first list's")
    return count


def suits_one_kernel(call: OpCall) -> bool:
    """Whether the lists have one type, and their n-th tensors lie alike with no gaps. If not, PyTorch loops."""
    items = {name: x for name, x in call.tensors.items() if "." in name}
    if len({x.dtype for x in items.values()}) > 1 or not all(x.is_dense for x in items.values()):
        return False
    for name, x in items.items():
        first = call.tensor(f"self.{name.partition('.')[2]}")
        strides = zip(x.shape, x.strides, first.strides, strict=False)
        if x.shape != first.shape or any(size > 1 and one != other for size, one, other in strides):
            return False
    return True
