cimport cython
from dlbridge._adapter cimport Adapter
from dlbridge._layout cimport Layout
from dlbridge._tensor cimport Tensor

cdef enum:
    MAX_OPERANDS = 32
    MAX_RESULTS = 32


@cython.final
cdef class Replay:
    cdef str name
    cdef tuple results
    cdef tuple scalar_dtypes  # by operand
    cdef tuple launches
    cdef Layout workspace
    cdef object host
    cdef tuple host_keywords
    cdef object composite
    cdef bint in_place
    cdef bint returns_tuple

    cdef object run(self, list values, Tensor lead, Adapter framework, bint has_out)
