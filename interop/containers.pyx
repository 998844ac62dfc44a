"""Finding and replacing the arrays in nested tuples, lists and dicts."""

cimport cython
from cpython.pycapsule cimport PyCapsule_CheckExact, PyCapsule_IsValid
from dlbridge._lookup cimport adapter_for, is_known_array
from dlbridge.kernels.runtime._launch cimport as_scalar

import copy
import numbers
import operator
from collections.abc import Callable
from typing import Any

import numpy

from dlbridge._fallback import BufferAdapter, is_operand

cdef extern from "Python.h":
    int Py_EnterRecursiveCall(const char*) except *
    void Py_LeaveRecursiveCall()

cdef tuple NOT_ARRAYS = (numpy.generic, bytes, numbers.Number)  # though an op would take them


cdef bint is_array(object value) except -1:
    if is_known_array(value):
        return True
    if value is None or type(value) is float or type(value) is int or type(value) is str:
        return False
    if PyCapsule_CheckExact(value):
        return PyCapsule_IsValid(value, "dltensor") or PyCapsule_IsValid(value, "dltensor_versioned")
    if not isinstance(adapter_for(value), BufferAdapter):
        return True
    # A class shows its instances' protocols, and a ctypes function has a buffer.
    return not (callable(value) or isinstance(value, NOT_ARRAYS)) and is_operand(value)


cdef bint is_numpy_number(object value) except -1:
    return isinstance(value, numpy.generic) and as_scalar(value) is not None


cpdef bint is_container(object value) except -1:
    if isinstance(value, dict):
        return type(value) is dict or not hasattr(type(value), "toarray")  # one of SciPy's sparse arrays
    return isinstance(value, (tuple, list))


cdef list public_attributes(object container):
    """The fields of a result tuple that unpacking leaves out."""
    if type(container) is tuple or not isinstance(container, tuple):
        return []
    return [name for name in getattr(container, "__dict__", ()) if not name.startswith("_")]


cpdef list members(object container):
    if isinstance(container, dict):
        return list(container.values())
    if type(container) is tuple or type(container) is list:
        return list(container)
    return [*container, *[vars(container)[name] for name in public_attributes(container)]]


cdef object with_members(object container, list items):
    """A subclass's constructor may take anything, so it is not called."""
    if type(container) is tuple:
        return tuple(items)
    if isinstance(container, tuple):
        return tuple_like(container, items)
    if type(container) is dict:
        return dict(zip(container, items))
    rebuilt = [] if type(container) is list else copy.copy(container)
    if isinstance(container, list):
        rebuilt[:] = items
    else:
        for key, item in zip(container, items):
            rebuilt[key] = item
    return rebuilt


cdef object tuple_like(object container, list items):
    cls = type(container)
    if hasattr(cls, "n_sequence_fields"):  # a named tuple made in C, as torch returns
        return cls(items)
    rebuilt = tuple.__new__(cls, items[:len(container)])
    if hasattr(container, "__dict__"):
        vars(rebuilt).update(vars(container))
        vars(rebuilt).update(zip(public_attributes(container), items[len(container):]))
    return rebuilt


cdef list contents(object container):
    return [*container.values(), *container] if isinstance(container, dict) else list(container)


cdef class Visitor:
    """Rebuilds nested containers with each array replaced."""

    cdef object replace(self, object array):
        raise NotImplementedError

    cdef object visit(self, object value):
        if not (isinstance(value, (tuple, list, dict)) and is_container(value)):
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
        cdef list before = members(container), after = []
        cdef bint changed = False
        for item in before:
            after.append(self.visit(item))
            changed = changed or after[len(after) - 1] is not item
        if not (changed or self.copies_containers):
            return container
        stand_in = with_members(container, after)
        if not isinstance(container, tuple):
            if self.rebuilt is None:
                self.rebuilt = []
            self.rebuilt.append((container, stand_in, before, contents(stand_in)))
        return stand_in

    cdef int write_back(self, Visitor inverse) except -1:
        """Repeat on each list and dict what has since been done to its stand-in. `inverse` converts new items."""
        cdef dict originals = None
        for container, stand_in, _, given in self.rebuilt:
            now = contents(stand_in)
            if len(now) == len(given) and all(map(operator.is_, now, given)):
                continue
            if originals is None:
                originals = {id(new): old for entry in self.rebuilt for old, new in zip(entry[2], entry[3])}
            items = [
                originals[id(item)] if id(item) in originals else inverse.visit(item) for item in members(stand_in)
            ]
            if isinstance(container, list):
                container[:] = items
            else:
                container.clear()
                for key, item in zip(stand_in, items):
                    container[key] = item
        return 0


@cython.final
cdef class Mapper(Visitor):
    cdef object function

    cdef object replace(self, object array):
        return self.function(array)


def map_arrays(function: Callable[[Any], Any], value: Any, *, bint copies_containers=False) -> Any:
    cdef Mapper mapper = Mapper.__new__(Mapper)
    mapper.function, mapper.copies_containers = function, copies_containers
    return mapper.visit(value)


@cython.final
cdef class Collector(Visitor):
    cdef list found

    cdef object replace(self, object array):
        self.found.append(array)
        return array


def arrays_in(value: object) -> list[Any]:
    cdef Collector collector = Collector.__new__(Collector)
    collector.found = []
    collector.visit(value)
    return collector.found
