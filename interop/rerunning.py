"""A backward pass that runs its function again must get the same results, or its gradient is wrong."""

import functools
import math
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

from dlbridge._convert import from_dlpack
from dlbridge._dtype import as_dtype
from dlbridge.interop._forward import are_same_on_host
from dlbridge.interop.flat_functions import Arrays, Flat, not_repeatable
from dlbridge.kernels.frontend.derivatives import widened
from dlbridge.kernels.frontend.fuse import fused_op
from dlbridge.kernels.frontend.namespace import xp
from dlbridge.kernels.graph.promotion import real_dtype

# By bits. They allow for a framework that picks other kernels while it records.
_TOLERANCES = {16: 5e-2, 32: 2e-3, 64: 1e-6}


@functools.partial(fused_op, static=())
def _differs(again: Any, first: Any, limit: float) -> Any:
    """At worst, or on average. A mask's huge or infinite values must not widen the tolerance for the rest."""
    again, first = widened(again), widened(first)
    is_same = (again == first) | (xp.isnan(again) & xp.isnan(first))
    gap, size = (
        xp.where(is_same, 0, each) for each in (abs(again - first), xp.minimum(abs(again), abs(first)))
    )
    return ~((gap.max() <= limit * (size.max() + 1)) & ((gap / (2 * size + gap + 1)).mean() <= limit))


def verified(pull: Flat, compared: Sequence[bool], constant: Callable[[Any], Any]) -> Flat:
    """`pull(..., sees=)` shows its results. The answer also takes the forward pass's that are `compared`."""
    count = sum(compared)

    def checked(*arrays: Any) -> Arrays:
        factors: list[Any] = []

        def compare(results: Arrays) -> None:
            for again, first in zip(compress(results, compared), arrays[len(arrays) - count :], strict=True):
                differs = _compared(constant(again), constant(first))
                if differs is None:
                    continue
                if differs.device.type != "cpu":  # to raise, the host would have to wait
                    factors.append(xp.where(differs, math.nan, 1.0))
                elif differs.item():
                    raise not_repeatable("gives other results now than in the forward pass")

        gradients = pull(*arrays[: len(arrays) - count], sees=compare)
        for factor in factors:
            gradients = [xp.multiply(each, xp.astype(factor, each.dtype)) for each in gradients]
        return gradients

    return checked


def _compared(again: Any, first: Any) -> Any:
    """A 0-d Tensor that says whether they differ, or None if they do not."""
    if are_same_on_host(again, first):
        return None
    limit = _TOLERANCES.get(real_dtype(as_dtype(again.dtype)).bits)
    if limit is None or 0 in again.shape:
        return None
    return _differs(from_dlpack(again, copy=None), from_dlpack(first, copy=None), limit)
