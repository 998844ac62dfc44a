cimport cython
from dlbridge._capsule cimport Managed
from dlbridge._layout cimport Layout
from dlbridge._tensor cimport Source, Tensor
from dlbridge.dlpack cimport DLDevice
from dlbridge.gpu._streams cimport Stream


@cython.final
@cython.no_gc
cdef class CallStreams:
    cdef Stream stream  # where the kernels run
    cdef Tensor lead  # an array whose stream that is
    cdef bint redirected  # to a capturing stream, from the one that was asked for
    cdef list others  # the other streams in play; None if there are none
    cdef list guests  # the arrays on those streams
    cdef int device_id

    cdef int finish(self) except -1


cdef CallStreams join_streams(Tensor lead, list values)

cdef object lend_memory(Tensor tensor, Stream lender, Stream borrower)
cdef int keep_for_its_stream(Tensor tensor) except -1
cdef int hold_behind(Tensor tensor, Stream stream) except -1
cdef Tensor hand_over(Tensor tensor, Stream consumer)
cdef Tensor empty_beside(Tensor like, Layout layout, Stream stream)
cdef Tensor adopt_on_stream(Managed managed, Stream stream)
cdef int hold_imported(Tensor tensor, Stream stream, int stated_id) except -1

cdef Tensor ready_as_tensor(Tensor tensor, Stream stream)
cdef Tensor ready_for_framework(Tensor tensor, Source target, Stream stream, bint as_host_memory)
cdef Tensor ready_for_capsule(Tensor tensor, Stream consumer, Stream kept, Source caller, bint host_may_read)
cdef Tensor empty_for_copy(Tensor like, Layout layout, DLDevice device, Source allocator, Stream stream)

cdef Stream kept_stream(Stream stream, int device_id)
cdef Stream join_ambient_streams(int device_id)
cdef Stream working_stream(DLDevice device)
