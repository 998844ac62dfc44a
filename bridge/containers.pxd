cdef bint is_array(object value) except -1
cdef object with_members(object container, list items)
cdef dict attributes(object container)
cdef dict own_attributes(object container)
cdef int set_attributes(object container, object like, dict values) except -1


cdef class Visitor:
    cdef bint wants_scalars  # NumPy's, which its functions return in place of 0-d arrays
    cdef bint copies_containers
    cdef object opens  # says which dataclasses and other mappings to look into; None for none
    cdef list rebuilt  # for each mutable container that was replaced: it, its stand-in, what each held, and attributes
    cdef list enclosing  # the containers around the value in hand, outermost first
    cdef str failed_at  # after an error, the path to the value, such as "['layers'][0].bias"; None at the top

    cdef bint takes(self, object value) except -1
    cdef object replace(self, object array)
    cdef object rebuild(self, object container, list before, list after)
    cdef object visit(self, object value)
    cdef object visit_container(self, object container)
    cdef int note_failure(self, object container, Py_ssize_t position) except -1
    cdef int write_back(self, Visitor inverse) except -1
