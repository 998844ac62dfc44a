cimport cython
from libc.stdint cimport int64_t
from dlbridge._driver cimport Handle
from dlbridge._dtype cimport DType
from dlbridge._streams cimport Stream
from dlbridge._tensor cimport Tensor

# One kernel argument.
ctypedef union Value:
    void* pointer
    int64_t int64
    float float32[2]
    double float64[2]

ctypedef struct Geometry:
    unsigned int grid[3]
    unsigned int block[3]
    unsigned int shared_bytes


@cython.final
@cython.no_gc
cdef class Schedule:
    cdef Stream stream  # where the kernels run
    cdef Tensor lead  # an array whose stream that is
    cdef bint redirected  # to a capturing stream, from the one that was asked for
    cdef list others  # the other streams in play; None if there are none
    cdef list guests  # the arrays on those streams
    cdef int device_id

    cdef int launch(self, Handle function, const Geometry* geometry, void** arguments, str name) except -1
    cdef int finish(self) except -1


cdef Schedule schedule(Tensor lead, list values)
cdef int pack_scalar(object scalar, DType dtype, Value* value) except -1
cdef object as_scalar(object value)
