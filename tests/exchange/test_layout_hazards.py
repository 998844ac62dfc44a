"""Layouts and dtypes that abort, narrow or copy silently by the stock routes. The matrix has the rest."""

import numpy as np
import pytest
import torch
from dlpack_structs import aligned_bytes

import dlbridge as db


def test_reversed_into_torch():
    with pytest.raises(BufferError, match=r"strides \(-1,\) are not non-negative; pass copy=None"):
        db.to_torch(np.arange(4.0)[::-1])


def test_reversed_cupy_view_keeps_its_sign(cuda):
    tensor = db.from_dlpack(cuda.cupy(np.arange(4, dtype=np.float32))[::-1])
    assert (tensor.strides, cuda.read(tensor).tolist()) == ((-1,), [3, 2, 1, 0])


def test_unaligned_rows_into_tensorflow(tf):
    rows = torch.ones(4, 3)[1:]
    with pytest.raises(BufferError, match="not 64-byte aligned"):
        db.to_tensorflow(rows)
    assert tf.reduce_sum(db.to_tensorflow(rows, copy=None)) == 9


@pytest.mark.parametrize(("start", "copy"), [(0, True), (1, None)])
def test_copy_into_jax_is_finished_on_return(jax, start, copy):
    source = aligned_bytes(1 << 22)[start:]
    array = db.to_jax(source, copy=copy)
    source[:] = 1
    assert not np.asarray(array).any()


@pytest.mark.parametrize("dtype", ["int64", "uint64", "float64", "complex128"])
@pytest.mark.parametrize("start", [0, 1], ids=["aligned", "unaligned"])
@pytest.mark.parametrize("copy", [False, None, True])
def test_jax_never_narrows(jax, dtype, start, copy):
    source = aligned_bytes(64).view(dtype)[start:]
    source[0] = 2**40 + 5
    with jax.enable_x64(False), pytest.raises(BufferError, match="jax_enable_x64"):
        db.to_jax(source, copy=copy)
    with jax.enable_x64(True):
        assert np.asarray(db.to_jax(source, copy=None))[0] == 2**40 + 5


def swapped():
    return np.arange(6).astype(np.dtype("i4").newbyteorder()).reshape(2, 3).T


def field_of_records():
    return np.array([(0, 7), (1, 7), (2, 7)], "i4,i1")["f0"]


@pytest.mark.parametrize("present", [lambda x: x, memoryview], ids=["array", "buffer"])
@pytest.mark.parametrize(("make", "cause"), [(swapped, "byte order"), (field_of_records, "no multiple")])
def test_what_dlpack_cannot_describe(make, cause, present):
    with pytest.raises(BufferError, match=f"{cause}.*copy=None"):
        db.to_torch(present(make()))
    assert db.to_torch(present(make()), copy=None).tolist() == make().tolist()


@pytest.mark.device_only
def test_cupy_byte_stride_that_dlpack_cannot_describe(cuda):
    x = cuda.cupy(field_of_records())
    with pytest.raises(BufferError, match="no multiple"):
        db.to_torch(x)
    assert db.to_torch(x, copy=None).tolist() == [0, 1, 2]


@pytest.mark.parametrize("count", [0, 1])
def test_odd_byte_stride_that_addresses_nothing(count):
    assert db.to_torch(field_of_records()[:count]).tolist() == [0][:count]


def test_overlapping_windows_are_copied_apart():
    windows = np.lib.stride_tricks.sliding_window_view(np.arange(4), 2)
    copy = db.to_torch(windows, copy=None)
    copy[0, 1] = 9
    assert copy.tolist() == [[0, 9], [1, 2], [2, 3]]
