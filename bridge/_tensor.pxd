cimport cython
from cpython.object cimport PyObject
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport int64_t, uint64_t
from dlbridge._capsule cimport Managed
from dlbridge._dtype cimport DType
from dlbridge._layout cimport Extent, Layout
from dlbridge._types cimport has_weak_references
from dlbridge.dlpack cimport DLDevice, DLTensor
from dlbridge.gpu._release cimport Block
from dlbridge.gpu._streams cimport Stream

cdef extern from "Python.h":
    Py_ssize_t reference_count "Py_REFCNT"(PyObject*)

cdef enum:
    INLINE_NDIM = 5
    SPARES = 8

cdef class Tensor


cdef class Source:
    cdef public str name
    cdef public bint has_streams
    cdef bint has_storage  # whether keep_storage() has anything to do

    cpdef object current_stream(self, int device_id)
    cpdef int mark_written(self, Tensor tensor) except -1
    cdef Stream stream_on(self, int device_id)
    cdef int keep_storage(self, Tensor tensor) except -1
    cdef int verify(self, Tensor tensor) except -1
    cdef int pin(self, Tensor tensor) except -1
    cdef bint tell_pool(self, Tensor tensor, Stream stream) except -1
    cdef object keeper_of(self, Tensor tensor, Block* block)
    cdef Tensor borrow(self, Tensor tensor)
    cdef Tensor empty(self, Layout layout, DLDevice device, Stream stream)


@cython.final
cdef class Tensor:
    cdef DLTensor dl  # always with strides; on the host and CUDA with byte_offset folded into data
    cdef Extent extent
    cdef int64_t inline_axes[2 * INLINE_NDIM]
    cdef readonly DType dtype
    cdef readonly bint readonly
    cdef bint needs_gradient  # only on a Tensor that an op has just read; never handed to a user
    cdef bint mirrors_origin  # likewise: `origin` is a plain NumPy array of just this memory and layout
    cdef bytearray spilled_axes  # for more dimensions than inline_axes holds
    cdef Source source
    cdef object owner  # keeps the memory alive
    cdef object origin  # the source's own array, if there is one
    cdef object storage  # what the source needs for verify() and pin()
    cdef Stream fixed_stream  # None to follow the source's current stream
    cdef dict borrowers  # by stream handle: the release of an export that is never given back
    cdef object __weakref__


# Tensors that served one call. Reusing one is quicker than freeing it and making another.
ctypedef struct Spares:
    int count
    PyObject* tensors[SPARES]

cdef Spares spares
cdef Source STANDALONE

cdef Tensor fresh_tensor(int ndim)
cdef int seal(Tensor tensor) except -1
cdef int seal_byte_strides(Tensor tensor) except -1
cdef Tensor tensor_from_dlpack(Source source, object owner, const DLTensor* dl, uint64_t flags)
cdef Tensor tensor_from_managed(Source source, Managed managed)
cdef Tensor tensor_from_layout(Source source, object owner, void* data, Layout layout, DLDevice device)
cdef Tensor derive(Tensor parent, int ndim)
cdef Tensor alias(Tensor tensor)
cdef int publish(Tensor tensor, str consumer) except -1
cdef uint64_t export_flags(Tensor tensor) noexcept
cdef bint same_view(Tensor first, Tensor second) noexcept
cdef str summary(Tensor tensor)


cdef inline bint is_shared(Tensor tensor) noexcept:
    """Whether anything but the caller's one variable refers to it."""
    return reference_count(<PyObject*>tensor) > 1


cdef inline Tensor new_tensor(Source source, object owner, int ndim):
    """The caller fills in dtype, data, device, shape and strides, and then calls seal()."""
    cdef Tensor tensor
    if spares.count and 0 <= ndim <= INLINE_NDIM:
        spares.count -= 1
        tensor = <Tensor>spares.tensors[spares.count]
        Py_DECREF(tensor)
    else:
        tensor = fresh_tensor(ndim)
    tensor.dl.strides = tensor.dl.shape + ndim
    tensor.dl.ndim = ndim
    tensor.source = source
    tensor.owner = owner
    return tensor


cdef inline void recycle(Tensor tensor) noexcept:
    """Offer a Tensor that the caller is about to drop for reuse."""
    if is_shared(tensor) or has_weak_references(tensor) or tensor.dl.ndim > INLINE_NDIM:
        return
    tensor.owner = tensor.origin = tensor.storage = None
    tensor.fixed_stream = None
    tensor.dl.data, tensor.dl.byte_offset = NULL, 0
    tensor.dl.ndim, tensor.dl.shape[0], tensor.extent.size = 1, 0, 0  # should a debugger come across it
    tensor.readonly = tensor.needs_gradient = tensor.mirrors_origin = False
    if spares.count < SPARES and tensor.borrowers is None:
        Py_INCREF(tensor)
        spares.tensors[spares.count] = <PyObject*>tensor
        spares.count += 1


cdef inline void recycle_all(list values) noexcept:
    cdef Py_ssize_t position
    cdef Tensor tensor
    for position in range(len(values)):
        if type(values[position]) is Tensor:
            tensor, values[position] = <Tensor>values[position], None
            recycle(tensor)


cdef inline int retain(Tensor tensor) except -1:
    """Make a Tensor that was just read or allocated safe to keep beyond this call."""
    tensor.mirrors_origin = False  # the array's shape and dtype can be reassigned
    return tensor.source.keep_storage(tensor) if tensor.source.has_storage and tensor.storage is None else 0


cdef inline Stream stream_of(Tensor tensor):
    """The stream on which a CUDA tensor's memory is ready now."""
    if tensor.fixed_stream is not None:
        return tensor.fixed_stream
    return tensor.source.stream_on(tensor.dl.device.device_id)


cdef inline int64_t byte_offset_of(Tensor tensor, int64_t element, int spare_bits) noexcept:
    if tensor.dtype.packed:
        return (element >> 3) * tensor.dtype.item_bits + ((element & 7) * tensor.dtype.item_bits + spare_bits >> 3)
    return element * tensor.dtype.itemsize


cdef inline int64_t byte_count(Tensor tensor) noexcept:
    return byte_offset_of(tensor, tensor.extent.size, 7)


cdef inline char* first_byte(Tensor tensor) noexcept:
    return <char*>tensor.dl.data + byte_offset_of(tensor, tensor.extent.lowest, 0)


cdef inline char* end_byte(Tensor tensor) noexcept:
    return <char*>tensor.dl.data + byte_offset_of(tensor, tensor.extent.highest + 1, 7)


cdef inline bint ranges_overlap(Tensor first, Tensor second) noexcept:
    return first_byte(first) < end_byte(second) and first_byte(second) < end_byte(first)
