cdef bint is_array(object value) except -1


cdef class Visitor:
    cdef bint wants_scalars  # NumPy's, which its functions return in place of 0-d arrays
    cdef bint copies_containers
    cdef list rebuilt  # for each list and dict that was replaced: it, its stand-in, and what each held

    cdef object replace(self, object array)
    cdef object visit(self, object value)
    cdef object visit_container(self, object container)
    cdef int write_back(self, Visitor inverse) except -1
