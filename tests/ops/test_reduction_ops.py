"""Reductions against NumPy, through each of the kernel's plans."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from ops_support import (
    COMPLEXES,
    DTYPES,
    HALVES,
    assert_close,
    dtype_of,
    is_inexact,
    sample,
    seeded,
    shapes,
    views,
    widened,
)

import dlbridge as db
from dlbridge.gpu import driver

ORDERED = ("max", "min", "argmax", "argmin")
# Inner, outer and whole; aligned or not; short and long; in one pass and in two.
PLANS = [
    ((37, 64), 1), ((37, 131), 1), ((300, 3), 1), ((2, 70001), 1), ((70003,), None), ((5, 6, 16), (0, 2)),
    ((5, 6, 7), (0, 2)), ((37, 64), 0), ((37, 131), 0), ((9001, 3), 0), ((2000, 64), 0), ((2, 1500), 0),
    ((5, 6, 8), 1), ((4, 1), 1), ((4, 5), ()), ((), None),
]  # fmt: skip


@db.fuse(static=("names", "axis", "keepdims"))
def each(x, names, axis=None, keepdims=False):
    return [getattr(db, name)(x, axis=axis, keepdims=keepdims) for name in names]


def check(device, x, names, **keywords):
    for name, actual in zip(names, device.call(each, x, names, **keywords), strict=True):
        exact = x.astype(np.result_type(widened(x), np.float64)) if is_inexact(x.dtype) else x
        with np.errstate(all="ignore"):
            wanted = np.asarray(getattr(np, name)(exact, **keywords)).astype(actual.dtype)
        terms = x.size // max(actual.size, 1)
        atol = terms * np.finfo(widened(actual).dtype).eps if is_inexact(actual.dtype) else 0
        assert_close(actual, wanted, 8 + terms * (name == "prod"), atol * (name in ("sum", "mean")), name)


@pytest.mark.parametrize(("shape", "axis"), PLANS, ids=str)
@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_each_plan(device, shape, axis, dtype):
    names = ("sum", "min") if isinstance(axis, tuple) else ("sum", "min", "argmax")
    check(device, sample(shape, dtype), names, axis=axis)


@pytest.mark.parametrize(("columns", "dtype"), [(64, "float32"), (67, "float32"), (128, "float16")])
def test_a_tall_outer_reduction_in_one_launch(cuda, columns, dtype):
    multiprocessors = driver.properties(0).multiprocessors
    x = np.random.default_rng(0).integers(-3, 4, (1001, columns * multiprocessors // 4)).astype(dtype)
    on_device = cuda.cupy(x)
    with db.trace() as events:
        total, best = each(on_device, ("sum", "argmax"), axis=0)
    assert sum(event.kind == "launch" for event in events) == 1
    assert_close(cuda.read(total), x.sum(0, np.float64).astype(dtype))
    assert_close(cuda.read(best), x.argmax(0))


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_dtype(device, dtype):
    x = sample((5, 40), dtype)[:, ::2]
    x[1], x[2, 3] = 0, 0
    check(device, x, ("sum", "prod", "mean", "any", "all"), axis=1)
    if dtype not in COMPLEXES:
        check(device, x, ORDERED, axis=0)


@seeded(30)
@given(data=st.data(), shape=shapes, keepdims=st.booleans())
def test_any_view_and_axes(device, data, shape, keepdims):
    x, axis = data.draw(views(shape, "int32")), data.draw(st.none() | hnp.valid_tuple_axes(len(shape)))
    check(device, x, ("sum", "argmin") if axis is None else ("sum",), axis=axis, keepdims=keepdims)


def test_nan_wins_and_ties_go_to_the_first(device):
    x = np.zeros((4, 3000), np.float32)
    x[0, [2900, 70]], x[1, [2999, 1000]], x[1, 5], x[2] = 1, np.nan, np.inf, -np.inf
    for view in (x, x.T, np.asfortranarray(x)):
        for axis in (None, 0, 1):
            check(device, view, ORDERED, axis=axis)


def test_no_elements(device):
    x = sample((3, 0))
    total, product, mean, some, every = device.call(each, x, ("sum", "prod", "mean", "any", "all"), axis=1)
    assert (
        (total == 0).all()
        and (product == 1).all()
        and np.isnan(mean).all()
        and every.all()
        and not some.any()
    )
    assert device.call(db.max, x, axis=0).shape == (0,)
    for name in ORDERED:
        with pytest.raises(ValueError, match=r"\(3, 0\)"):
            device.call(getattr(db, name), x, axis=1)


@pytest.mark.parametrize("dtype", HALVES)
def test_half_types_accumulate_in_float32(device, dtype):
    assert (device.call(db.sum, np.ones((4096, 8), dtype_of(dtype)), axis=0) == 4096).all()


def test_a_long_outer_sum_does_not_drift():
    assert_close(db.mean(np.full((1 << 20, 3), 0.1, np.float32), axis=0), np.full(3, 0.1, np.float32))


def test_sum_converts_before_it_adds(device):
    assert_close(device.call(db.sum, np.full(100, 2.9, np.float32), dtype="int8"), np.int8(200 - 256))


def test_strided_out_and_a_broadcast_input(device):
    x, out = np.broadcast_to(sample(6, "int64"), (5, 6)), device.put(np.zeros(12, np.int64))
    db.sum(device.put(x), axis=0, out=out[::-2])
    assert_close(device.get(out)[::-2], x.sum(0))


def test_repeated_sums_are_identical(cuda):
    x = cuda.cupy(sample(200_001))
    assert len({cuda.read(db.sum(x)).tobytes() for _ in range(4)}) == 1


@pytest.mark.parametrize(
    ("axis", "error", "message"),
    [(2, ValueError, "axis 2"), ((0, -2), ValueError, "twice"), (1.0, TypeError, "1.0")],
)
def test_bad_axes(axis, error, message):
    with pytest.raises(error, match=message):
        db.sum(sample((2, 2)), axis=axis)
