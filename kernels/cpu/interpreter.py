"""Runs one stage on the CPU: a NumPy call for each node, over slabs that stay in the cache."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dlbridge.kernels.cpu.steps import Step, step_for, ufunc_step
from dlbridge.kernels.graph.casting import cast
from dlbridge.kernels.graph.nodes import Apply, Constant, Load, Node, Position, Reduce, Scalar, walk
from dlbridge.kernels.graph.schedule import Kind, Stage, Target
from dlbridge.kernels.graph.shapes import Shape, inherited_strides
from dlbridge.strides import dense_strides

_BLOCK_ELEMENTS = 1 << 15
_WANT_KEYWORD_OUT = (np.maximum, np.minimum)  # NumPy deprecates their positional one


class Routine(NamedTuple):
    """`function` takes a NumPy array for each Load, and a Python number for each Scalar."""

    function: Step
    arguments: Sequence[Load | Scalar]


def routine_for(stage: Stage, may_overwrite_inputs: bool) -> Routine:
    """Where the stage is one ufunc of its arguments, the function is that ufunc."""
    (node, memory), *others = stage.targets
    leaves = [argument for argument in node.arguments if isinstance(argument, Load | Scalar)]
    if not others and len(leaves) == len(node.arguments) and any(isinstance(each, Load) for each in leaves):
        return Routine(step_for(node, memory.strides, [node.shape]), [*leaves, memory])
    targets = stage.targets
    nodes = walk(target.node for target in targets)
    if others and may_overwrite_inputs:
        # Every result but the last waits in a temporary, until all inputs have been read.
        targets = [
            each if each.node is nodes[-1] else each._replace(node=_copy(each.node)) for each in targets
        ]
        nodes += [target.node for target in targets if target.node is not nodes[-1]]
    return _interpreter(nodes, targets, _blocks(stage, nodes))


def _copy(node: Node) -> Node:
    return replace(cast(node, node.dtype), strides=node.strides)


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


def _blocks(stage: Stage, nodes: Sequence[Node]) -> _Blocks | None:
    shape, size = stage.shape, math.prod(stage.shape)
    if (
        size < 4 * _BLOCK_ELEMENTS
        or stage.kind is Kind.REDUCE
        or sum(isinstance(node, Apply | Reduce) for node in nodes) < 2
        or any(isinstance(node, Reduce) and not node.lines_up for node in nodes)
    ):
        return None
    whole = next(node for node in reversed(nodes) if math.prod(node.shape) == size)
    strides = whole.strides_at(len(shape))
    axis = max(range(-len(shape), 0), key=lambda each: (shape[each] > 1, abs(strides[each])))
    # Cutting across an operand's memory order would fetch each of its cache lines many times.
    if len(shape) + axis in stage.axes or any(
        isinstance(node, Load) and node.shape == shape and abs(node.strides[axis]) * shape[axis] < size
        for node in nodes
    ):
        return None
    rows = max(_BLOCK_ELEMENTS * shape[axis] // size, 2)
    return _Blocks(axis, shape[axis], rows) if rows < shape[axis] else None


def _allocator(node: Node, blocks: _Blocks | None = None) -> Callable[[], NDArray[Any]]:
    shape, strides = list(node.shape), node.strides
    if blocks and blocks.spans(shape):
        shape[blocks.axis] = blocks.rows
        strides = inherited_strides(tuple(shape), [strides])
    if 0 in shape or strides == dense_strides(shape):
        return functools.partial(np.empty, tuple(shape), node.dtype.numpy)
    byte_strides = [stride * node.dtype.itemsize for stride in strides]
    return lambda: np.ndarray(shape, node.dtype.numpy, strides=byte_strides)


def _interpreter(nodes: Sequence[Node], targets: Sequence[Target], blocks: _Blocks | None) -> Routine:
    """Values live in cells: the arguments, the positions, then constants and reusable temporaries."""
    leaves = sorted((node for node in nodes if isinstance(node, Load | Scalar)), key=lambda node: node.slot)
    positions = [node for node in nodes if isinstance(node, Position)]
    given = [*leaves, *(target.node for target in targets), *positions]
    cell_of = {node: cell for cell, node in enumerate(given)}
    written = {target.node: target.memory.strides for target in targets}
    last_user = {argument: node for node in nodes for argument in node.arguments}
    makers: list[Callable[[], NDArray[Any]]] = []
    spare: dict[object, list[int]] = defaultdict(list)
    program: list[tuple[Step, Callable[[list[Any]], Any]]] = []

    def new_cell(maker: Callable[[], NDArray[Any]]) -> int:
        makers.append(maker)
        return len(given) + len(makers) - 1

    def spare_like(node: Node) -> list[int]:
        return spare[node.shape, node.strides, node.dtype]

    for node in nodes:
        if isinstance(node, Constant):
            cell_of[node] = new_cell(node.value.view)
        elif isinstance(node, Scalar):
            number, cell_of[node] = cell_of[node], new_cell(_allocator(node))
            program.append((_store_scalar, itemgetter(number, cell_of[node])))
        elif node.arguments:
            for argument in dict.fromkeys(node.arguments):
                if argument.arguments and last_user[argument] is node and argument not in written:
                    spare_like(argument).append(cell_of[argument])
            if node not in written:
                cell_of[node] = (
                    spare_like(node).pop() if spare_like(node) else new_cell(_allocator(node, blocks))
                )
            shapes = blocks.pieces(node.shape) if blocks else [node.shape]
            step = step_for(node, written.get(node, node.strides), shapes)
            step = ufunc_step(step) if step in _WANT_KEYWORD_OUT else step
            program.append((step, itemgetter(*(cell_of[each] for each in (*node.arguments, node)))))
    offsets = [np.arange(math.prod(node.shape)).reshape(node.shape) for node in positions]

    def run(*values: Any) -> None:
        cells = [*values, *offsets, *[make() for make in makers]]
        for step, arguments_in in program:
            step(*arguments_in(cells))

    def run_in_blocks(blocks: _Blocks, *values: Any) -> None:
        made = [make() for make in makers]
        for start in range(0, blocks.extent, blocks.rows):
            rows = min(blocks.rows, blocks.extent - start)
            cells = [blocks.cut(value, start, start + rows) for value in (*values, *offsets)]
            cells += made if rows == blocks.rows else [blocks.cut(value, 0, rows) for value in made]
            for step, arguments_in in program:
                step(*arguments_in(cells))

    arguments = [*leaves, *(target.memory for target in targets)]
    return Routine(functools.partial(run_in_blocks, blocks) if blocks else run, arguments)


def _store_scalar(value: complex, out: NDArray[Any]) -> None:
    out[()] = value
