"""Ops that NumPy and CuPy lack, written with the ones that they have. `xp` is either module."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray


def softmax(xp: Any, x: Any) -> Any:
    scaled = xp.exp(x - x.max(1, keepdims=True))
    scaled /= scaled.sum(1, keepdims=True)
    return scaled


def logsumexp(xp: Any, x: Any) -> Any:
    largest = x.max(1, keepdims=True)
    return xp.log(xp.exp(x - largest).sum(1)) + largest[:, 0]


def cross_entropy(xp: Any, x: Any, labels: Any) -> Any:
    shifted = x - x.max(1, keepdims=True)
    return (xp.log(xp.exp(shifted).sum(1)) - shifted[xp.arange(len(x)), labels]).mean()


def padded_cross_entropy(xp: Any, x: Any, labels: Any) -> Any:
    """Negative labels do not count. They are masked, since selecting rows would wait for a GPU."""
    counted = labels >= 0
    losses = logsumexp(xp, x) - x[xp.arange(len(x)), labels * counted]
    return (losses * counted).sum() / counted.sum().astype(x.dtype)


def erf(x: NDArray[Any]) -> NDArray[Any]:
    """Too slow for a peer, but it gives the right answer without SciPy."""
    return np.fromiter(map(math.erf, x.flat), x.dtype, x.size).reshape(x.shape)
