"""Objects with no adapter and no DLPack: `__cuda_array_interface__`, `__array_interface__` and buffers."""

import numbers
import operator
from typing import Any

import numpy as np

from dlbridge import driver
from dlbridge._adapter import Adapter
from dlbridge._device import as_device
from dlbridge._dtype import as_dtype
from dlbridge._layout import Layout
from dlbridge._lookup import adapter_named, adapter_of, join_ambient_streams
from dlbridge._streams import as_stream, block_host
from dlbridge._tensor import Tensor
from dlbridge.layouts import dense_strides

_ATTRIBUTES = ("__dlpack__", "__cuda_array_interface__", "__array_interface__")


def is_operand(value: Any) -> bool:
    """Whether an op could take this value."""
    if isinstance(value, numbers.Number) or not isinstance(adapter_of(value), ProtocolAdapter):
        return True
    if any(hasattr(value, attribute) for attribute in _ATTRIBUTES):
        return True
    try:
        memoryview(value).release()
    except TypeError:
        return False
    return True


def _host_view(array: Any) -> np.ndarray[Any, Any]:
    """A NumPy array that holds the object's memory."""
    if isinstance(array, np.generic):
        return np.broadcast_to(array, ())  # read-only, as the scalar is
    interface = getattr(array, "__array_interface__", None)
    if interface is not None:
        if interface.get("mask") is not None:
            raise BufferError(f"this {type(array).__name__} has a mask; fill the masked values first")
        return np.asarray(_Described(array, interface))
    try:
        buffer = memoryview(array)
    except TypeError:
        raise TypeError(
            f"expected an array, got {type(array).__name__}: it has no __dlpack__, array interface or buffer; "
            "make an array of it first, with numpy.asarray for one"
        ) from None
    try:
        return np.asarray(buffer.cast("B", buffer.shape) if buffer.format == "c" and buffer.nbytes else buffer)
    except (ValueError, NotImplementedError):
        raise BufferError(f"buffer format {buffer.format!r} is not a plain number") from None


class _Described:
    """Shows NumPy an interface that was already fetched, as fetching one may copy a whole image."""

    def __init__(self, owner: Any, interface: dict[str, Any]) -> None:
        self.owner = owner
        self.data = interface.get("data")
        if not isinstance(self.data, tuple):
            # An open view, so that a bytearray or an mmap cannot move.
            self.data = memoryview(owner if self.data is None else self.data)
        self.__array_interface__ = {**interface, "data": self.data}


class ProtocolAdapter(Adapter):
    """The protocols may be set on each object, so each object is examined."""

    def read(self, array: Any, consumer: object) -> Tensor:
        if hasattr(array, "__dlpack__"):
            return super().read(array, consumer)
        interface = getattr(array, "__cuda_array_interface__", None)
        if interface is not None:
            return self._read_cuda(array, interface)
        view = _host_view(array)
        if view.dtype == np.bool_ and view.size and view.view(np.uint8).max() > 1:
            raise BufferError(f"this {type(array).__name__} stores True as other than 1; pass copy=None")
        return adapter_named("numpy").read(view, None)

    def materialize(self, array: Any) -> object:
        if hasattr(array, "__dlpack__"):
            return super().materialize(array)
        if hasattr(array, "__cuda_array_interface__"):
            return None
        view = _host_view(array)
        return view.view(np.uint8) != 0 if view.dtype == np.bool_ else adapter_named("numpy").materialize(view)

    def _read_cuda(self, array: object, interface: dict[str, Any]) -> Tensor:
        name = type(array).__name__
        if interface.get("mask") is not None:
            raise BufferError(f"this {name} has a mask; fill the masked values first")
        try:
            shape = tuple(map(operator.index, interface["shape"]))
            pointer, readonly = interface["data"]
            # The protocol has no code for bfloat16 and its like, which only the array's own dtype can name.
            element = np.dtype(interface["typestr"])
            dtype = as_dtype(getattr(array, "dtype", element) if element.kind == "V" else element)
        except (KeyError, TypeError, ValueError) as error:
            raise BufferError(f"cannot use the __cuda_array_interface__ of this {name}: {error!r}") from None
        strides = dense_strides(shape)
        if interface.get("strides") is not None and 0 not in shape:
            byte_strides = tuple(interface["strides"])
            if any(step % dtype.itemsize and extent > 1 for step, extent in zip(byte_strides, shape, strict=False)):
                raise BufferError(f"byte strides {byte_strides} are no multiple of {dtype}'s item size")
            strides = tuple(step // dtype.itemsize for step in byte_strides)
        layout = Layout(shape, strides, dtype)
        if layout.nbytes and not pointer:
            raise BufferError(f"this {name} has shape {shape} but no memory")
        device = as_device(driver.locate(pointer) if layout.nbytes else driver.current_device())
        stream = interface.get("stream")
        if device.type == "cuda_host":  # the host is the consumer, so it waits
            block_host(as_stream(1 if stream is None else stream), driver.current_device(), "pinned memory")
        elif stream is None:
            stream = join_ambient_streams(device.index)
        return self.from_pointer(array, pointer or 0, layout, device, readonly=bool(readonly), stream=stream)
