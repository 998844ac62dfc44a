cimport cython
from libc.stdint cimport uint64_t
from dlbridge.dlpack cimport DLManagedTensor, DLManagedTensorVersioned, DLTensor


@cython.final
cdef class Managed:
    cdef DLManagedTensor* legacy
    cdef DLManagedTensorVersioned* versioned
    cdef DLTensor* dl
    cdef uint64_t flags


cdef Managed adopt_versioned(DLManagedTensorVersioned* versioned)
cdef Managed adopt_capsule(object capsule)
cdef object own_export_owner(Managed managed)
cdef DLManagedTensorVersioned* export_versioned(const DLTensor* dl, uint64_t flags, object owner) except NULL
cdef object export_capsule(const DLTensor* dl, uint64_t flags, object owner, bint versioned)
