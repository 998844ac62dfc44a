"""Layers written plainly from ops. Given `xp` (dlbridge, NumPy, torch or CuPy), each is made of its ops."""

import math
from collections.abc import Callable
from typing import Any

from dlbridge.benchmarks import composed_ops

Layer = Callable[..., Any]

EPSILON = 1e-5
BETA1, BETA2, ADAM_EPSILON = 0.9, 0.999, 1e-8


def _rsqrt(xp: Any) -> Layer:
    return getattr(xp, "rsqrt", lambda x: 1 / xp.sqrt(x))


def layer_norm(xp: Any) -> Layer:
    rsqrt = _rsqrt(xp)

    def layer_norm(x: Any, weight: Any, bias: Any) -> Any:
        centered = x - x.mean(-1, keepdims=True)
        return centered * rsqrt((centered * centered).mean(-1, keepdims=True) + EPSILON) * weight + bias

    return layer_norm


def layer_norm_gradients(x: Any, weight: Any, g: Any) -> tuple[Any, Any, Any]:
    """For x, the weight and the bias, in closed form and on NumPy arrays."""
    deviation = (x.var(-1, keepdims=True) + EPSILON) ** 0.5
    normal, scaled = (x - x.mean(-1, keepdims=True)) / deviation, g * weight
    projected = scaled - scaled.mean(-1, keepdims=True) - normal * (scaled * normal).mean(-1, keepdims=True)
    return projected / deviation, (g * normal).sum(0), g.sum(0)


def rms_norm(xp: Any) -> Layer:
    rsqrt = _rsqrt(xp)

    def rms_norm(x: Any, weight: Any) -> Any:
        return x * rsqrt((x * x).mean(-1, keepdims=True) + EPSILON) * weight

    return rms_norm


def masked_softmax(xp: Any) -> Layer:
    softmax = getattr(xp, "softmax", lambda x, axis: composed_ops.softmax(xp, x))

    def masked_softmax(x: Any, mask: Any) -> Any:
        return softmax(xp.where(mask, x * 0.125, -math.inf), axis=1)

    return masked_softmax


def adam(xp: Any) -> Layer:
    def adam(p: Any, m: Any, v: Any, g: Any, rate: float, step: int) -> tuple[Any, Any, Any]:
        m = BETA1 * m + (1 - BETA1) * g
        v = BETA2 * v + (1 - BETA2) * g * g
        return p - rate / (1 - BETA1**step) * m / (xp.sqrt(v / (1 - BETA2**step)) + ADAM_EPSILON), m, v

    return adam


def adam_in_place(xp: Any) -> Layer:
    """The same step for eager ops, which would otherwise pay for copying the results back."""

    def adam(p: Any, m: Any, v: Any, g: Any, rate: float, step: int) -> None:
        m *= BETA1
        m += (1 - BETA1) * g
        v *= BETA2
        v += (1 - BETA2) * g * g
        p -= rate / (1 - BETA1**step) * m / (xp.sqrt(v / (1 - BETA2**step)) + ADAM_EPSILON)

    return adam
