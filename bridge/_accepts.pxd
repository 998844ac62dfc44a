cimport cython
from dlbridge._dtype cimport DType
from dlbridge._tensor cimport Tensor

cdef enum:
    DEVICE_TYPES = 32


@cython.final
cdef class Accepts:
    cdef readonly frozenset dtypes
    cdef readonly dict devices
    cdef readonly str strides
    cdef readonly int alignment
    cdef readonly bint read_only
    cdef readonly bint versioned
    cdef int labels[DEVICE_TYPES]  # by DLPack device type: the type to present it as, or 0
    cdef int stride_rule
    cdef DType last_dtype  # the latest one found in `dtypes`

    cdef int label(self, int device_type) noexcept
    cdef str objection(self, Tensor tensor, bint allow_readonly)


cdef inline bint has_dtype(Accepts accepts, DType dtype) except -1:
    if dtype is not accepts.last_dtype:
        if dtype.name not in accepts.dtypes:
            return False
        accepts.last_dtype = dtype
    return True
