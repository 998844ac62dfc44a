"""The table behind dlbridge.h."""

from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_New
from cpython.ref cimport Py_INCREF
from libc.stdint cimport int32_t, int64_t, uint32_t
from dlbridge._capsule cimport adopt_versioned
from dlbridge._device cimport device_from_dlpack, on_cuda, on_host
from dlbridge._layout cimport compact_layout
from dlbridge._lookup cimport adapter_for
from dlbridge._tensor cimport Tensor, publish, retain, stream_of
from dlbridge.capi cimport (
    DLBRIDGE_ALLOW_COPY, DLBRIDGE_API_VERSION, DLBRIDGE_COMPACT, DLBRIDGE_WRITABLE, DLBridgeAPI, DLBridgeView,
)
from dlbridge.dlpack cimport DLDataType, DLManagedTensorVersioned
from dlbridge.gpu._driver_table cimport Handle
from dlbridge.gpu._ordering cimport adopt_on_stream, empty_beside
from dlbridge.gpu._streams cimport handle_of, new_stream

from dlbridge._convert import convert, own_array
from dlbridge._require import require

cdef extern from "Python.h":
    void Py_CLEAR(PyObject*)


cdef Tensor tensor_of(const DLBridgeView* view):
    if view == NULL or view.handle == NULL:
        raise ValueError("this DLBridgeView was never filled, or has been released")
    return <Tensor>view.handle


cdef int show(Tensor tensor, DLBridgeView* view) except -1:
    publish(tensor, "the C API")
    view.stream = <void*>handle_of(stream_of(tensor)) if on_cuda(tensor.dl.device) else NULL
    view.tensor = tensor.dl
    view.readonly = tensor.readonly
    Py_INCREF(tensor)
    view.handle = <PyObject*>tensor
    return 0


cdef int acquire(object array, uint32_t flags, const DLBridgeView* beside, DLBridgeView* view) except -1:
    device = stream = None
    if beside != NULL:
        device = "cpu" if on_host(beside.tensor.device) else device_from_dlpack(beside.tensor.device)
        stream = stream_of(tensor_of(beside)) if on_cuda(beside.tensor.device) else None
    tensor = require(
        array, device=device, layout="C" if flags & DLBRIDGE_COMPACT else None, writable=flags & DLBRIDGE_WRITABLE,
        copy=None if flags & DLBRIDGE_ALLOW_COPY else False, stream=stream,
    )
    return show(tensor, view)


cdef int allocate(
    const DLBridgeView* beside, DLDataType dtype, int32_t ndim, const int64_t* shape, DLBridgeView* view
) except -1:
    cdef Tensor like = tensor_of(beside)
    if not (on_host(like.dl.device) or on_cuda(like.dl.device)):
        raise BufferError(f"dlbridge cannot allocate on {like.device}")
    cdef Tensor tensor = empty_beside(
        like, compact_layout(dtype, ndim, shape), stream_of(like) if on_cuda(like.dl.device) else None
    )
    retain(tensor)
    return show(tensor, view)


cdef int adopt(DLManagedTensorVersioned* managed, void* stream, DLBridgeView* view) except -1:
    return show(adopt_on_stream(adopt_versioned(managed), new_stream(<Handle>stream, None)), view)


cdef object as_array(const DLBridgeView* view, object like):
    cdef Tensor tensor = tensor_of(view)
    array = own_array(tensor) if tensor.source is adapter_for(like) else None
    return convert(tensor, like=like, copy=None) if array is None else array


cdef void release(DLBridgeView* view) noexcept:
    Py_CLEAR(view.handle)


cdef DLBridgeAPI api = DLBridgeAPI(DLBRIDGE_API_VERSION, acquire, allocate, adopt, as_array, release)
table = PyCapsule_New(&api, "dlbridge.interop._c_api.table", NULL)
