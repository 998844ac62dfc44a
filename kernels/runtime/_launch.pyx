"""Launching kernels on arrays from several frameworks: their arguments, and the order of their streams."""

cimport cython
from cpython.complex cimport PyComplex_AsCComplex, Py_complex
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.object cimport PyObject_TypeCheck, PyTypeObject
from libc.stdint cimport int64_t, uint64_t
from dlbridge cimport _postponed
from dlbridge._driver cimport Handle, check_status, cuda, enter_device, leave_device
from dlbridge._dtype cimport DType
from dlbridge._postponed cimport catch_up
from dlbridge._streams cimport Stream, capture_of, handle_of, order, same_stream
from dlbridge._tensor cimport Tensor, keep_for_its_stream, stream_of
from dlbridge.dlpack cimport kDLBool, kDLComplex, kDLFloat, kDLInt

import numpy

from dlbridge import tracing

cdef list listeners = tracing.listeners
cdef object NumPyScalar = numpy.generic


cdef object as_scalar(object value):
    """A Python or NumPy number as a plain bool, int, float or complex; None for anything else."""
    if type(value) is float or type(value) is int or type(value) is bool or type(value) is complex:
        return value
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        return float(value)
    if isinstance(value, complex):
        return complex(value)
    if PyObject_TypeCheck(value, <PyTypeObject*>NumPyScalar) and value.dtype.kind not in "mMSU":
        item = value.item()
        return None if isinstance(item, NumPyScalar) else as_scalar(item)
    return None


cdef int pack_integer(object scalar, DType dtype, Value* value) except -1:
    cdef int overflow = 0, bits = dtype.dl.bits
    cdef int64_t number = PyLong_AsLongLongAndOverflow(scalar, &overflow)
    cdef bint fits = not overflow
    if dtype.dl.code == kDLInt:
        fits = fits and (number >> (bits - 1) == 0 or number >> (bits - 1) == -1)
    elif overflow > 0 and bits == 64 and scalar.bit_length() == 64:
        number, fits = <int64_t><uint64_t>scalar, True
    else:
        fits = fits and number >= 0 and number >> (bits - 1) <= 1
    if not fits:
        raise ValueError(f"the scalar {scalar} is out of range for {dtype}; use a wider dtype")
    value.int64 = number  # a narrower type reads the low bytes: CUDA hosts are little-endian
    return 0


cdef int pack_scalar(object scalar, DType dtype, Value* value) except -1:
    cdef Py_complex number
    if dtype.dl.code == kDLBool:
        value.int64 = bool(scalar)
    elif dtype.dl.code != kDLFloat and dtype.dl.code != kDLComplex:
        pack_integer(scalar, dtype, value)
    else:
        if dtype.dl.code == kDLComplex:
            number = PyComplex_AsCComplex(scalar)
        else:
            number.real, number.imag = scalar, 0
        if dtype.dl.bits == (64 if dtype.dl.code == kDLComplex else 32):
            value.float32[0], value.float32[1] = <float>number.real, <float>number.imag
        else:
            value.float64[0], value.float64[1] = number.real, number.imag
    return 0


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class Schedule:
    """One call's stream, which has waited for the other arrays' streams."""

    cdef int launch(self, Handle function, const Geometry* geometry, void** arguments, str name) except -1:
        cdef Handle handle = handle_of(self.stream)
        cdef int status, pushed = enter_device(self.device_id)
        with nogil:  # a full launch queue blocks
            status = cuda.cuLaunchKernel(
                function, geometry.grid[0], geometry.grid[1], geometry.grid[2], geometry.block[0],
                geometry.block[1], geometry.block[2], geometry.shared_bytes, handle, arguments, NULL,
            )
        if pushed:
            leave_device(pushed)
        if status:
            check_status(status, f"launching {name}: cuLaunchKernel")
        if listeners:
            tracing.emit("launch", f"{name} on cuda:{self.device_id}, {self.stream}")
        return 0

    cdef int finish(self) except -1:
        """Make the other streams, and the pools of their arrays, wait for what was launched."""
        if self.others is not None:
            for other in self.others:
                order(self.stream, self.device_id, other, self.device_id, "after an op")
            for guest in self.guests:
                keep_for_its_stream(guest)
        return 0


cdef int join(Schedule plan, dict arrays_by_stream) except -1:
    """Follow a capturing stream if there is one, and wait for the rest."""
    if capture_of(plan.stream, plan.device_id) <= 0:
        for stream, tensor in arrays_by_stream.items():
            if capture_of(stream, plan.device_id) > 0:
                plan.stream, plan.lead, plan.redirected = stream, tensor, True
                plan.guests = [guest for guest in plan.guests if not same_stream(stream_of(guest), stream)]
                break
    plan.others = [stream for stream in arrays_by_stream if stream is not plan.stream]
    for other in plan.others:
        order(other, plan.device_id, plan.stream, plan.device_id, "before an op")
    return 0


cdef Schedule schedule(Tensor lead, list values):
    """Get ready to run on `lead`'s stream. Of `values`, the Tensors are the arrays in play."""
    cdef Schedule plan = Schedule.__new__(Schedule)
    cdef dict arrays_by_stream = None
    cdef Stream stream
    cdef Tensor tensor
    if _postponed.postponed:
        catch_up()
    plan.lead = lead
    plan.stream = stream_of(lead)
    plan.device_id = lead.dl.device.device_id
    for value in values:
        if type(value) is not Tensor:
            continue
        tensor = <Tensor>value
        if tensor.source is lead.source and tensor.fixed_stream is lead.fixed_stream:
            continue
        stream = stream_of(tensor)
        if same_stream(stream, plan.stream):
            continue
        if arrays_by_stream is None:
            arrays_by_stream, plan.guests = {}, []
        plan.guests.append(tensor)
        if not any([same_stream(stream, known) for known in arrays_by_stream]):
            arrays_by_stream[stream] = tensor
    if arrays_by_stream is not None:
        join(plan, arrays_by_stream)
    return plan
