"""Real torch tensors and CuPy arrays over simulated memory. Only streams and allocators are replaced."""

import ctypes
import functools
import gc
import threading
import types
from contextlib import contextmanager
from ctypes import c_char_p, c_int, c_void_p, py_object
from unittest import mock

import cupy
import numpy as np
import torch

from simulator.errors import Refusal
from simulator.streams import Stream

_CUDA = 2  # DLPack's device type
_TABLE_NAME, _TABLE_WORDS, _IMPORT_ENTRY, _STREAM_ENTRY = b"dlpack_exchange_api", 7, 4, 6
_USED_NAME, _VERSIONED_HEADER = b"used_dltensor_versioned", 32
_CurrentWorkStream = ctypes.CFUNCTYPE(c_int, c_int, c_int, ctypes.POINTER(c_void_p))
_Import = ctypes.PYFUNCTYPE(c_int, c_void_p, c_void_p)


def _python_api(name, *signature):
    return ctypes.PYFUNCTYPE(*signature)((name, ctypes.pythonapi))


_capsule_pointer = _python_api("PyCapsule_GetPointer", c_void_p, py_object, c_char_p)
_new_capsule = _python_api("PyCapsule_New", py_object, c_void_p, c_char_p, c_void_p)
_rename_capsule = _python_api("PyCapsule_SetName", c_int, py_object, c_char_p)
_drop_reference = _python_api("Py_DecRef", None, py_object)


class _DLTensor(ctypes.Structure):
    """As far as the strides."""

    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int),
        ("device_id", c_int),
        ("ndim", c_int),
        ("dtype", ctypes.c_uint32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
    )


@functools.cache
def _dlpack_dtype(dtype):
    capsule = torch.empty(0, dtype=dtype, device="cpu").__dlpack__()
    return _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor")).dtype


class Owner:
    """Calls `release`, inside the machine's lock, once the last reference has gone."""

    def __init__(self, machine, release):
        self._machine = machine
        self._release = release

    def __del__(self):
        self._machine.postpone(self._release)


class FrameworkStream:
    """Stands for torch.cuda.Stream and cupy.cuda.Stream."""

    def __init__(self, framework, handle, device_id, owner=None):
        self.framework = framework
        self.ptr = self.cuda_stream = handle
        self.stream_id = handle if owner else 0  # torch numbers a stream that is not its own by its handle
        self.device_id = self.device_index = device_id
        self._owner = owner

    def __cuda_stream__(self):
        return 0, self.ptr

    def __enter__(self):
        self.framework.entered.append(self)
        return self

    def __exit__(self, *exception):
        self.framework.entered.pop()


class Framework:
    """Each framework has its own pool, and its own current stream for each thread and device."""

    def __init__(self, machine, name):
        self.name = name
        self.pool = machine.pools[name]
        self._machine = machine
        self._thread = threading.local()
        self._default_streams = [FrameworkStream(self, 0, context.device) for context in machine.contexts]

    @property
    def entered(self):
        return vars(self._thread).setdefault("entered", [])

    def current_device(self):
        contexts = self._machine.thread.contexts
        return contexts[-1].device if contexts else 0

    def current_stream(self, device_id=-1):
        device_id = self.current_device() if device_id == -1 else device_id
        on_device = (stream for stream in reversed(self.entered) if stream.device_id == device_id)
        return next(on_device, self._default_streams[device_id])

    def _create_stream(self, device, blocking):
        return self._machine.add(Stream(self._machine.contexts[device], blocking))

    def _allocate(self, nbytes, device, handle):
        with self._machine.locked():
            return self.pool.allocate(nbytes, self._machine.stream(handle, device))

    def _allocate_owned(self, nbytes, device):
        if not nbytes:
            return 0, None
        pointer = self._allocate(nbytes, device, self.current_stream(device).ptr)
        return pointer, Owner(self._machine, lambda: self.pool.free(pointer))


class Torch(Framework):
    def __init__(self, machine):
        super().__init__(machine, "torch")
        self._table = None  # older torch has no exchange table
        if hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
            real_table = _capsule_pointer(torch.Tensor.__dlpack_c_exchange_api__, _TABLE_NAME)
            self._table = (c_void_p * _TABLE_WORDS).from_buffer_copy(
                ctypes.string_at(real_table, ctypes.sizeof(c_void_p) * _TABLE_WORDS)
            )
        self._real_empty_strided = torch.empty_strided

    def _replace_table(self):
        self._stream_entry = _CurrentWorkStream(self._current_work_stream)
        self._table[_STREAM_ENTRY] = ctypes.cast(self._stream_entry, c_void_p)
        torch.Tensor.__dlpack_c_exchange_api__ = _new_capsule(self._table, _TABLE_NAME, None)

    def install(self):
        if self._table:
            self._replace_table()
        else:
            with mock.patch("torch.cuda._lazy_init"):  # from_dlpack starts CUDA, the first time only
                self.wrap(0, (0,), (1,), torch.uint8, 0, None)
        torch.empty_strided = self._empty_strided
        torch._C._cuda_getDevice = None  # in a CUDA build, so that all allocation takes the route above
        torch.cuda.current_stream = lambda device=None: self.current_stream(self._index(device))
        torch.cuda.get_allocator_backend = lambda: "native"
        torch.Tensor.record_stream = lambda tensor, stream: self._record_stream(tensor, stream)
        torch.cuda.caching_allocator_alloc = self._caching_allocator_alloc
        torch.cuda.caching_allocator_delete = self._caching_allocator_delete

    def new_stream(self, device, blocking):
        return FrameworkStream(self, self._create_stream(device, blocking), device)  # torch destroys none

    def empty(self, shape, strides, dtype, device, offset=0):
        """Strides count elements, and the offset bytes."""
        last = sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
        pointer, owner = self._allocate_owned(
            0 if 0 in shape else offset + (last + 1) * dtype.itemsize, device
        )
        tensor = self.wrap(pointer and pointer + offset, shape, strides, dtype, device, owner)
        if pointer:  # torch's own storages are resizable, and imported ones are not
            vars(tensor.untyped_storage()).update(block=pointer, resizable=lambda: True)
        return tensor

    def _record_stream(self, tensor, stream):
        if pointer := getattr(tensor.untyped_storage(), "block", None):  # nothing happens for imported memory
            with self._machine.locked():
                self.pool.record_stream(pointer, self._machine.stream(stream.ptr, stream.device_id))

    def wrap(self, pointer, shape, strides, dtype, device, owner):
        """With no CUDA build, torch makes a CUDA tensor only from DLPack.

        The struct is NumPy's, rewritten, because a deleter made by ctypes cannot run during an exception.
        """
        carrier = np.ndarray([1] * len(shape), np.uint8).view(_Carrier)
        carrier.owner = owner
        if self._table:
            capsule = carrier.__dlpack__(max_version=(1, 0))
            managed = _capsule_pointer(capsule, b"dltensor_versioned")
            struct = _DLTensor.from_address(managed + _VERSIONED_HEADER)
        else:
            capsule = carrier.__dlpack__()
            struct = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
        # Older torch has no DLPack code for the float8 family.
        as_bytes = dtype.itemsize == 1 and not self._table
        struct.data, struct.device_type, struct.device_id = pointer, _CUDA, device
        struct.dtype = _dlpack_dtype(torch.uint8 if as_bytes else dtype)
        if shape and not struct.strides:  # NumPy 2.0 leaves them out, but has their room after the shape
            struct.strides = ctypes.cast(
                ctypes.addressof(struct.shape.contents) + 8 * len(shape), type(struct.shape)
            )
        for axis, (extent, stride) in enumerate(zip(shape, strides, strict=True)):
            struct.shape[axis], struct.strides[axis] = extent, stride
        if not self._table:
            return torch.from_dlpack(capsule).view(dtype).detach()
        _rename_capsule(capsule, _USED_NAME)
        tensor = py_object()
        _Import(self._table[_IMPORT_ENTRY])(managed, ctypes.byref(tensor))
        _drop_reference(result := tensor.value)  # the table's, which ctypes knows nothing of
        return result

    def _index(self, device):
        index = getattr(device, "index", device)
        return self.current_device() if index is None else index

    def _current_work_stream(self, device_type, device_id, stream):
        try:
            stream[0] = self.current_stream(device_id).ptr if device_type == _CUDA else None
        except IndexError:  # ctypes would print it and carry on
            self._machine.faults.append(f"torch was asked for the current stream of cuda:{device_id}")
            stream[0] = None
        return 0

    def _empty_strided(self, *arguments, **keywords):
        device = keywords.get("device")
        if getattr(device, "type", None) != "cuda":
            return self._real_empty_strided(*arguments, **keywords)
        return self.empty(*arguments, keywords["dtype"], self._index(device))

    def _caching_allocator_alloc(self, size, device=None, stream=None):
        device = self._index(device)
        stream = self.current_stream(device) if stream is None else stream
        try:
            return self._allocate(size, device, getattr(stream, "ptr", stream)) if size else 0
        except Refusal:
            raise torch.cuda.OutOfMemoryError from None

    def _caching_allocator_delete(self, pointer):
        if pointer:
            self._machine.postpone(lambda: self.pool.free(pointer))


class _Carrier(np.ndarray):
    """An array that can hold an attribute."""


class Cupy(Framework):
    def __init__(self, machine):
        super().__init__(machine, "cupy")

    def install(self):
        cupy.cuda.get_current_stream = self.current_stream
        if hasattr(cupy.cuda.Stream, "from_external"):
            cupy.cuda.Stream.from_external = self._from_external
        else:
            cupy.cuda.ExternalStream = lambda handle: FrameworkStream(self, handle, self.current_device())
        cupy.cuda.PythonFunctionAllocator = self._function_allocator
        cupy.cuda.set_allocator(self._malloc)

    def new_stream(self, device, blocking):
        handle = self._create_stream(device, blocking)
        return FrameworkStream(
            self, handle, device, Owner(self._machine, lambda: self._machine.destroy(handle))
        )

    def alloc(self, nbytes, device):
        with self._on_device(device):
            return cupy.cuda.alloc(nbytes)

    @contextmanager
    def _on_device(self, device):
        self._machine.thread.contexts.append(self._machine.contexts[device])
        try:
            yield
        finally:
            self._machine.thread.contexts.pop()

    def _from_external(self, stream):
        return FrameworkStream(self, stream.__cuda_stream__()[1], self.current_device(), stream)

    def _malloc(self, nbytes):
        # Unlike torch's, CuPy's pool grows with no regard for a capture, and it may always have to grow.
        with self._machine.locked():
            self._machine.check_safe_during_capture("cudaMalloc by CuPy's pool")
            fits = self.pool.fits(nbytes)
        if not fits:
            gc.collect()  # CuPy's last resort
        device = self.current_device()
        pointer, owner = self._allocate_owned(nbytes, device)
        return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(pointer, nbytes, owner, device), 0)

    def _function_allocator(self, allocate, free):
        def malloc(nbytes):
            device = self.current_device()
            pointer = allocate(nbytes, device) if nbytes else 0
            owner = Owner(self._machine, lambda: free(pointer, device)) if pointer else None
            return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(pointer, nbytes, owner, device), 0)

        return types.SimpleNamespace(malloc=malloc)
