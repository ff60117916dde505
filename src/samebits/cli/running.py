"""The `run` command, which runs a program that was written for CUDA on a machine with no GPU."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from samebits.base.programs import run_program
from samebits.cli import options

_KILLED = 128  # a shell reports a signal as this plus its number


def run(
    command: Annotated[list[str], Argument(metavar="-- PROGRAM ...", help="Such as: -- python script.py")],
    gpu: Annotated[str, Option(help="An NVIDIA GPU's name, or the file that `samebits capture` wrote.")] = "h100",
    plans: Annotated[Path | None, Option(help="A file of captured plans.")] = None,
    strict: Annotated[bool, Option("--strict", help="Stop at the first operator that is not reproduced.")] = False,
    quiet: Annotated[bool, Option("--quiet", help="Print no summary.")] = False,
    as_json: options.Json = False,
) -> int:
    """Run a PyTorch program that needs CUDA, with that GPU's results. Exits as the program does."""
    from samebits.torch.emulation import nvidia_target

    target = nvidia_target(gpu, plans)  # which says what is wrong before the program starts
    named = str(Path(gpu).absolute()) if target.capture and Path(gpu).is_file() else gpu
    request = json.dumps([named, plans and str(plans.absolute()), strict, quiet, as_json])
    status = run_program(command, {"SAMEBITS_RUN": request})
    return _KILLED - status if status < 0 else status
