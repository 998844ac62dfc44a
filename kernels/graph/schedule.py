"""Cuts a graph into stages, each of which is one kernel, and gives what passes between them a place."""

import enum
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from dlbridge.kernels.graph.casting import cast
from dlbridge.kernels.graph.cuts import (
    MOST_ARRAYS,
    MOST_NUMBERS,
    MOST_ROW_REDUCTIONS,
    Backend,
    Cuts,
    Expression,
    joined,
)
from dlbridge.kernels.graph.nodes import (
    Apply,
    Assemble,
    LibraryCall,
    Load,
    Node,
    Reduce,
    Transform,
    Window,
    load,
    walk,
)
from dlbridge.kernels.graph.shapes import Shape
from dlbridge.kernels.graph.simplify import is_copy, simplified
from dlbridge.kernels.graph.views import place
from dlbridge.kernels.runtime.plan import VECTOR_BYTES, Array

MOST_REDUCTIONS = 8  # whose states fit in one block's shared memory
_MOST_STAGE_ARRAYS = 2 * MOST_ARRAYS  # read and written
_OPEN_GROUPS = 8  # how far back a node looks for a kernel to join


class Kind(enum.IntEnum):
    """In the order in which they form, as the later ones can join the earlier."""

    LIBRARY = 0
    ROWS = 1  # reductions with elementwise work before and after them
    REDUCE = 2  # reductions that come last, and elementwise results of the shape that they reduce
    MAP = 3


class Target(NamedTuple):
    """A node, and the memory that receives it."""

    node: Node
    memory: Load


class Stage(NamedTuple):
    """Below its targets are only Apply and Reduce nodes, and leaves. A library call has only Loads."""

    kind: Kind
    shape: Shape
    axes: Shape
    targets: list[Target]


class Schedule(NamedTuple):
    stages: list[Stage]
    temporaries: list[int]  # the bytes of each slot after the results


@dataclass
class _Write:
    """A node that a stage writes: all of `whole`, or one piece of it."""

    node: Node
    whole: Node
    transform: Transform | None
    level: int
    is_read_later: bool


@dataclass
class _Group:
    """The writes of one stage."""

    kind: Kind
    shape: Shape
    axes: Shape | None
    level: int
    expression: Expression = field(default_factory=Expression)
    writes: list[_Write] = field(default_factory=list)

    def take(self, write: _Write, axes: Shape | None, expression: Expression) -> bool:
        """Add a write that runs over this group's shape, if it fits in the same kernel."""
        if isinstance(write.node, Reduce):
            expression = expression._replace(reductions=expression.reductions | {write.node})
        both = joined([self.expression, expression])
        fits = (
            self.kind is not Kind.LIBRARY
            and axes in (None, self.axes)
            and len(both.arrays) + len(self.writes) < _MOST_STAGE_ARRAYS
            and len(both.numbers) <= MOST_NUMBERS
            and len(both.reductions) <= (MOST_ROW_REDUCTIONS if self.kind is Kind.ROWS else MOST_REDUCTIONS)
            and not (self.kind is Kind.ROWS and getattr(write.node, "position", None))
        )
        if fits or not self.writes:
            self.expression = both
            self.writes.append(write)
            return True
        return False


def schedule(results: Sequence[Node], outs: Sequence[Array], first_slot: int, backend: Backend) -> Schedule:
    """`results` are as `as_result` gives them. Without `outs`, each is written with its own strides."""
    if len(results) == 1 and (stage := _lone_stage(results[0], outs, first_slot)):
        return Schedule([stage] if 0 not in results[0].shape else [], [])
    results = simplified(results)
    nodes = walk(results)
    if outs:  # a view counts on the strides of its node, which `out` need not have
        viewed = {node.arguments[0] for node in nodes if isinstance(node, Window)}
        results = [cast(result, result.dtype) if result in viewed else result for result in results]
        nodes = walk(results)
    memory = _result_memory(results, outs, first_slot)
    cuts = Cuts(nodes, results, backend)
    groups = _groups([node for node in nodes if node in memory or node in cuts.stored], cuts)
    temporaries = _place_temporaries(groups, memory, first_slot + len(results))
    return Schedule(list(_stages(groups, nodes, cuts, memory)), temporaries)


def _lone_stage(node: Node, outs: Sequence[Array], slot: int) -> Stage | None:
    """Most ops on their own are one node over leaves. Programs whose shapes vary plan them all the time."""
    if not isinstance(node, Apply | Reduce) or any(argument.arguments for argument in node.arguments):
        return None
    memory = load(slot, outs[0] if outs else Array(node.shape, node.strides, node.dtype, VECTOR_BYTES))
    if isinstance(node, Reduce):
        return Stage(Kind.REDUCE, node.domain, node.axes, [Target(node, memory)])
    return Stage(Kind.MAP, node.shape, (), [Target(node, memory)])


def _result_memory(results: Sequence[Node], outs: Sequence[Array], first_slot: int) -> dict[Node, Load]:
    if outs:
        return {
            result: load(slot, out)
            for slot, (result, out) in enumerate(zip(results, outs, strict=True), first_slot)
        }
    memory: dict[Node, Load] = {}
    taken = set(results)
    for slot, result in enumerate(results, first_slot):
        node = _rearranged(result)
        if node is None or node in taken:
            node = result
        taken.add(node)
        memory[node] = Load(node.shape, node.strides, node.dtype, (), slot, VECTOR_BYTES)
    return memory


def _rearranged(result: Node) -> Node | None:
    """The node whose memory, as it is, a result only shows with another shape."""
    if not is_copy(result) or not isinstance(window := result.arguments[0], Window):
        return None
    (base,), rank = window.arguments, len(result.shape)
    covers = window.offset == 0 and math.prod(window.shape) == math.prod(base.shape) > 0
    same = window.shape == result.shape and window.strides_at(rank) == result.strides_at(rank)
    return base if covers and same else None


def _writes(written: Sequence[Node], cuts: Cuts) -> Iterator[_Write]:
    for node in written:
        if isinstance(node, Assemble):
            for number, (piece, transform) in enumerate(zip(node.arguments, node.transforms, strict=True)):
                level = max(cuts.expressions[piece].level, node.has_background and number > 0)
                yield _Write(piece, node, transform, level, True)
        else:
            yield _Write(node, node, None, cuts.expressions[node].level, node in cuts.stored)


def _groups(written: Sequence[Node], cuts: Cuts) -> list[_Group]:
    def kind_of(write: _Write) -> Kind:
        if isinstance(write.node, LibraryCall):
            return Kind.LIBRARY
        if cuts.expressions[write.node].reductions:
            return Kind.ROWS
        return Kind.REDUCE if isinstance(write.node, Reduce) else Kind.MAP

    groups: dict[tuple[Shape, int], list[_Group]] = defaultdict(list)
    last_level: dict[Shape, int] = {}
    writes = (write for write in _writes(written, cuts) if 0 not in write.node.shape)
    for write in sorted(writes, key=lambda write: (kind_of(write), -write.level)):
        kind, (shape, axes) = kind_of(write), cuts.loop_of(write.node)
        expression = cuts.expressions[write.node]
        candidates = [] if kind is Kind.LIBRARY else groups[shape, write.level][-_OPEN_GROUPS:]
        if kind is Kind.MAP and not write.is_read_later and last_level.get(shape, 0) > write.level:
            candidates += groups[shape, last_level[shape]][-_OPEN_GROUPS:]
        if not any(group.take(write, axes, expression) for group in candidates):
            group = _Group(kind, shape, axes, write.level)
            group.take(write, axes, expression)
            groups[shape, write.level].append(group)
            last_level[shape] = max(last_level.get(shape, 0), write.level)
    return sorted((group for each in groups.values() for group in each), key=lambda group: group.level)


def _place_temporaries(groups: Sequence[_Group], memory: dict[Node, Load], first_slot: int) -> list[int]:
    """Give each stored node that is not a result a slot, which is used again once it has been read."""
    last_use: dict[Node, _Group] = {}
    for group in groups:
        for node in (*(write.whole for write in group.writes), *group.expression.arrays):
            last_use[node.arguments[0] if isinstance(node, Window) else node] = group
    ending: dict[int, list[Node]] = defaultdict(list)
    for node, group in last_use.items():
        ending[id(group)].append(node)

    sizes: list[int] = []
    free: list[int] = []
    for group in groups:
        for node in (write.whole for write in group.writes if write.whole not in memory):
            nbytes = math.prod(node.shape) * node.dtype.itemsize
            fitting = [block for block in free[-_MOST_STAGE_ARRAYS:] if sizes[block] >= nbytes]
            block = min(fitting, key=sizes.__getitem__, default=len(sizes))
            free.remove(block) if fitting else sizes.append(nbytes)
            memory[node] = Load(node.shape, node.strides, node.dtype, (), first_slot + block, VECTOR_BYTES)
        free += [
            memory[node].slot - first_slot
            for node in ending[id(group)]
            if node in memory and memory[node].slot >= first_slot
        ]
    # An empty node is never written, and a reduction over it reads nothing, but it must lie somewhere.
    for node in last_use:
        if node.arguments and node not in memory:
            sizes = sizes or [0]
            memory[node] = Load(node.shape, node.strides, node.dtype, (), first_slot, VECTOR_BYTES)
    return sizes


def _stages(
    groups: Sequence[_Group], nodes: Sequence[Node], cuts: Cuts, memory: dict[Node, Load]
) -> Iterator[Stage]:
    computed: dict[Node, Node] = {}  # each node, with Loads in place of what is stored

    def read(node: Node) -> Node:
        return memory.get(node, node) if node in cuts.stored else computed[node]

    for node in nodes:
        if isinstance(node, Window) and node.arguments[0] in memory:
            base = memory[node.arguments[0]]
            computed[node] = replace(base.moved(node.offset), shape=node.shape, strides=node.strides)
        else:
            arguments = tuple(map(read, node.arguments))
            computed[node] = node if arguments == node.arguments else replace(node, arguments=arguments)

    for group in groups:
        targets = []
        for write in group.writes:
            whole = part = memory[write.whole]
            if write.transform:
                shape, strides, offset = place(whole.shape, whole.strides, write.transform)
                part = replace(whole.moved(offset), shape=shape, strides=strides)
            targets.append(Target(computed[write.node], part))
        yield Stage(group.kind, group.shape, group.axes or (), targets)


def library_arrays(stage: Stage) -> list[Load]:
    """A library call's arguments, and then its result."""
    ((node, memory),) = stage.targets
    return [each for each in (*node.arguments, memory) if isinstance(each, Load)]


def in_place_operands(stages: Sequence[Stage], operands: Sequence[object], results: range) -> set[int]:
    """The operands that are last read before a result is written, or element by element with it."""
    safe = set(range(len(operands)))
    has_written = False
    for stage in stages:
        written = [target for target in stage.targets if target.memory.slot in results]
        if not (written or has_written):
            continue
        in_step = (
            not has_written
            and stage.kind in (Kind.MAP, Kind.ROWS)
            and all(target.node.shape == stage.shape and not target.memory.offset for target in written)
        )
        for node in walk(target.node for target in stage.targets):
            if isinstance(node, Load) and node.slot in safe:
                operand = operands[node.slot]
                is_whole = isinstance(operand, Array) and node.is_all_of(operand)
                if not (in_step and is_whole and node.shape == stage.shape):
                    safe.remove(node.slot)
        has_written = True
    return safe
