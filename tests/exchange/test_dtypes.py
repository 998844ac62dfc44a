"""Every DLPack dtype, and every way to spell one."""

import ml_dtypes
import numpy as np
import pytest
import torch
from dlpack_structs import PADDED, HandBuilt, contents

import dlbridge as db

# Name, DLPack fields, and the bytes that five elements take.
DLPACK_DTYPES = [
    ("int1", (0, 1, 1), 1),
    ("int4", (0, 4, 1), 3),
    ("uint24", (1, 24, 1), 15),
    ("float32_x4", (2, 32, 4), 80),
    ("float128", (2, 128, 1), 80),
    ("handle64", (3, 64, 1), 40),
    ("bfloat16", (4, 16, 1), 10),
    ("complex32", (5, 32, 1), 20),
    ("bool", (6, 8, 1), 5),
    ("float8_e3m4", (7, 8, 1), 5),
    ("float8_e4m3", (8, 8, 1), 5),
    ("float8_e4m3b11fnuz", (9, 8, 1), 5),
    ("float8_e4m3fn", (10, 8, 1), 5),
    ("float8_e4m3fnuz", (11, 8, 1), 5),
    ("float8_e5m2", (12, 8, 1), 5),
    ("float8_e5m2fnuz", (13, 8, 1), 5),
    ("float8_e8m0fnu", (14, 8, 1), 5),
    ("float6_e2m3fn", (15, 6, 1), 4),
    ("float6_e3m2fn", (16, 6, 1), 4),
    ("float4_e2m1fn", (17, 4, 1), 3),
    ("float4_e2m1fn_x2", (17, 4, 2), 5),
    ("bcomplex32", (18, 32, 1), 20),
]


@pytest.mark.parametrize(("name", "fields", "nbytes"), DLPACK_DTYPES)
@pytest.mark.parametrize("copy", [False, True])
def test_dtype_passes_through(name, fields, nbytes, copy):
    struct = HandBuilt((5,), dtype=fields, byte_offset=16)
    tensor = db.from_dlpack(struct, copy=copy)
    assert (str(tensor.dtype), tensor.nbytes) == (name, nbytes)
    assert contents(tensor.__dlpack__()).dtype == fields
    assert db.require(tensor, dtype=name).dtype is tensor.dtype


def test_padding_is_part_of_the_dtype():
    tensor = db.from_dlpack(np.array([-8, 7, 1], ml_dtypes.int4))
    exported = contents(tensor.__dlpack__(max_version=(1, 1)))
    assert (tensor.dtype, tensor.nbytes, exported.dtype, exported.flags) == (
        "int4_padded",
        3,
        (0, 4, 1),
        PADDED,
    )
    assert db.to_numpy(tensor.__dlpack__(max_version=(1, 1))).tolist() == [-8, 7, 1]
    with pytest.raises(BufferError, match=r"legacy .* padded"):
        tensor.__dlpack__()


def test_packed_elements_never_pass_for_padded_ones(jax):
    packed = db.from_dlpack(jax.numpy.array([1, 2, 3, 4], "float4_e2m1fn"))
    with pytest.raises(BufferError, match="numpy has no float4_e2m1fn dtype"):
        db.to_numpy(packed, copy=None)
    assert bytes(packed.view("uint8")) == bytes([0x42, 0x65])


def test_ieee_float128_is_not_numpys():
    with pytest.raises(BufferError, match="numpy has no float128"):
        db.to_numpy(HandBuilt((2,), dtype=(2, 128, 1)))


@pytest.mark.parametrize(
    "dtype", ["O", "U2", "S2", "V4", "M8[s]", "m8[s]", "i2,i2", "T", "longdouble", "clongdouble"]
)
@pytest.mark.parametrize("copy", [False, None])
def test_numpy_dtype_that_is_no_plain_number(dtype, copy):
    with pytest.raises(BufferError, match="has no DLPack type"):
        db.from_dlpack(np.zeros(2, dtype), copy=copy)


@pytest.mark.parametrize(
    "spelling", ["int64", "i8", int, np.int64, np.longlong, np.dtype("int64"), torch.long]
)
def test_spellings(spelling):
    assert db.from_dlpack(np.zeros(1)).view(spelling).dtype == "int64"


def test_spellings_of_jax(jax):
    assert db.from_dlpack(bytes(2)).view(jax.numpy.bfloat16).dtype == "bfloat16"


def test_spelling_of_tensorflow_is_not_taken_for_the_number_that_it_equals(tf):
    tensor = db.from_dlpack(bytes(4))
    assert tensor.view(tf.float32).dtype == "float32"
    with pytest.raises(TypeError, match="not a numeric dtype"):
        tensor.view(tf.float32.as_datatype_enum)


@pytest.mark.parametrize("spelling", [None, "", "float33", "float32_x0", ">f4", str, torch.qint8, [], 3])
def test_not_a_dtype(spelling):
    with pytest.raises(TypeError, match="not a numeric dtype"):
        db.from_dlpack(np.zeros(1)).view(spelling)
