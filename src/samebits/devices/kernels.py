"""Build and launch the kernels that CUDA and HIP share: one issues an instruction once, and one times it in a loop."""

import functools
import re
from abc import abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np

from samebits.base import packaged
from samebits.devices.device import DeviceError, words
from samebits.devices.forms import Form
from samebits.devices.machine import Machine
from samebits.formats.arrays import Array
from samebits.formats.format import E2M1, Format
from samebits.runtime.cuda import CudaQueue
from samebits.runtime.hip import HipQueue

SOURCES = packaged.toml("devices/data/sources.toml")
_FMAS = 128  # in one iteration of the FMA loop
_BLOCKS_EACH = 12  # blocks for each multiprocessor, which makes whole waves at any likely occupancy


class Busy(NamedTuple):
    """The body of a timing loop: `rows` fragments of A times `columns` of B, added into `sums` rows of accumulators."""

    rows: int
    columns: int
    sums: int
    vary: bool


def registers(form: Form, operand: str) -> int:
    """Count a lane's registers. A sparse A has one more, which says where its values belong."""
    return form.slots(operand)[1] // form.per_register(operand) + (form.is_sparse and operand == "a")


def _half(form: Form) -> int:
    """Return the threads in half of a timing block, which is four warps."""
    return 256 if form.back_end == "hip" else 128


def busy(form: Form) -> Busy:
    if form.is_wgmma:
        return Busy(4, 1, 1, False)
    a, b, d = (registers(form, x) * max(1, form.formats.a.word.itemsize // 4) for x in "abd")
    rows = 4 if 4 * (a + b) + 16 * d <= 128 else 2
    return Busy(rows, 4, rows, form.instruction != "fma")


def kernel_text(form: Form, instruction: str) -> str:
    """Return the kernels' source. `instruction` defines the functions that data/instruction.cuh calls."""
    sizes = {"A": registers(form, "a"), "B": registers(form, "b"), "D": registers(form, "d"), "LANES": form.lanes}
    sizes |= {name.upper(): int(size) for name, size in busy(form)._asdict().items()}
    sizes |= {"FMAS": _FMAS, "HALF": _half(form)}
    if form.slots("b")[0] == 1:  # B is in shared memory
        sizes["B"] = 1
    word = "unsigned long long" if form.formats.a.word.itemsize == 8 else "unsigned"
    constants = ", ".join(f"{name} = {size}" for name, size in sizes.items())
    language, kernels = SOURCES[form.back_end]["language"], packaged.text("devices/data/instruction.cuh")
    return f"// {form.name}\n{language}\ntypedef {word} Word;\nconstexpr int {constants};\n{instruction}\n{kernels}"


def kernel_lines(assembly: str, start: str, end: str) -> str:
    """Return the part of a listing that lies between two regular expressions."""
    found = re.search(f"{start}(.*?)(?:{end}|\\Z)", assembly, re.DOTALL)
    return found[1] if found else ""


class CompiledMachine(Machine):
    """A GPU whose kernels are compiled from `kernel_text`."""

    multiprocessors: int
    launcher: Callable[[], AbstractContextManager[CudaQueue | HipQueue]]
    """Opens a queue on this GPU."""

    @abstractmethod
    def code(self, form: Form) -> bytes: ...

    def looped(self, form: Form) -> Form:
        """Return the form to time in place of this one."""
        return form

    def issue(self, form: Form, a: Array, b: Array, c: Array) -> Array:
        a, b = _placed(a, form.formats.a), _placed(b, form.formats.b)
        return self.launch(form, "once", len(c), a, b, np.array(c, order="C"))

    def launch(self, form: Form, kernel: str, blocks: int, a: Array, b: Array, d: Array) -> Array:
        """Run a kernel, copy its result into d, and return d."""
        code = self.code(form)
        try:
            with self.launcher() as queue:
                addresses = [queue.send(np.ascontiguousarray(x)) for x in (a, b, d)]
                queue.start(code, kernel, blocks, form.lanes, [*addresses, 0, 0, 0, 0])
                queue.download(d.ctypes.data, addresses[2], d.nbytes)
        except RuntimeError as error:
            raise DeviceError(f"it does not run: {error}") from None
        return d

    def loop(self, form: Form, turns: int, fma_turns: int, shared: bool) -> tuple[float, int, int]:
        form, blocks, half = self.looped(form), self.multiprocessors * (1 if shared else _BLOCKS_EACH), _half(form)
        fa, fb, _ = form.formats
        signs = _placed(np.full(8, fa.sign_bit << fa.padding, fa.word), fa).view(np.int64)[0]
        with self.launcher() as queue:
            operands = [queue.send(_placed(_noise(format), format)) for format in (fa, fb)]
            argument = [*operands, queue.allocate(blocks * 2 * half * 8), turns, fma_turns, shared, int(signs)]
            seconds = queue.timed(self.code(form), "loop", blocks, 2 * half, argument)
        each = busy(form).rows * busy(form).columns * form.products * form.m * form.n * form.k
        return seconds, blocks * (half // form.lanes) * each * turns, blocks * half * _FMAS * fma_turns


def _placed(x: Array, format: Format) -> Array:
    """Move 4-bit values to bits 5 to 2 of their bytes, where the instructions expect them."""
    return x << 2 if format == E2M1 else x


@functools.cache
def _noise(format: Format) -> Array:
    """Return more random operands than any loop reads. They draw more power than zeros, and so can run slower."""
    return words(np.random.default_rng(0).standard_normal(1 << 15), format)
