# Built-in functions are called faster than Cython's own kind.
# cython: binding=False, embedsignature=True, embedsignature.format=clinic
"""`empty`: new memory beside an array, for a kernel to write to."""

cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.string cimport memcmp
from dlbridge._adapter cimport Adapter
from dlbridge._buffer cimport new_ndarray
from dlbridge._convert cimport pause_watcher, resume_watcher, share, target_like
from dlbridge._device cimport on_cuda, on_host
from dlbridge._dtype cimport DType, as_dtype, dtype_from_numpy
from dlbridge._layout cimport MAX_NDIM, Layout, check_ndim, scaled_tuple
from dlbridge._lookup cimport adapter_for, read_operand
from dlbridge._tensor cimport Tensor, recycle, retain, stream_of
from dlbridge.dlpack cimport DLTensor
from dlbridge.gpu cimport _postponed
from dlbridge.gpu._ordering cimport empty_beside
from dlbridge.gpu._postponed cimport catch_up

from collections.abc import Sequence
from typing import Any

import numpy

cnp.import_array()

cdef enum:
    RECENT_BITS = 6

cdef list recent = [None] * (1 << RECENT_BITS)  # Layouts, which cost as much to make as a small array


def empty(shape: int | Sequence[int], *, like: object, dtype: object = None) -> Any:
    """An uninitialized row-major array of the framework and device of `like`, and by default of its dtype."""
    watcher = pause_watcher()
    try:
        return allocate(shape, like, dtype)
    finally:
        resume_watcher(watcher)


cdef Layout row_major_layout(object shape, DType dtype):
    cdef tuple extents = shape if type(shape) is tuple else tuple(shape) if numpy.iterable(shape) else (shape,)
    cdef int64_t numbers[MAX_NDIM]
    cdef int axis
    check_ndim(len(extents))
    for axis in range(len(extents)):
        numbers[axis] = <Py_ssize_t>extents[axis]
        if numbers[axis] < 0:
            raise ValueError(f"shape {extents} has a negative extent")
    return row_major_layout_of(len(extents), numbers, dtype)


cdef Layout row_major_layout_of(int ndim, const int64_t* shape, DType dtype):
    cdef size_t mixed = <size_t><void*>dtype >> 4
    cdef int axis
    for axis in range(ndim):
        mixed = (mixed + <size_t>shape[axis]) * 0x9E3779B97F4A7C15ULL
    cdef Layout layout = <Layout>recent[mixed >> (64 - RECENT_BITS)]
    if layout is None or layout.dtype is not dtype or layout.ndim != ndim or memcmp(layout.axes, shape, 8 * ndim):
        layout = recent[mixed >> (64 - RECENT_BITS)] = Layout.__new__(Layout, scaled_tuple(ndim, shape, 1), None, dtype)
    return layout


cdef object allocate(object shape, object like, object dtype):
    cdef Layout layout
    cdef DLTensor axes
    if dtype is None and type(like) is cnp.ndarray and cnp.PyArray_ISNOTSWAPPED(<cnp.ndarray>like):
        # Reading `like` and describing the result would take as long as NumPy's whole call.
        layout = row_major_layout(shape, dtype_from_numpy(<object>cnp.PyArray_DESCR(<cnp.ndarray>like)))
        axes.ndim, axes.shape, axes.strides = layout.ndim, layout.axes, layout.axes + layout.ndim
        return new_ndarray(&axes, layout.dtype, NULL, 0)
    cdef Adapter source = adapter_for(like)
    cdef Adapter target = source if source.accepts is not None else target_like(like)
    cdef bint may_load = source is not target and hasattr(source, "sample")
    cdef Tensor model = read_operand(source.sample(like) if may_load else like, True)
    cdef bint on_gpu = on_cuda(model.dl.device)
    if not (on_gpu or on_host(model.dl.device)):
        raise BufferError(f"dlbridge cannot allocate on {model.device}; let its own framework do it")
    layout = row_major_layout(shape, model.dtype if dtype is None else as_dtype(dtype))
    if on_gpu and _postponed.postponed:
        catch_up()
    cdef Tensor tensor = empty_beside(model, layout, stream_of(model) if on_gpu else None)
    if tensor.source is target and tensor.fixed_stream is None:
        array = tensor.origin
        recycle(tensor)
        recycle(model)
        return array
    retain(tensor)
    array = share(tensor, target, None, None, None, False)
    return target.place(array, None, like) if target.immutable else array
