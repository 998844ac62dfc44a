"""Tidies a graph before it is scheduled: equal nodes become one, and copies that change nothing go."""

from collections.abc import Sequence
from dataclasses import replace

from dlbridge.kernels.graph.casting import COPY, cast
from dlbridge.kernels.graph.nodes import Apply, Assemble, Constant, Load, Node, Reduce, Window, walk
from dlbridge.kernels.graph.promotion import FLOAT32, HALVES


def as_result(node: Node) -> Node:
    """A node that can be written to memory of its own, which a view cannot."""
    return cast(node, node.dtype) if isinstance(node, Load | Window) else node


def is_copy(node: Node) -> bool:
    return isinstance(node, Apply) and node.function is COPY and node.arguments[0].dtype is node.dtype


def simplified(results: Sequence[Node]) -> list[Node]:
    """The results stay distinct from each other, and so do the pieces of an Assemble."""
    canonical: dict[Node, Node] = {}
    by_contents: dict[tuple[object, ...], Node] = {}
    for node in walk(results):
        arguments = tuple(canonical[argument] for argument in node.arguments)
        if isinstance(node, Apply):  # it broadcasts and orders its arguments by itself
            arguments = tuple(each.arguments[0] if is_copy(each) else each for each in arguments)
        elif isinstance(node, Assemble):
            arguments = tuple(map(replace, arguments))
        renewed = node if arguments == node.arguments else replace(node, arguments=arguments)
        if _rounds_a_total(renewed):
            renewed = replace(arguments[0], dtype=node.dtype)
        canonical[node] = by_contents.setdefault(_contents(renewed), renewed)
    distinct: dict[Node, None] = {}
    for result in map(canonical.__getitem__, results):
        if result in distinct:
            result = replace(result) if isinstance(result, Apply | Reduce) else cast(result, result.dtype)
        distinct[result] = None
    return list(distinct)


def _rounds_a_total(node: Node) -> bool:
    """A reduction can round its own result to a half type, which saves the kernel after it."""
    if not (isinstance(node, Apply) and node.function is COPY and node.dtype in HALVES):
        return False
    (total,) = node.arguments
    same_layout = (total.shape, total.strides) == (node.shape, node.strides)
    return isinstance(total, Reduce) and total.dtype is total.loop is FLOAT32 and same_layout


def _contents(node: Node) -> tuple[object, ...]:
    if isinstance(node, Constant):
        return Constant, node.dtype, node.value.tobytes()
    return type(node), *vars(node).values()
