from dlbridge._tensor cimport Tensor
from dlbridge.gpu._streams cimport Stream

cdef int note_loan(object array, Tensor tensor) except -1
cdef bint record_stream(Tensor tensor, Stream stream) except -1
