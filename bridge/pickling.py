"""Tensors pickle by value. The name and arguments of `restore_v1` are a stored format: never change them."""

import pickle
import re
import reprlib
import sys
from typing import Any

import numpy as np

from dlbridge import views
from dlbridge._convert import for_a_moment, from_dlpack, may_move
from dlbridge._copying import duplicate
from dlbridge._dtype import DType, as_dtype
from dlbridge._tensor import Tensor


class DamagedPickle(pickle.UnpicklingError, ValueError):
    """A field that `reduce` cannot have written."""


def reduce(tensor: Tensor, protocol: int) -> tuple[Any, ...]:
    order = tuple(sorted(range(tensor.ndim), key=lambda axis: -abs(tensor.strides[axis])))
    if tensor.is_compact_row_major:
        order = tuple(range(tensor.ndim))
    dense = tensor if tensor.is_compact_row_major else views.permute_dims(tensor, order)
    on_gpu = tensor.device.type in ("cuda", "cuda_managed")
    on_host = tensor.device.type == "cpu" or tensor.device.type.endswith("_host")
    # A buffer may be kept out of band, and so would have to fix the memory in place.
    if not (dense.is_compact_row_major and on_host) or (protocol >= 5 and may_move(dense)):
        dense = duplicate(dense, "pickling", "cpu", order="C")
    raw = views.raw_bytes(dense)
    return restore_v1, (
        pickle.PickleBuffer(raw) if protocol >= 5 else bytes(pickle.PickleBuffer(for_a_moment(raw))),
        tensor.dtype.name,
        dense.shape,
        order,
        f"cuda:{tensor.device.index}" if on_gpu else "cpu",
        tensor.readonly,
        sys.byteorder,
    )


def _check(field: str, value: object, is_valid: object) -> None:
    if not is_valid:
        raise DamagedPickle(f"this pickle of a Tensor is damaged: its {field} is {reprlib.repr(value)}")


def _are_counts(values: object) -> bool:
    return isinstance(values, tuple) and all(type(value) is int and value >= 0 for value in values)


def _element(name: str) -> DType:
    try:
        element = as_dtype(name)
    except TypeError:
        raise DamagedPickle(
            f"this pickle of a Tensor is damaged: its dtype is {reprlib.repr(name)}"
        ) from None
    _check("dtype", name, isinstance(name, str) and element.name == name)
    return element


def _bytes_of(payload: Any) -> np.ndarray[Any, Any]:
    try:
        return np.frombuffer(payload, np.uint8)
    except (BufferError, TypeError, ValueError) as error:
        raise DamagedPickle(
            f"this pickle of a Tensor is damaged: its data is no block of bytes ({error})"
        ) from None


def restore_v1(
    payload: Any,
    dtype: str,
    shape: tuple[int, ...],
    order: tuple[int, ...],
    device: str,
    readonly: bool,
    byteorder: str,
) -> Tensor:
    """`payload` is row-major with this `shape`, and its axis `i` is the tensor's axis `order[i]`."""
    if byteorder != sys.byteorder and byteorder in ("little", "big"):
        raise pickle.UnpicklingError(f"this Tensor was pickled on a {byteorder}-endian machine")
    _check("byte order", byteorder, byteorder == sys.byteorder)
    _check("shape", shape, _are_counts(shape))
    _check("axis order", order, _are_counts(order) and sorted(order) == list(range(len(shape))))
    _check("device", device, isinstance(device, str) and re.fullmatch(r"cpu|cuda:[0-9]{1,9}", device))
    _check("read-only flag", readonly, isinstance(readonly, bool))
    element, data = _element(dtype), _bytes_of(payload)
    raw: Tensor = from_dlpack(data)
    try:  # before a copy is made
        views.from_raw_bytes(raw, shape, element, readonly)
    except (BufferError, ValueError) as error:
        raise DamagedPickle(f"this pickle of a Tensor is damaged: {error}") from None
    misaligned = raw.data_ptr % element.alignment
    if device != "cpu" or misaligned or (raw.readonly and not readonly):
        raw = duplicate(raw, "unpickling", device)
    tensor = views.from_raw_bytes(raw, shape, element, readonly)
    if order == tuple(range(len(order))):
        return tensor
    return views.permute_dims(tensor, sorted(range(len(order)), key=order.__getitem__))
