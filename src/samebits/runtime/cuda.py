"""A CUDA device through the driver API: modules, memory and launches."""

import contextlib
import functools
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from samebits.errors import Unavailable
from samebits.runtime import nvrtc


def _call(name: str, *arguments: object) -> Any:
    status, *results = getattr(nvrtc.bindings("driver"), name)(*arguments)
    if status:
        raise (MemoryError if "OUT_OF_MEMORY" in status.name else RuntimeError)(f"{name} gave {status.name}")
    return results[0] if results else None


class Device:
    """One GPU, in the primary context that PyTorch also uses."""

    def __init__(self, index: int) -> None:
        names = nvrtc.bindings("driver").CUdevice_attribute
        try:
            _call("cuInit", 0)
            handle = _call("cuDeviceGet", index)
        except (RuntimeError, OSError) as error:
            reason = str(error).partition("\n")[0][:80]
            raise Unavailable(
                f"the cuda engine found no GPU; install NVIDIA's driver, or use engine='cpu' ({reason})"
            ) from None
        parts = (getattr(names, f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        self.architecture = "sm_" + "".join(str(_call("cuDeviceGetAttribute", part, handle)) for part in parts)
        self.context = _call("cuDevicePrimaryCtxRetain", handle)
        self.modules: dict[str, Any] = {}


_device = functools.cache(Device)


class Queue:
    """Launches in one stream, and memory that lasts until they have run."""

    def __init__(self, device: Device, torch_device: Any, cleanup: contextlib.ExitStack) -> None:
        self._device, self._torch_device, self._cleanup = device, torch_device, cleanup
        self._stream = sys.modules["torch"].cuda.current_stream(torch_device).cuda_stream if torch_device else 0
        self._tensors: list[Any] = []

    def allocate(self, size: int) -> int:
        if self._torch_device:  # its allocator knows the stream, and needs no wait
            torch = sys.modules["torch"]
            self._tensors.append(torch.empty(size, dtype=torch.uint8, device=self._torch_device))
            return int(self._tensors[-1].data_ptr())
        address = _call("cuMemAlloc", max(size, 1))
        self._cleanup.callback(_call, "cuMemFree", address)
        return int(address)

    def send(self, x: np.ndarray[Any, Any]) -> int:
        """The address of a copy of a contiguous array. The driver has read x by the time that this returns."""
        address = self.allocate(x.nbytes)
        if x.nbytes:
            _call("cuMemcpyHtoDAsync", address, x.ctypes.data, x.nbytes, self._stream)
        return address

    def download(self, host_address: int, address: int, size: int) -> None:
        _call("cuMemcpyDtoH", host_address, address, size)

    def launch(
        self, source: str, headers: Mapping[str, str], kernel: str, blocks: int, threads: int, argument: Sequence[int]
    ) -> None:
        """Runs a kernel whose one parameter is a struct of 64-bit integers."""
        modules = self._device.modules
        if source not in modules:
            modules[source] = _call("cuModuleLoadData", nvrtc.cubin(source, headers, self._device.architecture))
        function = _call("cuModuleGetFunction", modules[source], kernel.encode())
        struct = np.array(argument, np.int64)
        pointers = np.array([struct.ctypes.data], np.uint64)
        _call("cuLaunchKernel", function, blocks, 1, 1, threads, 1, 1, 0, self._stream, pointers.ctypes.data, 0)


@contextlib.contextmanager
def queue(torch_device: Any = None) -> Iterator[Queue]:
    """On a torch device's current stream, or with None on the first GPU's default stream."""
    device = _device(torch_device.index if torch_device else 0)
    with contextlib.ExitStack() as cleanup:
        _call("cuCtxPushCurrent", device.context)
        cleanup.callback(_call, "cuCtxPopCurrent")
        yield Queue(device, torch_device, cleanup)
