cimport cython
from libc.stdint cimport uintptr_t
from dlbridge.gpu._driver_table cimport Handle
from dlbridge.gpu._streams cimport Stream


@cython.no_gc
cdef class Release:
    cdef object owner
    cdef uintptr_t address  # with nbytes, the memory that holding the owner keeps from its pool
    cdef size_t nbytes
    cdef Stream stream  # the borrower's, if it is known
    cdef int device_id
    cdef Handle event  # once it is not 0, all that is left is to wait for it

    cdef bint attempt(self) except -1


cdef list postponed  # callers on a CUDA path run `if postponed: catch_up()`

cdef int watch_collections() except -1
cdef bint on_reaper_thread() noexcept
cdef int finish_or_postpone(Release release) except -1
cdef int catch_up() except -1
cpdef bint reclaim() except -1
