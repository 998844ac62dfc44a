"""`dtype=` on conversions."""

import itertools

import numpy as np
import pytest
import torch

import dlbridge as db
from dlbridge._casting import narrow_integers

INTEGERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
LAYOUTS = {"compact": lambda x: x, "transposed": lambda x: x.T, "strided": lambda x: x[::-1, ::2]}


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(INTEGERS, 2)))
def test_an_integer_is_kept_or_refused(source, target):
    own, wanted = np.iinfo(source), np.iinfo(target)
    edges = {limit + step for limit in (own.min, own.max, wanted.min, wanted.max) for step in (-1, 0, 1)}
    for value, position in zip(sorted(edges), itertools.cycle((0, 17, 36))):
        if own.min <= value <= own.max:
            x = np.ones(37, source)
            x[position] = value
            if wanted.min <= value <= wanted.max:
                assert db.to_numpy(x, dtype=target, copy=None).tolist() == x.tolist()
            else:
                with pytest.raises(ValueError, match=f"the value {value} does not fit in {target}"):
                    db.to_numpy(x, dtype=target, copy=None)


@pytest.mark.parametrize("position", [0, 65535, 65536, 300_000, -1])
def test_one_large_integer_among_many_is_found(position, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    x = np.arange(500_003) - 1000
    assert np.array_equal(db.to_torch(x, dtype="int32", copy=None), x)
    x[position] = 1 << 31
    with pytest.raises(ValueError, match="does not fit"):
        db.to_torch(x, dtype="int32", copy=None)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["int32", "uint8", "float16", "float64", "complex64", "bool"])
@pytest.mark.parametrize("source", ["int64", "float32"])
def test_a_cast_agrees_with_numpy(source, dtype, layout):
    x = LAYOUTS[layout](np.random.default_rng(0).uniform(0, 200, (5, 6)).astype(source))
    result = db.to_torch(x, dtype=dtype, copy=None)
    assert result.data_ptr() % 256 == 0
    np.testing.assert_array_equal(result.numpy(), x.astype(dtype), strict=True)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 2.0**31, -(2.0**31) - 1])
def test_a_float_that_no_integer_holds_is_refused(value):
    with pytest.raises(ValueError, match="does not fit in int32"):
        db.to_torch(np.array([1.0, value]), dtype="int32", copy=None)


def test_a_cast_needs_permission_and_the_same_dtype_none():
    x = torch.arange(3)
    with pytest.raises(BufferError, match="asked for as int32; pass copy=None"):
        db.to_numpy(x, dtype="int32")
    assert db.to_numpy(x, dtype=torch.int64).ctypes.data == x.data_ptr()
    assert db.to_torch(x, dtype={np.float64: "float32"}) is x
    assert db.to_torch(x, dtype=np.int16, copy=None).dtype == torch.int16


def test_copy_true_with_a_cast_copies_once():
    with db.trace() as events:
        db.to_torch(np.ones(3)[::-1], dtype="float32", copy=True)
    assert [event.kind for event in events].count("copy") == 1


def test_a_mapping_takes_kinds_and_a_named_dtype_comes_first():
    batch = [np.ones(1, name) for name in ("float64", "float32", "int64", "bool")]
    result = db.to_torch(batch, dtype={"real floating": torch.bfloat16, "float32": "float32"}, copy=None)
    assert [each.dtype for each in result] == [torch.bfloat16, torch.float32, torch.int64, torch.bool]


@pytest.mark.parametrize("shape", [(), (0,), (2, 0)])
def test_no_axes_and_no_elements(shape):
    assert db.to_torch(np.ones(shape, np.int64), dtype="int32", copy=None).shape == shape


@pytest.mark.parametrize(
    ("dtype", "error", "text"),
    [
        ("flaot32", TypeError, "not a numeric dtype"),
        ({"int": "real floating"}, TypeError, "not a numeric dtype"),
        ("float32", TypeError, "imaginary"),
        ("int4", BufferError, "torch has no int4"),
    ],
)
def test_a_wrong_dtype_is_refused(dtype, error, text):
    with pytest.raises(error, match=text):
        db.to_torch(np.ones(2, np.complex64), dtype=dtype, copy=None)


def test_narrowing_for_a_32_bit_framework_leaves_floats_alone():
    floats = torch.ones(2, dtype=torch.float64)
    assert narrow_integers(floats) is floats
    assert narrow_integers(torch.arange(3)).dtype == "int32"
    assert narrow_integers(np.array([2**32 - 1], np.uint64)).tolist() == [2**32 - 1]


@pytest.mark.parametrize(("source", "target"), [("torch", "cupy"), ("cupy", "torch"), ("torch", "torch")])
def test_on_the_gpu(cuda, source, target):
    with cuda.using(cuda.stream("cupy")):
        result = db.convert(cuda.array(source, np.arange(-3, 3)), target, dtype="int32", copy=None)
        np.testing.assert_array_equal(cuda.read(result), np.arange(-3, 3, dtype=np.int32), strict=True)
        with pytest.raises(ValueError, match="does not fit"):
            db.convert(cuda.array(source, np.array([1 << 40])), target, dtype="int32", copy=None)


def test_with_a_move(cuda):
    uploaded = db.to_cupy(np.arange(4.0), dtype="float32", device="cuda", copy=None)
    back = db.to_numpy(uploaded, dtype="int16", device="cpu", copy=None)
    assert uploaded.dtype == "float32"
    np.testing.assert_array_equal(back, np.arange(4, dtype=np.int16), strict=True)


@pytest.mark.parametrize(
    ("dtype", "message"),
    [(("float32", "int32"), "not a numeric dtype"), ({("float64", "int64"): "float16"}, "neither a dtype")],
)
def test_a_tuple_is_no_dtype(dtype, message):
    with pytest.raises(TypeError, match=message):
        db.to_torch(np.ones(3), dtype=dtype, copy=None)


@pytest.mark.parametrize("size", [3, 1 << 19])
def test_a_copy_can_be_made_read_only_and_writable_again(size):
    copy = db.to_numpy(torch.ones(size), dtype="float64", copy=None)
    copy.flags.writeable = False
    copy.flags.writeable = True
    copy += 1
    assert copy.sum() == 2 * size


def test_the_narrowest_key_wins_in_any_order():
    keys = {"numeric": "float32", "integral": "int32", "signed integer": "int16", "int8": "uint8"}
    arrays = [np.ones(1, each) for each in ("float64", "uint64", "int64", "int8")]
    for order in itertools.permutations(keys.items()):
        results = db.to_numpy(arrays, dtype=dict(order), copy=None)
        assert [each.dtype.name for each in results] == list(keys.values())


def test_an_unknown_key_is_answered_with_the_kinds():
    with pytest.raises(TypeError, match=r"'floating' is neither a dtype nor .*'real floating'"):
        db.to_numpy(np.ones(2), dtype={"floating": "float32"}, copy=None)
