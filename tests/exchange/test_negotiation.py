"""Producers with no adapter: every dialect of __dlpack__, and the C exchange API."""

import ctypes
from types import SimpleNamespace

import numpy as np
import pytest
from dlpack_structs import IS_COPIED, READ_ONLY, Forwarder, HandBuilt, new_capsule

import dlbridge as db

DIALECTS = [("stream", "max_version", "copy"), ("stream", "max_version"), ("stream",), ()]


def producer_class(understood, error=TypeError):
    class Producer(Forwarder):
        calls = []  # noqa: RUF012

        def __dlpack__(self, **keywords):
            self.calls.append(tuple(keywords))
            if set(keywords) - set(understood):
                raise error("unexpected keyword")
            return super().__dlpack__(**keywords)

    return Producer


@pytest.mark.parametrize("understood", DIALECTS, ids=str)
@pytest.mark.needs_numpy_2_1
def test_dialect_is_negotiated_once_per_type(understood):
    producer, values = producer_class(understood), np.arange(3.0)
    for _ in range(3):
        assert db.from_dlpack(producer(values)).data_ptr == values.ctypes.data
    assert producer.calls == DIALECTS[: DIALECTS.index(understood)] + 3 * [understood]


def test_keywords_refused_with_a_runtime_error():
    assert db.to_torch(producer_class((), RuntimeError)(np.arange(2))).tolist() == [0, 1]


@pytest.mark.needs_numpy_2_1
def test_one_failing_array_teaches_nothing_about_its_type():
    def fail(**_):
        raise TypeError("no such dtype\nframe #0")

    with pytest.raises(BufferError, match=r"cannot be shared: no such dtype$"):
        db.from_dlpack(Forwarder(SimpleNamespace(__dlpack__=fail)))
    assert db.from_dlpack(Forwarder(np.broadcast_to(1, 3))).readonly  # which takes a versioned capsule


@pytest.mark.needs_numpy_2_1
def test_method_set_on_one_object_teaches_nothing_about_its_type():
    db.from_dlpack(SimpleNamespace(__dlpack__=lambda: np.ones(2).__dlpack__()))
    assert db.from_dlpack(SimpleNamespace(__dlpack__=np.broadcast_to(1, 3).__dlpack__)).readonly


@pytest.mark.parametrize("error", [BufferError, ValueError])
@pytest.mark.needs_numpy_2_1
def test_producer_that_has_to_copy(error):
    class Lazy:
        def __dlpack__(self, *, stream, max_version, copy):
            if copy is False:
                raise error("needs a copy")
            return np.arange(3).__dlpack__(max_version=max_version, copy=True)

    with pytest.raises(BufferError, match="needs a copy"):
        db.to_torch(Lazy())
    assert db.to_torch(Lazy(), copy=None).tolist() == [0, 1, 2]


def test_a_copy_does_not_go_around_an_adapters_refusal():
    class Scaled(Forwarder):
        pass

    class ScaledAdapter(db.Adapter):
        def owns(self, cls):
            return cls is Scaled

        def read(self, array, consumer):
            raise BufferError("its memory lacks the scale")

    db.register(ScaledAdapter("scaled"))
    with pytest.raises(BufferError, match="lacks the scale"):
        db.to_numpy(Scaled(np.ones(2)), copy=None)


def test_producer_that_copies_though_told_not_to():
    struct = HandBuilt((2,), flags=IS_COPIED)
    with pytest.raises(BufferError, match="only copies"):
        db.from_dlpack(struct)
    assert struct.deleted == 1


def test_producer_that_returns_no_capsule():
    with pytest.raises(TypeError, match="returned a list"):
        db.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: []))


Export = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.POINTER(ctypes.c_void_p))


class Table(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("previous", ctypes.c_void_p),
        ("allocate", ctypes.c_void_p),
        ("export", Export),
        ("others", ctypes.c_void_p * 3),
    )


@Export
def export_through_c(producer, out):
    producer.route = "C"
    out[0] = ctypes.addressof(producer.struct)
    return 0


def with_tables(*majors, export=export_through_c):
    """A producer class with a chain of exchange tables, the newest first."""
    tables, address = [], None
    for major in reversed(majors):
        tables.append(Table((major, 0), address, None, export))
        address = ctypes.addressof(tables[-1])

    class Producer(HandBuilt):
        __dlpack_c_exchange_api__ = new_capsule(address, b"dlpack_exchange_api", None)
        route, kept = "Python", tables

    return Producer


@pytest.mark.parametrize(("majors", "route"), [((1,), "C"), ((3, 2, 1), "C"), ((2,), "Python")])
def test_exchange_table_of_our_major_version_is_preferred(majors, route):
    producer = with_tables(*majors)((3,), flags=READ_ONLY)
    array = db.to_numpy(producer)
    assert (producer.route, array.tolist(), array.flags.writeable, producer.deleted) == (
        route,
        [0, 1, 2],
        False,
        0,
    )
    del array
    assert producer.deleted == 1


@pytest.mark.parametrize("fields", [{"shape": (-1,)}, {"shape": (1,), "flags": IS_COPIED}])
def test_struct_from_an_exchange_table_is_checked(fields):
    producer = with_tables(1)(**fields)
    with pytest.raises(BufferError, match=r"negative extent|only copies"):
        db.from_dlpack(producer)
    assert producer.deleted == 1


def test_exchange_table_that_exports_nothing():
    with pytest.raises(BufferError, match="exported nothing"):
        db.from_dlpack(with_tables(1, export=Export(lambda *_: 0))((1,)))


def test_exchange_table_of_cuda_core():
    view_class = pytest.importorskip("cuda.core.utils").StridedMemoryView
    values = np.arange(12.0).reshape(3, 4)[::-1, 1:]
    values.flags.writeable = False
    array = db.to_numpy(view_class.from_dlpack(values, -1))
    assert (array.ctypes.data, array.tolist(), array.flags.writeable) == (
        values.ctypes.data,
        values.tolist(),
        False,
    )


def test_tvm_ffi_tensor():
    values = np.arange(6).reshape(2, 3)
    tensor = db.to_torch(pytest.importorskip("tvm_ffi").from_dlpack(values))
    assert (tensor.data_ptr(), tensor.tolist()) == (values.ctypes.data, values.tolist())
