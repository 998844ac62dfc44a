from libc.stdint cimport uint64_t, uintptr_t

cdef enum:
    MAX_DEVICES = 64
    CUDA_ERROR_OUT_OF_MEMORY = 2
    CUDA_ERROR_NOT_READY = 600
    CUDA_ERROR_STREAM_CAPTURE_IMPLICIT = 906

# Contexts, streams, events and functions are opaque handles.
ctypedef uintptr_t Handle

# The entry points used per call, in the order of ENTRY_POINTS.
ctypedef struct Driver:
    int (*cuInit)(unsigned int) noexcept nogil
    int (*cuGetErrorName)(int, const char**) noexcept nogil
    int (*cuDeviceGet)(int*, int) noexcept nogil
    int (*cuDevicePrimaryCtxRetain)(Handle*, int) noexcept nogil
    int (*cuCtxGetCurrent)(Handle*) noexcept nogil
    int (*cuCtxPushCurrent_v2)(Handle) noexcept nogil
    int (*cuCtxPopCurrent_v2)(Handle*) noexcept nogil
    int (*cuEventCreate)(Handle*, unsigned int) noexcept nogil
    int (*cuEventRecord)(Handle, Handle) noexcept nogil
    int (*cuEventQuery)(Handle) noexcept nogil
    int (*cuEventSynchronize)(Handle) noexcept nogil
    int (*cuStreamWaitEvent)(Handle, Handle, unsigned int) noexcept nogil
    int (*cuStreamSynchronize)(Handle) noexcept nogil
    int (*cuStreamGetCaptureInfo_v2)(Handle, int*, uint64_t*, void*, void*, void*) noexcept nogil
    int (*cuThreadExchangeStreamCaptureMode)(int*) noexcept nogil
    int (*cuMemAllocAsync)(void**, size_t, Handle) noexcept nogil
    int (*cuMemFreeAsync)(void*, Handle) noexcept nogil
    int (*cuMemcpyAsync)(void*, const void*, size_t, Handle) noexcept nogil
    int (*cuLaunchKernel)(
        Handle, unsigned int, unsigned int, unsigned int, unsigned int, unsigned int, unsigned int,
        unsigned int, Handle, void**, void**
    ) noexcept nogil

# What step_back() restores.
ctypedef struct Outside:
    int pushed
    int capture_mode

cdef Driver cuda  # filled by load(), which enter_device() calls
cdef bint usable  # false before load(), and again in a forked child

cpdef int load() except -1
cpdef int check_status(int status, str call) except -1
cpdef int enter_device(int device_id) except -1
cpdef void leave_device(int pushed) noexcept
cpdef Outside step_outside_captures(int device_id) except *
cpdef void step_back(Outside outside) noexcept
