"""Noticing that a function of another library has written to an array that it was lent."""

cimport cython
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy
from dlbridge._device cimport on_host
from dlbridge._lookup cimport adapter_for, read_operand
from dlbridge._tensor cimport Tensor, byte_count, end_byte, first_byte, recycle

import sys
from typing import Any

cdef enum:
    LANES = 8  # independent chains of multiplications, which the processor overlaps
    SMALL = 4096  # bytes that take less time to add up twice than torch takes to say who else holds them


cdef inline uint64_t mix(uint64_t state, uint64_t word) noexcept:
    state = (state ^ word) * 0x9E3779B97F4A7C15ULL
    return state ^ (state >> 29)


cdef uint64_t mix_bytes(uint64_t state, const char* start, int64_t count) noexcept:
    cdef uint64_t lanes[LANES]
    cdef uint64_t word
    cdef int64_t offset = 0
    cdef int lane
    if count >= 16 * LANES:
        for lane in range(LANES):
            lanes[lane] = 1
        while count - offset >= 8 * LANES:
            # Written out, as compilers keep the lanes in memory otherwise.
            lanes[0] = mix(lanes[0], word_at(start + offset))
            lanes[1] = mix(lanes[1], word_at(start + offset + 8))
            lanes[2] = mix(lanes[2], word_at(start + offset + 16))
            lanes[3] = mix(lanes[3], word_at(start + offset + 24))
            lanes[4] = mix(lanes[4], word_at(start + offset + 32))
            lanes[5] = mix(lanes[5], word_at(start + offset + 40))
            lanes[6] = mix(lanes[6], word_at(start + offset + 48))
            lanes[7] = mix(lanes[7], word_at(start + offset + 56))
            offset += 8 * LANES
        for lane in range(LANES):
            state = mix(state, lanes[lane])
    while count - offset >= 8:
        state = mix(state, word_at(start + offset))
        offset += 8
    word = 0
    while offset < count:
        word = word << 8 | <unsigned char>start[offset]
        offset += 1
    return mix(state, word)


cdef inline uint64_t word_at(const char* address) noexcept:
    cdef uint64_t word
    memcpy(&word, address, 8)
    return word


cdef uint64_t mix_axes(uint64_t state, Tensor tensor, const char* start, int axis) noexcept:
    cdef int64_t itemsize = tensor.dtype.itemsize, index
    if axis == tensor.dl.ndim:
        return mix_bytes(state, start, itemsize)
    cdef int64_t extent = tensor.dl.shape[axis], stride = tensor.dl.strides[axis]
    if stride == 1 and axis == tensor.dl.ndim - 1:
        return mix_bytes(state, start, extent * itemsize)
    for index in range(extent if stride else 1):
        state = mix_axes(state, tensor, start + index * stride * itemsize, axis + 1)
    return state


cdef uint64_t checksum_of(Tensor tensor) noexcept:
    """Of host memory only. For the GPU's the host would have to wait."""
    if tensor.extent.size == 0 or not on_host(tensor.dl.device):
        return 0
    cdef int64_t span = end_byte(tensor) - first_byte(tensor)
    if span == byte_count(tensor) or tensor.dtype.packed:
        return mix_bytes(1, first_byte(tensor), span)
    return mix_axes(1, tensor, <char*>tensor.dl.data, 0)


@cython.final
cdef class Watch:
    """Sees any change to host memory, and on the GPU the writes that torch counts."""

    def __init__(self, array: object) -> None:
        self.array, self.alias, self.checksum = array, array, checksum_of(read_operand(array, False))
        if adapter_for(array).name == "torch" and not array.is_inference():
            self.version = array._version

    cpdef bint saw_write(self) except -1:
        if self.version is not None and self.version != self.array._version:
            return True
        cdef Tensor tensor = read_operand(self.alias, False)
        cdef bint changed = checksum_of(tensor) != self.checksum
        recycle(tensor)
        return changed


cdef object holders_of_storage = None


def find_holder_count(torch: Any) -> Any:
    """torch's private count of who holds a storage if it means what we take it to, else False."""
    try:
        count = torch._C._storage_Use_Count
        with torch.inference_mode(False):
            probe = torch.empty(1, device="cpu")
            storage = probe.untyped_storage()
            alone = count(storage._cdata), probe._use_count()
            view = probe[:]
            return (*alone, count(storage._cdata), view._base._use_count()) == (2, 1, 3, 2) and count
    except (AttributeError, TypeError, RuntimeError):
        return False


cdef bint may_be_saved(object array) except -1:
    """Whether anything but Python holds this torch tensor, the one that it is a view of, or their memory."""
    global holders_of_storage
    if holders_of_storage is None:
        holders_of_storage = find_holder_count(sys.modules["torch"])
    if holders_of_storage is False or array._use_count() > 1:
        return True
    base, storage = array._base, array.untyped_storage()
    if base is None:
        return holders_of_storage(storage._cdata) > 2
    return holders_of_storage(storage._cdata) > 3 or base._use_count() > 2


cdef object torch_tensor_behind(object array):
    if type(array) is Tensor:
        return (<Tensor>array).origin if (<Tensor>array).source.name == "torch" else None
    return array if adapter_for(array).name == "torch" else None


cdef Watch watch_for_autograd(object array, object origin, object alias):
    """A Watch if this is host memory and a backward pass may yet read it, else None.

    `origin` is the torch tensor behind `array`. `alias` has the same memory, and may be quicker to read.
    """
    cdef Tensor tensor
    cdef Watch watch = None
    try:
        tensor = read_operand(alias, False)
    except BufferError:
        return None  # the function gets a copy
    if on_host(tensor.dl.device) and (byte_count(tensor) <= SMALL or may_be_saved(origin)):
        watch = Watch.__new__(Watch)
        watch.array, watch.alias, watch.checksum = array, alias, checksum_of(tensor)
    recycle(tensor)
    return watch


cpdef int mark_written(object array) except -1:
    """Tell the array's framework of a write that it did not make itself."""
    cdef Tensor tensor = read_operand(array, False)
    return tensor.source.mark_written(tensor)
