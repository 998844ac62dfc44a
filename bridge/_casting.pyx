# distutils: extra_compile_args = -fopenmp-simd -fpeel-loops
"""The `dtype=` of a conversion: which dtype each array gets, and a cast that no integer overflows."""

from libc.stdint cimport int64_t, uint8_t, uintptr_t
from dlbridge._copying cimport choose_strides, empty_as
from dlbridge._device cimport on_cuda, on_host
from dlbridge._dtype cimport DType, as_dtype
from dlbridge._layout cimport MAX_NDIM
from dlbridge._lookup cimport read_operand
from dlbridge._tensor cimport Source, Tensor, byte_count, summary
from dlbridge._threads cimport parallel_for, workers_for
from dlbridge.dlpack cimport DLDataType, DLDevice, kDLCPU, kDLCUDA, kDLFloat, kDLInt, kDLUInt
from dlbridge.gpu._streams cimport Stream

from collections.abc import Mapping

from dlbridge import registry, tracing
from dlbridge._dtype import KINDS
from dlbridge.errors import UnfitValueError

cdef extern from "narrowing.h" nogil:
    bint narrow(const void* source, void* target, int64_t count, bint streams, uint8_t code)

cdef enum:
    CHUNK = 1 << 14  # elements
    CHUNKS_PER_THREAD = 4
    STREAMED_FROM = 3 << 20  # elements; with its source, such a result would not stay in the cache for its reader

cdef object ops = registry.ops, assign = None
cdef list listeners = tracing.listeners
cdef dict NARROWER = {"int64": as_dtype("int32"), "uint64": as_dtype("uint32")}


cdef object parse_dtypes(object dtype):
    """A DType, or a dict of them by the name or kind of dtype that each replaces."""
    if type(dtype) is str or not (type(dtype) is dict or isinstance(dtype, Mapping)):
        return as_dtype(dtype)
    return {parse_key(key): as_dtype(value) for key, value in dtype.items()}


cdef str parse_key(object key):
    try:
        return key if type(key) is str and key in KINDS else as_dtype(key).name
    except TypeError:
        raise TypeError(f"{key!r} is neither a dtype nor one of the kinds {', '.join(map(repr, KINDS))}") from None


cdef DType chosen_dtype(object dtypes, DType own):
    if type(dtypes) is DType:
        return <DType>dtypes
    if own.name in <dict>dtypes:
        return (<dict>dtypes)[own.name]
    cdef tuple narrowest = None
    for key, dtype in (<dict>dtypes).items():
        kinds = KINDS.get(key, ())
        if own.kind in kinds and (narrowest is None or len(kinds) < len(narrowest)):
            chosen, narrowest = dtype, kinds
    return own if narrowest is None else chosen


cdef inline bint is_integer(DType dtype) noexcept:
    return dtype.dl.code == kDLInt or dtype.dl.code == kDLUInt


cdef tuple limits_of(DType dtype):
    count = <object>1 << dtype.dl.bits
    return (-(count >> 1), (count >> 1) - 1) if dtype.dl.code == kDLInt else (0, count - 1)


cdef int check_fit(Tensor tensor, DType dtype) except -1:
    """On a GPU the host waits for the answer."""
    lowest, highest = limits_of(dtype)
    if is_integer(tensor.dtype):
        own_lowest, own_highest = limits_of(tensor.dtype)
        extremes = [ops.min] * (own_lowest < lowest) + [ops.max] * (own_highest > highest)
    elif tensor.dtype.kind == "float":
        extremes = [ops.min, ops.max]
        if tensor.dtype.itemsize == 1:  # no op computes on it
            tensor = ops.astype(tensor, "float32")
    else:
        return 0
    for extreme in extremes:
        value = extreme(tensor).item()
        if not lowest - 1 < value < highest + 1:
            raise UnfitValueError(
                f"the value {value} does not fit in {dtype}",
                "clip the values, or use a wider dtype" if value == value else "replace the NaNs first",
            )
    return 0


cdef struct Narrowing:
    const char* source
    char* target
    int64_t size
    uint8_t code
    bint overflows


cdef void narrow_chunk(void* job, int64_t chunk, int worker) noexcept nogil:
    cdef Narrowing* work = <Narrowing*>job
    cdef int64_t start = chunk * CHUNK, count = min(work.size - start, <int64_t>CHUNK)
    if not narrow(work.source + 8 * start, work.target + 4 * start, count, work.size >= STREAMED_FROM, work.code):
        work.overflows = True


cdef bint narrowed_in_one_pass(Tensor tensor, Tensor copy) except -1:
    """For host tensors of the same dense layout. False if that is not the cast, or if some integers do not fit."""
    cdef DLDataType wider = tensor.dtype.dl, narrower = copy.dtype.dl
    cdef Narrowing work = Narrowing(<char*>tensor.dl.data, <char*>copy.dl.data, tensor.extent.size, wider.code, False)
    if not (
        work.code == narrower.code and work.code in (kDLInt, kDLUInt, kDLFloat) and <uintptr_t>work.source % 8 == 0
        and wider.bits == 64 and narrower.bits == 32 and wider.lanes == narrower.lanes == 1
    ):
        return False
    cdef int64_t chunks = (work.size + CHUNK - 1) // CHUNK
    if chunks == 1:
        narrow_chunk(&work, 0, 0)
    else:
        parallel_for(narrow_chunk, &work, chunks, workers_for(chunks // CHUNKS_PER_THREAD))
    return not work.overflows


cdef Tensor cast(Tensor tensor, DType dtype, bint row_major, Source allocator, Stream stream):
    """A copy on the same device. Unless `row_major`, it keeps the order of dense axes."""
    global assign
    cdef bint host = on_host(tensor.dl.device)
    if not (host or on_cuda(tensor.dl.device)):
        raise BufferError(f"dlbridge cannot cast memory on {tensor.device}; let its own framework do it")
    cdef int64_t strides[MAX_NDIM]
    cdef bint reorders = choose_strides(tensor, "C" if row_major else None, strides)
    cdef DLDevice place = DLDevice(kDLCPU, 0) if host else DLDevice(kDLCUDA, tensor.dl.device.device_id)
    cdef Tensor copy = empty_as(tensor, dtype, strides, place, allocator, stream)
    if not (host and not reorders and tensor.extent.size and narrowed_in_one_pass(tensor, copy)):
        if is_integer(dtype) and tensor.extent.size:
            check_fit(tensor, dtype)
        assign = assign or ops.assign
        assign(tensor, copy)
    if listeners:
        tracing.emit("copy", f"{summary(tensor)} to {dtype}", byte_count(copy), f"it is asked for as {dtype}")
    return copy


cpdef object narrow_integers(object array):
    """For a framework with no 64-bit dtypes: 64-bit integers as a Tensor of 32-bit ones, and any other as it is."""
    cdef Tensor tensor = read_operand(array, True)
    dtype = NARROWER.get(tensor.dtype.name)
    try:
        return array if dtype is None else cast(tensor, dtype, False, None, None)
    except UnfitValueError as error:
        raise UnfitValueError(
            f"{error.cause}, the widest that JAX has now", "turn on jax_enable_x64, or clip the values"
        ) from None


def narrower_dtype(DType dtype not None) -> DType:
    """What `narrow_integers` makes of it."""
    return NARROWER.get(dtype.name, dtype)
