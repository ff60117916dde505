"""The half of `samebits run` that runs inside the program."""

import atexit
import contextlib
import json
import os
import re
import sys

from samebits.base.documents import result
from samebits.base.wording import printable
from samebits.torch.report import Emulation
from samebits.torch.simulation import simulate

_NEEDS_CUDA = re.compile(r"libcuda|libtorch_cuda|libc10_cuda|libnccl|active drivers|no NVIDIA driver|CUDA_ERROR")
_until_exit = contextlib.ExitStack()


def start(request: str) -> None:
    """Simulate the GPU until the process ends."""
    gpu, plans, strict, is_quiet, as_json = json.loads(request)
    report = _until_exit.enter_context(simulate(gpu, plans, strict=strict))
    atexit.register(_finish, report, os.getpid(), is_quiet, as_json)


def _finish(report: Emulation, process: int, is_quiet: bool, as_json: bool) -> None:
    _until_exit.close()
    lines = []
    if _NEEDS_CUDA.search(str(getattr(sys, "last_value", ""))):
        lines.append("compiled CUDA code, such as an extension or a Triton kernel, needs a real GPU")
    has_run = report.operators or report.skipped or report.others
    if process == os.getpid() and has_run and not is_quiet:
        lines += str(report).split("\n")
    sys.stdout.flush()
    if as_json and process == os.getpid():
        print(json.dumps(result("run", {"is_certain": report.is_certain, "summary": lines})), file=sys.stderr)
    else:
        print("".join(f"samebits: {printable(line)}\n" for line in lines), end="", file=sys.stderr)
