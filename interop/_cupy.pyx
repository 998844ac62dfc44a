"""CuPy, through its Python attributes and constructors, none of which calls CUDA."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport uintptr_t
from dlbridge._accepts cimport Accepts, has_dtype
from dlbridge._adapter cimport Adapter
from dlbridge._attributes cimport read_attribute
from dlbridge._device cimport on_cuda
from dlbridge._dtype cimport dtype_from_numpy
from dlbridge._layout cimport Layout, fill_row_major, scaled_tuple
from dlbridge._lease cimport Lease
from dlbridge._tensor cimport (
    Source, Tensor, end_byte, first_byte, new_tensor, seal, seal_byte_strides, tensor_from_layout,
)
from dlbridge.dlpack cimport DLDevice, kDLCUDA
from dlbridge.gpu cimport _release, _streams
from dlbridge.gpu._driver_table cimport enter_device, leave_device
from dlbridge.gpu._release cimport Block, Loan
from dlbridge.gpu._streams cimport Stream, new_stream

cdef extern from *:
    """
    static inline PyObject *new_instance(PyObject *maker, PyObject *cls, PyObject *arguments) {
      return ((PyTypeObject *)maker)->tp_new((PyTypeObject *)cls, arguments, NULL);
    }

    static inline PyObject *construct(PyObject *cls, PyObject *arguments) {
      PyObject *made = new_instance(cls, cls, arguments);
      if (made && Py_TYPE(made)->tp_init(made, arguments, NULL) < 0) Py_CLEAR(made);
      return made;
    }
    """
    # maker.__new__(cls, *arguments) and cls(*arguments), without the interpreter's repacking of arguments.
    object new_instance(object maker, object cls, tuple arguments)
    object construct(object cls, tuple arguments)

from typing import Any

import cupy

from dlbridge._accepts import STANDARD_DTYPES
from dlbridge._dtype import FLOAT8_NAMES
from dlbridge.gpu import driver

cnp.import_array()

ACCEPTS = Accepts(
    dtypes=(*STANDARD_DTYPES, "bfloat16", *FLOAT8_NAMES),
    devices={"cuda": "cuda", "cuda_managed": "cuda"},
    strides="any",
    versioned=True,
)

cdef object ndarray = cupy.ndarray
cdef object MemoryPointer = cupy.cuda.MemoryPointer, UnownedMemory = cupy.cuda.UnownedMemory
cdef object get_shape = ndarray.shape, get_strides = ndarray.strides, get_dtype = ndarray.dtype
cdef object get_data = ndarray.data, get_address = MemoryPointer.ptr, get_device_id = MemoryPointer.device_id
cdef object get_memory = MemoryPointer.mem, get_owner = getattr(UnownedMemory, "_owner", None)  # private
cdef object is_row_major = getattr(ndarray, "_c_contiguous", None)  # private, and quicker than the strides


def owner_inside(array: object) -> Any:
    memory = read_attribute(get_memory, read_attribute(get_data, array))
    return read_attribute(get_owner, memory) if type(memory) is UnownedMemory else None


if get_owner is not None:
    _release.unwrappers[ndarray] = owner_inside


def private_constructor() -> Any:
    """The base class and the step that ndarray() uses, to skip its Python frames; (None, None) if they have changed."""
    try:
        base = ndarray.__base__
        probe = base.__new__(ndarray)
        base._init(probe, (2, 3), "int16", MemoryPointer(UnownedMemory(256, 12, None, 0), 0), (2, 4), None)
        if (probe.shape, probe.strides, probe.data.ptr) == ((2, 3), (2, 4), 256):
            return base, base._init
    except (AttributeError, TypeError, ValueError, RuntimeError):
        pass
    return None, None


@cython.final
cdef class CuPyAdapter(Adapter):
    cdef object get_current_stream, null_stream, alloc, base, initialize

    def __init__(self) -> None:
        if cupy.cuda.runtime.is_hip:
            raise ImportError("dlbridge orders CUDA streams only, and this CuPy is built for ROCm")
        Adapter.__init__(self, "cupy", ACCEPTS, has_streams=True)
        self.has_storage = get_owner is not None
        self.get_current_stream = cupy.cuda.get_current_stream
        self.null_stream = cupy.cuda.Stream.null
        self.alloc = cupy.cuda.alloc
        self.base, self.initialize = private_constructor()

    def owns(self, cls: type) -> bool:
        return issubclass(cls, ndarray)

    cpdef Tensor read(self, object array, object consumer):
        if type(array) is not ndarray and not self.owns(type(array)):
            raise TypeError(f"expected a CuPy array, got {type(array).__name__}")
        cdef tuple strides, shape = read_attribute(get_shape, array)
        cdef Tensor tensor = new_tensor(self, array, len(shape))
        cdef int axis
        pointer = read_attribute(get_data, array)
        if pointer is None:
            raise BufferError("this CuPy array has no memory")
        tensor.dtype = dtype_from_numpy(read_attribute(get_dtype, array))
        tensor.dl.data = <void*><uintptr_t>read_attribute(get_address, pointer)
        tensor.dl.device = DLDevice(kDLCUDA, read_attribute(get_device_id, pointer))
        tensor.origin = array
        for axis in range(tensor.dl.ndim):
            tensor.dl.shape[axis] = shape[axis]
        if is_row_major is not None and read_attribute(is_row_major, array):
            fill_row_major(tensor.dl.ndim, tensor.dl.shape, tensor.dl.strides)
            seal(tensor)
        else:
            strides = read_attribute(get_strides, array)
            for axis in range(tensor.dl.ndim):
                tensor.dl.strides[axis] = strides[axis]
            seal_byte_strides(tensor)
        return tensor

    cpdef object materialize(self, object array):
        dtype_from_numpy(array.dtype)
        # CuPy's own kernels cannot load misaligned elements, so the copy moves bytes.
        return array[..., None].view("uint8").copy().view(array.dtype)[..., 0]

    cpdef object build(self, Tensor tensor):
        cdef char* start = first_byte(tensor)
        shape = scaled_tuple(tensor.dl.ndim, tensor.dl.shape, 1)
        memory = construct(
            UnownedMemory, (<uintptr_t>start, end_byte(tensor) - start, tensor.owner, tensor.dl.device.device_id)
        )
        return self.wrap(construct(MemoryPointer, (memory, <char*>tensor.dl.data - start)), tensor, shape)

    cdef object wrap(self, object pointer, Tensor tensor, tuple shape):
        strides = None
        if not tensor.extent.row_major:
            strides = scaled_tuple(tensor.dl.ndim, tensor.dl.strides, tensor.dtype.itemsize)
        if self.base is None:
            return ndarray(shape, tensor.dtype.to_numpy(), pointer, strides)
        array = new_instance(self.base, ndarray, ())
        # CuPy looks a scalar type up in a third of the time that it takes to check a dtype.
        scalar_type = <object>(<cnp.dtype>tensor.dtype.to_numpy()).typeobj
        self.initialize(array, shape, scalar_type, pointer, strides, None)
        return array

    def using_stream(self, stream: object, device_id: int) -> Any:
        if hasattr(cupy.cuda.Stream, "from_external"):
            return cupy.cuda.Stream.from_external(stream)
        borrowed = cupy.cuda.ExternalStream(stream.__cuda_stream__()[1])  # CuPy 13
        borrowed.keeper = stream  # a release may use the stream long after this
        return borrowed

    def multiplies(self, dtype: Any) -> bool:
        return dtype != "bfloat16"

    def matmul(self, first: Any, second: Any, out: Any = None) -> Any:
        with driver.on_device(first.data.device_id):
            return cupy.matmul(first, second, out=out)

    cdef int keep_storage(self, Tensor tensor) except -1:
        """An array over memory that dlbridge handed out stands aside, so that round trips form no chain."""
        if type(tensor.owner) is not ndarray:
            return 0
        memory = read_attribute(get_memory, read_attribute(get_data, tensor.owner))
        if type(memory) is UnownedMemory:
            owner = read_attribute(get_owner, memory)
            if type(owner) is Lease or type(owner) is Loan or type(owner) is ndarray:
                tensor.owner = owner
        return 0

    cdef object keeper_of(self, Tensor tensor, Block* block):
        """The allocation, which all views share: its references tell whether anyone else still holds it."""
        if type(tensor.owner) is not ndarray:
            return Source.keeper_of(self, tensor, block)
        memory = read_attribute(get_memory, read_attribute(get_data, tensor.owner))
        block[0] = Block(memory.ptr, memory.size)
        return memory

    cdef Stream stream_on(self, int device_id):
        stream = self.get_current_stream(device_id)
        if stream is self.null_stream:
            return _streams.LEGACY
        return new_stream(stream.ptr, stream)

    cdef Tensor empty(self, Layout layout, DLDevice device, Stream stream):
        if not on_cuda(device) or not has_dtype(self.accepts, layout.dtype):
            return Source.empty(self, layout, device, stream)
        cdef int pushed = enter_device(device.device_id)
        try:
            pointer = self.alloc(layout.nbytes)
        finally:
            leave_device(pushed)
        cdef Tensor tensor = tensor_from_layout(
            self, pointer, <void*><uintptr_t>pointer.ptr, layout, DLDevice(kDLCUDA, device.device_id)
        )
        tensor.origin = self.wrap(pointer, tensor, layout.shape)
        return tensor
