"""The GPU's own clock and ceilings, through the driver alone so that no framework is favoured."""

import ctypes
import functools
import statistics
from collections.abc import Callable
from contextlib import ExitStack
from typing import TypeVar

from dlbridge import CudaError
from dlbridge.gpu import driver
from dlbridge.kernels.cuda import compiler

# Every function here needs driver.on_device(DEVICE_ID), and uses the legacy default stream, as the routes do.
DEVICE_ID = 0
_STREAM = ctypes.c_void_p(1)
_L2_CACHE_SIZE = 38
_FASTEST_CLOCK_HZ = 3e9
_HOLD_MARGIN_SECONDS = 0.0005
_HOLD_SOURCE = """
__global__ void hold(long long cycles) {
    const long long start = clock64();
    while (clock64() - start < cycles) {}
}
"""
_COPY_IN_CACHES, _COPY_REPEATS = 8, 9

Result = TypeVar("Result")


def is_present() -> bool:
    try:
        return driver.device_count() > 0
    except CudaError:
        return False


def synchronize() -> None:
    driver.call("cuStreamSynchronize", _STREAM)


def finished(result: Result) -> Result:
    """For routes whose cost is only all there once the device has caught up."""
    synchronize()
    return result


def l2_cache_bytes() -> int:
    size = ctypes.c_int()
    driver.call("cuDeviceGetAttribute", ctypes.byref(size), _L2_CACHE_SIZE, DEVICE_ID)
    return size.value


@functools.cache
def _events() -> tuple[ctypes.c_void_p, ctypes.c_void_p]:
    events = ctypes.c_void_p(), ctypes.c_void_p()
    for event in events:
        driver.call("cuEventCreate", ctypes.byref(event), 0)
    return events


def _hold(seconds: float) -> None:
    function = ctypes.c_void_p(compiler.load_kernel(_HOLD_SOURCE, "hold", DEVICE_ID))
    cycles = ctypes.c_longlong(int(seconds * _FASTEST_CLOCK_HZ))
    arguments = (ctypes.c_void_p * 1)(ctypes.addressof(cycles))
    driver.call("cuLaunchKernel", function, 1, 1, 1, 1, 1, 1, 0, _STREAM, arguments, None)


def device_seconds(enqueue: Callable[[], object], host_seconds: float) -> float:
    """Time what `enqueue` launches. The stream is held meanwhile, so the device never waits for the host."""
    start, end = _events()
    _hold(host_seconds + _HOLD_MARGIN_SECONDS)
    driver.call("cuEventRecord", start, _STREAM)
    enqueue()
    driver.call("cuEventRecord", end, _STREAM)
    synchronize()
    milliseconds = ctypes.c_float()
    driver.call("cuEventElapsedTime", ctypes.byref(milliseconds), start, end)
    return milliseconds.value / 1000


def copy_bandwidth() -> float:
    """Bytes read and written per second by a device-to-device copy far larger than the L2 cache."""
    nbytes = ctypes.c_size_t(max(_COPY_IN_CACHES * l2_cache_bytes(), 2**28))
    source, destination = ctypes.c_uint64(), ctypes.c_uint64()
    with ExitStack() as undo:
        for pointer in (source, destination):
            driver.call("cuMemAlloc_v2", ctypes.byref(pointer), nbytes)
            undo.callback(driver.call, "cuMemFree_v2", pointer)
        driver.call("cuMemsetD8_v2", source, ctypes.c_ubyte(0x5A), nbytes)
        copy = functools.partial(driver.call, "cuMemcpyAsync", destination, source, nbytes, _STREAM)
        seconds = statistics.median(device_seconds(copy, 0) for _ in range(_COPY_REPEATS))
    return 2 * nbytes.value / seconds
