"""PyArrow: a producer only, and immutable."""

cimport cython
from dlbridge._adapter cimport Adapter
from dlbridge._tensor cimport Tensor

import pyarrow as pa

from dlbridge._lookup import adapter_named

cdef tuple _NUMBERS = (pa.FloatingPointArray, pa.IntegerArray)
cdef tuple MAX_VERSION = (1, 0)


def _read_only(view):
    view.flags.writeable = False
    return adapter_named("numpy").read(view, None)


@cython.final
cdef class ArrowAdapter(Adapter):
    cdef bint versioned

    def __init__(self):
        Adapter.__init__(self, "pyarrow", immutable=True)
        try:
            pa.array([0]).__dlpack__(max_version=MAX_VERSION)
            self.versioned = True
        except TypeError:  # an older release
            self.versioned = False

    def owns(self, cls):
        return issubclass(cls, pa.Array | pa.ChunkedArray | pa.Tensor)

    cpdef Tensor read(self, object array, object consumer):
        if isinstance(array, _NUMBERS):
            try:
                capsule = array.__dlpack__(max_version=MAX_VERSION) if self.versioned else array.__dlpack__()
                return self.adopt(capsule)
            except TypeError:
                if not array.null_count:
                    raise
        if isinstance(array, pa.Tensor):
            return _read_only(array.to_numpy())
        if isinstance(array, pa.ChunkedArray):
            if array.num_chunks != 1:
                raise BufferError(f"this array is in {array.num_chunks} chunks; pass copy=None to join them")
            return self.read(array.chunk(0), consumer)
        tensors = isinstance(array, pa.FixedShapeTensorArray) and not array.null_count
        values = array.storage.flatten() if tensors else array
        if values.null_count:
            raise BufferError(f"this Arrow array has {values.null_count} nulls; fill or drop them first")
        if isinstance(values, _NUMBERS):
            return _read_only(array.to_numpy_ndarray())
        if isinstance(array, pa.BooleanArray):
            raise BufferError("Arrow packs booleans into bits; pass copy=None to unpack them")
        raise BufferError(f"Arrow type {array.type} is not a plain number; cast the array first")

    cpdef object materialize(self, object array):
        if pa.types.is_boolean(array.type) and not array.null_count:
            return array.to_numpy(zero_copy_only=False)
        return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else None
