cimport cython
from libc.stdint cimport uintptr_t
from dlbridge.gpu._postponed cimport Release
from dlbridge.gpu._streams cimport Stream

# The memory that an owner keeps from its pool.
ctypedef struct Block:
    uintptr_t address
    size_t nbytes


@cython.final
@cython.no_gc
cdef class Loan:
    cdef Release release
    cdef object owner


cdef Py_ssize_t live_loans
# By type of owner: a function that gives the owner inside it, the stream of a loan inside it, or None.
cdef dict unwrappers

cdef Stream loan_stream(object owner)
cdef object lend(object owner, Stream lender, Stream borrower, int device_id)
cdef object lend_and_hold(object owner, object keeper, Block block, Stream lender, Stream borrower, int device_id)
cdef object lend_unseen(object owner, object wait_for_borrower, int device_id)
cdef int hold(object keeper, Block block, Stream stream, int device_id) except -1
cdef object allocate_on_stream(size_t nbytes, Stream stream, int device_id, void** data)
