from libc.stdint cimport int64_t
from dlbridge._dtype cimport DType
from dlbridge._layout cimport Layout

cdef Layout row_major_layout_of(int ndim, const int64_t* shape, DType dtype)
