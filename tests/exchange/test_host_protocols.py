"""Buffers and __array_interface__."""

import array
import ctypes
import mmap
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import dlbridge as db


class Either(ctypes.Union):
    """Its buffer's format is one byte, and its item size eight."""

    _fields_ = (("whole", ctypes.c_int64), ("real", ctypes.c_double))


def described(**fields):
    return SimpleNamespace(__array_interface__={"version": 3, "typestr": "|u1", "shape": (4,), **fields})


@pytest.mark.parametrize(
    ("source", "dtype", "values"),
    [
        (b"ab", "uint8", [97, 98]),
        (b"", "uint8", []),
        (array.array("d", [1.5]), "float64", [1.5]),
        (memoryview(b"abc")[::-2], "uint8", [99, 97]),
        (memoryview(b"abc").cast("c")[::2], "uint8", [97, 99]),
        (memoryview(b"abcd").cast("b", (2, 2)), "int8", [[97, 98], [99, 100]]),
        ((ctypes.c_int16 * 2 * 1)((1, 2)), "int16", [[1, 2]]),
        (ctypes.create_string_buffer(b"a"), "uint8", [97, 0]),
        (ctypes.c_float(2), "float32", 2),
        (described(data=b"abcdef", offset=4, shape=(3,), strides=(-2,)), "uint8", [101, 99, 97]),
    ],
)
def test_dtype_and_values(source, dtype, values):
    view = db.to_numpy(source)
    assert (view.dtype, view.tolist()) == (dtype, values)


def test_numpy_scalar():
    view = db.to_numpy(np.float16(2), copy=None)
    assert (view.dtype, view.shape, view.item()) == ("float16", (), 2)


@pytest.mark.parametrize("present", [lambda x: x, lambda x: described(data=x)], ids=["buffer", "interface"])
@pytest.mark.parametrize(
    ("make", "move"),
    [
        (lambda: bytearray(4), bytearray.clear),
        (lambda: array.array("B", bytes(4)), array.array.pop),
        (lambda: mmap.mmap(-1, 4), mmap.mmap.close),
    ],
    ids=["bytearray", "array", "mmap"],
)
def test_shared_buffer_cannot_move(make, move, present):
    source = make()
    shared = db.to_torch(present(source))
    shared[3] = 7
    assert source[3] == 7
    with pytest.raises(BufferError):
        move(source)
    del shared
    move(source)


def test_releasing_the_callers_memoryview_leaves_ours():
    source = bytearray(b"ab")
    with memoryview(source) as view:
        _shared = db.from_dlpack(view)
    with pytest.raises(BufferError):
        source.clear()
    with pytest.raises(BufferError, match="no memory"):
        db.from_dlpack(view)


def test_interface_keeps_its_owner_alive():
    source = np.ones(4, np.uint8)
    owner = described(data=(source.ctypes.data, True))
    owner.source, alive = source, weakref.ref(source)
    tensor = db.from_dlpack(owner)
    del source, owner
    assert (alive() is not None, tensor.readonly) == (True, True)
    del tensor
    assert alive() is None


@pytest.mark.parametrize("copy", [False, None])
@pytest.mark.parametrize(
    ("source", "message"),
    [
        (described(data=b"abc"), "cannot use"),
        (described(data=b"abcd", offset=1), "cannot use"),
        (described(data=b"abcd", strides=(2,)), "cannot use"),
        (described(data=b"abcd", strides=(-1,)), "cannot use"),
        (described(data=b"abcd", shape=(-1, 4)), "cannot use"),
        (described(data=b"abcd", typestr="?!"), "cannot use"),
        (described(), "cannot use"),
        (described(data=(0, False)), "no memory"),
        (described(data=b"abcd", mask=np.ones(4, bool)), "mask"),
        (described(data=b"\1" * 32, typestr="|O"), "cannot use|no DLPack type"),
        (Either(), "plain block|no DLPack type"),
        (ctypes.pointer(ctypes.c_int()), "not a plain number"),
        (memoryview(np.array([None])), "no DLPack type"),
    ],
)
def test_refused(source, message, copy):
    with pytest.raises(BufferError, match=message):
        db.from_dlpack(source, copy=copy)


@pytest.mark.parametrize("value", [None, 1.5, "text", [1, 2], {}, np.dtype("f4")], ids=repr)
def test_not_an_array(value):
    with pytest.raises(TypeError, match=f"expected an array, got {type(value).__name__}"):
        db.to_torch(value, copy=None)


@pytest.mark.parametrize("mode", ["L", "RGB", "I;16", "F"])
def test_pillow(mode):
    image = pytest.importorskip("PIL.Image").linear_gradient("L").resize((3, 2)).convert(mode)
    view = db.to_numpy(image)
    np.testing.assert_array_equal(view, np.asarray(image), strict=True)
    assert not view.flags.writeable


def test_no_write_goes_to_the_copy_that_pillow_makes():
    image = pytest.importorskip("PIL.Image").new("L", (2, 2))
    for write in (
        lambda: db.add(image, 1, out=image),
        lambda: db.from_dlpack(image).__setitem__(0, 1),
        lambda: db.to_numpy(image).fill(1),
        lambda: db.to_torch(image),
        lambda: db.require(image, writable=True),
    ):
        with pytest.raises((BufferError, ValueError), match="read-only"):
            write()


def test_pillow_stores_true_as_255():
    image = pytest.importorskip("PIL.Image").new("1", (2, 1), 255)
    with pytest.raises(BufferError, match="copy=None"):
        db.to_numpy(image)
    assert db.to_numpy(image, copy=None).tobytes() == b"\1\1"
