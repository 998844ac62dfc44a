"""__cuda_array_interface__, versions 2 and 3, in and out."""

import weakref
from types import SimpleNamespace

import cupy
import numpy as np
import pytest
import torch

import dlbridge as db


def described(x, **fields):
    interface = {
        "version": 2,
        "shape": x.shape,
        "typestr": x.dtype.str,
        "data": (x.data.ptr, False),
        **fields,
    }
    return SimpleNamespace(owner=x, __cuda_array_interface__=interface)


@pytest.fixture
def x(cuda):
    return cuda.cupy(np.arange(4, dtype=np.float32))


@pytest.mark.parametrize(
    "fields", [{}, {"strides": None}, {"version": 3, "stream": None}, {"version": 3, "stream": 1}]
)
def test_optional_fields(cuda, x, fields):
    shared = db.to_torch(described(x, **fields))
    assert (shared.data_ptr(), cuda.read(shared).tolist()) == (x.data.ptr, [0, 1, 2, 3])


@pytest.mark.parametrize("version", [2, 3])
def test_pending_write_is_waited_for(cuda, x, version):
    """Version 3 names its stream. Version 2 cannot, so the frameworks' current streams stand in."""
    writer, reader = cuda.stream("cupy"), cuda.stream("torch")
    with cuda.hold(writer), cuda.using(reader):
        with cuda.using(writer):
            cuda.fill(x, 7)
            shared = db.to_torch(described(x)) if version == 2 else None
        if version == 3:
            shared = db.to_torch(described(x, version=3, stream=cuda.handle(writer)))
        seen = cuda.snapshot(shared)
    assert cuda.read(seen, reader).tolist() == [7] * 4
    del shared  # a bare handle's stream is the caller's to keep until here


def test_owner_is_kept(cuda):
    x = cuda.cupy(np.ones(4, np.float32))
    alive, shared = weakref.ref(x), db.to_torch(described(x))
    del x
    assert alive() is not None
    assert cuda.read(shared).tolist() == [1] * 4


def test_read_only_flag_goes_both_ways(x):
    tensor = db.from_dlpack(described(x, data=(x.data.ptr, True)))
    assert tensor.__cuda_array_interface__["data"] == (x.data.ptr, True)
    with pytest.raises(BufferError, match="read-only"):
        db.to_torch(tensor)


def test_empty_array_with_no_pointer(x):
    assert db.to_cupy(described(x, shape=(0, 2), data=(0, False))).shape == (0, 2)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"mask": object()}, "mask"),
        ({"data": (0, False)}, "no memory"),
        ({"data": None}, "cannot use"),
        ({"shape": (-1,)}, "negative extent"),
        ({"shape": (2**70,)}, "cannot use"),
        ({"shape": (1,) * 65}, "64 dimensions"),
        ({"strides": (4, 4)}, "cannot use"),
        ({"strides": (6,)}, "no multiple"),
        ({"typestr": ">f4"}, ">f4"),
        ({"typestr": "<V2"}, "V2"),
        ({"typestr": "<M8[s]"}, "M8"),
    ],
)
def test_refused(x, fields, message):
    with pytest.raises(BufferError, match=message):
        db.from_dlpack(described(x, **fields), copy=None)


def test_export(cuda):
    x = cuda.torch(np.ones((2, 3), np.float32))
    tensor, stream = db.from_dlpack(x), cuda.stream("torch")
    expected = {
        "version": 3,
        "shape": (2, 3),
        "strides": None,
        "typestr": "<f4",
        "data": (x.data_ptr(), False),
        "stream": 1,
    }
    assert tensor.__cuda_array_interface__ == expected
    with cuda.using(stream):
        changes = {"shape": (3, 2), "strides": (4, 12), "stream": cuda.handle(stream)}
        assert tensor.T.__cuda_array_interface__ == expected | changes


def test_what_the_protocol_cannot_describe_has_no_attribute(x):
    for tensor in (
        db.from_dlpack(b"a"),
        db.from_dlpack(x).view("bfloat16"),
        db.from_dlpack(x).view("float8_e5m2"),
    ):
        assert not hasattr(tensor, "__cuda_array_interface__")


@pytest.mark.device_only
def test_real_consumers_and_producers(cuda, x):
    tensor = db.from_dlpack(x)[::2]
    assert cupy.asarray(tensor).tolist() == torch.as_tensor(tensor, device="cuda").tolist() == [0, 2]
    for array in (x[::-1], torch.arange(4.0, device="cuda")[1:]):
        offered = SimpleNamespace(owner=array, __cuda_array_interface__=array.__cuda_array_interface__)
        assert db.to_cupy(offered).tolist() == array.tolist()
