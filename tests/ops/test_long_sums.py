"""No layout makes a long sum on the CPU drift. Equal terms are the worst case, as their errors add up."""

import math

import numpy as np
import pytest
import torch
from ops_support import sample

import dlbridge as db

RTOL = 1e-5


def tenths(*shape, dtype="float32"):
    return np.full(shape, 0.1, dtype)


LAYOUTS = {
    "broadcast rows": (lambda: np.broadcast_to(tenths(3), (3_000_000, 3)), (0,)),
    "broadcast columns": (lambda: np.broadcast_to(tenths(100_000, 1), (100_000, 3)), (0,)),
    "broadcast number": (lambda: np.broadcast_to(tenths(), (50_000, 5)), (0, 1)),
    "outer axis, small": (lambda: tenths(4000, 2), (0,)),
    "outer axis": (lambda: tenths(30_001, 4), (0,)),
    "middle axis": (lambda: tenths(2, 20_000, 3), (1,)),
    "transposed": (lambda: tenths(30_000, 4).T, (1,)),
    "short outer axes": (lambda: tenths(40, 41, 42, 3), (0, 1, 2)),
    "around a kept axis": (lambda: tenths(20_000, 3, 2), (0, 2)),
    "reversed rows": (lambda: tenths(30_000, 2)[::-1], (0, 1)),
    "gaps between rows": (lambda: tenths(30_000, 3)[:, :2], (0, 1)),
    "windows": (lambda: np.lib.stride_tricks.sliding_window_view(tenths(30_002), 3), (0,)),
    "compact": (lambda: tenths(20_000_000), (0,)),
    "converted": (lambda: tenths(20_000_000, dtype="float16"), (0,)),
    "complex": (lambda: tenths(30_000, 2, dtype="complex64"), (0,)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_sum_and_mean(layout):
    make, axes = LAYOUTS[layout]
    x = make()
    term, count = x.flat[0].item(), math.prod(x.shape[axis] for axis in axes)
    dtype = np.promote_types(x.dtype, "float32")
    np.testing.assert_allclose(db.sum(x, axis=axes, dtype=dtype), term * count, RTOL)
    np.testing.assert_allclose(db.mean(x, axis=axes), term, RTOL)


@pytest.mark.parametrize("shape", [(257, 40), (1000, 37), (3, 9001, 2), (300, 2, 300)], ids=str)
def test_every_term_counts_once(shape):
    x = sample(shape, "int16").astype("float32")  # small whole numbers add up exactly
    for view in (x, x.T, x[::-1]):
        for axes in ((0,), (1,), (0, 1), (0, -1), None):
            np.testing.assert_array_equal(db.sum(view, axis=axes), view.sum(axes), strict=True)


def test_float64():
    np.testing.assert_allclose(db.mean(tenths(1_000_000, 2, dtype="float64"), axis=0), 0.1, 1e-13)


def test_a_sum_inside_a_fused_function():
    np.testing.assert_allclose(db.fuse(lambda x: db.mean(x * 2, axis=0))(tenths(30_000, 2)), 0.2, RTOL)


def test_a_bias_gradient():
    bias = torch.zeros(3, requires_grad=True)
    db.add(torch.zeros(1_000_000, 3), bias).backward(torch.tensor(0.1).expand(1_000_000, 3))
    np.testing.assert_allclose(bias.grad, 100_000, RTOL)


def test_softmax_and_cross_entropy_along_an_outer_axis():
    logits = np.log(tenths(1, 200_000, 2))
    logits[:, 0] = 0
    total = np.exp(logits.astype("float64")).sum(1)
    np.testing.assert_allclose(db.softmax(logits, 1)[:, 0], 1 / total, RTOL)
    np.testing.assert_allclose(db.log_softmax(logits, 1)[:, 0], -np.log(total), atol=RTOL, rtol=0)
    losses = db.cross_entropy(logits, np.zeros((1, 2), int), reduction="none")
    np.testing.assert_allclose(losses, np.log(total), atol=RTOL, rtol=0)


@pytest.mark.parametrize(("rows", "columns"), [((), ()), ((3,), ()), ((), (3,)), ((3,), (3,))])
def test_matmul_is_as_exact_on_any_layout_as_on_a_compact_one(rows, columns):
    a, b = tenths(*rows, 200_000), np.ones((200_000, *columns), "float32")
    expected = db.matmul(a, b)
    for view in (np.broadcast_to(tenths(), a.shape), np.flip(a), tenths(*a.shape, 2)[..., 0]):
        np.testing.assert_allclose(db.matmul(view, b), expected, RTOL)
    np.testing.assert_allclose(db.matmul(a, np.flip(b)), expected, RTOL)
    np.testing.assert_allclose(db.matmul(a, b, out=tenths(*expected.shape, 2)[..., 0]), expected, RTOL)
