cimport cython
from dlbridge._tensor cimport Tensor


@cython.final
@cython.no_gc
cdef class Lease:
    cdef object owner
    cdef list blocks  # shared by all leases on one allocation: where it is put if its framework moves on


cdef object lend_host_memory(Tensor tensor)
cdef int take_back_host_memory(Tensor tensor) except -1
