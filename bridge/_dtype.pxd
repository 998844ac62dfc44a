cimport cython
from dlbridge.dlpack cimport DLDataType


@cython.final
cdef class DType:
    cdef DLDataType dl
    cdef bint padded  # a sub-byte type that takes a whole byte per element
    cdef bint packed  # elements do not start on byte boundaries
    cdef int item_bits
    cdef readonly int itemsize
    cdef readonly int alignment  # that compiled code may assume of an element
    cdef readonly str name
    cdef readonly str kind
    cdef object cached_numpy

    cdef object to_numpy(self)


cdef DType dtype_from_dlpack(DLDataType dl, bint padded)
cdef DType dtype_from_numpy(object dtype)
cpdef DType as_dtype(object dtype)
