"""Host memory as a Python buffer, and as a NumPy array."""

cimport cython
cimport numpy as cnp
from cpython.buffer cimport (
    PyBUF_ANY_CONTIGUOUS, PyBUF_C_CONTIGUOUS, PyBUF_F_CONTIGUOUS, PyBUF_FORMAT, PyBUF_ND, PyBUF_STRIDES,
    PyBUF_WRITABLE, PyBuffer_FillInfo,
)
from cpython.exc cimport PyErr_Occurred
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.ref cimport Py_INCREF
from libc.stdint cimport uintptr_t
from dlbridge._device cimport device_from_dlpack, on_host
from dlbridge._dtype cimport DType
from dlbridge._layout cimport MAX_NDIM, Extent, is_column_major
from dlbridge.dlpack cimport DLTensor

cdef extern from "numpy/arrayobject.h":
    object PyArray_NewFromDescr(void*, void*, int, cnp.npy_intp*, cnp.npy_intp*, void*, int, void*)
    int steal_base "PyArray_SetBaseObject"(cnp.ndarray, object) except -1

cnp.import_array()

cdef enum:
    ALIGNMENT = 256
    SMALL_BYTES = 1 << 20

cdef dict FORMATS = {
    "bool": b"?", "int8": b"b", "uint8": b"B", "int16": b"h", "uint16": b"H", "int32": b"i", "uint32": b"I",
    "int64": b"l" if sizeof(long) == 8 else b"q", "uint64": b"L" if sizeof(long) == 8 else b"Q",
    "float16": b"e", "float32": b"f", "float64": b"d", "complex64": b"Zf", "complex128": b"Zd",
}
cdef char nothing[16]  # where an empty array points


cdef inline bint asks(int flags, int request) noexcept:
    return flags & request == request


cdef int check_request(int flags) except -1:
    """Refuse the request of torch.asarray, which would read any bytes as a row of float32.

    It asks for writable bytes with no shape or format and, if refused, for read-only ones with the refusal
    still raised. Hashing and writing to a file ask only for the second kind, and are served.
    """
    if PyErr_Occurred() != NULL:
        return -1
    if flags == PyBUF_WRITABLE:
        raise BufferError(
            "a Tensor gives no writable bytes without their dtype and shape; "
            "pass memoryview(tensor) for the bytes, or use dlbridge.convert for an array"
        )
    return 0


cdef int fill_buffer(
    Py_buffer* view, int flags, const DLTensor* dl, DType dtype, const Extent* extent, bint readonly
) except -1:
    if not on_host(dl.device):
        raise BufferError(f"a buffer is host memory, and this Tensor is on {device_from_dlpack(dl.device)}")
    if dtype.name not in FORMATS:
        raise BufferError(f"the buffer protocol has no {dtype}; take tensor.view('uint8') for the bytes")
    if readonly and asks(flags, PyBUF_WRITABLE):
        raise BufferError("a writable buffer was asked of a read-only Tensor")
    cdef bint column_major = is_column_major(dl.ndim, dl.shape, dl.strides)
    if (
        ((asks(flags, PyBUF_C_CONTIGUOUS) or not asks(flags, PyBUF_STRIDES)) and not extent.row_major)
        or (asks(flags, PyBUF_F_CONTIGUOUS) and not column_major)
        or (asks(flags, PyBUF_ANY_CONTIGUOUS) and not (extent.row_major or column_major))
    ):
        raise BufferError(
            "a contiguous buffer was asked of a strided Tensor; compact it with dlbridge.copy(x, layout='C')"
        )
    cdef Py_ssize_t* axes = <Py_ssize_t*>PyMem_Malloc(2 * dl.ndim * sizeof(Py_ssize_t))
    if axes == NULL:
        raise MemoryError()
    cdef int axis
    for axis in range(dl.ndim):
        axes[axis] = dl.shape[axis]
        axes[dl.ndim + axis] = dl.strides[axis] * dtype.itemsize
    view.internal = axes
    view.buf = dl.data if extent.size else <void*>nothing
    view.len = extent.size * dtype.itemsize
    view.itemsize = dtype.itemsize
    view.readonly = readonly
    view.format = <char*><bytes>FORMATS[dtype.name] if asks(flags, PyBUF_FORMAT) else NULL
    view.ndim = dl.ndim if asks(flags, PyBUF_ND) else 1
    view.shape = axes if asks(flags, PyBUF_ND) and dl.ndim else NULL
    view.strides = axes + dl.ndim if asks(flags, PyBUF_STRIDES) and dl.ndim else NULL
    view.suboffsets = NULL
    return 0


cdef void release_buffer(Py_buffer* view) noexcept:
    PyMem_Free(view.internal)


cdef object new_ndarray(const DLTensor* dl, DType dtype, void* data, int flags):
    """With NULL data, NumPy allocates."""
    cdef cnp.npy_intp shape[MAX_NDIM]
    cdef cnp.npy_intp strides[MAX_NDIM]
    cdef int axis
    for axis in range(dl.ndim):
        shape[axis] = dl.shape[axis]
        strides[axis] = dl.strides[axis] * dtype.itemsize
    descriptor = dtype.to_numpy()
    Py_INCREF(descriptor)  # stolen
    return PyArray_NewFromDescr(
        <void*>cnp.ndarray, <void*>descriptor, dl.ndim, shape, strides, data, flags, NULL
    )


cdef object numpy_view(const DLTensor* dl, DType dtype, bint readonly, object owner):
    array = new_ndarray(
        dl, dtype, <void*>nothing if dl.data == NULL else dl.data, 0 if readonly else cnp.NPY_ARRAY_WRITEABLE
    )
    Py_INCREF(owner)  # stolen
    steal_base(<cnp.ndarray>array, owner)
    return array


@cython.final
@cython.freelist(8)
cdef class SmallBlock:
    cdef void* start
    cdef Py_ssize_t nbytes

    def __getbuffer__(self, Py_buffer* view, int flags) -> None:
        """NumPy asks its base before it makes an array writable again."""
        PyBuffer_FillInfo(view, self, self.start, self.nbytes, False, flags)

    def __dealloc__(self) -> None:
        PyMem_Free(self.start)


cdef object allocate_aligned(Py_ssize_t nbytes, void** data):
    """Returns the owner. NumPy allocates a large block, as it asks for huge pages, which speed up a copy."""
    cdef cnp.npy_intp padded = nbytes + ALIGNMENT
    cdef uintptr_t start
    if nbytes < SMALL_BYTES:
        block = SmallBlock.__new__(SmallBlock)
        (<SmallBlock>block).start, (<SmallBlock>block).nbytes = PyMem_Malloc(padded), padded
        start = <uintptr_t>(<SmallBlock>block).start
        if not start:
            raise MemoryError()
    else:
        block = cnp.PyArray_EMPTY(1, &padded, cnp.NPY_UINT8, 0)
        start = <uintptr_t>cnp.PyArray_DATA(block)
    data[0] = <void*>(start + -start % ALIGNMENT)
    return block
