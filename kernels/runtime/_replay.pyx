"""A Plan, laid out so that running it takes no Python frame."""

cimport cython
from cpython.contextvars cimport PyContext_Copy, PyContext_Enter, PyContext_Exit
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.object cimport PyObject
from libc.stdint cimport int64_t
from libc.string cimport memcmp
from dlbridge._adapter cimport Adapter
from dlbridge._buffer cimport numpy_view
from dlbridge._device cimport on_cuda
from dlbridge._dtype cimport as_dtype
from dlbridge._layout cimport Layout
from dlbridge._tensor cimport STANDALONE, Tensor, derive, retain, seal
from dlbridge.dlpack cimport DLDevice, DLTensor, kDLCPU
from dlbridge.gpu cimport _streams
from dlbridge.gpu._driver_table cimport Handle
from dlbridge.gpu._ordering cimport CallStreams, empty_beside, join_streams
from dlbridge.kernels.runtime._launch cimport Argument, Geometry, launch_kernel, pack_scalar

import contextvars
from typing import Any

import numpy

from dlbridge import tracing
from dlbridge._convert import convert

cdef extern from "Python.h":
    object PyObject_Vectorcall(object, PyObject**, size_t, PyObject*)
    PyObject** PySequence_Fast_ITEMS(object)

cdef extern from "<fenv.h>":
    ctypedef int fexcept_t
    int FE_ALL_EXCEPT
    int fegetexceptflag(fexcept_t*, int)
    int fesetexceptflag(const fexcept_t*, int)

cdef enum:
    STACK_SLOTS = 64
    MAX_ARGUMENTS = 256

cdef list listeners = tracing.listeners
cdef object GET_ATTRIBUTE = getattr, GET_ITEM = dict.get
# CUDA does not warn about division by zero and its like, so neither does the CPU. NumPy keeps its error
# state in a context variable, and entering a ready-made context costs far less than numpy.errstate.
cdef object QUIET = contextvars.Context()
QUIET.run(numpy.seterr, all="ignore")


cdef class HostStep:
    """Work on the CPU that is run from compiled code."""

    cdef int run(self, const Argument* slots) except -1:
        raise NotImplementedError


cdef class Binding:
    """A Derivative, bound to one framework's autodiff."""

    cdef object record(self, tuple operands, object device, object outputs):
        """Unless there are `outputs`, the call has yet to run, and `device` is where if some operand is elsewhere."""
        raise NotImplementedError


@cython.final
cdef class KernelLaunch:
    cdef str name
    cdef Handle function
    cdef Geometry geometry
    cdef tuple arguments  # a slot's number, that and an offset, or bytes to pass by value

    def __cinit__(self, launch: Any, int slots) -> None:
        self.name = launch.name
        self.function = launch.function
        self.geometry.grid = launch.grid
        self.geometry.block = launch.block
        self.arguments = tuple([
            item if type(item) is bytes else tuple(item) if item.offset else range(slots)[item.number]
            for item in launch.arguments
        ])
        if len(self.arguments) > MAX_ARGUMENTS:
            raise ValueError(f"{self.name} has {len(self.arguments)} arguments; the limit is {<int>MAX_ARGUMENTS}")

    cdef int run(self, CallStreams streams, Argument* slots) except -1:
        cdef void* arguments[MAX_ARGUMENTS]
        cdef char* moved[MAX_ARGUMENTS]
        cdef int position = 0
        for item in self.arguments:
            if type(item) is bytes:
                arguments[position] = <char*><bytes>item
            elif type(item) is tuple:
                moved[position] = <char*>slots[<int>(<tuple>item)[0]].pointer + <Py_ssize_t>(<tuple>item)[1]
                arguments[position] = &moved[position]
            else:
                arguments[position] = &slots[<int>item]
            position += 1
        return launch_kernel(streams, self.function, &self.geometry, arguments, self.name)


@cython.final
cdef class Delegate:
    cdef object function
    cdef tuple arrays  # for each, a slot's number, an offset and a Layout

    def __cinit__(self, delegation: Any) -> None:
        self.function = delegation.function
        self.arrays = tuple([(*slot, <Layout?>layout) for slot, layout in delegation.arrays])


cdef Tensor tensor_inside(Tensor whole, Layout layout, Py_ssize_t offset):
    cdef Tensor part = derive(whole, layout.ndim)
    cdef int position
    for position in range(2 * layout.ndim):
        part.dl.shape[position] = layout.axes[position]  # and the strides
    part.dl.data = <char*>whole.dl.data + offset
    part.dtype = layout.dtype
    seal(part)
    return part


cdef object array_inside(Tensor whole, Layout layout, Py_ssize_t offset):
    if whole.mirrors_origin and offset == 0 and describes(layout, whole):
        return whole.origin
    cdef DLTensor part
    part.data = <char*>whole.dl.data + offset if layout.nbytes else NULL
    part.ndim, part.shape, part.strides = layout.ndim, layout.axes, layout.axes + layout.ndim
    return numpy_view(&part, layout.dtype, False, whole.owner)


cdef inline bint describes(Layout layout, Tensor tensor) noexcept:
    return (
        layout.dtype is tensor.dtype
        and layout.ndim == tensor.dl.ndim
        and memcmp(layout.axes, tensor.dl.shape, 2 * layout.ndim * sizeof(int64_t)) == 0
    )


cdef object deliver(Tensor result, Adapter framework, bint captured):
    if result.source is framework and result.fixed_stream is None:
        return result.origin
    retain(result)
    if framework.accepts is None:
        return result
    return convert(
        result, framework.name, copy=None, stream=_streams.UNORDERED if captured else None
    )


cpdef bint reads_hold(list reads, object equal) except -1:
    """Whether each read gives the very object that it gave, or one that is `equal`, if that is not None."""
    cdef tuple each
    try:
        for each in reads:
            read, owner, key, seen = each
            if read is GET_ITEM:
                current = (<dict>owner).get(key)
            else:
                current = getattr(owner, key) if read is GET_ATTRIBUTE else read(owner, key)
            if current is not seen and (equal is None or not equal(current, seen)):
                return False
    except Exception:  # deleted since: a new trace will report it, if it matters
        return False
    return True


@cython.final
cdef class Replay:
    def __cinit__(self, str name, plan: Any, int operand_count) -> None:
        self.name = name
        self.operand_count = operand_count
        self.results = tuple([<Layout?>layout for layout in plan.results])
        self.constants, self.steps, self.derived = plan.arithmetic
        self.scalar_dtypes = tuple([
            as_dtype(plan.scalar_dtypes[slot]) if slot in plan.scalar_dtypes else None
            for slot in range(operand_count + len(self.derived))
        ])
        self.has_scalars = bool(plan.scalar_dtypes)
        self.launches = tuple([
            KernelLaunch(each, len(self.scalar_dtypes) + len(self.results) + 1) if hasattr(each, "grid")
            else each if isinstance(each, HostStep) else Delegate(each)
            for each in plan.launches
        ])
        if plan.workspace_bytes:
            self.workspace = Layout((plan.workspace_bytes,), (1,), as_dtype("uint8"))
        self.composite = plan.composite
        self.derivative = plan.derivative
        self.in_place = frozenset(plan.in_place)
        self.returns_tuple = plan.returns_tuple or len(self.results) > 1
        self.captures = plan.captures
        self.reads = [] if plan.captures is None else plan.captures.reads

    cdef bint is_current(self) except -1:
        """Whether what the plan captured is as it was. The usual answer takes no Python frame."""
        return self.reads is not None and (reads_hold(self.reads, None) or self.captures.unchanged())

    cdef object run(self, list values, Tensor lead, Adapter framework, bint has_out):
        """`values` holds the operands, and then each `out`. Returns the results, or None if there is an `out`."""
        cdef Argument on_stack[STACK_SLOTS]
        cdef Py_ssize_t slot_count = len(self.scalar_dtypes) + len(self.results) + 1
        if self.derived:
            values[self.operand_count:self.operand_count] = derived_scalars(self, values)
        if slot_count <= STACK_SLOTS:
            return run_in(self, on_stack, values, lead, framework, has_out)
        cdef Argument* on_heap = <Argument*>PyMem_Malloc(slot_count * sizeof(Argument))
        if on_heap == NULL:
            raise MemoryError()
        try:
            return run_in(self, on_heap, values, lead, framework, has_out)
        finally:
            PyMem_Free(on_heap)


cdef list derived_scalars(Replay replay, list values):
    cdef list numbers = values[:replay.operand_count]
    cdef tuple step, of
    numbers.extend(replay.constants)
    for step in replay.steps:
        function, of = step
        numbers.append(function(numbers[of[0]]) if len(of) == 1 else function(numbers[of[0]], numbers[of[1]]))
    return [numbers[position] for position in replay.derived]


cdef int pack_scalars(Replay replay, list values, Argument* slots) except -1:
    cdef Py_ssize_t slot
    for slot in range(len(replay.scalar_dtypes)):
        if replay.scalar_dtypes[slot] is not None:
            try:
                pack_scalar(values[slot], replay.scalar_dtypes[slot], &slots[slot])
            except TypeError:
                kind = type(values[slot]).__name__
                raise TypeError(
                    f"a power of {replay.name}'s scalar arguments came out as a {kind}, where it is used as "
                    f"{replay.scalar_dtypes[slot]}; pass the base as a {kind}"
                ) from None
    return 0


cdef inline object run_in(Replay replay, Argument* slots, list values, Tensor lead, Adapter framework, bint has_out):
    cdef Py_ssize_t slot, first_result = len(replay.scalar_dtypes)
    cdef CallStreams streams = None
    cdef fexcept_t flags
    if not on_cuda(lead.dl.device):
        fegetexceptflag(&flags, FE_ALL_EXCEPT)  # narrowing a scalar may raise one too
    if replay.has_scalars:
        pack_scalars(replay, values, slots)
    if on_cuda(lead.dl.device):
        streams = join_streams(lead, values)
        lead = streams.lead
    if has_out:
        for slot in range(first_result, len(values)):
            (<Tensor>values[slot]).source.mark_written(<Tensor>values[slot])
    else:
        for layout in replay.results:
            values.append(empty_beside(lead, <Layout>layout, None if streams is None else streams.stream))
    for slot in range(len(values)):
        if type(values[slot]) is Tensor:
            slots[slot].pointer = (<Tensor>values[slot]).dl.data
    if streams is None:
        run_on_host(replay, values, slots, flags)
    else:
        run_on_gpu(replay, values, slots, streams)
    if has_out:
        return None
    cdef bint captured = streams is not None and streams.redirected
    if not replay.returns_tuple:
        return deliver(<Tensor>values[first_result], framework, captured)
    return tuple([
        deliver(<Tensor>values[first_result + slot], framework, captured) for slot in range(len(replay.results))
    ])


cdef int run_on_gpu(Replay replay, list values, Argument* slots, CallStreams streams) except -1:
    if replay.workspace is not None:
        values.append(empty_beside(streams.lead, replay.workspace, streams.stream))
        slots[len(values) - 1].pointer = (<Tensor>values[-1]).dl.data
    try:
        for step in replay.launches:
            if type(step) is KernelLaunch:
                (<KernelLaunch>step).run(streams, slots)
            else:
                delegate(<Delegate>step, values, streams)
    finally:
        streams.finish()
    return 0


cdef int delegate(Delegate step, list values, CallStreams streams) except -1:
    cdef Tensor part
    cdef list arrays = []
    for number, offset, layout in step.arrays:
        retain(<Tensor>values[number])
        part = tensor_inside(<Tensor>values[number], layout, offset)
        # Whichever stream it came from, this is the one on which it is ready now.
        if part.source is not streams.lead.source or part.fixed_stream is not streams.lead.fixed_stream:
            part.fixed_stream = streams.stream
        arrays.append(part)
    step.function(*arrays)
    return 0


cdef int run_on_host(Replay replay, list values, Argument* slots, fexcept_t flags_before) except -1:
    cdef fexcept_t flags
    if replay.workspace is not None:
        values.append(STANDALONE.empty(replay.workspace, DLDevice(kDLCPU, 0), None))
        slots[len(values) - 1].pointer = (<Tensor>values[-1]).dl.data
    try:
        for step in replay.launches:
            if type(step) is Delegate:
                delegate_on_host(<Delegate>step, values)
            else:
                (<HostStep>step).run(slots)
    finally:
        fegetexceptflag(&flags, FE_ALL_EXCEPT)
        if memcmp(&flags, &flags_before, sizeof(flags)):  # setting them is slow
            fesetexceptflag(&flags_before, FE_ALL_EXCEPT)
    if listeners and replay.launches:
        tracing.emit("launch", f"{replay.name} on cpu")
    return 0


cdef int delegate_on_host(Delegate step, list values) except -1:
    cdef list arrays = [
        array_inside(<Tensor>values[<Py_ssize_t>number], <Layout>layout, offset)
        for number, offset, layout in step.arrays
    ]
    context = PyContext_Copy(QUIET)
    PyContext_Enter(context)
    try:
        PyObject_Vectorcall(step.function, PySequence_Fast_ITEMS(arrays), len(arrays), NULL)
    finally:
        PyContext_Exit(context)
    return 0
