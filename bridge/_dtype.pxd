cimport cython
from cpython.object cimport PyObject
from dlbridge.dlpack cimport DLDataType

cdef enum:
    TYPE_CODES = 19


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


# Borrowed, as no DType is ever freed: single-lane types by code and width, and the latest from NumPy.
cdef PyObject* by_code[TYPE_CODES][256]
cdef PyObject* latest[1]

cdef DType intern(int code, int bits, int lanes, bint padded)
cdef DType look_up_numpy(object dtype)
cpdef DType as_dtype(object dtype)


cdef inline DType dtype_from_dlpack(DLDataType dl, bint padded):
    if dl.code < TYPE_CODES and dl.lanes == 1 and not padded and by_code[dl.code][dl.bits] != NULL:
        return <DType>by_code[dl.code][dl.bits]
    return intern(dl.code, dl.bits, dl.lanes, padded)


cdef inline DType dtype_from_numpy(object dtype):
    if latest[0] != NULL and (<DType>latest[0]).cached_numpy is dtype:
        return <DType>latest[0]
    return look_up_numpy(dtype)
