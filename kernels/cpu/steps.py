"""One node of a graph as one NumPy call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dlbridge.kernels.cpu import functions
from dlbridge.kernels.graph.nodes import Apply, Node, Reduce, Scalar
from dlbridge.kernels.graph.shapes import Shape

Step = Callable[..., object]  # step(*arguments, out)

# NumPy's loops for these (2.1 to 2.4 at least) put values in the wrong places unless they step through the
# output one element at a time. sigmoid starts with negative.
_WANT_COMPACT_OUT = (np.negative, np.isnan, np.isinf, np.isfinite, np.signbit, functions.sigmoid)


def step_for(node: Node, strides: Shape, shapes: Sequence[Shape]) -> Step:
    """The step is called to write pieces of these shapes, with these strides."""
    if isinstance(node, Reduce):
        return _reduce_step(node)
    assert isinstance(node, Apply)
    step = _apply_step(node)
    if node.function.numpy in _WANT_COMPACT_OUT:
        source = node.arguments[0].strides_at(len(strides))
        if not all(_writes_compactly(shape, source, strides) for shape in shapes):
            return functools.partial(_through_temporary, step)
    return step


def _writes_compactly(shape: Shape, source: Shape, target: Shape) -> bool:
    """Whether NumPy's innermost loop is sure to run along an axis on which the target has stride 1."""
    axes = [axis for axis, extent in enumerate(shape) if extent > 1]
    if not axes:
        return True
    inner = min(axes, key=lambda axis: abs(target[axis]))
    # Where the two arrays disagree on the order of two axes, NumPy makes the later one the inner one.
    return target[inner] == 1 and all(
        source[axis] == 0 or abs(source[inner]) < abs(source[axis]) for axis in axes if axis > inner
    )


def _through_temporary(step: Step, x: NDArray[Any], out: NDArray[Any]) -> None:
    compact = np.empty_like(x, out.dtype)
    step(x, compact)
    out[...] = compact


def _apply_step(node: Apply) -> Step:
    function = node.function.numpy
    dtypes = tuple(each.dtype for each in (*node.arguments, node))
    loop = tuple(dtype.numpy for dtype in node.loop)
    has_scalars = any(isinstance(argument, Scalar) for argument in node.arguments)
    is_ufunc = isinstance(function, np.ufunc)
    if dtypes == node.loop and (is_ufunc or not has_scalars):
        return function
    if is_ufunc:
        return ufunc_step(function, signature=loop, casting="unsafe")

    def convert_and_call(*arguments: Any) -> None:
        *operands, out = arguments
        result = out if out.dtype == loop[-1] else np.empty_like(out, loop[-1])
        function(*map(np.asarray, operands, loop), result)
        if result is not out:
            np.copyto(out, result, casting="unsafe")

    return convert_and_call


def ufunc_step(ufunc: Step, **options: Any) -> Step:
    return lambda *arguments: ufunc(*arguments[:-1], out=arguments[-1], **options)


def _reduce_step(node: Reduce) -> Step:
    function, dtype = node.reducer.numpy, node.loop.numpy

    def reduce(*arguments: Any) -> None:
        *operands, out = arguments
        out[...] = function(*operands, node.axes, dtype).reshape(out.shape)

    return reduce
