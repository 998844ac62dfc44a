"""Owners that dlbridge knows again when their memory comes back, so that round trips form no chain."""

cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport uintptr_t
from dlbridge._tensor cimport Tensor, end_byte, first_byte

cdef dict lent_at = {}  # by first byte: the address of the latest live Lent


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Lease:
    """An alias's hold on memory that its framework might otherwise move."""


@cython.final
@cython.no_gc
cdef class Lent:
    """Host memory in the hands of a framework whose arrays do not tell who owns them."""

    cdef object owner
    cdef object start
    cdef char* end

    def __dealloc__(self) -> None:
        if lent_at.get(self.start) == <uintptr_t><PyObject*>self:
            del lent_at[self.start]


cdef object lend_host_memory(Tensor tensor):
    """An owner for the tensor, which take_back_host_memory() can find by address for as long as it lives."""
    cdef Lent lent = Lent.__new__(Lent)
    lent.owner, lent.start, lent.end = tensor.owner, <uintptr_t>first_byte(tensor), end_byte(tensor)
    lent_at[lent.start] = <uintptr_t><PyObject*>lent
    return lent


cdef int take_back_host_memory(Tensor tensor) except -1:
    """If this is memory that we lent, hold its real owner in place of the borrower."""
    found = lent_at.get(<uintptr_t>first_byte(tensor)) if lent_at else None
    if found is None:
        return 0
    cdef Lent lent = <Lent><PyObject*><uintptr_t>found
    if end_byte(tensor) <= lent.end:
        tensor.owner = lent.owner
    return 0
