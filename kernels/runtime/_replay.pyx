"""A Plan, laid out so that running it takes no Python frame."""

cimport cython
from cpython.contextvars cimport PyContext_Copy, PyContext_Enter, PyContext_Exit
from cpython.object cimport PyObject
from dlbridge cimport _streams
from dlbridge._adapter cimport Adapter
from dlbridge._buffer cimport numpy_view
from dlbridge._device cimport on_cuda
from dlbridge._driver cimport Handle
from dlbridge._dtype cimport as_dtype
from dlbridge._layout cimport Layout
from dlbridge._tensor cimport Tensor, empty_beside, retain
from dlbridge.kernels.runtime._launch cimport Geometry, Schedule, Value, pack_scalar, schedule

import contextvars

import numpy

from dlbridge import registry, tracing

cdef extern from "Python.h":
    object PyObject_Vectorcall(object, PyObject**, size_t, PyObject*)
    PyObject** PySequence_Fast_ITEMS(object)

cdef enum:
    MAX_SLOTS = MAX_OPERANDS + MAX_RESULTS + 1
    MAX_ARGUMENTS = 256

cdef list listeners = tracing.listeners
# CUDA does not warn about division by zero and its like, so neither does the CPU. NumPy keeps its error
# state in a context variable, and entering a ready-made context costs far less than numpy.errstate.
cdef object QUIET = contextvars.Context()
QUIET.run(numpy.seterr, all="ignore")


@cython.final
cdef class Step:
    """One kernel launch."""

    cdef str name
    cdef Handle function
    cdef Geometry geometry
    cdef tuple arguments  # a slot's number, or bytes to pass by value

    def __cinit__(self, launch, int slots):
        self.name = launch.name
        self.function = launch.function
        self.geometry.grid = launch.grid
        self.geometry.block = launch.block
        self.geometry.shared_bytes = launch.shared_bytes
        self.arguments = tuple([
            item if type(item) is bytes else range(slots)[item.number] for item in launch.arguments
        ])
        if len(self.arguments) > MAX_ARGUMENTS:
            raise ValueError(f"{self.name} has {len(self.arguments)} arguments; the limit is {<int>MAX_ARGUMENTS}")

    cdef int run(self, Schedule plan, Value* slots) except -1:
        cdef void* arguments[MAX_ARGUMENTS]
        cdef int position = 0
        for item in self.arguments:
            arguments[position] = <void*><char*><bytes>item if type(item) is bytes else <void*>&slots[<int>item]
            position += 1
        return plan.launch(self.function, &self.geometry, arguments, self.name)


cdef object deliver(Tensor result, Adapter framework, bint captured):
    if result.source is framework and result.fixed_stream is None:
        return result.origin
    retain(result)
    if framework.accepts is None:
        return result
    return registry.services["conversion"].convert(
        result, framework.name, copy=None, stream=_streams.UNORDERED if captured else None
    )


cdef object host_view(object value):
    if type(value) is not Tensor:
        return value
    cdef Tensor tensor = <Tensor>value
    if tensor.mirrors_origin:
        return tensor.origin
    return numpy_view(&tensor.dl, tensor.dtype, tensor.readonly, tensor.owner)


@cython.final
cdef class Replay:
    def __cinit__(self, str name, plan, int operand_count):
        if len(plan.results) > MAX_RESULTS:
            raise ValueError(f"{name} has {len(plan.results)} results; the limit is {<int>MAX_RESULTS}")
        self.name = name
        self.results = tuple([<Layout?>layout for layout in plan.results])
        self.scalar_dtypes = tuple([
            as_dtype(plan.scalar_dtypes[slot]) if slot in plan.scalar_dtypes else None
            for slot in range(operand_count)
        ])
        self.launches = tuple([Step(launch, operand_count + len(self.results) + 1) for launch in plan.launches])
        if plan.workspace_bytes:
            self.workspace = Layout((plan.workspace_bytes,), (1,), as_dtype("uint8"))
        self.host = plan.host
        # NumPy deprecates a positional `out` for some ufuncs.
        self.host_keywords = ("out",) if isinstance(plan.host, numpy.ufunc) and len(self.results) == 1 else ()
        self.composite = plan.composite
        self.in_place = plan.in_place
        self.returns_tuple = plan.returns_tuple or len(self.results) > 1

    cdef object run(self, list values, Tensor lead, Adapter framework, bint has_out):
        """`values` holds the operands, and `out` if there is one. Returns the results, or None with `out`."""
        cdef Value slots[MAX_SLOTS]
        cdef Py_ssize_t slot, operand_count = len(self.scalar_dtypes)
        cdef Schedule plan = None
        cdef Tensor workspace
        for slot in range(operand_count):
            if self.scalar_dtypes[slot] is not None:
                pack_scalar(values[slot], self.scalar_dtypes[slot], &slots[slot])
        if on_cuda(lead.dl.device):
            plan = schedule(lead, values)
            lead = plan.lead
        if has_out:
            (<Tensor>values[operand_count]).source.mark_written(<Tensor>values[operand_count])
        else:
            for layout in self.results:
                values.append(empty_beside(lead, <Layout>layout, None if plan is None else plan.stream))

        if plan is None:
            run_on_host(self, values)
        else:
            for slot in range(len(values)):
                if type(values[slot]) is Tensor:
                    slots[slot].pointer = (<Tensor>values[slot]).dl.data
            if self.workspace is not None:
                workspace = empty_beside(lead, self.workspace, plan.stream)
                slots[len(values)].pointer = workspace.dl.data
            try:
                for step in self.launches:
                    (<Step>step).run(plan, slots)
            finally:
                plan.finish()

        if has_out:
            return None
        cdef bint captured = plan is not None and plan.redirected
        if not self.returns_tuple:
            return deliver(<Tensor>values[operand_count], framework, captured)
        return tuple([deliver(<Tensor>result, framework, captured) for result in values[operand_count:]])


cdef int run_on_host(Replay replay, list values) except -1:
    if replay.host is None:
        return 0
    cdef list views = [host_view(value) for value in values]
    cdef Py_ssize_t keywords = len(replay.host_keywords)
    context = PyContext_Copy(QUIET)
    PyContext_Enter(context)
    try:
        PyObject_Vectorcall(
            replay.host, PySequence_Fast_ITEMS(views), len(views) - keywords,
            <PyObject*>replay.host_keywords if keywords else NULL,
        )
    finally:
        PyContext_Exit(context)
    if listeners:
        tracing.emit("launch", f"{replay.name} on cpu")
    return 0
