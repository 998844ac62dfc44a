"""Tensor's DLPack C exchange table, driven by outside consumers and, entry by entry, by ctypes."""

import ctypes
import gc
import weakref

import numpy as np
import pytest
import torch

import dlbridge as db

get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
TABLE = (ctypes.c_void_p * 7).from_address(
    get_pointer(db.Tensor.__dlpack_c_exchange_api__, b"dlpack_exchange_api")
)
SetError = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_char_p)
address = ctypes.c_void_p
# Consumers call the allocator without the GIL.
allocate = ctypes.CFUNCTYPE(ctypes.c_int, address, address, address, SetError)(TABLE[2])
export_owning = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, address)(TABLE[3])
import_owning = ctypes.PYFUNCTYPE(ctypes.c_int, address, address)(TABLE[4])
export_borrowed = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, address)(TABLE[5])
work_stream = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int, address)(TABLE[6])


def borrowed(tensor):
    words = (ctypes.c_uint64 * 6)()
    export_borrowed(tensor, words)
    return words


def imported(managed):
    result = ctypes.py_object()
    import_owning(managed, ctypes.byref(result))
    tensor = result.value
    ctypes.pythonapi.Py_DecRef(result)  # the table's reference
    return tensor


def test_an_owning_round_trip_keeps_the_memory_and_then_frees_it():
    array, managed = np.arange(6.0), address()
    array.flags.writeable = False
    alive = weakref.ref(array)
    export_owning(db.from_dlpack(array)[::-2], ctypes.byref(managed))
    del array
    tensor = imported(managed)
    assert (db.to_numpy(tensor).tolist(), tensor.readonly) == ([5, 3, 1], True)
    del tensor
    assert alive() is None


def test_a_borrowed_export_cannot_lose_the_read_only_flag():
    with pytest.raises(BufferError, match="read-only"):
        borrowed(db.from_dlpack(b"abc"))


def test_the_allocator_and_its_errors():
    like, managed, errors = db.from_dlpack(np.ones((3, 5), np.int16)).T, address(), []
    set_error = SetError(lambda _, kind, message: errors.append((kind, message)))
    prototype = borrowed(like)
    assert allocate(prototype, ctypes.byref(managed), None, set_error) == 0
    made = imported(managed)
    assert (made.shape, made.strides, made.dtype, made.data_ptr % 256) == ((5, 3), (3, 1), "int16", 0)
    prototype[1] = 7  # Vulkan
    assert allocate(prototype, ctypes.byref(managed), None, set_error) == -1
    assert errors == [(b"BufferError", b"dlbridge cannot allocate on vulkan:0")]


@pytest.mark.parametrize("source", ["torch", "cupy"])
def test_an_export_is_ready_on_the_tables_stream(cuda, source):
    x, stream = cuda.array(source, np.zeros(64, "f")), address()
    with cuda.using(cuda.stream("torch")), cuda.using(cuda.stream("cupy")):
        tensor = db.from_dlpack(x)
        cuda.fill(x, 7)
        assert borrowed(tensor)[0] == tensor.data_ptr
        work_stream(2, 0, ctypes.byref(stream))
        assert set(cuda.read(x, stream.value)) == {7}
    work_stream(2, 0, ctypes.byref(stream))
    assert stream.value is None


def test_tvm_ffi_calls_take_tensors_and_return_them():
    tvm_ffi = pytest.importorskip("tvm_ffi")
    x = torch.arange(12.0).reshape(3, 4)
    with db.trace() as events:
        echoed = tvm_ffi.get_global_func("testing.echo")(db.from_dlpack(x).T)
    assert "C exchange API" in str(events)
    assert isinstance(echoed, db.Tensor)
    assert (echoed.data_ptr, echoed.shape, echoed.strides) == (x.data_ptr(), (4, 3), (1, 4))
    del x
    gc.collect()
    assert np.from_dlpack(tvm_ffi.from_dlpack(echoed))[3].tolist() == [3, 7, 11]


def test_cuda_core_views_a_tensor_and_is_read_through_its_own_table():
    utils = pytest.importorskip("cuda.core.utils")
    array = np.arange(12.0).reshape(3, 4)[:, ::2]
    view = utils.StridedMemoryView.from_dlpack(db.from_dlpack(array), stream_ptr=-1)
    assert (view.ptr, view.shape, view.strides) == (array.ctypes.data, (3, 2), (4, 2))
    np.testing.assert_array_equal(db.to_numpy(view), array)
