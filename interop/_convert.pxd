from dlbridge._adapter cimport Adapter

cdef object share(object array, Adapter target, object copy, object device, object stream, bint allow_readonly)
