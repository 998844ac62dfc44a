from dlbridge._streams cimport Stream
from dlbridge._tensor cimport Tensor

cdef int note_loan(object array, Tensor tensor) except -1
cdef bint record_stream(Tensor tensor, Stream stream) except -1
