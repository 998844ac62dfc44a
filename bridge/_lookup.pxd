from cpython.object cimport Py_TYPE, PyObject
from libc.stdint cimport uintptr_t
from dlbridge._adapter cimport Adapter
from dlbridge._streams cimport Stream
from dlbridge._tensor cimport Tensor

cdef enum:
    RECENT_SLOTS = 64

# A direct-mapped cache in front of the dictionaries, keyed by a type's or a name's identity.
# Both references are borrowed from them.
ctypedef struct Recent:
    PyObject* key
    PyObject* adapter

cdef Recent recent[RECENT_SLOTS]
cdef Adapter TENSOR_ADAPTER

cdef Adapter look_up_type(object cls)
cpdef Adapter adapter_named(object name)
cdef Tensor read_materialized(Adapter adapter, object array, object refusal)
cdef Tensor read_operand(object array, bint may_copy)
cdef Stream ambient_stream(int device_id)
cpdef Stream join_ambient_streams(int device_id)


cdef inline Recent* recent_slot(void* key) noexcept:
    return &recent[(<uintptr_t>key * 0x9E3779B1U >> 20) % RECENT_SLOTS]


cdef inline Adapter adapter_for(object array):
    cdef Recent* slot = recent_slot(Py_TYPE(array))
    return <Adapter>slot.adapter if slot.key == <PyObject*>Py_TYPE(array) else look_up_type(type(array))


cdef inline Adapter builtin_adapter(str name):
    """adapter_named(), for a name that is a constant."""
    cdef Recent* slot = recent_slot(<void*>name)
    if slot.key != <PyObject*>name:
        adapter = adapter_named(name)
        slot[0] = Recent(<PyObject*>name, <PyObject*>adapter)
    return <Adapter>slot.adapter
