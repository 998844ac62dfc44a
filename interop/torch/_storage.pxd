from dlbridge._lease cimport Lease
from dlbridge._tensor cimport Tensor

cdef bint attach_storage(Tensor tensor) except -1
cdef bint is_in_place(Tensor tensor) except -1
cdef bint lease(Tensor tensor) except -1
cdef int note_lender(object storage, bint host, Lease lender) except -1
