"""Views of nodes. Tensor's own views do the index arithmetic, on a Tensor that has no memory."""

from dataclasses import replace
from typing import NamedTuple

from dlbridge._adapter import Adapter
from dlbridge._dtype import as_dtype
from dlbridge._layout import Layout
from dlbridge.kernels.graph.casting import cast
from dlbridge.kernels.graph.nodes import (
    Apply,
    Load,
    Node,
    Position,
    Reduce,
    Transform,
    Window,
    in_order,
    spread,
)
from dlbridge.kernels.graph.shapes import Shape, broadcast_shapes, broadcast_strides, inherited_strides
from dlbridge.strides import dense_strides

_NOWHERE, _ADDRESS, _BYTE = Adapter("graph"), 1 << 62, as_dtype("uint8")
# A view of a longer expression stores it instead. Each view would compute it again, and views of views
# would do so exponentially often.
_MOST_PUSHED = 16


class Placed(NamedTuple):
    shape: Shape
    strides: Shape
    offset: int  # in elements


def place(shape: Shape, strides: Shape, transform: Transform) -> Placed:
    """Where a view lies in an array. A reshape that no strides can express raises BufferError."""
    layout = Layout(shape, strides, _BYTE)
    view = transform(_NOWHERE.from_pointer(None, _ADDRESS, layout, "cpu", readonly=False, stream=None))
    return Placed(view.shape, view.strides, view.data_ptr - _ADDRESS if view.size else 0)


def view(node: Node, transform: Transform) -> Node:
    try:
        placed = place(node.shape, node.strides, transform)
    except BufferError:
        node = spread(cast(node, node.dtype), node.shape, dense_strides(node.shape))
        placed = place(node.shape, node.strides, transform)
    if placed.shape == node.shape and _changes_nothing(node.shape, transform):
        return node
    if isinstance(node, Apply | Reduce) and (pushed := _pushed_to_leaves(node, transform, placed)):
        return pushed
    return _view_of_memory(node, placed)


def own_strides(shape: Shape, strides: Shape) -> Shape:
    """Dense strides in the same axis order."""
    return inherited_strides(shape, [broadcast_strides(shape, strides, len(shape))])


def _changes_nothing(shape: Shape, transform: Transform) -> bool:
    """Asked of distinct elements: transposing a broadcast array changes its gradient, if not its values."""
    strides = dense_strides(shape)
    return place(shape, strides, transform) == (shape, strides, 0)


def _view_of_memory(node: Node, placed: Placed) -> Node:
    if isinstance(node, Load):
        return replace(node.moved(placed.offset), shape=placed.shape, strides=placed.strides)
    if isinstance(node, Window):
        return replace(node, shape=placed.shape, strides=placed.strides, offset=node.offset + placed.offset)
    return Window(placed.shape, placed.strides, node.dtype, (node,), placed.offset)


def _pushed_to_leaves(top: Node, transform: Transform, placed: Placed) -> Node | None:
    """The same expression of views of its leaves, so that nothing has to be stored. None if there is none."""
    expanded: set[Node] = set()

    def arguments_of(node: Node) -> tuple[Node, ...]:
        if isinstance(node, Apply) and len(expanded) < _MOST_PUSHED:
            expanded.add(node)
        return node.arguments if node in expanded else ()

    moved: dict[Node, Node] = {}
    for node in in_order([top], arguments_of):
        if node in expanded:
            arguments = tuple(moved[argument] for argument in node.arguments)
            shape = placed.shape if node is top else broadcast_shapes([each.shape for each in arguments])
            order = broadcast_strides(placed.shape, placed.strides, len(placed.shape))
            strides = inherited_strides(shape, [order[len(order) - len(shape) :]])
            moved[node] = replace(node, shape=shape, strides=strides, arguments=arguments)
        elif isinstance(node, Apply | Position) or not (leaf := _moved_leaf(node, top.shape, transform)):
            return None
        else:
            moved[node] = leaf
    return moved[top] if moved[top].shape == placed.shape else None


def _moved_leaf(leaf: Node, around: Shape, transform: Transform) -> Node | None:
    """What a view of an expression of shape `around` reads of one of its leaves."""
    if not leaf.shape:
        return leaf
    try:
        shape, strides, offset = place(around, leaf.strides_at(len(around)), transform)
    except BufferError:
        return None
    shape = tuple(extent if stride else min(extent, 1) for extent, stride in zip(shape, strides, strict=True))
    if not isinstance(leaf, Reduce):
        return _view_of_memory(leaf, Placed(shape, strides, offset))
    # `mean(x, axis=1)[:, None]` is the same reduction with its axes kept, which need not be stored.
    kept = replace(leaf, shape=shape, strides=own_strides(shape, strides))
    is_same = offset == 0 and _long_axes(shape, strides) == _long_axes(leaf.shape, leaf.strides)
    return kept if is_same and len(shape) == len(leaf.domain) and kept.lines_up else None


def _long_axes(shape: Shape, strides: Shape) -> list[tuple[int, int]]:
    return [axis for axis in zip(shape, strides, strict=True) if axis[0] != 1]
