"""Runs an expression graph on the CPU, one NumPy call per node."""

import functools
import math
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dlbridge.kernels import graph, promotion
from dlbridge.kernels.graph import Apply, Constant, Load, Node, Position, Reduce, Scalar
from dlbridge.kernels.shapes import inherited_strides
from dlbridge.layouts import dense_strides

Step = Callable[..., object]  # step(*arguments, out)

# NumPy adds pairwise only along the innermost axis. Past this many additions in a row float32 drifts.
_LONGEST_SERIAL_SUM = 1 << 15
_BLOCK_ELEMENTS = 1 << 15
_DOUBLED = {promotion.FLOAT32: promotion.FLOAT64, promotion.COMPLEX64: promotion.COMPLEX128}
_WANT_KEYWORD_OUT = (np.maximum, np.minimum)  # NumPy deprecates their positional one


def host_function(results: Sequence[Node], operand_count: int) -> Step:
    """A plan's `host`. Where the graph is one ufunc on the operands as they come, it is that ufunc."""
    first, *others = results
    slots = [node.slot if isinstance(node, Load | Scalar) else None for node in first.arguments]
    if not others and slots == list(range(operand_count)):
        return _step(first)
    return _interpreter(results, operand_count)


def _step(node: Node) -> Step:
    if isinstance(node, Reduce):
        return _reduce_step(node)
    assert isinstance(node, Apply)
    return _apply_step(node)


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
    accumulator = node.loop
    if node.reducer.adds and _serial_length(node) > _LONGEST_SERIAL_SUM:
        accumulator = _DOUBLED.get(accumulator, accumulator)
    function, dtype = node.reducer.numpy, accumulator.numpy

    def reduce(*arguments: Any) -> None:
        *operands, out = arguments
        out[...] = function(*operands, node.axes, dtype).reshape(node.shape)

    return reduce


def _serial_length(node: Reduce) -> int:
    """How many terms remain once the innermost run of reduced elements has been added up."""
    source = node.arguments[0]
    run = 1
    for stride, axis in sorted((abs(stride), axis) for axis, stride in enumerate(source.strides)):
        if source.shape[axis] > 1:
            if axis not in node.axes or (run > 1 and stride != run):
                break
            run *= source.shape[axis]
    return math.prod(node.domain[axis] for axis in node.axes) // run


class _Blocks(NamedTuple):
    """Slabs of the results along one axis, small enough for the temporaries to stay in the cache."""

    axis: int  # negative, as broadcasting counts from the right
    extent: int
    rows: int

    def spans(self, shape: Sequence[int]) -> bool:
        return len(shape) >= -self.axis and shape[self.axis] > 1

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


def _interpreter(results: Sequence[Node], operand_count: int) -> Step:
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
            step = _step(node)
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
