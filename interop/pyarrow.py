"""PyArrow: a producer only, and immutable."""

from typing import Any

import pyarrow as pa

from dlbridge._adapter import Adapter
from dlbridge._lookup import adapter_named
from dlbridge._tensor import Tensor


class ArrowAdapter(Adapter):
    def __init__(self) -> None:
        super().__init__("pyarrow", immutable=True)

    def owns(self, cls: type) -> bool:
        return issubclass(cls, pa.Array | pa.ChunkedArray | pa.Tensor)

    def read(self, array: Any, consumer: object) -> Tensor:
        if isinstance(array, pa.ChunkedArray):
            if array.num_chunks != 1:
                raise BufferError(f"this array is in {array.num_chunks} chunks; pass copy=None to join them")
            array = array.chunk(0)
        if isinstance(array, pa.Tensor):
            return self._read_view(array.to_numpy())
        if array.null_count:
            raise BufferError(f"this Arrow array has {array.null_count} nulls; fill or drop them first")
        if isinstance(array, pa.FixedShapeTensorArray) and not array.storage.flatten().null_count:
            return self._read_view(array.to_numpy_ndarray())
        if pa.types.is_boolean(array.type):
            raise BufferError("Arrow packs booleans into bits; pass copy=None to unpack them")
        if not (pa.types.is_integer(array.type) or pa.types.is_floating(array.type)):
            raise BufferError(f"Arrow type {array.type} is not a plain number; cast the array first")
        return self._read_view(array.to_numpy(zero_copy_only=True))

    def _read_view(self, view: Any) -> Tensor:
        view.flags.writeable = False
        return adapter_named("numpy").read(view, None)

    def materialize(self, array: Any) -> object:
        if isinstance(array, pa.ChunkedArray):
            array = array.combine_chunks()
            if not pa.types.is_boolean(array.type):
                return array
        if pa.types.is_boolean(array.type) and not array.null_count:
            return array.to_numpy(zero_copy_only=False)
        return None
