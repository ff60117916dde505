"""CUDA kernels that are loaded once and started often, and the tensor maps that TMA reads."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from samebits.runtime import nvrtc
from samebits.runtime.cuda import Device, call


@contextlib.contextmanager
def _current(device: Device) -> Iterator[None]:
    call("cuCtxPushCurrent", device.context)
    try:
        yield
    finally:
        call("cuCtxPopCurrent")


class Arguments:
    """Each parameter's bytes, as the driver takes them."""

    def __init__(self, values: Sequence[bytes]) -> None:
        self._kept = [ctypes.create_string_buffer(each, len(each)) for each in values]
        self._pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, self._kept))
        self.address = ctypes.addressof(self._pointers)


class Function:
    """A kernel, of whose blocks `resident` run at once.

    An `early` one may start before the kernel ahead of it has ended, and must itself wait by griddepcontrol.
    """

    def __init__(
        self, device: Device, code: bytes, name: str, threads: int, shared: int, cluster: int = 1, early: bool = False
    ) -> None:
        self._device, self._threads, self._shared, self._early = device, threads, shared, early
        names = nvrtc.bindings("driver").CUfunction_attribute
        with _current(device):
            if code not in device.modules:
                device.modules[code] = call("cuModuleLoadData", code)
            self._handle = handle = call("cuModuleGetFunction", device.modules[code], name.encode())
            call("cuFuncSetAttribute", handle, names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared)
            self.registers: int = call("cuFuncGetAttribute", names.CU_FUNC_ATTRIBUTE_NUM_REGS, handle)
            self._configuration = functools.lru_cache(maxsize=256)(self._configured)
            if cluster > 1:
                self.resident: int = cluster * call(
                    "cuOccupancyMaxActiveClusters", handle, self._configured(cluster, 0)
                )
            else:
                each = call("cuOccupancyMaxActiveBlocksPerMultiprocessor", handle, threads, shared)
                self.resident = each * device.multiprocessors

    def _configured(self, blocks: int | tuple[int, int], stream: int) -> Any:
        driver = nvrtc.bindings("driver")
        made, early = driver.CUlaunchConfig(), driver.CUlaunchAttribute()
        made.gridDimX, made.gridDimY, made.gridDimZ = (blocks, 1, 1) if isinstance(blocks, int) else (*blocks, 1)
        made.blockDimX, made.blockDimY, made.blockDimZ = self._threads, 1, 1
        made.sharedMemBytes, made.hStream = self._shared, driver.CUstream(stream)
        if self._early:
            early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
            made.attrs, made.numAttrs = [early], 1
        return made

    def start(self, blocks: int | tuple[int, int], stream: int, arguments: Arguments) -> None:
        launch = "cuLaunchKernelEx", self._configuration(blocks, stream), self._handle, arguments.address, 0
        if int(call("cuCtxGetCurrent")) == int(self._device.context):
            call(*launch)
        else:
            with _current(self._device):
                call(*launch)


def tensor_map(
    device: Device, address: int, word: int, sizes: Sequence[int], strides: Sequence[int], lines: int, width: int
) -> bytes:
    """For boxes of `lines` by `width` bytes, swizzled over that width. Axes start with the contiguous one, which has
    no stride. Strides are in bytes."""
    driver = nvrtc.bindings("driver")
    box = [width // word, lines] + [1] * (len(sizes) - 2)
    with _current(device):
        made = call(
            "cuTensorMapEncodeTiled",
            getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * word}"),
            len(sizes),
            address,
            list(map(driver.cuuint64_t, sizes)),
            list(map(driver.cuuint64_t, strides)),
            list(map(driver.cuuint32_t, box)),
            [driver.cuuint32_t(1)] * len(sizes),
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{width}B"),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    return ctypes.string_at(made.getPtr(), 128)
