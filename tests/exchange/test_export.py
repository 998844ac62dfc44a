"""What a Tensor shows others: __dlpack__ with all its keywords, the buffer protocol, and its repr."""

import ctypes
import hashlib
import io

import ml_dtypes
import numpy as np
import pytest
import torch
from dlpack_structs import CPU, CUDA, IS_COPIED, READ_ONLY, Contents, contents, struct_in
from fresh_interpreter import run_script
from matrix_cases import LAYOUTS, STANDARD, sample

import dlbridge as db

PYBUF_WRITABLE, PYBUF_ND, PYBUF_STRIDES = 0x1, 0x8, 0x18
PYBUF_C_CONTIGUOUS, PYBUF_F_CONTIGUOUS, PYBUF_ANY_CONTIGUOUS = 0x38, 0x58, 0x98


@pytest.fixture
def values():
    return np.arange(6, dtype=np.int16).reshape(2, 3)


@pytest.mark.parametrize(("max_version", "flags"), [(None, None), ((0, 8), None), ((1, 0), 0), ((2, 5), 0)])
def test_max_version_picks_the_struct(values, max_version, flags):
    capsule = db.from_dlpack(values.T).__dlpack__(max_version=max_version)
    assert contents(capsule) == Contents(values.ctypes.data, 0, (CPU, 0), (0, 16, 1), (3, 2), (1, 3), flags)
    assert flags is None or struct_in(capsule).major == 1


@pytest.mark.parametrize(
    "keywords", [{"copy": False}, {"copy": None}, {"dl_device": (CPU, 0)}, {"stream": -1}]
)
def test_keywords_that_share(values, keywords):
    assert contents(db.from_dlpack(values).__dlpack__(**keywords)).data == values.ctypes.data


def test_arguments_that_are_refused(values):
    tensor = db.from_dlpack(values)
    with pytest.raises(ValueError, match="no streams"):
        tensor.__dlpack__(stream=1)
    with pytest.raises(TypeError, match="positional"):
        tensor.__dlpack__(None)
    with pytest.raises(BufferError, match="not to opencl:0"):
        tensor.__dlpack__(dl_device=(4, 0))
    with pytest.raises(BufferError, match="cuda:0 under copy=False"):
        tensor.__dlpack__(dl_device=(CUDA, 0), copy=False)


def test_read_only_needs_a_versioned_capsule_or_a_copy():
    tensor = db.from_dlpack(b"abc")
    assert contents(tensor.__dlpack__(max_version=(1, 0))).flags == READ_ONLY
    with pytest.raises(BufferError, match=r"legacy .* read-only"):
        tensor.__dlpack__()
    assert contents(tensor.__dlpack__(max_version=(1, 0), copy=True)).flags == IS_COPIED
    copied = db.to_torch(tensor.__dlpack__(copy=True))
    assert (bytes(copied), copied.data_ptr() == tensor.data_ptr) == (b"abc", False)


@pytest.mark.parametrize("copy", [None, True])
@pytest.mark.needs_numpy_2_1
def test_dl_device_moves_both_ways(cuda, values, copy):
    uploaded = db.from_dlpack(values).__dlpack__(max_version=(1, 0), dl_device=(CUDA, 0), stream=1, copy=copy)
    assert (contents(uploaded).device, contents(uploaded).flags) == ((CUDA, 0), IS_COPIED)
    on_gpu = db.from_dlpack(uploaded)
    assert on_gpu.__dlpack_device__() == (CUDA, 0)
    np.testing.assert_array_equal(np.from_dlpack(on_gpu, device="cpu", copy=copy), values, strict=True)


@pytest.mark.parametrize(
    "consumer", [pytest.param("numpy", marks=pytest.mark.needs_numpy_2_1), "torch", "jax.numpy", "tvm_ffi"]
)
def test_stock_from_dlpack(consumer):
    tensor = db.from_dlpack(np.arange(4, dtype=np.int32), copy=True)
    array = pytest.importorskip(consumer).from_dlpack(tensor)
    assert (db.from_dlpack(array).data_ptr, np.from_dlpack(array).tolist()) == (tensor.data_ptr, [0, 1, 2, 3])


@pytest.mark.parametrize("dtype", sorted(STANDARD))
def test_buffer_has_the_layout_and_the_dtype(dtype):
    for layout in LAYOUTS:
        view, _ = sample(dtype, layout)
        seen = np.asarray(memoryview(db.from_dlpack(view)))
        assert (seen.dtype, seen.shape, seen.tobytes()) == (view.dtype, view.shape, view.tobytes())
        assert seen.ctypes.data == view.ctypes.data or not view.size


def grants(exporter, flags):
    buffer = ctypes.create_string_buffer(128)
    try:
        ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(exporter), buffer, flags)
    except (BufferError, ValueError):
        return False
    ctypes.pythonapi.PyBuffer_Release(buffer)
    return True


@pytest.mark.parametrize("layout", LAYOUTS)
def test_buffer_requests_are_answered_as_numpy_does(layout):
    view, _ = sample("int32", layout)
    requests = (0, PYBUF_ND, PYBUF_STRIDES, PYBUF_C_CONTIGUOUS, PYBUF_F_CONTIGUOUS, PYBUF_ANY_CONTIGUOUS)
    for view.flags.writeable in (True, False):
        for flags in (*requests, PYBUF_STRIDES | PYBUF_WRITABLE):
            assert grants(db.from_dlpack(view), flags) == grants(view, flags), hex(flags)


def test_standard_library_reads_and_writes_torch_memory():
    x = torch.zeros(2, 2, dtype=torch.uint8)
    io.BytesIO(b"abcd").readinto(memoryview(db.from_dlpack(x)))
    assert x.tolist() == [[97, 98], [99, 100]]
    assert hashlib.sha1(db.from_dlpack(x)).digest() == hashlib.sha1(b"abcd").digest()


@pytest.mark.parametrize("writeable", [True, False])
@pytest.mark.parametrize("dtype", ["float64", "float32", "int32", "uint8"])
def test_torch_asarray_cannot_misread_the_bytes(dtype, writeable):
    values = np.array([[1, 2, 3, 4]], dtype)
    values.flags.writeable = writeable
    tensor = db.from_dlpack(values)
    with pytest.raises(RuntimeError, match=r"could not retrieve .*buffer"):
        torch.asarray(tensor)
    assert db.convert(tensor, "torch", copy=None).tolist() == [[1, 2, 3, 4]]
    file = io.BytesIO()
    file.write(tensor)
    assert file.getvalue() == values.tobytes()


@pytest.mark.parametrize(
    "constructor", ["numpy.asarray", "numpy.array", "jax.numpy.asarray", "tensorflow.convert_to_tensor"]
)
def test_other_constructors_read_the_values(values, constructor):
    module, _, name = constructor.rpartition(".")
    array = getattr(pytest.importorskip(module), name)(db.from_dlpack(values.T))
    np.testing.assert_array_equal(np.asarray(array), values.T, strict=True)


def test_torch_from_dlpack_is_refused_negative_strides():
    run_script("""
        import numpy as np, pytest, torch
        import dlbridge as db

        backwards = db.from_dlpack(np.arange(3))[::-1]
        with pytest.raises(BufferError, match=r"negative strides.*to_torch\\(x, copy=None\\)"):
            torch.from_dlpack(backwards)
        copies = [db.to_torch(backwards, copy=None)]
        if torch.__version__ >= (2, 9):  # which has copy=
            copies.append(torch.from_dlpack(backwards, copy=True))
        for array in (*copies, np.from_dlpack(backwards)):
            assert array.tolist() == [2, 1, 0]
    """)


def test_torch_from_dlpack_is_refused_read_only_memory():
    tensor = db.from_dlpack(b"abc")
    if torch.__version__ < (2, 9):  # it asks for a legacy capsule, and has no copy=
        with pytest.raises(BufferError, match=r"read-only.*dlbridge.convert"):
            torch.from_dlpack(tensor)
        return
    with pytest.raises(BufferError, match=r"read-only.*copy=None.*allow_readonly=True"):
        torch.from_dlpack(tensor)
    torch.from_dlpack(tensor, copy=True).zero_()
    assert np.from_dlpack(tensor).tobytes() == b"abc"


def test_cuda_array_interface_is_refused_negative_strides(cuda, values):
    backwards = db.from_dlpack(cuda.torch(values))[::-1]
    with pytest.raises(BufferError, match=r"negative strides.*to_cupy"):
        _ = backwards.__cuda_array_interface__
    np.testing.assert_array_equal(cuda.read(db.to_cupy(backwards)), values[::-1])


def test_dtype_that_has_no_buffer_format():
    tensor = db.from_dlpack(torch.ones(2, dtype=torch.bfloat16))
    with pytest.raises(BufferError, match="no bfloat16"):
        memoryview(tensor)
    array = np.asarray(tensor)
    assert (array.dtype, array.ctypes.data) == (ml_dtypes.bfloat16, tensor.data_ptr)


def test_device_memory_is_no_buffer(cuda, values):
    tensor = db.from_dlpack(cuda.torch(values))
    with pytest.raises(BufferError, match="on cuda:0"):
        memoryview(tensor)
    with pytest.raises(BufferError, match="cuda:0"):
        np.asarray(tensor)


def test_properties_and_repr(values):
    values.flags.writeable = False
    tensor = db.from_dlpack(values.T)
    assert (tensor.ndim, tensor.size, tensor.nbytes, tensor.stream, len(tensor)) == (2, 6, 12, None, 3)
    assert repr(tensor) == (
        "Tensor(shape=(3, 2), dtype=int16, device='cpu', strides=(1, 3), readonly=True, "
        f"data_ptr={values.ctypes.data:#x}, source='numpy')"
    )


@pytest.mark.parametrize("cls", [db.Tensor, db.DType, db.Device])
def test_classes_that_users_do_not_construct(cls):
    with pytest.raises(TypeError, match=r"from_dlpack|pass its name"):
        cls()
