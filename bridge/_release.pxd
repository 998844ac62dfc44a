cimport cython
from dlbridge._streams cimport Stream


@cython.no_gc
cdef class Release:
    cdef object owner
    cdef Stream stream
    cdef int device_id

    cdef bint attempt(self) except -1


cdef list postponed  # callers on a CUDA path run `if postponed: retry_postponed(False)`

cdef object lend(object owner, Stream lender, Stream borrower, int device_id)
cdef object allocate_on_stream(size_t nbytes, Stream stream, int device_id, void** data)
cpdef int retry_postponed(bint every) except -1
