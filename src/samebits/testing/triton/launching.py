"""Launch a Triton kernel on CPU tensors, by running the PTX that Triton compiles for it."""

import functools
import gc
import inspect
import struct
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from samebits.base.errors import BadType, BadValue, NotReproduced, optional
from samebits.formats.casting import round_to
from samebits.formats.format import as_format
from samebits.perf.chips import Limits
from samebits.ptx import folding, fusing, parsing, running
from samebits.ptx.instructions.tensors import tensor_map
from samebits.ptx.memory import GlobalMemory
from samebits.ptx.threads import WARP
from samebits.testing.triton.compiler import Compiled, compiled
from samebits.units.unit import Unit


def launch(
    kernel: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], grid: Any, chip: Limits, units: Sequence[Unit]
) -> bool:
    """Do what `kernel[grid](*arguments, **keywords)` does on a GPU. Return whether it reached any other tensor."""
    named = _bound(kernel, arguments, keywords)
    for hook in kernel.pre_run_hooks:
        hook(*arguments, **keywords)
    ranges = [_storage_range(x) for x in tensors_in(list(named.values()))]
    made = compiled(kernel, arguments, keywords, int(chip.name.removeprefix("sm_")))
    if made.shared > chip.shared_per_block:
        raise optional("triton", "triton").OutOfResources(made.shared, chip.shared_per_block, "shared memory")
    if made.blocks_in_a_cluster != 1:
        raise NotReproduced(f"{made.name}: clusters of thread blocks, with num_ctas over 1, are not modelled")
    x, y, z = (*map(int, grid(named) if callable(grid) else grid), 1, 1)[:3]
    memory, descriptors = GlobalMemory(ranges, _live_tensors), iter(made.descriptors)
    parameters = [each for name, value in named.items() for each in _packed(value, made.types[name], descriptors)]
    parameters.append(struct.pack("Q", memory.allocate(bytes(made.scratch * x * y * z))))
    try:
        running.run(_program(made), (x, y, z), made.warps * WARP, made.shared, parameters, memory, units)
    except BadValue as error:
        raise type(error)(f"in the kernel {made.name}, {error}") from None
    return memory.has_searched


def _bound(kernel: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    """Return the kernel's own arguments by name. The other keywords are the compiler's options."""
    signature = inspect.signature(kernel.fn)
    given = signature.bind(*arguments, **{name: x for name, x in keywords.items() if name in signature.parameters})
    given.apply_defaults()
    return dict(given.arguments)


def tensors_in(value: Any) -> Iterator[Any]:
    """Yield the tensors among some arguments, those inside descriptors and `triton.reinterpret` included."""
    if isinstance(value, optional("torch", "torch").Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for each in value:
            yield from tensors_in(each)
    elif type(value).__name__ in ("TensorDescriptor", "TensorWrapper"):
        yield from tensors_in(value.base)


def _storage_range(x: Any) -> range:
    storage = x.untyped_storage()
    if storage.device.type != "cpu":
        raise BadType(f"expected tensors on the CPU inside triton_interpreter, found one on {storage.device}")
    return range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())


def _live_tensors() -> Iterator[range]:
    """A kernel may also reach any tensor whose address it finds in a table, as a grouped product does."""
    torch = optional("torch", "torch")
    for x in gc.get_objects():
        if type(x) in (torch.Tensor, torch.nn.Parameter) and x.is_cpu and torch._C._has_storage(x):
            yield _storage_range(x)


def _packed(value: Any, type: Any, descriptors: Iterator[dict[str, Any]]) -> Iterator[bytes]:
    """Yield the bytes of each parameter that an argument becomes."""
    if isinstance(type, tuple):
        for each, own in zip(value, type, strict=True):
            yield from _packed(each, own, descriptors)
    elif type.startswith("tensordesc"):
        yield from _descriptor(value, next(descriptors, None))
    elif type.startswith("*"):
        yield struct.pack("Q", value if isinstance(value, int) else value.data_ptr())
    elif type[0] in "iu":
        bits = max(int(type[1:]), 8)
        yield (int(value) % (1 << bits)).to_bytes(bits // 8, "little")
    elif type != "constexpr":
        yield round_to(np.array([value], np.float64), as_format(type)).tobytes()


def _descriptor(value: Any, layout: dict[str, Any] | None) -> Iterator[bytes]:
    is_plain = getattr(value, "padding", "zero") == "zero" and not getattr(value, "round_f32_to_tf32", False)
    if not (layout and is_plain) or layout["fp4_padded"]:
        raise NotReproduced("a TensorDescriptor is modelled only from Hopper on, padded with zeros and not converted")
    box, size, swizzle = layout["block_size"], layout["elem_size"], layout["swizzle"]
    yield tensor_map(value.base.data_ptr(), value.shape, value.strides, box, size, swizzle)
    yield from (struct.pack("i", each) for each in value.shape)
    yield from (struct.pack("q", each) for each in value.strides)


@functools.lru_cache(maxsize=64)
def _program(made: Compiled) -> parsing.Kernel:
    kernel = folding.with_constants_marked(parsing.parsed(made.ptx, made.name))
    return fusing.as_assembled(kernel, made.ptx, functools.partial(_listing, made)) if made.may_fuse else kernel


def _listing(made: Compiled, ptx: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        source, code = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        subprocess.run([*made.assembler, source, "-o", code], check=True, capture_output=True)
        return subprocess.run([made.disassembler, "-g", "-c", code], check=True, capture_output=True, text=True).stdout
