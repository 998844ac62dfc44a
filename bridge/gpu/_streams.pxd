cimport cython
from libc.stdint cimport int64_t, uint64_t
from dlbridge.gpu._driver_table cimport Handle

cpdef enum:
    LEGACY_HANDLE = 1
    PER_THREAD_HANDLE = 2


cdef extern from "Python.h":
    ctypedef struct PyThreadState
    PyThreadState* PyThreadState_Get()
    uint64_t PyThreadState_GetID(PyThreadState*)


@cython.final
@cython.no_gc
cdef class Stream:
    cdef Handle raw
    cdef uint64_t thread  # whose per-thread stream this is
    cdef object keeper  # the stream object that owns the handle, if we were given one


cdef Stream LEGACY
cdef Stream UNORDERED  # stands for stream=-1

cdef Stream new_stream(Handle raw, object keeper)
cpdef Stream as_stream(object stream)
cpdef int64_t capture_of(Stream stream, int device_id) except -2
cpdef bint order(Stream first, int first_device, Stream then, int then_device, str reason) except -1
cdef int check_can_follow(Stream first, int first_device, Stream then, int then_device) except -1
cdef int make_ready(Stream producer, Stream consumer, int device_id) except -1
cpdef int block_host(Stream stream, int device_id, str reason) except -1
cdef Handle record_event(Stream stream, int device_id) except 0
cdef int follow_event(Handle event, Stream first, int first_device, Stream then, int then_device, str reason) except -1
cdef int wait_for_event(Handle event, int device_id, str reason) except -1
cdef int recycle_event(Handle event, int device_id) except -1


cdef inline Handle handle_of(Stream stream) noexcept:
    """Another thread's per-thread stream has no handle here; the legacy stream is ordered with it."""
    if stream.raw == PER_THREAD_HANDLE and stream.thread != PyThreadState_GetID(PyThreadState_Get()):
        return LEGACY_HANDLE
    return stream.raw


cdef inline bint same_stream(Stream first, Stream second) noexcept:
    return first.raw == second.raw and first.thread == second.thread
