cimport cython
from dlbridge.dlpack cimport DLDevice, kDLCPU, kDLCUDA, kDLCUDAHost, kDLCUDAManaged, kDLROCMHost

cdef enum:
    ANY_INDEX = -1  # "cuda" with no number


@cython.final
cdef class Device:
    cdef DLDevice dl
    cdef readonly str type
    cdef str label


cdef Device device_from_dlpack(DLDevice dl)
cpdef Device as_device(object device)


cdef inline bint on_cuda(DLDevice device) noexcept:
    """Whether work on this memory goes through CUDA streams."""
    return device.device_type == kDLCUDA or device.device_type == kDLCUDAManaged


cdef inline bint on_host(DLDevice device) noexcept:
    return device.device_type == kDLCPU or device.device_type == kDLCUDAHost or device.device_type == kDLROCMHost


cdef inline bint same_place(DLDevice device, DLDevice wanted) noexcept:
    """Whether memory on `device` can be used where `wanted` is asked for, with no copy."""
    if wanted.device_type == kDLCPU:
        return on_host(device)
    if device.device_type == wanted.device_type or (wanted.device_type == kDLCUDA and on_cuda(device)):
        return wanted.device_id in (ANY_INDEX, device.device_id) or wanted.device_type == kDLCUDAManaged
    return False
