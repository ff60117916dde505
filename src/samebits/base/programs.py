"""Run a user's Python program unchanged, with a part of samebits joining it once it loads PyTorch."""

import contextlib
import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from samebits.base.errors import BadValue


def run_program(command: Sequence[str], requests: Mapping[str, str], output: int | None = None) -> int:
    """Return the program's exit status, which is negative if a signal ended it.

    Args:
        command: The program and its arguments.
        requests: The environment variables that startup/sitecustomize.py acts on.
        output: A file descriptor for what it prints.
    """
    folders = filter(None, (str(Path(__file__).parent / "startup"), os.environ.get("PYTHONPATH")))
    environment = os.environ | dict(requests) | {"PYTHONPATH": os.pathsep.join(folders)}
    try:
        program = subprocess.Popen(command, env=environment, stdout=output)
    except OSError as error:
        hint = "; put python before it" if command[0].endswith(".py") else ""
        raise BadValue(f"cannot run {command[0]}: {error.strerror}{hint}") from None
    with program:
        while program.returncode is None:
            with contextlib.suppress(KeyboardInterrupt):  # the program has it too, and may want to finish
                program.wait()
    return program.returncode
