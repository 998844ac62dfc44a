"""The adapters of last resort, for buffers and `__array__`, and the test for what even they cannot read."""

cimport numpy as cnp
from cpython.object cimport PyObject
from dlbridge._adapter cimport Adapter
from dlbridge._device cimport on_host
from dlbridge._dtype cimport dtype_from_numpy
from dlbridge._lookup cimport adapter_for, adapter_named
from dlbridge._tensor cimport Tensor, reference_count

import numbers
from collections.abc import Mapping
from typing import Any

import numpy

from dlbridge import registry
from dlbridge.errors import needs_copy

cnp.import_array()

PROTOCOLS = ("__dlpack__", "__cuda_array_interface__", "__array_interface__")
cdef dict OPERATORS = {
    "add": "add", "subtract": "sub", "multiply": "mul", "divide": "truediv", "floor_divide": "floordiv",
    "remainder": "mod", "pow": "pow", "matmul": "matmul", "bitwise_left_shift": "lshift",
    "bitwise_right_shift": "rshift", "bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor",
}
cdef dict MIRRORED_OPERATORS = {
    "less": "gt", "less_equal": "ge", "equal": "eq", "not_equal": "ne", "greater": "lt", "greater_equal": "le",
    **{name: f"r{method}" for name, method in OPERATORS.items()},
}


cdef class BufferAdapter(Adapter):
    cpdef Tensor read(self, object array, object consumer):
        try:
            return self.from_buffer(array)
        except TypeError:
            raise TypeError(
                f"expected an array, got {self.name}: it has no __dlpack__, __array__, array interface or buffer; "
                "make an array of it first, with numpy.asarray for one"
            ) from None
        except ValueError as error:
            raise BufferError(f"this {self.name} has no memory: {error}") from None

    cpdef object materialize(self, object array):
        try:
            view = numpy.asarray(memoryview(array))
        except (ValueError, RuntimeError):
            return None
        return adapter_named("numpy").materialize(view)


cdef class ArrayMethodAdapter(BufferAdapter):
    """For a type whose `__array__` gives its values. A subclass may give any framework's array instead."""

    def __init__(self, cls: type) -> None:
        Adapter.__init__(self, cls.__name__)

    cpdef object shared(self, object array):
        """An array over the object's own memory, or None."""
        try:
            view = array.__array__(copy=False)
        except (TypeError, ValueError, RuntimeError):  # it has no such keyword, or cannot comply
            return None
        return None if not cnp.PyArray_Check(view) or is_fresh(view) else view

    cpdef object loaded(self, object array):
        return numpy.asanyarray(array)  # a mask stays in sight

    cpdef int check_values(self, object array) except -1:
        """Refuse what no copy would make plain numbers of."""
        dtype = getattr(array, "dtype", None)
        if isinstance(dtype, cnp.dtype):
            dtype_from_numpy(dtype if dtype.isnative else dtype.newbyteorder("="))
        return 0

    def sample(self, array: Any) -> Any:
        """An array of the same dtype and device, for which nothing is loaded if that can be helped."""
        dtype = getattr(array, "dtype", None)
        if not isinstance(dtype, cnp.dtype) or has_memory(array):
            return array
        return numpy.empty(0, dtype)

    def holds_text(self, array: Any) -> bool:
        dtype = getattr(array, "dtype", None)
        if not isinstance(dtype, cnp.dtype):
            return False
        if dtype.kind != "O":
            return dtype.kind in "SUT"
        if dtype.metadata:  # as h5py marks them
            return dtype.metadata.get("vlen") in (str, bytes)
        return holds_text(self.shared(array))

    def has_operators(self, array: Any) -> bool:
        """A labelled or lazy array has its own, which keep it so."""
        return hasattr(type(array), "__radd__") and not has_memory(array)

    def operand_for(self, array: Any, Tensor tensor not None) -> Any:
        """What its operators take in a Tensor's place."""
        return numpy.asarray(tensor) if on_host(tensor.dl.device) else tensor

    cpdef Tensor read(self, object array, object consumer):
        view = self.shared(array)
        if view is None:
            self.check_values(array)
            raise needs_copy(f"this {self.name} does not hold its values as one array", "to load them")
        return adapter_for(view).read(view, consumer)

    cpdef object materialize(self, object array):
        self.check_values(array)
        values = self.loaded(array)
        try:
            adapter_for(values).read(values, None)
        except BufferError:
            values = adapter_for(values).materialize(values)
            if values is None:
                raise
        return values


cdef bint is_fresh(object array) except -1:
    """Whether only the caller's one variable leads to the memory, which is then a copy whatever was asked for."""
    cdef PyObject* link = <PyObject*>array
    while link != NULL and reference_count(link) == 1 and cnp.PyArray_Check(<object>link):
        if cnp.PyArray_CHKFLAGS(<cnp.ndarray>link, cnp.NPY_ARRAY_OWNDATA):
            return True
        link = cnp.PyArray_BASE(<cnp.ndarray>link)
    return False


cpdef bint shows(object value, str attribute) except -1:
    """As hasattr, but a mapping may look an attribute up as a key, and then give None or raise KeyError."""
    return hasattr(type(value) if isinstance(value, Mapping) else value, attribute)


cpdef bint has_memory(object value) except -1:
    """Whether an object with no adapter shows its memory through some protocol."""
    if any([shows(value, attribute) for attribute in PROTOCOLS]):
        return True
    try:
        memoryview(value).release()
    except TypeError:
        return False
    return True


cpdef bint is_operand(object value) except -1:
    """Whether an op could take this value."""
    if isinstance(value, numbers.Number) or not isinstance(adapter_for(value), BufferAdapter):
        return True
    return isinstance(adapter_for(value), ArrayMethodAdapter) or has_memory(value)


def holds_text(value: object) -> bool:
    """Whether an array or a column is of texts. Some may be missing."""
    if not cnp.PyArray_Check(value):
        test = getattr(adapter_for(value), "holds_text", None)
        return test is not None and test(value)
    if value.dtype.kind != "O":
        return value.dtype.kind in "SUT"
    return value.size == 0 or any(isinstance(each, (str, bytes)) for each in value.flat)


def is_operator_operand(value: object) -> bool:
    adapter = adapter_for(value)
    return not adapter.has_operators(value) if isinstance(adapter, ArrayMethodAdapter) else is_operand(value)


def operate_beside(name: str, left: object, right: object) -> Any:
    """A Tensor and what is_operator_operand() refuses. That has the first turn."""
    cdef bint is_reflected = type(left) is Tensor
    cdef Tensor tensor = left if is_reflected else right
    other = right if is_reflected else left
    if not isinstance(adapter_for(other), ArrayMethodAdapter):
        return NotImplemented
    method = getattr(other, f"__{MIRRORED_OPERATORS[name] if is_reflected else OPERATORS[name]}__", None)
    if method is not None:
        result = method(adapter_for(other).operand_for(other, tensor))
        if result is not NotImplemented:
            return result
    return getattr(registry.ops, name)(left, right)
