"""CUDA source to machine code, through a cache on disk that processes can share."""

import contextlib
import functools
import hashlib
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from samebits.atomic import replacing
from samebits.errors import BadFile, Refused, Unavailable, optional

PLAIN_OPTIONS = ("--std=c++17",)
_OPTIONS = (*PLAIN_OPTIONS, "--fmad=false", "--device-as-default-execution-space")


@functools.cache
def bindings(name: str) -> Any:
    return optional(f"cuda.bindings.{name}", "cuda")


def cache_folder() -> Path:
    if chosen := os.environ.get("SAMEBITS_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "samebits")  # noqa: PTH111


def toolkit_folders(part: str) -> list[Path]:
    """`bin` or `include`, in NVIDIA's wheels and then in the CUDA toolkit."""
    wheels = (path for folder in sys.path for path in Path(folder).glob(f"nvidia/cu*/{part}"))
    return [*wheels, Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), part)]


def headers_with(*names: str) -> Path:
    for folder in toolkit_folders("include"):
        if all((folder / name).is_file() for name in names):
            return folder
    raise Unavailable(f'this needs CUDA\'s {names[-1]}; install the study extra, as in pip install ".[study]"')


def cubin(source: str, headers: Mapping[str, str], architecture: str, options: Sequence[str] = _OPTIONS) -> bytes:
    """An entry starts with the hash of its code, so a damaged one is compiled again and never loaded."""
    key = repr((version(), options, architecture, source, sorted(headers.items())))
    path = cache_folder() / f"{hashlib.sha256(key.encode()).hexdigest()}.cubin"
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:32] == hashlib.sha256(entry[32:]).digest():
            return entry[32:]
    code = _compile(source, headers, architecture, options)
    with contextlib.suppress(OSError, BadFile):  # with no cache it is only slower
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with replacing(path) as stream:
            stream.write(hashlib.sha256(code).digest() + code)
    return code


@functools.cache
def version() -> tuple[int, ...]:
    try:
        return tuple(bindings("nvrtc").nvrtcVersion()[1:])
    except (RuntimeError, OSError):
        raise Unavailable('NVRTC cannot be loaded; install the cuda extra, as in pip install ".[cuda]"') from None


def release() -> str:
    return ".".join(map(str, version()))


def _compile(source: str, headers: Mapping[str, str], architecture: str, options: Sequence[str]) -> bytes:
    nvrtc = bindings("nvrtc")
    texts, names = [text.encode() for text in headers.values()], [name.encode() for name in headers]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"samebits.cu", len(names), texts, names)
    try:
        flags = [option.encode() for option in (*options, f"--gpu-architecture={architecture}")]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        if status == nvrtc.nvrtcResult.NVRTC_ERROR_INVALID_OPTION:
            raise Unavailable(f"NVRTC {release()} cannot compile for {architecture}")
        if status:
            log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise Refused(log.decode(errors="replace").strip("\0\n"))
        code = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, code)
        return code
    finally:
        nvrtc.nvrtcDestroyProgram(program)
