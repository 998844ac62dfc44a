"""Hand-built structs: the legal oddities, the malformed ones, and the limits."""

import math

import numpy as np
import pytest
import torch
from dlpack_structs import CPU, CUDA, PADDED, READ_ONLY, HandBuilt, contents, new_capsule
from hypothesis import given, settings
from hypothesis import strategies as st

import dlbridge as db

both_versions = pytest.mark.parametrize("version", [None, (1, 3)], ids=["legacy", "versioned"])
# HandleFromDLPackStrides, in tensorflow/c/eager/dlpack_test.cc.
TENSORFLOW_CASES = [
    ((), None),
    ((4,), None), ((4,), (1,)),
    ((4, 3, 2), None), ((4, 3, 2), (6, 2, 1)),
    ((1,), (1,)), ((1,), (0,)),
    ((4, 1, 2), (2, 1, 1)), ((4, 1, 2), (2, 0, 1)),
    ((4, 3, 1), (3, 1, 1)), ((4, 3, 1), (3, 1, 0)),
    ((4, 0, 2), (0, 2, 1)), ((4, 0, 2), (0, 1, 1)), ((4, 0, 2), (0, 0, 1)), ((4, 0, 2), (0, 2, 0)),
]  # fmt: skip
NOT_COMPACT = [((6, 4), (1, 6)), ((4, 3), (6, 2))]
MALFORMED = {
    "negative extent": ({"shape": (-1, 4)}, "negative extent"),
    "negative extent beside an empty one": ({"shape": (-1, 0)}, "negative extent"),
    "extents that overflow": ({"shape": (2**32, 2**32, 16)}, "overflows"),
    "bytes that overflow": ({"shape": (2**62,)}, "overflows"),
    "strides that overflow": ({"shape": (3,), "strides": (2**62,)}, "overflow"),
    "the lowest stride": ({"shape": (3,), "strides": (-(2**63),)}, "overflow"),
    "negative ndim": ({"shape": (), "ndim": -1}, "0 to 64 dimensions, not -1"),
    "65 dimensions": ({"shape": (1,) * 65}, "0 to 64 dimensions, not 65"),
    "ndim far beyond the shape": ({"shape": (1,), "ndim": 2**31 - 1}, "0 to 64 dimensions"),
    "no shape": ({"shape": None, "ndim": 2}, "no shape"),
    "no data": ({"shape": (3,), "data": None}, "no memory"),
    "an offset from no data": ({"shape": (3,), "data": None, "byte_offset": 64}, "no memory"),
    "unknown type code": ({"shape": (3,), "dtype": (99, 32, 1)}, "code 99"),
    "no bits": ({"shape": (3,), "dtype": (0, 0, 1)}, "bits 0"),
    "no lanes": ({"shape": (3,), "dtype": (2, 32, 0)}, "lanes 0"),
    "float4 of 8 bits": ({"shape": (3,), "dtype": (17, 8, 1)}, "unknown DLPack dtype"),
    "float6 of 8 bits": ({"shape": (3,), "dtype": (15, 8, 1)}, "unknown DLPack dtype"),
}


def counting(shape):
    return np.arange(math.prod(shape), dtype=np.float32).reshape(shape)


@both_versions
@pytest.mark.parametrize(("shape", "strides"), TENSORFLOW_CASES)
def test_compact_strides_are_exported_in_canonical_form(shape, strides, version):
    tensor = db.from_dlpack(HandBuilt(shape, strides, version=version).capsule())
    assert tensor.is_compact_row_major
    exported = contents(tensor.__dlpack__())
    assert (exported.shape, exported.device, exported.dtype) == (shape, (CPU, 0), (2, 32, 1))
    if 0 not in shape:
        assert exported.strides == tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    np.testing.assert_array_equal(np.from_dlpack(tensor), counting(shape), strict=True)


@pytest.mark.parametrize("consumer", ["numpy", "torch", "jax", "tensorflow"])
def test_compact_strides_are_shared_with_every_consumer(consumer):
    pytest.importorskip(consumer)
    for shape, strides in [*TENSORFLOW_CASES, ((1, 4), (-5, 1)), ((0, 3), (-1, 2**62))]:
        array = db.convert(HandBuilt(shape, strides), consumer)
        np.testing.assert_array_equal(np.asarray(array), counting(shape), strict=True)


@pytest.mark.parametrize(("shape", "strides"), NOT_COMPACT)
def test_other_strides_are_not_compact(shape, strides):
    tensor = db.from_dlpack(HandBuilt(shape, strides))
    assert (tensor.is_compact_row_major, tensor.strides) == (False, strides)


@pytest.mark.parametrize("consumer", ["numpy", "torch", "jax", "tensorflow"])
@pytest.mark.parametrize("strides", [None, (1,)])
def test_byte_offset_is_folded_into_the_pointer(consumer, strides):
    pytest.importorskip(consumer)
    struct = HandBuilt((3,), strides, byte_offset=64)
    array = db.convert(struct, consumer)
    assert np.asarray(array).tolist() == [16, 17, 18]
    assert db.from_dlpack(array).data_ptr == struct.data + 64


@both_versions
def test_null_where_it_is_allowed(version):
    assert db.to_torch(HandBuilt((2,), version=version, has_deleter=False)).tolist() == [0, 1]
    assert db.to_torch(HandBuilt(None, ndim=0, version=version, byte_offset=4)).item() == 1
    assert db.to_numpy(HandBuilt((2, 0), version=version, data=None)).shape == (2, 0)


@both_versions
@pytest.mark.parametrize("fault", MALFORMED)
def test_malformed_struct_is_refused_and_deleted_once(fault, version):
    fields, message = MALFORMED[fault]
    for copy in (False, None, True):
        struct = HandBuilt(**fields, version=version)
        with pytest.raises(BufferError, match=message):
            db.to_torch(struct.capsule(), copy=copy)
        assert struct.deleted == 1


@pytest.mark.parametrize("major", [0, 2])
def test_another_major_version_is_deleted_unread(major):
    struct = HandBuilt(None, ndim=3, version=(major, 0))
    with pytest.raises(BufferError, match=f"DLPack {major}.0"):
        db.from_dlpack(struct)
    assert struct.deleted == 1


def test_a_later_minor_version_with_unknown_flags_is_read():
    tensor = db.from_dlpack(HandBuilt((2,), version=(1, 99), flags=READ_ONLY | 1 << 40))
    assert contents(tensor.__dlpack__(max_version=(1, 0))).flags == READ_ONLY


@both_versions
def test_capsule_works_once(version):
    struct = HandBuilt((2,), version=version)
    capsule = struct.capsule()
    db.from_dlpack(capsule)
    with pytest.raises(BufferError, match="already consumed"):
        db.from_dlpack(capsule, copy=None)
    assert struct.deleted == 1


def test_capsule_of_something_else():
    with pytest.raises(TypeError, match="not a DLPack capsule"):
        db.from_dlpack(new_capsule(1, b"other", None))


def test_metadata_is_copied_at_import():
    struct = HandBuilt((2, 3), (3, 1))
    tensor = db.from_dlpack(struct)
    struct.struct.tensor.shape[0] = struct.struct.tensor.strides[0] = 99
    assert (tensor.shape, tensor.strides) == ((2, 3), (3, 1))


def test_negative_stride_that_was_divided_as_unsigned():
    struct = HandBuilt((3,), (2**62 - 1,), device=(CUDA, 0))
    assert db.from_dlpack(struct, stream=-1).strides == (-1,)


EDGES = [-(2**63), -(2**31), -1, 0, 1, 2, 3, 2**31, 2**32 + 1, 2**60, 2**62, 2**63 - 1]
int64s = st.integers(0, 4) | st.sampled_from(EDGES)


def one_of_each(*choices):
    return st.tuples(*map(st.sampled_from, choices))


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(
    axes=st.lists(st.tuples(int64s, int64s), max_size=7),
    has_strides=st.booleans(),
    dtype=one_of_each([0, 1, 2, 5, 17, 19, 255], [0, 4, 32, 64, 255], [1, 2, 65535]),
    device=one_of_each([CPU, CPU, 0, 4, 32, -1, 2**31 - 1], [0, -1, 2**31 - 1]),
    byte_offset=st.sampled_from([0, 1, 2**63, 2**64 - 1]),
    flags=st.integers(0, 15),
    version=st.sampled_from([None, (1, 0)]),
)  # fmt: skip
def test_any_struct_is_described_truly_or_refused(
    axes, has_strides, dtype, device, byte_offset, flags, version
):
    shape, strides = tuple(extent for extent, _ in axes), tuple(stride for _, stride in axes)
    struct = HandBuilt(
        shape, strides if has_strides else None, dtype=dtype, device=device, byte_offset=byte_offset,
        flags=flags, version=version,
    )  # fmt: skip
    try:
        tensor = db.from_dlpack(struct.capsule())
    except BufferError:
        pass
    else:
        assert (tensor.shape, tensor.size) == (shape, math.prod(shape))
        assert min(shape, default=0) >= 0
        bits = 8 if dtype[1] < 8 and version and flags & PADDED else dtype[1]
        assert tensor.nbytes == -(-tensor.size * bits * dtype[2] // 8)
        if has_strides and tensor.size:
            assert all(
                extent == 1 or kept == given
                for (extent, given), kept in zip(axes, tensor.strides, strict=True)
            )
        assert struct.deleted == 0
        del tensor
    assert struct.deleted == 1


@pytest.mark.parametrize("consumer", ["numpy", "torch", "jax", "tensorflow"])
def test_64_dimensions(consumer):
    pytest.importorskip(consumer)
    shape = (2, *[1] * 62, 3)
    array = db.convert(HandBuilt(shape), consumer)
    np.testing.assert_array_equal(
        db.to_numpy(db.from_dlpack(array).T, copy=True), counting(shape).T, strict=True
    )


def test_65_dimensions_of_torch():
    with pytest.raises(BufferError, match="0 to 64 dimensions, not 65"):
        db.to_numpy(torch.ones((1,) * 65))


@pytest.mark.parametrize("consumer", ["numpy", "torch", "jax", "tensorflow"])
def test_more_elements_than_32_bits_count(consumer):
    """Only the first bytes exist, and none is read."""
    pytest.importorskip(consumer)
    shape = (3, 2**31 + 64)
    struct = HandBuilt(shape)
    array = db.convert(struct, consumer)
    found = tuple(array.shape)  # a failing assertion must not print the array
    tensor = db.from_dlpack(array)
    del array
    assert (found, tensor.size, tensor.nbytes) == (shape, math.prod(shape), 4 * math.prod(shape))
    assert tensor[-1, -1].data_ptr == struct.data + tensor.nbytes - 4
    assert tensor.reshape(-1).view("uint8").shape == (tensor.nbytes,)
    assert memoryview(tensor).nbytes == tensor.nbytes
