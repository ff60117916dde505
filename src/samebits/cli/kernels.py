"""The commands that show a shipped kernel for any target: `kernel source` and `kernel compile`."""

import dataclasses
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from typer import Argument, Option

from samebits.base.atomic import write_file
from samebits.base.errors import BadValue
from samebits.base.paths import check_output
from samebits.cli import options
from samebits.cli.output import print_json, print_lines, print_table, progress
from samebits.formats.format import Format, as_format

if TYPE_CHECKING:
    from samebits.tile.compiler.emitter import Emitter
    from samebits.tile.targets.target import Target

Name = Annotated[
    str,
    Argument(
        help="gemm, fused (adds bias and GELU), three-pass (unfused), attention, causal, query-gradient, "
        "key-gradients, rotary or add-norm."
    ),
]
TargetName = Annotated[str, Option("--target", help="sm_90a, sm_89, gfx942, gfx950, metal, or a card such as a100.")]
Dtype = Annotated[str | None, Option(help="The operands' format. By default bf16, or fp16 for Metal.")]
Shape = Annotated[str | None, Option(help="MxNxK, or else HEADSxLENGTHxD, for which to choose the schedule.")]
Tile = Annotated[str | None, Option(metavar="ROWSxCOLUMNS", help="The tile size, instead of the default one.")]
Stages = Annotated[int | None, Option(help="The number of pipeline stages, instead of the default one.")]
Warps = Annotated[int | None, Option(help="The number of computing warps. On AMD, 8 is ping-pong and 4 interleaves.")]


def _unset(format: Format, shape: tuple[int, ...]) -> Any:
    """Return a row-major array that takes no memory. Only its shape and type may be used."""
    strides = [format.itemsize * math.prod(shape[axis + 1 :]) for axis, _ in enumerate(shape)]
    return np.lib.stride_tricks.as_strided(np.empty(16, format.dtype), shape, strides, writeable=False)


def _emitters(
    name: str, target: "Target", dtype: str | None, shape: str | None, turned: bool, tile: str | None, **fields: Any
) -> list["Emitter"]:
    """Return an emitter for each launch of a named kernel. `tile` and `fields` override the first one's schedule."""
    from samebits.kernels import samples

    usual_dtype, head_size = ("bf16", 128) if target.card else ("fp16", 64)  # Metal has no card
    usual = f"16x4096x{head_size}" if name in samples.OF_HEADS else "4096x4096x4096"
    format, sizes = as_format(dtype or usual_dtype), options.sizes(shape or usual, "--shape", usual)
    fields = {key: value for key, value in fields.items() if value is not None}
    if tile:
        fields["rows"], fields["columns"] = options.sizes(tile, "--tile", "128x128", (2,))
    found = []
    for kernel, arguments in samples.steps(name, format, sizes, _unset, turned)[0]:
        fitting = kernel.schedules(*arguments, target=target.architecture)
        nearest = max(fitting, key=lambda each: sum(getattr(each, key) == value for key, value in fields.items()))
        found.append(kernel._emitter(arguments, {}, target, dataclasses.replace(nearest, **fields)))
        fields = {}
    return found


def source(
    name: Name,
    target_name: TargetName = "sm_90a",
    dtype: Dtype = None,
    shape: Shape = None,
    transpose_b: options.TransposeB = False,
    tile: Tile = None,
    stages: Stages = None,
    warps: Warps = None,
    headers: Annotated[bool, Option(help="Inline samebits's headers, which the source needs to compile.")] = True,
    as_json: options.Json = False,
) -> None:
    """Print a kernel's CUDA, HIP or Metal source."""
    from samebits.tile.targets.target import Target, as_one_file, inline_headers

    target = Target.named(target_name)
    emitters = _emitters(name, target, dtype, shape, transpose_b, tile, stages=stages, warps=warps)
    texts = [inline_headers(each.source()) if headers else each.source() for each in emitters]
    if as_json:
        kernels = [{"name": each.name, "source": text} for each, text in zip(emitters, texts, strict=True)]
        print_json("source", {"target": target.machine, "caveat": target.caveat, "kernels": kernels})
    else:
        print(as_one_file(texts) if headers else "\n".join(texts), end="")


def compile(
    name: Name,
    target_name: TargetName = "sm_90a",
    dtype: Dtype = None,
    shape: Shape = None,
    transpose_b: options.TransposeB = False,
    tile: Tile = None,
    stages: Stages = None,
    warps: Warps = None,
    output: Annotated[Path | None, Option("--output", "-o", help="Write the cubin or code object.")] = None,
    as_json: options.Json = False,
) -> None:
    """Compile a kernel with no GPU, and show its registers, shared memory and spills."""
    from samebits.tile.launches.resources import resources
    from samebits.tile.targets.target import Target

    check_output(output)
    target = Target.named(target_name)
    emitters = _emitters(name, target, dtype, shape, transpose_b, tile, stages=stages, warps=warps)
    if output and (not target.card or len(emitters) > 1):
        reason = f"{name} is {len(emitters)} kernels" if target.card else "Metal is not compiled"
        raise BadValue(f"--output writes one compiled kernel, but {reason}")
    with progress("compiling"):
        found = {each.name: (each.schedule, resources(target, each)._asdict()) for each in emitters}
    for _, figures in found.values():
        code = figures.pop("code")
    if output:
        write_file(output, code)
    if as_json:
        kernels = [{"name": n, "schedule": vars(s) | {"order": str(s.order)}, **x} for n, (s, x) in found.items()]
        print_json("compiled", {"target": target.machine, "caveat": target.caveat, "kernels": kernels})
        return
    header = "kernel", "threads", "shared bytes", "registers", "spilled bytes", "blocks at once"
    rows = ((n, *("unknown" if x is None else f"{x:,}" for x in each.values())) for n, (_, each) in found.items())
    print_table(header, rows)
    print_lines(f"{target.machine}: {target.caveat or 'run on an H100'}")
