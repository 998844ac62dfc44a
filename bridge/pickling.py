"""Tensors pickle by value. The name and arguments of `restore_v1` are a stored format: never change them."""

import pickle
import sys
from typing import Any

import numpy as np

from dlbridge import views
from dlbridge._dtype import as_dtype
from dlbridge._tensor import Tensor
from dlbridge.registry import services


def reduce(tensor: Tensor, protocol: int) -> tuple[Any, ...]:
    order = tuple(sorted(range(tensor.ndim), key=lambda axis: -abs(tensor.strides[axis])))
    if tensor.is_compact_row_major:
        order = tuple(range(tensor.ndim))
    dense = tensor if tensor.is_compact_row_major else views.permute_dims(tensor, order)
    on_gpu = tensor.device.type in ("cuda", "cuda_managed")
    if not dense.is_compact_row_major or not (
        tensor.device.type == "cpu" or tensor.device.type.endswith("_host")
    ):
        dense = services["duplicate"](dense, "pickling", "cpu", order="C")
    payload = pickle.PickleBuffer(views.raw_bytes(dense))
    return restore_v1, (
        payload if protocol >= 5 else bytes(payload),
        tensor.dtype.name,
        dense.shape,
        order,
        f"cuda:{tensor.device.index}" if on_gpu else "cpu",
        tensor.readonly,
        sys.byteorder,
    )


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
    if byteorder != sys.byteorder:
        raise pickle.UnpicklingError(f"this Tensor was pickled on a {byteorder}-endian machine")
    element = as_dtype(dtype)
    raw: Tensor = services["conversion"].from_dlpack(np.frombuffer(payload, np.uint8))
    misaligned = raw.data_ptr % element.alignment
    if device != "cpu" or misaligned or (raw.readonly and not readonly):
        raw = services["duplicate"](raw, "unpickling", device)
    tensor = views.from_raw_bytes(raw, shape, element, readonly)
    if order == tuple(range(len(order))):
        return tensor
    return views.permute_dims(tensor, sorted(range(len(order)), key=order.__getitem__))
