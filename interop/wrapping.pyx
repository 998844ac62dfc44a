"""`wrap`: a function written for one framework, made callable with the arrays of any."""

cimport cython
from dlbridge cimport _lookup
from dlbridge._adapter cimport Adapter
from dlbridge._device cimport on_cuda
from dlbridge._driver cimport enter_device, leave_device
from dlbridge._lookup cimport adapter_for, adapter_named, is_known_array, read_operand
from dlbridge._streams cimport Stream, order, same_stream
from dlbridge._tensor cimport Tensor, stream_of
from dlbridge.interop._convert cimport share
from dlbridge.kernels._launch cimport as_scalar

import contextlib
import copy as copying
import functools
import numbers
import types

import numpy

from dlbridge import registry
from dlbridge.interop._buffers import BufferAdapter

cdef extern from "Python.h":
    int Py_EnterRecursiveCall(const char*) except *
    void Py_LeaveRecursiveCall()

cdef tuple NOT_ARRAYS = (numpy.generic, bytes, numbers.Number)  # though an op would take them


cdef bint is_array(object value) except -1:
    if is_known_array(value):
        return True
    if value is None or type(value) is float or type(value) is int or type(value) is str:
        return False
    if not isinstance(adapter_for(value), BufferAdapter):
        return True
    return not isinstance(value, NOT_ARRAYS) and registry.services["is_operand"](value)


cdef bint is_numpy_number(object value) except -1:
    return isinstance(value, numpy.generic) and as_scalar(value) is not None


cdef bint needs_gradient(object array) except -1:
    return adapter_for(array).name == "torch" and read_operand(array, True).needs_gradient


cdef class Visitor:
    """Rebuilds nested tuples, lists and dicts with each array replaced."""

    cdef bint wants_scalars  # NumPy's, which its functions return in place of 0-d arrays
    cdef bint copies_containers

    cdef object replace(self, object array):
        raise NotImplementedError

    cdef object visit(self, object value):
        if not isinstance(value, (tuple, list, dict)):
            if is_array(value) or (self.wants_scalars and is_numpy_number(value)):
                return self.replace(value)
            return value
        Py_EnterRecursiveCall(" in a wrapped function's arguments or results")
        try:
            return self.visit_container(value)
        finally:
            Py_LeaveRecursiveCall()

    cdef object visit_container(self, object container):
        """One with nothing to replace is passed on as it is, so that the function can fill it."""
        cdef list items = []
        cdef bint changed = False
        for item in container.values() if isinstance(container, dict) else container:
            items.append(self.visit(item))
            changed = changed or items[len(items) - 1] is not item
        if not (changed or self.copies_containers):
            return container
        if type(container) is tuple:
            return tuple(items)
        if isinstance(container, dict):
            rebuilt = copying.copy(container)
            rebuilt.update(zip(container, items))
            return rebuilt
        return container._make(items) if hasattr(container, "_make") else type(container)(items)


@cython.final
cdef class Mapper(Visitor):
    cdef object function

    cdef object replace(self, object array):
        return self.function(array)


def map_arrays(function, value, *, bint copies_containers=False):
    cdef Mapper mapper = Mapper.__new__(Mapper)
    mapper.function, mapper.copies_containers = function, copies_containers
    return mapper.visit(value)


def arrays_in(value):
    found = []
    map_arrays(lambda array: found.append(array) or array, value)
    return found


@cython.final
cdef class Converter(Visitor):
    cdef Adapter target
    cdef object copy

    cdef object replace(self, object array):
        try:
            return share(array, self.target, self.copy, None, None, False)
        except BufferError:
            # A copy would hide the function's writes from the caller, unless there can be none.
            if self.copy is not False or not (self.target.immutable or adapter_for(array).read(array, None).readonly):
                raise
        return share(array, self.target, None, None, None, False)


cdef Converter converter(Adapter target, object copy, bint wants_scalars):
    cdef Converter made = Converter.__new__(Converter)
    made.target, made.copy, made.wants_scalars = target, copy, wants_scalars
    return made


@contextlib.contextmanager
def on_stream(Adapter framework, Stream stream, int device_id):
    """Make `stream` the framework's current one. Its own stream is ordered before and after."""
    cdef Stream own = framework.stream_on(device_id)
    order(own, device_id, stream, device_id, f"{framework.name} changes stream")
    try:
        with framework.using_stream(stream, device_id) as borrowed:
            yield borrowed
    finally:
        order(stream, device_id, own, device_id, f"{framework.name} returns to its stream")


@cython.final
cdef class Wrapped:
    """What `wrap` returns."""

    cdef dict __dict__
    cdef object __weakref__
    cdef readonly object function
    cdef readonly str framework
    cdef readonly object backward
    cdef readonly object copy

    def __init__(self, function, str framework not None, backward=None, copy=False):
        if not callable(function) or not (backward is None or callable(backward)):
            raise TypeError(f"wrap takes functions, not {backward if callable(function) else function!r}")
        if framework not in registry.frameworks:
            adapter_named(framework)  # an unknown name fails now; a built-in one is imported at the first call
        self.function, self.framework, self.backward, self.copy = function, framework, backward, copy
        functools.update_wrapper(self, function, updated=())

    def __get__(self, instance, owner):
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self):
        if registry.is_importable(self):
            return self.__qualname__
        return Wrapped, (self.function, self.framework, self.backward, self.copy)

    def __repr__(self):
        return f"<{self.function!r}, wrapped for {self.framework}>"

    def __call__(self, *args, **kwargs):
        lead = args[0] if args and is_array(args[0]) else next(iter(arrays_in((args, kwargs))), None)
        if lead is None:
            return self.function(*args, **kwargs)
        if self.backward is not None and any([needs_gradient(array) for array in arrays_in((args, kwargs))]):
            from dlbridge.interop.torch_wrapped import record_wrapped  # it imports torch
            return record_wrapped(self, args, kwargs)
        cdef Adapter caller = adapter_for(lead)
        if caller.accepts is None:
            caller = _lookup.TENSOR_ADAPTER
        return self.run(self.function, args, kwargs, lead, caller)

    cpdef object run(self, object function, tuple args, dict kwargs, object lead, Adapter caller):
        """Call `function` on the device and stream of the array `lead`, and give `caller` the results."""
        cdef Adapter target = adapter_named(self.framework)
        cdef Tensor tensor = read_operand(lead, True) if target.has_streams else None
        if tensor is None or not on_cuda(tensor.dl.device):
            return self.convert_and_call(function, args, kwargs, target, caller)
        cdef int device_id = tensor.dl.device.device_id, pushed = enter_device(device_id)
        cdef Stream stream
        try:
            stream = stream_of(tensor)
            # An immutable caller has no stream of its own.
            if same_stream(stream, target.stream_on(device_id)) or adapter_for(lead).immutable:
                return self.convert_and_call(function, args, kwargs, target, caller)
            with on_stream(target, stream, device_id):
                return self.convert_and_call(function, args, kwargs, target, caller)
        finally:
            leave_device(pushed)

    cdef object convert_and_call(self, object function, tuple args, dict kwargs, Adapter target, Adapter caller):
        cdef Converter inward = converter(target, self.copy, False)
        own_args = tuple([inward.visit(argument) for argument in args])
        result = function(*own_args, **inward.visit_container(kwargs)) if kwargs else function(*own_args)
        return result if caller is target else converter(caller, None, True).visit(result)


def call_torch_function(function, args, kwargs):
    """What torch does with a Tensor among a function's arguments: use it as a torch tensor."""
    cdef Adapter torch = adapter_named("torch")
    # The first argument and `out` may be written to, so they are never copied.
    strict, lenient = [functools.partial(convert_handle, torch, copy) for copy in (False, None)]
    args = [map_arrays(lenient if position else strict, each) for position, each in enumerate(args)]
    kwargs = {key: map_arrays(strict if key == "out" else lenient, each) for key, each in (kwargs or {}).items()}
    return function(*args, **kwargs)


def convert_handle(Adapter target, copy, array):
    return share(array, target, copy, None, None, False) if type(array) is Tensor else array


def wrap(function, framework, backward=None, *, copy=False):
    """Make `function`, which takes and returns arrays of `framework`, callable with any framework's.

    Results come back in the framework of the first array argument.

    backward: `backward(grad, *args, **kwargs)`, also written for `framework`, returns the gradient of each
        array argument, or None for it. `grad` is laid out like the result, and its arrays are compact.
    copy: None also copies the arguments that `framework` cannot share; the function's writes to those are lost.
    """
    return Wrapped(function, framework, backward, copy)
