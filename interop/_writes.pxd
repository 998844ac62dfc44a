cimport cython
from libc.stdint cimport uint64_t


@cython.final
cdef class Watch:
    cdef object array, alias
    cdef object version  # torch's count of writes, where it has one
    cdef uint64_t checksum

    cpdef bint saw_write(self) except -1


cdef object torch_tensor_behind(object array)
cdef Watch watch_for_autograd(object array, object origin, object alias)
cpdef int mark_written(object array) except -1
