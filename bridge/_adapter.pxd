from dlbridge._accepts cimport Accepts
from dlbridge._layout cimport Layout
from dlbridge._tensor cimport Source, Tensor
from dlbridge.dlpack cimport DLPackExchangeAPI
from dlbridge.gpu._streams cimport Stream


cdef class Adapter(Source):
    cdef public Accepts accepts
    cdef public bint immutable
    cdef dict dialects

    cpdef Tensor read(self, object array, object consumer)
    cpdef object build(self, Tensor tensor)
    cpdef object materialize(self, object array)
    cpdef object allocate(self, Layout layout, object device)
    cpdef Tensor adopt(self, object capsule, object stream=*)
    cpdef Tensor from_buffer(self, object exporter)
    cpdef object capsule(self, Tensor tensor)
    cdef tuple ask_for_default_stream(self, object array, int device_id)
    cdef int check_operand(self, object array) except -1
    cdef Tensor settle(self, Tensor tensor, Stream stream)


cdef class ExchangeAdapter(Adapter):
    cdef const DLPackExchangeAPI* api


cdef const DLPackExchangeAPI* find_exchange_api(object cls) except? NULL
