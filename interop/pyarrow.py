"""PyArrow: a producer only, and immutable."""

from typing import Any

import pyarrow as pa

from dlbridge._adapter import Adapter
from dlbridge._lookup import adapter_named
from dlbridge._tensor import Tensor

_NUMBERS = (pa.IntegerArray, pa.FloatingPointArray)


def _read_only(view: Any) -> Tensor:
    view.flags.writeable = False
    return adapter_named("numpy").read(view, None)


class ArrowAdapter(Adapter):
    def __init__(self) -> None:
        super().__init__("pyarrow", immutable=True)

    def owns(self, cls: type) -> bool:
        return issubclass(cls, pa.Array | pa.ChunkedArray | pa.Tensor)

    def read(self, array: Any, consumer: object) -> Tensor:
        if isinstance(array, _NUMBERS) and not array.null_count:
            return Adapter.read(self, array, None)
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

    def materialize(self, array: Any) -> object:
        if pa.types.is_boolean(array.type) and not array.null_count:
            return array.to_numpy(zero_copy_only=False)
        return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else None
