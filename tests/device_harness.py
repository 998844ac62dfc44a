"""The `cuda` fixture on a real GPU."""

import ctypes
import functools
import types
from contextlib import contextmanager

import cupy
import numpy as np
import torch
from cuda_harness import Harness, torch_dtype

_GATE = r"""
__device__ unsigned long long nanoseconds() {
    unsigned long long now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

// flags[0] opens the gate, and flags[1] reports that it gave up.
extern "C" __global__ void gate(volatile int* flags) {
    const unsigned long long TIMEOUT = 10000000000ull, HEAD_START = 2000000ull;
    const unsigned long long closed = nanoseconds();
    while (!flags[0]) {
        if (nanoseconds() - closed > TIMEOUT) {
            flags[1] = 1;
            __threadfence_system();
            return;
        }
    }
    const unsigned long long opened = nanoseconds();
    while (nanoseconds() - opened < HEAD_START) {}
}
"""
_GATES = 4096
_STOCK_BYTES = 1 << 18


class _Gates:
    """Made once, because allocating pinned memory and loading a kernel both wait for a closed gate."""

    def __init__(self):
        self._kernel = cupy.RawKernel(_GATE, "gate")
        memory = cupy.cuda.alloc_pinned_memory(_GATES * 8)
        self._flags = np.frombuffer(memory, np.int32, _GATES * 2).reshape(_GATES, 2)
        self._flags[:] = 0
        self._used = 0

    def close(self, stream):
        flags = self._flags[self._used]
        self._used += 1
        with stream:
            self._kernel((1,), (1,), (np.uint64(flags.ctypes.data),))
        return flags


def _as_cupy_stream(handle):
    if not hasattr(cupy.cuda.Stream, "from_external"):  # CuPy 13
        return cupy.cuda.ExternalStream(handle)
    return cupy.cuda.Stream.from_external(types.SimpleNamespace(__cuda_stream__=lambda: (0, handle)))


class DeviceHarness(Harness):
    simulated = False

    def __init__(self):
        self.device_count = torch.cuda.device_count()
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._borrowed_streams = []
        self._gates = _Gates()
        self._warm_up()

    def stream(self, framework, device=0, blocking=False):
        stream = self._new_stream(framework, device, blocking)
        with self.using(stream):  # stock the stream's pool, so that no cudaMalloc meets a closed gate
            if framework == "torch":
                torch.empty(_STOCK_BYTES, dtype=torch.uint8, device=torch.device("cuda", device))
            else:
                self._cupy_alloc(_STOCK_BYTES, device)
        return stream

    def _new_stream(self, framework, device, blocking):
        if framework == "torch" and not blocking:
            return torch.cuda.Stream(device)
        with cupy.cuda.Device(device):
            stream = cupy.cuda.Stream(non_blocking=not blocking)
        if framework == "cupy":
            return stream
        self._borrowed_streams.append(stream)  # torch's allocator remembers a stream for good
        return torch.cuda.ExternalStream(stream.ptr, device)

    def per_thread_stream(self):
        return cupy.cuda.Stream.ptds

    def current_stream(self, framework, device=0):
        if framework == "torch":
            return torch.cuda.current_stream(device)
        return cupy.cuda.get_current_stream(device)

    @contextmanager
    def using(self, stream):
        # Both frameworks tie a stream to the current device, which has to stay as it is.
        if isinstance(stream, torch.cuda.Stream):
            device, previous = stream.device_index, torch.cuda.current_stream(stream.device)
            enter, leave = (functools.partial(torch.cuda.set_stream, each) for each in (stream, previous))
        else:
            device = cupy.cuda.runtime.getDevice() if stream.device_id == -1 else stream.device_id
            enter, leave = stream.__enter__, functools.partial(stream.__exit__, None, None, None)
        with cupy.cuda.Device(device):
            enter()
        try:
            yield stream
        finally:
            with cupy.cuda.Device(device):
                leave()

    def order(self, first, then, device=0):
        runtime = cupy.cuda.runtime
        with cupy.cuda.Device(device):
            event = cupy.cuda.Event(disable_timing=True)
            runtime.eventRecord(event.ptr, self.handle(first))
            runtime.streamWaitEvent(self.handle(then), event.ptr)

    def fill(self, x, value):
        if torch.is_tensor(x):
            x.fill_(value)
        else:
            with cupy.cuda.Device(x.data.device_id):
                x.fill(value)

    def _warm_up(self):
        for device in range(self.device_count):
            with cupy.cuda.Device(device):
                self._gates.close(cupy.cuda.Stream.null)[0] = 1
            for framework in ("torch", "cupy"):
                x = self.array(framework, np.zeros(1024, np.float32), device)
                for value in (0, 1, 1.0):  # CuPy picks its kernel by the value
                    self.fill(x, value)
                self.snapshot(x)
        self.synchronize()

    @contextmanager
    def hold(self, stream, device=0):
        with cupy.cuda.Device(device):
            flags = self._gates.close(_as_cupy_stream(self.handle(stream)))
        try:
            yield
        finally:
            flags[0] = 1
        assert not flags[1], "the host waited for a held stream"

    def synchronize(self):
        for device in range(self.device_count):
            torch.cuda.synchronize(device)

    def current_context(self):
        context = ctypes.c_void_p()
        assert self._driver.cuCtxGetCurrent(ctypes.byref(context)) == 0
        return context.value

    def _empty_torch(self, like, offset, device):
        dtype, device = torch_dtype(like.dtype), torch.device("cuda", device)
        storage = torch.empty(offset + like.span[1], dtype=torch.uint8, device=device).untyped_storage()
        x = torch.empty(0, dtype=dtype, device=device)
        return x.set_(storage, offset // dtype.itemsize, like.shape, like.element_strides)

    def _cupy_alloc(self, nbytes, device):
        with cupy.cuda.Device(device):
            return cupy.cuda.alloc(nbytes)

    def _copy(self, destination, source, nbytes, handle, device):
        with cupy.cuda.Device(device):
            cupy.cuda.runtime.memcpyAsync(
                destination, source, nbytes, cupy.cuda.runtime.memcpyDefault, handle
            )

    def _wait(self, handle, device):
        with cupy.cuda.Device(device):
            cupy.cuda.runtime.streamSynchronize(handle)

    @contextmanager
    def _capturing(self, framework, graph):
        if framework == "torch":
            captured = torch.cuda.CUDAGraph()
            with torch.cuda.graph(captured, stream=graph.stream):
                yield
            graph.replay = captured.replay
            return
        with graph.stream:
            graph.stream.begin_capture()
            try:
                yield
            finally:
                captured = graph.stream.end_capture()
        graph.replay = captured.launch
