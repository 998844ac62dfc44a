cimport cython
from libc.stdint cimport uintptr_t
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

    cdef inline int label(self, int device_type) noexcept:
        return self.labels[device_type] if 0 <= device_type < DEVICE_TYPES else 0

    cdef str objection(self, Tensor tensor, bint allow_readonly)


cdef inline bint has_dtype(Accepts accepts, DType dtype) except -1:
    if dtype is not accepts.last_dtype:
        if dtype.name not in accepts.dtypes:
            return False
        accepts.last_dtype = dtype
    return True


cdef inline int alignment_for(Accepts accepts, Tensor tensor) noexcept:
    return accepts.alignment or tensor.dtype.alignment


cdef inline bint is_plain(Accepts accepts, Tensor tensor) noexcept:
    """A quick yes for what no consumer could object to."""
    return (
        tensor.extent.row_major
        and not tensor.readonly
        and not <uintptr_t>tensor.dl.data & (alignment_for(accepts, tensor) - 1)
    )
