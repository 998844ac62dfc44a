"""DLPack's C exchange API, offered by Tensor.

The table has one current stream for the whole type, while each Tensor has its own. So the table answers with
the stream that the thread is working on, and an export makes the memory ready there.
"""

from cpython.pycapsule cimport PyCapsule_New
from cpython.ref cimport Py_INCREF
from libc.stdint cimport int32_t
from dlbridge cimport _tensor
from dlbridge._capsule cimport Managed, adopt_versioned, export_versioned
from dlbridge._device cimport device_from_dlpack, on_cuda
from dlbridge._layout cimport compact_layout
from dlbridge._tensor cimport Tensor, export_flags, publish
from dlbridge._types cimport set_type_attribute
from dlbridge.dlpack cimport (
    DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION, DLDevice, DLDeviceType, DLManagedTensorVersioned, DLPackExchangeAPI,
    DLPackVersion, DLTensor, kDLCPU, kDLCUDA,
)
from dlbridge.gpu cimport _streams
from dlbridge.gpu._ordering cimport adopt_on_stream, hand_over, working_stream
from dlbridge.gpu._streams cimport Stream, handle_of


cdef Tensor empty_like(const DLTensor* prototype):
    if prototype.device.device_type != kDLCPU and prototype.device.device_type != kDLCUDA:
        raise BufferError(f"dlbridge cannot allocate on {device_from_dlpack(prototype.device)}")
    layout = compact_layout(prototype.dtype, prototype.ndim, prototype.shape)
    return _tensor.STANDALONE.empty(layout, prototype.device, working_stream(prototype.device))


cdef int allocate(
    DLTensor* prototype, DLManagedTensorVersioned** out, void* context,
    void (*set_error)(void*, const char*, const char*) noexcept,
) noexcept with gil:
    cdef Tensor tensor
    try:
        tensor = empty_like(prototype)
        out[0] = export_versioned(&tensor.dl, 0, tensor)
    except Exception as error:
        kind, message = type(error).__name__.encode(), str(error).encode()
        set_error(context, kind, message)
        return -1
    return 0


cdef int export_owning(void* array, DLManagedTensorVersioned** out) except -1:
    cdef Tensor tensor = <Tensor?><object>array
    publish(tensor, "the C exchange API")
    if on_cuda(tensor.dl.device):
        tensor = hand_over(tensor, working_stream(tensor.dl.device))
    out[0] = export_versioned(&tensor.dl, export_flags(tensor), tensor)
    return 0


cdef int export_borrowed(void* array, DLTensor* out) except -1:
    cdef Tensor tensor = <Tensor?><object>array
    cdef Tensor lent
    if export_flags(tensor):
        raise BufferError(
            f"a bare DLTensor cannot say that {tensor!r} is {'read-only' if tensor.readonly else 'padded'}; "
            "use the owning export"
        )
    tensor.source.verify(tensor)
    if on_cuda(tensor.dl.device):
        lent = hand_over(tensor, working_stream(tensor.dl.device))
        # The consumer never says when it is done, so the Tensor itself takes on the ordered release.
        if lent is not tensor:
            tensor.borrowers = {**(tensor.borrowers or {}), handle_of(lent.fixed_stream): lent.owner}
    out[0] = tensor.dl
    return 0


cdef int import_owning(DLManagedTensorVersioned* managed, void** out) except -1:
    cdef Managed adopted = adopt_versioned(managed)
    cdef Tensor tensor = adopt_on_stream(adopted, working_stream(adopted.dl.device))
    Py_INCREF(tensor)
    out[0] = <void*>tensor
    return 0


cdef int current_work_stream(DLDeviceType device_type, int32_t device_id, void** out) except -1 with gil:
    cdef Stream stream = working_stream(DLDevice(device_type, device_id))
    out[0] = NULL if stream is None or stream is _streams.LEGACY else <void*>handle_of(stream)
    return 0


cdef DLPackExchangeAPI table
table.header.version = DLPackVersion(DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION)
table.managed_tensor_allocator = allocate
table.managed_tensor_from_py_object_no_sync = export_owning
table.managed_tensor_to_py_object_no_sync = import_owning
table.dltensor_from_py_object_no_sync = export_borrowed
table.current_work_stream = current_work_stream
set_type_attribute(Tensor, "__dlpack_c_exchange_api__", PyCapsule_New(&table, "dlpack_exchange_api", NULL))
