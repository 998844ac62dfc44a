# dlbridge's C API for Cython; dlbridge.h states the contract. Add dlbridge.get_include() to include_dirs.
from cpython.object cimport PyObject
from libc.stdint cimport int32_t, int64_t, uint32_t
from dlbridge.dlpack cimport DLDataType, DLManagedTensorVersioned, DLTensor

cdef extern from "dlbridge.h":
    enum:
        DLBRIDGE_API_VERSION
        DLBRIDGE_WRITABLE
        DLBRIDGE_COMPACT
        DLBRIDGE_ALLOW_COPY

    ctypedef struct DLBridgeView:
        DLTensor tensor
        void* stream
        int readonly
        PyObject* handle

    ctypedef struct DLBridgeAPI:
        uint32_t version
        int (*acquire)(object, uint32_t, const DLBridgeView*, DLBridgeView*) except -1
        int (*allocate)(const DLBridgeView*, DLDataType, int32_t, const int64_t*, DLBridgeView*) except -1
        int (*adopt)(DLManagedTensorVersioned*, void*, DLBridgeView*) except -1
        object (*as_array)(const DLBridgeView*, object)
        void (*release)(DLBridgeView*) noexcept

    const DLBridgeAPI* dlbridge_import() except NULL
