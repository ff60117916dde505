"""Write a shrunk case as a Python program. Text from a file or a user enters only as a comment or through `repr`."""

import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from samebits.base.errors import BadValue
from samebits.base.wording import printable
from samebits.formats.arrays import Array, words_of
from samebits.formats.tensors import TensorLayout
from samebits.ops.base.operator import Target
from samebits.ops.base.pieces import Arrays
from samebits.ops.matmul import AXES
from samebits.ops.matmul.calls import OPERANDS, without_overlaps
from samebits.recordings.kernels import PREFIX, OwnKernel
from samebits.recordings.models import Emulator
from samebits.recordings.shrink.operators import CallSide
from samebits.recordings.shrink.sides import Side
from samebits.runtime.settings import assignments, settings_now
from samebits.units.storage import as_toml
from samebits.units.unit import Unit

_START = '''

def array(dtype, shape, words):
    """Zeros, but for some bit patterns."""
    x = np.zeros(shape, getattr(ml_dtypes, dtype, dtype))
    x.reshape(-1).view(f"u{x.itemsize}")[list(words)] = np.array(list(words.values()), np.uint64)
    return x


def bits(x):
    return x.view(f"u{x.itemsize}").item()

'''
_TENSOR = '''
def tensor(x, place, shape, strides, offset, extent, device):
    """Zeros that lie in memory as the operand did, with x in its place."""
    words = torch.from_numpy(x.reshape(-1).view(f"i{x.itemsize}")).to(device)
    memory = words.new_zeros(extent + 256)
    whole = memory.as_strided(shape, strides, (offset - memory.data_ptr()) % 256 // x.itemsize)
    whole[place] = words if slice(None) in place else words[0]
    return whole.view(getattr(torch, x.dtype.name))

'''
_CALL = '''
def called(operator, arrays, layouts, scalars, device="cpu", gpu=None):
    """Make a call on tensors that lie in memory as the recorded ones did, and return the CRC-32 of its results."""
    keywords = {each.name: None for each in operator._schema.arguments if not each.has_default_value()}
    for name, (dtype, shape, strides, offset, extent) in layouts.items():
        dtype = getattr(torch, dtype)
        memory = torch.zeros(extent * dtype.itemsize + 256, dtype=torch.uint8, device=device)
        first = offset if gpu else (offset - memory.data_ptr()) % 256
        keywords[name] = x = memory.view(dtype).as_strided(shape, strides, first // dtype.itemsize)
        if name in arrays:
            own = tuple(slice(None if stride else 1) for stride in strides)
            x[own] = torch.from_numpy(arrays[name].view(f"i{dtype.itemsize}")).view(dtype)[own]
    with sb.torch.reproduce(gpu, strict=True) if gpu else contextlib.nullcontext():
        results = operator(**keywords | scalars)
    results = results[:RESULTS] if isinstance(results, tuple) else [results]
    return zlib.crc32(b"".join(x.cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes() for x in results))

'''
_END = """
def test_the_sides_give_their_bits():
    assert (first(), second()) == ({}, {})


if __name__ == "__main__":
    print(f"first {{first():#x}}, second {{second():#x}}")
    test_the_sides_give_their_bits()

"""


def _comments(text: str) -> Iterator[str]:
    """Yield text as comments. They must not be a program's first two lines, where a comment can name its encoding."""
    return (f"# {printable(line)}".rstrip() for line in text.split("\n"))


def _value(x: Any) -> str:
    """Return the source of a value."""
    if isinstance(x, np.ndarray):
        return _array(x)
    if isinstance(x, float) and not np.isfinite(x):
        return f"float({str(x)!r})"
    return repr(x)


def _array(x: Array) -> str:
    words = words_of(x).ravel()
    listed = ", ".join(f"{k}: {words[k]:#x}" for k in np.flatnonzero(words))
    return f"array({x.dtype.name!r}, {x.shape}, {{{listed}}})"


def script(sides: Sequence[Side], inputs: Arrays, results: Sequence[Any], summary: str, trace: str) -> str:
    """Return a program that computes both sides and asserts their results."""
    has_live_side = not all(side.emulator for side in sides)
    lines = ['"""One dot product on which two sides differ. Run it with python or with pytest."""', ""]
    lines += [*_comments(summary), ""]
    if any(isinstance(side.gpu, Unit) for side in sides):
        lines += ["import pathlib", "import tempfile", ""]
    lines += ["import ml_dtypes", "import numpy as np"]
    if has_live_side:
        lines.append("import torch")
    if any(side.emulator for side in sides):
        lines += ["", "import samebits as sb"]
    lines += [_START, _TENSOR] if has_live_side else [_START]
    lines += [*(f"{role} = {_array(x)}" for role, x in inputs.items()), ""]
    for name, side in zip(("first", "second"), sides, strict=True):
        body = _emulated(side, side.emulator, inputs) if side.emulator else _live(side)
        lines += ["", f"def {name}():", *(f"    {line}" for line in body), ""]
    lines.append(_END.format(*(hex(words_of(x)) for x in results)))
    if trace:
        lines += _comments(trace)
    return "\n".join(lines).rstrip() + "\n"


def call_script(sides: Sequence[CallSide], summary: str) -> str:
    """As `script`, for any other operator."""
    outputs = [side.piece().outputs for side in sides]
    lines = ['"""One call on which two sides differ. Run it with python or with pytest."""', ""]
    lines += [*_comments(summary), "", "import contextlib", "import zlib", ""]
    lines += ["import ml_dtypes", "import numpy as np", "import torch", "", "import samebits as sb", ""]
    if any(isinstance(side.back_end.operator, OwnKernel) for side in sides):
        lines += ["import samebits.kernels  # which registers torch.ops.samebits", ""]
    lines += [f"RESULTS = {len(outputs[0])}", _START, _CALL]
    for name, side in zip(("first", "second"), sides, strict=True):
        lines += [f"def {name}():", *(f"    {line}" for line in _any_call(side)), "", ""]
    checksums = (zlib.crc32(b"".join(x.tobytes() for x in each.values())) for each in outputs)
    return "\n".join([*lines[:-2], "", _END.format(*map(hex, checksums))]).rstrip() + "\n"


def _any_call(side: CallSide) -> Iterator[str]:
    """Yield the body of a function that calls one of PyTorch's operators, or one of our kernels."""
    by, operator = side.back_end, side.back_end.operator
    call, is_ours = operator.call, isinstance(operator, OwnKernel)
    scalars = {name: _scalar(value) for name, value in call.scalars.items()}
    if not isinstance(by, Emulator):
        where = f", device={by.device!r}"
    elif by.recipe != operator.choose(Target(by.gpu)):
        raise BadValue(f"a script would follow the usual recipe, and not {by.recipe}; save a .safetensors file instead")
    elif is_ours:
        where, scalars["gpu"] = "", repr(by.gpu)
    else:
        where = f", gpu={by.gpu!r}"
    layouts = {
        name: (x.dtype, x.shape, x.strides, x.offset, x.extent) for name, x in (call.tensors | call.outs).items()
    }
    packet = f"getattr(torch.ops.{'samebits' if is_ours else 'aten'}, {call.name.removeprefix(PREFIX)!r})"
    yield f"operator = getattr({packet}, {call.overload!r})"
    yield from ("arrays = {", *(f"    {name!r}: {_array(x)}," for name, x in side.inputs.items()), "}")
    yield f"layouts = {layouts!r}"
    yield f"scalars = {{{', '.join(f'{name!r}: {source}' for name, source in scalars.items())}}}"
    yield f"return called(operator, arrays, layouts, scalars{where})"


def _scalar(x: Any) -> str:
    if isinstance(x, list):
        return f"[{', '.join(map(_scalar, x))}]"
    if isinstance(x, str) and x.startswith("torch."):
        return f"getattr(torch, {x.removeprefix('torch.')!r})"
    return _value(x)


def _emulated(side: Side, emulator: Emulator, inputs: Arrays) -> Iterator[str]:
    """Yield the body of a function that calls `sb.matmul`."""
    variables = {id(x): role for role, x in inputs.items()}
    keywords = ""
    for name, x in side.operator.keywords(inputs).items():
        if x is not None:
            keywords += f", {name}={variables.get(id(x)) or _value(x.name if name.endswith('dtype') else x)}"
    yield f"plan = sb.Plan.from_json({emulator.recipe.to_json()!r})"
    if isinstance(emulator.gpu, str):
        yield f"return bits(sb.matmul(a, b, gpu={emulator.gpu!r}, plan=plan{keywords}))"
        return
    yield from ("unit = [", *(f"    {line!r}," for line in as_toml([emulator.gpu]).split("\n") if line), "]")
    yield "with tempfile.TemporaryDirectory() as folder:"
    yield '    (gpu := pathlib.Path(folder, "unit.toml")).write_text("\\n".join(unit), "utf-8")'
    yield f"    return bits(sb.matmul(a, b, gpu=gpu, plan=plan{keywords}))"


def _live(side: Side) -> Iterator[str]:
    """Yield the body of a function that calls PyTorch, with the settings and the strides that the side has."""
    issued, call = without_overlaps(side.issued), side.live.operator.call
    known = settings_now("cuda" if side.live.on_gpu else "cpu")
    for name, value in assignments({name: x for name, x in issued.settings.items() if name in known}).items():
        setter = {"threads": "set_num_threads", "blas": "backends.cuda.preferred_blas_library"}.get(name)
        yield f"torch.{setter}({value!r})" if setter else f"torch.backends.{name} = {value!r}"

    arguments = []
    for role, name in OPERANDS[issued.operator].items():
        if layout := issued.layouts.get(role):
            values = role if role != "c" or issued.call.bias else None
            yield f"t{role} = {_tensor(values, _place(side, role, layout), layout, side.device)}"
            operand = f"t{role}" if layout == call.tensors[name] else f"t{role}.reshape({call.tensors[name].shape})"
            arguments.append(f"bias={operand}" if name == "bias" else operand)
    arguments.sort(key=lambda each: "=" in each)
    if issued.out:
        arguments.append(f"out={_tensor(None, '()', issued.out, side.device)}")
    out = issued.call.out_dtype
    for name, value in call.scalars.items():
        arguments.append(f"{name}=torch.{out.type_name}" if name == "out_dtype" else f"{name}={_value(value)}")
    yield f"d = torch.{issued.operator}({', '.join(arguments)})"
    bits = 8 * out.word.itemsize
    yield f"return d.reshape{side.operator.grid.shape}{list(side.place)}.view(torch.int{bits}).item() % 2**{bits}"


def _place(side: Side, role: str, layout: TensorLayout) -> str:
    """Return the source of the index at which an operand holds the side's row or column."""
    indices = ""
    for axis, size in zip(AXES[role][3 - len(layout.shape) :], layout.shape, strict=True):
        if axis is None:
            indices += ":, " if size > 1 else "0, "
        else:
            indices += f"{side.place[axis] % size}, "
    return f"np.s_[{indices.strip()}]" if indices else "()"


def _tensor(values: str | None, place: str, x: TensorLayout, device: str) -> str:
    values = values or f"array({x.dtype!r}, 1, {{}})"
    return f"tensor({values}, {place}, {x.shape}, {x.strides}, {x.offset}, {x.extent}, {device!r})"
