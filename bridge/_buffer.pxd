from dlbridge._dtype cimport DType
from dlbridge._layout cimport Extent
from dlbridge.dlpack cimport DLTensor

cdef int check_request(int flags) except -1
cdef int fill_buffer(
    Py_buffer* view, int flags, const DLTensor* dl, DType dtype, const Extent* extent, bint readonly
) except -1
cdef void release_buffer(Py_buffer* view) noexcept
cdef object numpy_view(const DLTensor* dl, DType dtype, bint readonly, object owner)
cdef object new_ndarray(const DLTensor* dl, DType dtype, void* data, int flags)
cdef object allocate_aligned(Py_ssize_t nbytes, void** data)
