"""softmax, log_softmax and cross_entropy against torch on the CPU."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ops_support import FLOATS, assert_close, sample, seeded, shapes, views

import dlbridge as db

ROWS = [
    ((9, 1), 1), ((70, 10), 1), ((9, 100), 1), ((5, 1001), 1), ((3, 4099), 1), ((2, 40001), 1),
    ((3, 21, 50), 1), ((1100, 9), 0), ((0, 3), 1), ((3, 0), 1), ((1, 70001), 1), ((3, 68), 0),
    ((300, 40), 0), ((9001, 8), 0), ((2100, 67), 0),
]  # fmt: skip


def exact(x):
    return torch.from_numpy(x.astype(np.float64))


def check(device, name, x, axis=-1):
    wanted = getattr(torch, name)(exact(x), axis).numpy().astype(x.dtype)
    atol = 0 if name == "softmax" else 1e-15 if x.dtype == np.float64 else 1e-6
    assert_close(device.call(getattr(db, name), x, axis=axis), wanted, 32, atol)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize(("shape", "axis"), ROWS, ids=str)
def test_row_lengths(device, name, shape, axis):
    check(device, name, sample(shape), axis)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("shape", "axis"), [((4, 333), 1), ((40, 10), 1), ((333, 12), 0)], ids=str)
def test_dtypes(device, dtype, shape, axis):
    check(device, "softmax", sample(shape, dtype), axis)


@pytest.mark.parametrize(("shape", "axis"), [((1, 70001), 1), ((9001, 8), 0)], ids=str)
def test_long_rows_in_place(device, shape, axis):
    x = device.put(sample(shape))
    wanted = device.get(db.softmax(x, axis))
    db.softmax(x, axis, out=x)
    assert_close(device.get(x), wanted)


def test_integers_give_float32(device):
    x = sample((4, 9), "uint8")
    assert_close(device.call(db.softmax, x), db.softmax(x.astype(np.float32)), atol=1e-30)


@seeded(12)
@given(data=st.data(), shape=shapes.filter(len))
def test_any_view(device, data, shape):
    check(device, "softmax", data.draw(views(shape)), data.draw(st.integers(-len(shape), len(shape) - 1)))


def extreme_rows(length):
    x = sample((6, length))
    x[0] += 1e4
    x[1, 1:], x[2], x[3, -1], x[4, -1], x[5, 2:] = -np.inf, -np.inf, np.inf, np.nan, -3e38
    return x


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("length", [10, 33001])
def test_masked_and_extreme_rows(device, name, length):
    x = extreme_rows(length)
    check(device, name, x)
    check(device, name, np.ascontiguousarray(x.T), 0)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("shape", [(33, 10), (5, 1001), (2, 70001), (3, 5, 4, 6), (7,)], ids=str)
def test_cross_entropy(device, shape, reduction):
    classes, samples = (shape[1], (shape[0], *shape[2:])) if len(shape) > 1 else (shape[0], ())
    logits, labels = sample(shape), np.asarray(np.random.default_rng(0).integers(0, classes, samples))
    wanted = torch.nn.functional.cross_entropy(exact(logits), torch.from_numpy(labels), reduction=reduction)
    actual = device.call(db.cross_entropy, logits, labels, reduction=reduction)
    assert_close(actual, wanted.numpy().astype(np.float32), atol=1e-6)


def test_cross_entropy_finds_the_label_in_any_position(device):
    logits = sample((131, 131))
    wanted = -torch.log_softmax(exact(logits), 1).diagonal().numpy().astype(np.float32)
    assert_close(device.call(db.cross_entropy, logits, np.arange(131), reduction="none"), wanted, atol=1e-6)


@pytest.mark.parametrize("order", "CF")
def test_cross_entropy_of_extreme_rows(device, order):
    logits, labels = np.asarray(extreme_rows(200), order=order), np.zeros(6, np.int64)
    wanted = -torch.log_softmax(exact(logits), 1)[:, 0].numpy().astype(np.float32)
    assert_close(device.call(db.cross_entropy, logits, labels, reduction="none"), wanted, atol=1e-6)


@pytest.mark.parametrize("classes", [4, 80])
def test_a_label_out_of_range_gives_nan(device, classes):
    labels = np.array([0, -1, classes, 1 << 40, -100, 3])
    losses = device.call(db.cross_entropy, sample((6, classes), "float16"), labels, reduction="none")
    assert np.isnan(losses).tolist() == [False, True, True, True, True, False]


def test_cross_entropy_errors():
    logits, labels = sample((3, 4)), np.zeros(3, np.uint8)
    with pytest.raises(TypeError, match="float32 and float32"):
        db.cross_entropy(logits, logits)
    with pytest.raises(ValueError, match=r"\(3, 4\) and \(2,\)"):
        db.cross_entropy(logits, labels[:2])
    with pytest.raises(ValueError, match="'max'"):
        db.cross_entropy(logits, labels, reduction="max")
