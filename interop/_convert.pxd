from dlbridge._adapter cimport Adapter
from dlbridge._device cimport Device
from dlbridge._streams cimport Stream
from dlbridge._tensor cimport Tensor

cdef Tensor take(object array, Adapter source, object consumer, Device wanted, int* mode)
cdef Tensor as_handle(Tensor tensor, Stream stream)
cdef object share(object array, Adapter target, object copy, object device, object stream, bint allow_readonly)

cdef enum CopyMode:
    NEVER, IF_NEEDED, ALWAYS


cdef inline int copy_mode(object copy) except -1:
    if copy is False:
        return NEVER
    if copy is None:
        return IF_NEEDED
    if copy not in (0, 1):
        raise TypeError(f"copy must be False, None or True, not {copy!r}")
    return ALWAYS if copy else NEVER
