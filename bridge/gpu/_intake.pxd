from dlbridge.gpu._streams cimport Stream

cdef Stream take_intake(str producer, int device_id)
cdef int pass_to_default_stream(Stream intake, str producer, int device_id) except -1
cdef int put_back(Stream intake, int device_id) except -1
