"""The usual `concat` and `stack` on the host, with no plan: changing parts would need a new one at every call."""

from cpython.long cimport PyLong_AsLongAndOverflow
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport int64_t
from libc.string cimport memcpy
from dlbridge._empty cimport row_major_layout_of
from dlbridge._host_copy cimport copy_on_this_thread, copy_strided
from dlbridge._layout cimport MAX_NDIM
from dlbridge._tensor cimport Tensor, byte_count
from dlbridge._threads cimport parallel_for, workers_for
from dlbridge.gpu._ordering cimport empty_beside

from typing import Any

from dlbridge.kernels.graph.promotion import ARITHMETIC_DTYPES

cdef enum:
    LARGE = 512 << 10  # the bytes that are worth sharing among threads
    SHORT_ROW = 256

cdef frozenset DTYPES = ARITHMETIC_DTYPES

ctypedef struct Part:
    const char* source
    char* target
    int64_t length  # of a row, in items

# The parts and the result are matrices of one height, with a row for each index along the axes before the joined one.
ctypedef struct Job:
    Part* parts
    int64_t rows
    int64_t length
    int64_t itemsize


cdef void copy_part(void* shared, int64_t number, int worker) noexcept nogil:
    cdef const Job* job = <Job*>shared
    cdef const Part* part = &job.parts[number]
    cdef int64_t size = job.itemsize
    if job.rows == 1:
        memcpy(part.target, part.source, part.length * size)
    else:
        copy_on_this_thread(
            part.target, [job.length * size, size], part.source, [part.length * size, size], 2,
            [job.rows, part.length], size,
        )


cdef bint fits_beside(Tensor part, Tensor first, int along) noexcept:
    """Their extents may differ only along that axis."""
    if not (part.dtype is first.dtype and part.dl.ndim == first.dl.ndim and part.extent.row_major):
        return False
    for axis in range(first.dl.ndim):
        if axis != along and part.dl.shape[axis] != first.dl.shape[axis]:
            return False
    return True


cdef int fill(Tensor result, list values, Job* job) except -1:
    cdef Tensor tensor
    cdef Part part = Part(NULL, <char*>result.dl.data, 0)
    cdef int64_t number, count = 0, nbytes = 0
    for tensor in values:
        part.source, part.length = <char*>tensor.dl.data, tensor.extent.size // job.rows
        if byte_count(tensor) >= LARGE:
            copy_strided(
                part.target, [job.length, 1], part.source, [part.length, 1], 2, [job.rows, part.length], job.itemsize
            )
        elif part.length:
            job.parts[count] = part
            count, nbytes = count + 1, nbytes + byte_count(tensor)
        part.target += part.length * job.itemsize
    if nbytes >= LARGE:
        return parallel_for(copy_part, job, count, workers_for(min(count, 2 * nbytes // LARGE)))
    for number in range(count):
        copy_part(job, number, 0)
    return 0


def concat_on_host(list values not None, axis: Any) -> Tensor | None:
    return joined(values, axis, False)


def stack_on_host(list values not None, axis: Any) -> Tensor | None:
    return joined(values, axis, True)


cdef Tensor joined(list values, object axis, bint adds_axis):
    """None unless the parts are row-major arrays of one dtype that fit together. A plan has the refusals."""
    if type(axis) is not int or type(values[0]) is not Tensor:
        return None
    cdef Tensor part, first = <Tensor>values[0]
    cdef int position, overflow, ndim = first.dl.ndim + adds_axis
    cdef long along = PyLong_AsLongAndOverflow(axis, &overflow)
    if overflow or not -ndim <= along < ndim <= MAX_NDIM or first.dtype not in DTYPES:
        return None
    along += ndim if along < 0 else 0
    cdef int64_t extent = 0, size = 0, smallest = first.extent.size
    for value in values:
        if type(value) is not Tensor or not fits_beside(<Tensor>value, first, -1 if adds_axis else along):
            return None
        part = <Tensor>value
        extent, size = extent + (1 if adds_axis else part.dl.shape[along]), size + part.extent.size
        smallest = min(smallest, part.extent.size)
    if size == 0:
        return None
    cdef Job job = Job(NULL, 1, 0, first.dtype.itemsize)
    for position in range(along):
        job.rows *= first.dl.shape[position]
    job.length = size // job.rows
    if job.rows > 1 and size * job.itemsize >= LARGE and smallest * job.itemsize < job.rows * SHORT_ROW:
        return None  # a plan interleaves them in the cache
    cdef int64_t shape[MAX_NDIM]
    for position in range(ndim):
        shape[position] = extent if position == along else first.dl.shape[position - (adds_axis and position > along)]
    cdef Tensor result = empty_beside(first, row_major_layout_of(ndim, shape, first.dtype), None)
    job.parts = <Part*>PyMem_Malloc(len(values) * sizeof(Part))
    if job.parts == NULL:
        raise MemoryError()
    try:
        fill(result, values, &job)
    finally:
        PyMem_Free(job.parts)
    return result
