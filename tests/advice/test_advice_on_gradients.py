"""Advice on a wrapped function that has a `backward`."""

import numpy as np
import torch
from advice_rows import Row, each

import dlbridge as db

WEIGHT = torch.tensor([2.0, 2.0], requires_grad=True)


def doubled_gradient(grad, x, *others):
    return (2 * grad, *[None for _ in others])


def gradient(function, *others, framework="numpy", backward=doubled_gradient, copy=False, **keywords):
    x = torch.ones(2, requires_grad=True)
    y = db.wrap(function, framework, backward, copy=copy)(x, *others)
    return torch.autograd.grad(y.sum(), x, **keywords)[0]


def doubled_in_place(x):
    x *= 2
    return x


GRADIENTS = {
    "create_graph": Row(
        lambda: gradient(lambda x: 2 * x, create_graph=True), RuntimeError, "drop create_graph=True",
        lambda: gradient(lambda x: 2 * x), gives=[2, 2],
    ),
    "write to an argument": Row(
        lambda: gradient(doubled_in_place), RuntimeError, "work on a copy, or pass copy=True to wrap",
        lambda: gradient(lambda x: doubled_in_place(x.copy())), lambda: gradient(doubled_in_place, copy=True),
        gives=[2, 2],
    ),
    "captured weight": Row(
        lambda: gradient(lambda x: x * WEIGHT, framework="torch"), RuntimeError,
        "pass it as an argument, or detach the result",
        lambda: gradient(torch.mul, WEIGHT, framework="torch"),
        lambda: gradient(lambda x: (x * WEIGHT).detach(), framework="torch"), gives=[2, 2],
    ),
    "too few gradients": Row(
        lambda: gradient(np.multiply, WEIGHT, backward=lambda grad, x, w: (grad * w,)), ValueError,
        "return one for each argument, laid out like it, with None where there is none",
        lambda: gradient(np.multiply, WEIGHT, backward=lambda grad, x, w: (grad * w, None)), gives=[2, 2],
    ),
    "number as the result": Row(
        lambda: gradient(lambda x: float(2 * x.sum())), TypeError, "must return arrays",
        lambda: gradient(lambda x: 2 * x.sum(), backward=lambda grad, x: np.full_like(x, 2 * grad)),
        gives=[2, 2],
    ),
    "masked result": Row(
        lambda: gradient(lambda x: np.ma.array(2 * x)), TypeError, "return plain arrays of numbers",
        lambda: gradient(lambda x: np.ma.array(2 * x).filled(0)), gives=[2, 2],
    ),
}  # fmt: skip


@each("row", GRADIENTS)
def test_following_advice_on_backward(row):
    row.check()
