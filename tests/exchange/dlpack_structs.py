"""DLPack by hand, through ctypes: structs that dlbridge did not make, and a look inside those that it did."""

import ctypes
from ctypes import (
    POINTER,
    c_char_p,
    c_int,
    c_int64,
    c_uint8,
    c_uint16,
    c_uint32,
    c_uint64,
    c_void_p,
    py_object,
)
from typing import NamedTuple

import numpy as np

CPU, CUDA, CUDA_HOST, OPENCL, ROCM, ROCM_HOST, CUDA_MANAGED = 1, 2, 3, 4, 10, 11, 13
READ_ONLY, IS_COPIED, PADDED = 1, 2, 4
FLOAT32 = (2, 32, 1)
LEGACY_NAME, VERSIONED_NAME = b"dltensor", b"dltensor_versioned"
_USED_NAMES = {name: b"used_" + name for name in (LEGACY_NAME, VERSIONED_NAME)}

Deleter = ctypes.CFUNCTYPE(None, c_void_p)  # calling one gives up the GIL


def _python_api(name, *types):
    return ctypes.PYFUNCTYPE(*types)((name, ctypes.pythonapi))


new_capsule = _python_api("PyCapsule_New", py_object, c_void_p, c_char_p, c_void_p)
capsule_name = _python_api("PyCapsule_GetName", c_char_p, py_object)
_capsule_pointer = _python_api("PyCapsule_GetPointer", c_void_p, py_object, c_char_p)
_rename_capsule = _python_api("PyCapsule_SetName", c_int, py_object, c_char_p)


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int),
        ("device_id", c_int),
        ("ndim", c_int),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class Legacy(ctypes.Structure):
    _fields_ = (("tensor", DLTensor), ("context", c_void_p), ("deleter", Deleter))


class Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("context", c_void_p),
        ("deleter", Deleter),
        ("flags", c_uint64),
        ("tensor", DLTensor),
    )


def struct_in(capsule):
    name = capsule_name(capsule)
    return (Versioned if name == VERSIONED_NAME else Legacy).from_address(_capsule_pointer(capsule, name))


def consume(capsule):
    """Take a capsule's struct as a consumer does. The caller has to run its deleter."""
    struct = struct_in(capsule)
    _rename_capsule(capsule, _USED_NAMES[capsule_name(capsule)])
    return struct


class Contents(NamedTuple):
    data: int
    byte_offset: int
    device: tuple
    dtype: tuple
    shape: tuple
    strides: tuple
    flags: int | None  # None in a legacy struct


def contents(capsule):
    struct = struct_in(capsule)
    tensor = struct.tensor
    return Contents(
        tensor.data or 0,
        tensor.byte_offset,
        (tensor.device_type, tensor.device_id),
        (tensor.code, tensor.bits, tensor.lanes),
        tuple(tensor.shape[: tensor.ndim]),
        tuple(tensor.strides[: tensor.ndim]),
        getattr(struct, "flags", None),
    )


def aligned_bytes(count):
    block = np.zeros(count + 256, np.uint8)
    return block[-block.ctypes.data % 256 :][:count]


_handed_out = {}


@Deleter
def _count_deletion(address):
    _handed_out[address].deleted += 1


def _int64s(values):
    return None if values is None else (c_int64 * len(values))(*values)


class HandBuilt:
    """One struct, however wrong, that counts its deleter's calls. By default it holds 0.0, 1.0, 2.0..."""

    def __init__(
        self, shape, strides=None, *, dtype=FLOAT32, device=(CPU, 0), data=..., ndim=None, byte_offset=0,
        version=(1, 3), flags=0, has_deleter=True,
    ):  # fmt: skip
        if data is ...:
            self.memory = aligned_bytes(512).view(np.float32)
            self.memory[:] = np.arange(len(self.memory))
            data = self.memory.ctypes.data
        self.data = data
        self.deleted = 0
        ndim = len(shape) if ndim is None else ndim
        tensor = DLTensor(data, *device, ndim, *dtype, _int64s(shape), _int64s(strides), byte_offset)
        deleter = _count_deletion if has_deleter else Deleter()
        if version is None:
            self.struct = Legacy(tensor, None, deleter)
        else:
            self.struct = Versioned(*version, None, deleter, flags, tensor)
        # Never freed, so that a second call of the deleter is counted and does not crash.
        _handed_out[ctypes.addressof(self.struct)] = self

    def capsule(self):
        name = LEGACY_NAME if isinstance(self.struct, Legacy) else VERSIONED_NAME
        return new_capsule(ctypes.addressof(self.struct), name, None)

    def __dlpack__(self, **_):
        return self.capsule()

    def __dlpack_device__(self):
        return self.struct.tensor.device_type, self.struct.tensor.device_id


class Forwarder:
    """A DLPack producer that dlbridge has no adapter for."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **keywords):
        return self.array.__dlpack__(**keywords)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()
