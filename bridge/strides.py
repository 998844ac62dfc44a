"""Arithmetic on shapes and element strides."""

from collections.abc import Sequence

import numpy as np

_LARGEST_ENUMERATED = 1 << 22


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """Strides with no gaps. `order` lists the axes from outermost to innermost; row-major by default."""
    strides = [0] * len(shape)
    step = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def overlaps_itself(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether two indices reach one element. Huge interleaved layouts are assumed to."""
    if 0 in shape:
        return False
    axes = sorted((abs(stride), extent) for extent, stride in zip(shape, strides, strict=True) if extent > 1)
    reach, count, tangled = 0, 1, 0
    for position, (stride, extent) in enumerate(axes, 1):
        count *= extent
        if stride <= reach:
            tangled = position
            if count > min(reach + stride * (extent - 1) + 1, _LARGEST_ENUMERATED):
                return True
        reach += stride * (extent - 1)
    offsets = np.zeros(1, np.int64)
    for stride, extent in axes[:tangled]:
        offsets = np.add.outer(offsets, stride * np.arange(extent)).ravel()
    return tangled > 0 and len(np.unique(offsets)) < len(offsets)
