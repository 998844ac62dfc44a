cimport cython


@cython.final
cdef class Structure:
    cdef object root
    cdef list records  # the closed ones, each with the key of its fields
    cdef list strays
    cdef readonly object key
    cdef readonly bint has_objects
    cdef readonly Py_ssize_t count

    cpdef object filled(self, object leaves)
    cpdef list leaves_in(self, object value)
    cdef bint is_intact(self, object filled, object leaves) except -1
