"""Compile a Triton kernel for a GPU that is not here.

The compiler runs in a process of its own, since `TRITON_INTERPRET=1` and Triton's interpreter change Triton's modules
for good, and since it ends its process at some errors.
"""

import atexit
import inspect
import io
import linecache
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from samebits.base.errors import Refused, optional

_JIT_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
_ALIGNMENT = 16  # Triton specialises a kernel on whether each pointer is a multiple of this


@dataclass(frozen=True)
class Compiled:
    """A kernel as Triton compiled it for one set of arguments.

    Attributes:
        types: Triton's type for each argument by its name, such as `*fp16`, `i32` or `constexpr`. A tuple has a tuple.
        shared: The bytes of shared memory that a block takes.
        scratch: The bytes of global memory that a block takes for itself.
        descriptors: The layout in shared memory of each tensor descriptor among the arguments.
        assembler: The command that turns PTX into machine code, without its files.
    """

    name: str
    ptx: str
    types: dict[str, Any]
    warps: int
    blocks_in_a_cluster: int
    shared: int
    scratch: int
    descriptors: list[dict[str, Any]]
    may_fuse: bool
    assembler: list[str]
    disassembler: str

    def __hash__(self) -> int:
        return hash(self.ptx)


@dataclass(frozen=True)
class _Pointer:
    """Stands for a tensor, of which the compiler sees only the type and the alignment."""

    dtype: Any
    offset: int

    def data_ptr(self) -> int:
        return self.offset


def _jit(function: Callable[..., Any], name: str, source: list[str], wrapper: str, options: dict[str, Any]) -> Any:
    """Make a function a kernel again. Its source comes along, since a notebook's cell is no file."""
    function.__code__ = function.__code__.replace(co_filename=name)
    linecache.cache[name] = 0, None, source, name
    return getattr(optional("triton", "triton"), wrapper)(function, **options)


def _library_function(module: str, name: str) -> Any:
    return getattr(optional(module, "triton"), name)


def _descriptor(fields: dict[str, Any]) -> Any:
    made = object.__new__(optional("triton.tools.tensor_descriptor", "triton").TensorDescriptor)
    vars(made).update(fields)
    return made


def _reduced(x: Any) -> Any:
    """Say how to send a tensor or one of Triton's functions. Return None for any other value."""
    kind = type(x).__name__
    if not isinstance(x, type) and hasattr(type(x), "data_ptr"):
        dtype = str(x.dtype) if type(x.dtype).__module__ == "torch" else x.dtype
        return _Pointer, (dtype, x.data_ptr() % _ALIGNMENT)
    if kind == "TensorDescriptor":
        return _descriptor, (vars(x),)
    if kind not in ("JITFunction", "InterpretedFunction", "ConstexprFunction"):
        return None
    if x.fn.__module__.startswith("triton."):
        return _library_function, (x.fn.__module__, x.fn.__name__)
    source = x.fn.__code__.co_filename, inspect.findsource(x.fn)[0]
    if kind == "ConstexprFunction":
        return _jit, (x.fn, *source, "constexpr_function", {})
    given = getattr(x, "kwargs", vars(x))
    return _jit, (x.fn, *source, "jit", {name: given.get(name) for name in _JIT_OPTIONS})


def _request(*parts: Any) -> bytes:
    class Pickler(optional("cloudpickle", "triton").Pickler):  # type: ignore[misc]
        def reducer_override(self, x: Any) -> Any:
            return _reduced(x) or super().reducer_override(x)

    Pickler(file := io.BytesIO()).dump(parts)
    return file.getvalue()


def _environment() -> dict[str, str]:
    own = {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    return os.environ | own


class _Compiler:
    """The other process. It starts at the first kernel, and again if a kernel has ended it."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def ask(self, request: bytes) -> Any:
        with self._lock:
            process = self._process = self._process or self._start()
            assert process.stdin
            assert process.stdout
            try:
                pickle.dump((sys.path, _environment(), request), process.stdin)
                process.stdin.flush()
                return pickle.load(process.stdout)
            except (EOFError, BrokenPipeError):
                self.stop()
                raise Refused("Triton's compiler ended its process on this kernel; its message is above") from None
            except BaseException:  # such as an interrupt, after which the next answer would be this request's
                self.stop()
                raise

    def _start(self) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-m", "samebits.testing.triton.worker"]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=_environment())

    def stop(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            process.communicate()


_compiler = _Compiler()
atexit.register(_compiler.stop)
os.register_at_fork(after_in_child=_compiler.__init__)  # type: ignore[misc]


def compiled(kernel: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], capability: int) -> Compiled:
    """Compile a kernel as a launch with these arguments would. An error in the kernel is raised as Triton's own."""
    answer = _compiler.ask(_request(kernel, arguments, keywords, capability))
    if isinstance(answer, Exception):
        raise answer
    assert isinstance(answer, Compiled)
    return answer
