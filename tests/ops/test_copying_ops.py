"""copy, astype, the *_like ops and assignment."""

import numpy as np
import pytest
from ops_support import (
    COMPLEXES,
    DTYPES,
    assert_close,
    dtype_of,
    edge_values,
    element_strides,
    is_inexact,
    sample,
    widened,
)

import dlbridge as db
from dlbridge.kernels.graph.promotion import FLOAT8_DTYPES
from dlbridge.kernels.ops.copying import assign

FLOAT8S = tuple(sorted(map(str, FLOAT8_DTYPES)))


@db.fuse(static="dtypes")
def to_each(x, dtypes):
    return [db.astype(x, dtype) for dtype in dtypes]


def converted(x, dtype):
    if is_inexact(x.dtype) and dtype.kind in "iu":
        limits = np.iinfo(dtype)
        values = [int(min(max(v, limits.min), limits.max)) if v == v else 0 for v in widened(x).tolist()]
        return np.array(values, dtype)
    with np.errstate(all="ignore"):
        return widened(x).astype(dtype)


@pytest.mark.parametrize("source", DTYPES)
def test_astype_between_all_dtypes(device, source):
    x = np.concatenate([edge_values(source), sample(40, source)])[::-1]
    targets = ("bool", *COMPLEXES) if source in COMPLEXES else tuple(DTYPES)
    for target, actual in zip(targets, device.call(to_each, x, targets), strict=True):
        assert_close(actual, converted(x, dtype_of(target)), ulps=0, label=target)


def test_float_to_integer_saturates(device):
    x = np.array([-1.0, 255.9, 256.0, 1e30, np.nan], np.float32)
    assert device.call(db.astype, x, "uint8").tolist() == [0, 255, 255, 255, 0]


def test_float8_rounds_as_ml_dtypes_does(device):
    steps = np.arange(1 << 13, dtype=np.uint32) << 19
    x = np.concatenate([steps, steps[::4] + 1, steps[::4] - 1, steps + (1 << 18)]).view(np.float32)
    for name, actual in zip(FLOAT8S, device.call(to_each, x, FLOAT8S), strict=True):
        wanted = converted(x, dtype_of(name))
        np.testing.assert_array_equal(actual.astype(np.float32), wanted.astype(np.float32), err_msg=name)


@pytest.mark.parametrize("name", FLOAT8S)
def test_every_float8_value_converts(device, name):
    x = np.arange(256, dtype=np.uint8).view(dtype_of(name))
    as_float, as_integer = device.call(to_each, x, ("float64", "int16"))
    assert_close(as_float, x.astype(np.float64))
    assert_close(as_integer, converted(x.astype(np.float32), as_integer.dtype))


def test_float8_has_no_arithmetic():
    with pytest.raises(TypeError, match=r"float8_e5m2.*astype"):
        db.add(np.ones(2, dtype_of("float8_e5m2")), 1)


def test_astype_does_not_drop_an_imaginary_part():
    with pytest.raises(TypeError, match="imaginary"):
        db.astype(np.ones(2, np.complex64), "float32")


def test_astype_copy_and_device_keywords():
    x = sample(3)
    assert db.astype(x, np.float32, copy=False) is x
    assert not np.shares_memory(db.astype(x, np.float32, device="cpu"), x)
    with pytest.raises(ValueError, match="cuda:0"):
        db.astype(x, "float64", device="cuda:0")


@pytest.mark.parametrize(
    "dtype", ["bool", "float8_e8m0fnu", "bfloat16", "float32", "complex64", "complex128"]
)
def test_copy_keeps_every_bit(device, dtype):
    itemsize = dtype_of(dtype).itemsize
    x = np.random.default_rng(0).integers(0, 256, (37, 21 * itemsize), np.uint8).view(dtype_of(dtype))
    out = device.put(np.empty((21, 37), x.dtype))
    db.copy(device.put(x.T), out=out)
    assert device.get(out).view(f"V{itemsize}").T.tobytes() == x.view(f"V{itemsize}").tobytes()


def test_copy_layouts(device):
    x = device.put(sample((2, 3, 4)).transpose(1, 2, 0))
    for layout, strides in {None: (4, 1, 12), "C": (8, 2, 1), "F": (1, 3, 12)}.items():
        result = db.copy(x, layout=layout)
        assert element_strides(result) == strides
        assert_close(device.get(result), device.get(x))
    with pytest.raises(ValueError, match="'K'"):
        db.copy(x, layout="K")


def test_like_ops(device):
    x = sample((5, 3), "int16").T
    assert_close(device.call(db.zeros_like, x), np.zeros_like(x))
    assert_close(device.call(db.ones_like, x, dtype="bfloat16"), np.ones_like(x, dtype_of("bfloat16")))
    assert_close(device.call(db.full_like, x, -7), np.full_like(x, -7))
    empty = db.empty_like(device.put(x), dtype="float64")
    assert (empty.shape, element_strides(empty), empty.dtype) == ((3, 5), (1, 3), np.float64)
    with pytest.raises(ValueError, match="40000"):
        device.call(db.full_like, x, 40000)


@pytest.mark.parametrize(
    "value", [3, 2.5, True, sample(3, "float64"), sample((1, 1, 4, 1), "int16")], ids=np.shape
)
def test_assign_broadcasts_and_converts(device, value):
    wanted = sample((4, 6), "int16")
    target = device.put(wanted.copy())
    assign(device.put(value) if isinstance(value, np.ndarray) else value, out=target[:, ::2])
    wanted[:, ::2] = value
    assert_close(device.get(target), wanted)


def test_assign_refuses_a_larger_value():
    with pytest.raises(ValueError, match=r"\(2, 3\).*\(3,\)"):
        assign(sample((2, 3)), out=sample(3))


@pytest.mark.parametrize("shape", [(301, 264), (301, 259), (259, 17)], ids=str)
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_transpose_into_long_unaligned_rows(device, shape, dtype):
    x = sample(shape, dtype)
    np.testing.assert_array_equal(device.call(db.copy, x, layout="F"), x)
