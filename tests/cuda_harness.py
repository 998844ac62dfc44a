"""The `cuda` fixture's interface. A subclass drives the simulator or a real device."""

import abc
import gc
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import cupy
import ml_dtypes
import numpy as np
import torch

from dlbridge.gpu import _postponed

ALIGNMENT = 16  # the most that a kernel can exploit


def numpy_dtype(dtype):
    """NumPy's type for one of torch's or dlbridge's."""
    name = str(dtype).removeprefix("torch.")
    return np.dtype(getattr(ml_dtypes, name, name))


def torch_dtype(dtype):
    return getattr(torch, dtype.name)


class View(NamedTuple):
    """Where an array's elements lie."""

    pointer: int
    shape: tuple
    strides: tuple  # in bytes
    dtype: np.dtype
    device: int | None

    @classmethod
    def of(cls, x):
        if isinstance(x, np.ndarray):
            return cls(x.ctypes.data, x.shape, x.strides, x.dtype, None)
        if isinstance(x, cupy.ndarray):
            return cls(x.data.ptr, x.shape, x.strides, x.dtype, x.data.device_id)
        pointer, strides = (x.data_ptr(), x.stride()) if torch.is_tensor(x) else (x.data_ptr, x.strides)
        dtype = numpy_dtype(x.dtype)
        device = int(str(x.device).partition(":")[2] or 0)
        return cls(pointer, tuple(x.shape), tuple(s * dtype.itemsize for s in strides), dtype, device)

    @property
    def span(self):
        """The bytes before the first element, and the bytes in all."""
        if 0 in self.shape:
            return 0, 0
        reaches = [(extent - 1) * stride for extent, stride in zip(self.shape, self.strides, strict=True)]
        return -sum(min(reach, 0) for reach in reaches), sum(map(abs, reaches)) + self.dtype.itemsize

    @property
    def element_strides(self):
        return tuple(stride // self.dtype.itemsize for stride in self.strides)

    def over(self, span_bytes):
        return np.ndarray(self.shape, self.dtype, span_bytes, self.span[0], self.strides)


class Graph:
    """A capture on `stream`. Once it has ended, `replay()` runs it on its framework's current stream."""

    def __init__(self, stream):
        self.stream = stream
        self.replay = None


def framework_of(x):
    return "torch" if torch.is_tensor(x) else "cupy"


class Harness(abc.ABC):
    """Only `finish` calls dlbridge. Work goes to the current stream of the array's own framework."""

    simulated: bool
    device_count: int

    def torch(self, values, device=0):
        return self.array("torch", values, device)

    def cupy(self, values, device=0):
        return self.array("cupy", values, device)

    def array(self, framework, values, device=0):
        """Upload a NumPy array with its strides and its alignment, and wait until it has arrived."""
        values = np.asarray(values)
        x = self._copy_of(View.of(values), framework, device)
        self.wait(self.current_stream(framework, device), device)
        return x

    def snapshot(self, x):
        """A copy, in x's framework and layout, that does not block the host."""
        view = View.of(x)
        return self._copy_of(view, framework_of(x), view.device)

    def read(self, x, stream=None):
        """A NumPy copy of an array or Tensor, as its own current stream (or `stream`) sees it."""
        view = View.of(x)
        if stream is not None:
            handle = self.handle(stream)
        elif isinstance(x, torch.Tensor | cupy.ndarray):
            handle = self.handle(self.current_stream(framework_of(x), view.device))
        else:
            handle = x.stream
        before, nbytes = view.span
        if not nbytes:
            return np.empty(view.shape, view.dtype)
        host = np.empty(nbytes, np.uint8)
        self._copy(host.ctypes.data, view.pointer - before, nbytes, handle, view.device)
        self._wait(handle, view.device)
        return view.over(host).copy()

    def write(self, x, values):
        """Overwrite a compact array on its current stream, and wait."""
        view = View.of(x)
        handle = self.handle(self.current_stream(framework_of(x), view.device))
        self._copy(view.pointer, values.ctypes.data, values.nbytes, handle, view.device)
        self._wait(handle, view.device)
        return x

    def wait(self, stream, device=0):
        """Block the host until one stream is idle. `device` says whose, for a default stream."""
        self._wait(self.handle(stream), device)

    @staticmethod
    def handle(stream):
        if hasattr(stream, "__cuda_stream__"):
            return stream.__cuda_stream__()[1]
        return getattr(
            stream, "cuda_stream", getattr(stream, "ptr", stream)
        )  # older torch and CuPy; a handle

    @contextmanager
    def capture(self, framework, blocking=False, stream=None):
        """Capture a graph as that framework does, with `stream` or a new one as its current stream."""
        graph = Graph(stream or self.stream(framework, blocking=blocking))
        with self._capturing(framework, graph):
            yield graph

    def finish(self):
        """End a test: let go of what it left, and fail on any fault."""
        gc.collect(1)  # a full collection takes longer than most tests
        self.synchronize()
        _postponed.reclaim()

    def reaping(self):
        """A context in which dlbridge's background thread runs, as it always does outside the simulator."""
        return nullcontext()

    def _copy_of(self, source, framework, device):
        before, nbytes = source.span
        padding = (source.pointer - before) % ALIGNMENT if nbytes else 0
        if framework == "torch":
            assert not before, "torch has no negative strides"
            assert not padding % source.dtype.itemsize, "torch aligns to the item size"
            x = self._empty_torch(source, padding, device)
        else:
            memory = self._cupy_alloc(padding + nbytes, device)
            first = cupy.cuda.MemoryPointer(memory.mem, memory.ptr - memory.mem.ptr + padding + before)
            x = cupy.ndarray(source.shape, source.dtype, first, source.strides)
        if nbytes:
            handle = self.handle(self.current_stream(framework, device))
            self._copy(View.of(x).pointer - before, source.pointer - before, nbytes, handle, device)
        return x

    @abc.abstractmethod
    def stream(self, framework, device=0, blocking=False):
        """A new stream. One of CuPy's is destroyed with its last reference."""

    @abc.abstractmethod
    def per_thread_stream(self):
        """CuPy's object for stream 2."""

    @abc.abstractmethod
    def current_stream(self, framework, device=0): ...

    @abc.abstractmethod
    def using(self, stream):
        """A context in which `stream` is its framework's current one."""

    @abc.abstractmethod
    def order(self, first, then, device=0):
        """Make `then` wait for `first` with a plain event, as a DLPack producer does."""

    @abc.abstractmethod
    def fill(self, x, value):
        """Write every element without blocking the host."""

    @abc.abstractmethod
    def hold(self, stream, device=0):
        """A context during which `stream` starts nothing new. At its end other streams get a head start.

        The host must not wait for that stream inside it. Loading a kernel waits for every stream, so run
        each op once beforehand; `fill` and `snapshot` are ready for flat float32 arrays.
        """

    @abc.abstractmethod
    def synchronize(self): ...

    @abc.abstractmethod
    def current_context(self):
        """Identifies the driver's current context on this thread; false if there is none."""

    @abc.abstractmethod
    def _empty_torch(self, like, offset, device): ...

    @abc.abstractmethod
    def _cupy_alloc(self, nbytes, device): ...

    @abc.abstractmethod
    def _copy(self, destination, source, nbytes, handle, device): ...

    @abc.abstractmethod
    def _wait(self, handle, device): ...

    @abc.abstractmethod
    def _capturing(self, framework, graph):
        """A context that captures `graph.stream`, and then sets `graph.replay`."""
