"""Sums on the CPU whose rounding error does not grow with the number of terms, whatever the layout.

NumPy adds pairwise only in its innermost loop. Along every other axis it adds one term after another.
"""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dlbridge.kernels.graph.shapes import Shape

# This many float32 additions in a row are off by less than 1e-5 of the terms' total size.
LONGEST_SERIAL_SUM = 256
_PIECE = 64  # where a sum has to be cut anyway, shorter pieces cost little more
# NumPy's buffer, at whose end a pairwise sum may start again.
_LONGEST_PAIRWISE_SUM = 8192
# Up to this size, converting every element costs less than a second call.
_SMALL = 1 << 13
_DOUBLED: dict[np.dtype[Any], np.dtype[Any]] = {
    np.dtype(np.float32): np.dtype(np.float64),
    np.dtype(np.complex64): np.dtype(np.complex128),
}
_add: Any = np.add.reduce  # its stubs want keywords, which cost more


def add_up(x: NDArray[Any], axes: Shape, dtype: np.dtype[Any]) -> Any:
    """The sum over `axes`, which are kept with length 1."""
    if (
        x.size <= LONGEST_SERIAL_SUM
        or _serial_terms(x.shape, x.strides, axes) <= LONGEST_SERIAL_SUM
        or dtype.kind not in "fc"
    ):
        return _add(x, axes, dtype, None, True)
    wide = _DOUBLED.get(dtype, dtype)
    total = _add(x, axes, wide, None, True) if x.size <= _SMALL else _in_pieces(x, axes, dtype, wide)
    return total.astype(dtype, copy=False)


def _in_pieces(x: NDArray[Any], axes: Shape, dtype: np.dtype[Any], wide: np.dtype[Any]) -> Any:
    """Add up short pieces of the longest axis at full speed, and then their few sums in `wide`."""
    axis = max(axes, key=x.shape.__getitem__)
    extent = x.shape[axis]
    is_pairwise = _serial_terms(x.shape, x.strides, (axis,)) < extent
    length = min(extent, _LONGEST_PAIRWISE_SUM if is_pairwise else _PIECE)
    count, left_over = divmod(extent, length)
    before = (slice(None),) * axis
    whole = x[(*before, slice(count * length))]
    pieces = whole.reshape(*x.shape[:axis], count, length, *x.shape[axis + 1 :])
    total = add_up(_add(pieces, axis + 1, dtype), axes, wide)
    if left_over:
        total += add_up(x[(*before, slice(count * length, None))], axes, dtype)
    return total


@functools.lru_cache(1024)
def _serial_terms(shape: Shape, strides: Shape, axes: Shape) -> int:
    """At most how many terms NumPy adds one after another."""
    inward = sorted((abs(strides[axis]), axis) for axis, extent in enumerate(shape) if extent > 1)
    steps = [step for step, _ in inward]
    pairwise = 1
    # With a stride of 0, or two equal ones, the strides do not say which loop is the innermost.
    if 0 not in steps and len(set(steps)) == len(steps):
        for _, axis in inward:
            if axis not in axes or strides[axis] != pairwise * strides[inward[0][1]]:
                break
            pairwise *= shape[axis]
    return math.prod(shape[axis] for axis in axes) // min(pairwise, _LONGEST_PAIRWISE_SUM)
