from dlbridge._adapter cimport Adapter


cdef class BufferAdapter(Adapter):
    cdef public bint is_container  # a tuple, list, mapping or dataclass


cdef class ArrayMethodAdapter(BufferAdapter):
    cpdef object shared(self, object array)
    cpdef object loaded(self, object array)
    cpdef int check_values(self, object array) except -1


cpdef bint shows(object value, str attribute) except -1
cpdef bint has_memory(object value) except -1
cpdef bint is_operand(object value) except -1
cdef bint is_fresh(object array) except -1
