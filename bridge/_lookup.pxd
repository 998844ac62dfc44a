from dlbridge._adapter cimport Adapter
from dlbridge._streams cimport Stream
from dlbridge._tensor cimport Tensor

cdef Adapter TENSOR_ADAPTER

cpdef Adapter adapter_of(object array)
cpdef Adapter adapter_named(object name)
cdef Tensor read_materialized(Adapter adapter, object array, object refusal)
cdef Stream ambient_stream(int device_id)
cpdef Stream join_ambient_streams(int device_id)
