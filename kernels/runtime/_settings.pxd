cdef object frozen(object value)
cdef object key_of(object value)
cdef bint are_unchangeable(tuple values) except -1
