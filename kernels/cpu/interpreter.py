"""Runs an expression graph on the CPU, one NumPy call per node."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dlbridge.kernels.cpu import functions as host_math
from dlbridge.kernels.graph import nodes as graph
from dlbridge.kernels.graph.nodes import Apply, Constant, Load, Node, Position, Reduce, Scalar
from dlbridge.kernels.graph.shapes import Shape, inherited_strides
from dlbridge.layouts import dense_strides

Step = Callable[..., object]  # step(*arguments, out)

_BLOCK_ELEMENTS = 1 << 15
_WANT_KEYWORD_OUT = (np.maximum, np.minimum)  # NumPy deprecates their positional one
# NumPy's loops for these (2.1 to 2.4 at least) put values in the wrong places unless they step through the
# output one element at a time. sigmoid starts with negative.
_WANT_COMPACT_OUT = (np.negative, np.isnan, np.isinf, np.isfinite, np.signbit, host_math.sigmoid)


def host_function(results: Sequence[Node], strides: Sequence[Shape], operand_count: int) -> Step:
    """A plan's `host`. Where the graph is one ufunc on the operands as they come, it is that ufunc.

    `strides` are those with which the results are written, which `out` may make other than their own.
    """
    first, *others = results
    slots = [node.slot if isinstance(node, Load | Scalar) else None for node in first.arguments]
    if not others and slots == list(range(operand_count)):
        return _step(first, strides[0], [first.shape])
    return _interpreter(results, dict(zip(results, strides, strict=True)), operand_count)


def _step(node: Node, strides: Shape, shapes: Sequence[Shape]) -> Step:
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
        return _ufunc_step(function, signature=loop, casting="unsafe")

    def convert_and_call(*arguments: Any) -> None:
        *operands, out = arguments
        result = out if out.dtype == loop[-1] else np.empty_like(out, loop[-1])
        function(*map(np.asarray, operands, loop), result)
        if result is not out:
            np.copyto(out, result, casting="unsafe")

    return convert_and_call


def _ufunc_step(ufunc: Step, **options: Any) -> Step:
    return lambda *arguments: ufunc(*arguments[:-1], out=arguments[-1], **options)


def _reduce_step(node: Reduce) -> Step:
    function, dtype = node.reducer.numpy, node.loop.numpy

    def reduce(*arguments: Any) -> None:
        *operands, out = arguments
        out[...] = function(*operands, node.axes, dtype).reshape(node.shape)

    return reduce


class _Blocks(NamedTuple):
    """Slabs of the results along one axis, small enough for the temporaries to stay in the cache."""

    axis: int  # negative, as broadcasting counts from the right
    extent: int
    rows: int

    def spans(self, shape: Sequence[int]) -> bool:
        return len(shape) >= -self.axis and shape[self.axis] > 1

    def pieces(self, shape: Shape) -> list[Shape]:
        """The shapes that a value is cut into: that of a full slab, and that of the last."""
        if not self.spans(shape):
            return [shape]
        axis = len(shape) + self.axis
        last = self.extent % self.rows or self.rows
        return [(*shape[:axis], rows, *shape[axis + 1 :]) for rows in (self.rows, last)]

    def cut(self, value: Any, start: int, stop: int) -> Any:
        if isinstance(value, np.ndarray) and self.spans(value.shape):
            index: Any = (..., slice(start, stop), *[slice(None)] * (-self.axis - 1))
            return value[index]
        return value


def _blocks(results: Sequence[Node], nodes: Sequence[Node]) -> _Blocks | None:
    shape, strides = results[0].shape, results[0].strides
    if (
        math.prod(shape) < 4 * _BLOCK_ELEMENTS
        or sum(isinstance(node, Apply) for node in nodes) < 2
        or any(isinstance(node, Reduce | Position) for node in nodes)
        or any(result.shape != shape for result in results)
    ):
        return None
    axis = max(range(-len(shape), 0), key=lambda each: (shape[each] > 1, strides[each]))
    # Cutting across an operand's memory order would fetch each of its cache lines many times.
    if any(
        isinstance(node, Load)
        and node.shape == shape
        and abs(node.strides[axis]) * shape[axis] < math.prod(shape)
        for node in nodes
    ):
        return None
    return _Blocks(axis, shape[axis], max(_BLOCK_ELEMENTS * shape[axis] // math.prod(shape), 2))


def _allocator(node: Node, blocks: _Blocks | None = None) -> Callable[[], NDArray[Any]]:
    shape, strides = list(node.shape), node.strides
    if blocks and blocks.spans(shape):
        shape[blocks.axis] = blocks.rows
        strides = inherited_strides(tuple(shape), [strides])
    if 0 in shape or strides == dense_strides(shape):
        return functools.partial(np.empty, tuple(shape), node.dtype.numpy)
    byte_strides = [stride * node.dtype.itemsize for stride in strides]
    return lambda: np.ndarray(shape, node.dtype.numpy, strides=byte_strides)


def _interpreter(results: Sequence[Node], strides: Mapping[Node, Shape], operand_count: int) -> Step:
    """Values live in cells: the operands, the results, then constants and reusable temporaries."""
    nodes = graph.walk(results)
    blocks = _blocks(results, nodes)
    last_user = {argument: node for node in nodes for argument in node.arguments}
    cell_of = {node: cell for cell, node in enumerate(results, operand_count)}
    makers: list[Callable[[], NDArray[Any]]] = []
    first_made = operand_count + len(results)
    spare: dict[object, list[int]] = {}
    program: list[tuple[Step, Callable[[list[Any]], Any]]] = []

    def new_cell(maker: Callable[[], NDArray[Any]]) -> int:
        makers.append(maker)
        return first_made + len(makers) - 1

    def spare_like(node: Node) -> list[int]:
        return spare.setdefault((node.shape, node.strides, node.dtype), [])

    for node in nodes:
        if isinstance(node, Load):
            cell_of[node] = node.slot
        elif isinstance(node, Constant):
            cell_of[node] = new_cell(node.value.view)
        elif isinstance(node, Position):
            cell_of[node] = new_cell(np.arange(math.prod(node.shape)).reshape(node.shape).view)
        elif isinstance(node, Scalar):
            cell_of[node] = new_cell(_allocator(node))
            program.append((_store_scalar, itemgetter(node.slot, cell_of[node])))
        else:
            for argument in dict.fromkeys(node.arguments):
                if isinstance(argument, Apply) and last_user[argument] is node and argument not in results:
                    spare_like(argument).append(cell_of[argument])
            if node not in cell_of:
                cell_of[node] = (
                    spare_like(node).pop() if spare_like(node) else new_cell(_allocator(node, blocks))
                )
            shapes = blocks.pieces(node.shape) if blocks else [node.shape]
            step = _step(node, strides.get(node, node.strides), shapes)
            step = _ufunc_step(step) if step in _WANT_KEYWORD_OUT else step
            program.append((step, itemgetter(*(cell_of[each] for each in (*node.arguments, node)))))

    def run(*values: Any) -> None:
        cells = [*values, *[make() for make in makers]]
        for step, arguments_in in program:
            step(*arguments_in(cells))

    def run_in_blocks(blocks: _Blocks, *values: Any) -> None:
        made = [make() for make in makers]
        for start in range(0, blocks.extent, blocks.rows):
            rows = min(blocks.rows, blocks.extent - start)
            cells = [blocks.cut(value, start, start + rows) for value in values]
            cells += made if rows == blocks.rows else [blocks.cut(value, 0, rows) for value in made]
            for step, arguments_in in program:
                step(*arguments_in(cells))

    return functools.partial(run_in_blocks, blocks) if blocks else run


def _store_scalar(value: complex, out: NDArray[Any]) -> None:
    out[()] = value
