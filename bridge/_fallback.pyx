"""Python's buffer protocol: bytes, array, mmap, memoryview and their like."""

from dlbridge._adapter cimport Adapter
from dlbridge._lookup cimport adapter_named
from dlbridge._tensor cimport Tensor

import numpy


cdef class BufferAdapter(Adapter):
    cpdef Tensor read(self, object array, object consumer):
        try:
            return self.from_buffer(array)
        except TypeError:
            raise TypeError(
                f"expected an array, got {self.name}: it has no __dlpack__, array interface or buffer; "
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
