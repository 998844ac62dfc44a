"""Which nodes go through memory. Every other one is computed inside each kernel that uses it.

A reduction can stay inside the kernel that uses it, if all that is between them lies on the same rows: the
same shape, reduced over the same axes.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from dlbridge.kernels.graph.nodes import (
    Apply,
    Assemble,
    Constant,
    LibraryCall,
    Node,
    Reduce,
    Scalar,
    Window,
)
from dlbridge.kernels.graph.shapes import Shape, collapsed

# What one expression may hold. A kernel has 4 KB of parameters, and compiles slowly if it is very long.
MOST_ARRAYS, MOST_NUMBERS, MOST_ROW_REDUCTIONS = 32, 96, 6
_DEEPEST = 512
_REDUCTION_COST, _HIGHEST_COST = 1 << 10, 1 << 20

Rows = tuple[Shape, Shape]  # a shape, and the axes that run along each row


class Backend(NamedTuple):
    """What the scheduler needs to know of a device."""

    holds_rows: Callable[[Reduce], bool]  # whether a kernel can go on computing after this reduction
    cheap: int  # up to this many operations are repeated in another kernel rather than stored


class Expression(NamedTuple):
    """What it takes to compute a node from memory and numbers."""

    arrays: frozenset[Node] = frozenset()
    numbers: frozenset[Node] = frozenset()
    reductions: frozenset[Reduce] = frozenset()  # inside it, not the node itself
    cost: int = 0
    depth: int = 0
    level: int = 0  # how many kernels must run before, one after another

    @property
    def is_too_large(self) -> bool:
        return (
            len(self.arrays) > MOST_ARRAYS
            or len(self.numbers) > MOST_NUMBERS
            or len(self.reductions) > MOST_ROW_REDUCTIONS
            or self.depth > _DEEPEST
        )


def joined(parts: Iterable[Expression]) -> Expression:
    arrays, numbers, reductions, costs, depths, levels = zip(*parts, strict=True)
    return Expression(
        frozenset().union(*arrays),
        frozenset().union(*numbers),
        frozenset().union(*reductions),
        min(sum(costs) + 1, _HIGHEST_COST),
        max(depths) + 1,
        max(levels),
    )


def rows_of(node: Reduce) -> Rows:
    return node.domain, node.axes


class Cuts:
    """`nodes` are in order. Each step here takes bounded time for each node."""

    def __init__(self, nodes: Sequence[Node], results: Sequence[Node], backend: Backend) -> None:
        self._backend = backend
        self.stored: set[Node] = set()
        self.expressions: dict[Node, Expression] = {}
        for node in nodes:
            self._cut_below(node)
        if self.stored or len(results) > 1:
            self._describe(nodes)
            self._store_shared(nodes, results)
            self._describe(nodes)

    def loop_of(self, node: Node) -> tuple[Shape, Shape | None]:
        """The shape that a kernel runs over to write this node, and the axes that it reduces."""
        for reduction in [node] if isinstance(node, Reduce) else self.expressions[node].reductions:
            return rows_of(reduction)
        return node.shape, None

    def _as_argument(self, node: Node) -> Expression:
        if isinstance(node, Scalar | Constant):
            return Expression(numbers=frozenset([node]))
        memory = node.arguments[0] if isinstance(node, Window) else node
        if memory in self.stored:
            return Expression(frozenset([node]), level=self.expressions[memory].level + 1)
        if not node.arguments:
            return Expression(frozenset([node]))
        own = self.expressions[node]
        reductions = own.reductions - self.stored
        if isinstance(node, Reduce):
            return own._replace(reductions=reductions | {node}, cost=own.cost + _REDUCTION_COST)
        return own._replace(reductions=reductions)

    def _expression(self, node: Node) -> Expression:
        if isinstance(node, Assemble):
            levels = [self.expressions[piece].level for piece in node.arguments]
            return Expression(level=max(*levels, int(node.has_background)))
        return joined(map(self._as_argument, dict.fromkeys(node.arguments)))

    def _describe(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if node.arguments and not isinstance(node, Window):
                self.expressions[node] = self._expression(node)

    def _cut_below(self, node: Node) -> None:
        computed = [argument for argument in node.arguments if argument in self.expressions]
        if isinstance(node, Window | LibraryCall):
            self.stored.update(computed)
        if isinstance(node, LibraryCall | Assemble) or (isinstance(node, Reduce) and not self._stays(node)):
            self.stored.add(node)
        if not node.arguments or isinstance(node, Window):
            return
        expression = self._expression(node)
        if not _lie_on_the_same_rows(node, expression.reductions):
            self.stored |= expression.reductions
            expression = self._expression(node)
        while expression.is_too_large:
            inline = (argument for argument in computed if argument not in self.stored)
            self.stored.add(max(inline, key=lambda argument: self.expressions[argument].cost))
            expression = self._expression(node)
        self.expressions[node] = expression

    def _stays(self, node: Reduce) -> bool:
        return node.lines_up and not node.position and 0 not in node.domain and self._backend.holds_rows(node)

    def _store_shared(self, nodes: Sequence[Node], results: Sequence[Node]) -> None:
        """Store what is costly and would be computed in several kernels."""
        # For each node, the level and the loop of up to two kernels that compute it.
        kernels: dict[Node, dict[tuple[int, Shape], Shape | None]] = {}
        written = {
            *results,
            *(piece for node in nodes if isinstance(node, Assemble) for piece in node.arguments),
        }
        for node in reversed(nodes):
            if not isinstance(node, Apply | Reduce):
                continue
            shape, axes = self.loop_of(node)
            own = {(self.expressions[node].level, shape): axes}
            users = kernels.pop(node, {})
            if node in written:
                _merge(users, own)
            if len(users) > 1 and self._as_argument(node).cost > self._backend.cheap:
                self.stored.add(node)
            for argument in node.arguments:
                _merge(kernels.setdefault(argument, {}), own if node in self.stored else users)


def _merge(
    kernels: dict[tuple[int, Shape], Shape | None], more: dict[tuple[int, Shape], Shape | None]
) -> None:
    """Elementwise work joins a reduction of its shape, but two reductions over different axes stay apart."""
    for (level, shape), axes in more.items():
        known = kernels.get((level, shape))
        if known is not None and axes not in (None, known):
            kernels[-1, shape] = axes
        elif known is None and (len(kernels) < 2 or (level, shape) in kernels):
            kernels[level, shape] = axes


def _lie_on_the_same_rows(node: Node, reductions: frozenset[Reduce]) -> bool:
    found = set(map(rows_of, reductions))
    if len(found) != 1:
        return not found
    shape, axes = found.pop()
    if isinstance(node, Reduce):
        return rows_of(node) == (shape, axes) and not node.position
    return node.shape_at(len(shape)) in (shape, collapsed(shape, axes))
