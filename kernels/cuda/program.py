"""The part of an expression graph that one kernel computes, with its arrays numbered."""

from collections.abc import Sequence
from typing import NamedTuple

from dlbridge.kernels.cuda.index_space import VECTOR_BYTES, Buffer, Space
from dlbridge.kernels.graph import nodes as graph
from dlbridge.kernels.graph.nodes import Load, Node, Position, Reduce
from dlbridge.kernels.graph.shapes import Shape, broadcast_strides, collapsed


class Target(NamedTuple):
    """A result, and the memory that receives it."""

    node: Node
    slot: int
    strides: Shape
    alignment: int

    def strides_over(self, shape: Shape) -> Shape:
        if not isinstance(self.node, Reduce):
            return broadcast_strides(shape, self.strides, len(shape))
        strides = list(self.strides)
        if len(strides) < len(shape):
            for axis in self.node.axes:
                strides.insert(axis, 0)
        return broadcast_strides(collapsed(shape, self.node.axes), tuple(strides), len(shape))


class Program:
    """Arrays are numbered in this order: the targets, the loads, the positions."""

    def __init__(self, name: str, shape: Shape, targets: Sequence[Target], device_id: int) -> None:
        self.name, self.targets, self.device_id = name, targets, device_id
        hidden = [node.position for node, *_ in targets if isinstance(node, Reduce) and node.position]
        self.nodes = graph.walk([*hidden, *(target.node for target in targets)])
        self.loads = dict(enumerate((node for node in self.nodes if isinstance(node, Load)), len(targets)))
        self.positions = dict(
            enumerate(
                (node for node in self.nodes if isinstance(node, Position)), len(targets) + len(self.loads)
            )
        )
        self.outputs = [array for array, target in enumerate(targets) if not isinstance(target.node, Reduce)]
        rank = len(shape)
        self.space = Space(
            shape,
            [
                *(Buffer(each.strides_over(shape), each.node.dtype, each.alignment) for each in targets),
                *(Buffer(node.strides_at(rank), node.dtype, node.alignment) for node in self.loads.values()),
                *(
                    Buffer(node.strides_at(rank), node.dtype, VECTOR_BYTES)
                    for node in self.positions.values()
                ),
            ],
        )

    def footprint(self, array: int) -> int:
        """The bytes of an array, counting a broadcast element once."""
        buffer = self.space.buffers[array]
        nbytes = buffer.dtype.itemsize
        for extent, stride in zip(self.space.shape, buffer.strides, strict=True):
            nbytes *= extent if stride else 1
        return nbytes

    def full_size(self, arrays: Sequence[int]) -> list[int]:
        """Those of `arrays` that are not broadcast, and so decide the memory traffic."""
        space = self.space
        return [
            array
            for array in arrays
            if all(
                stride or extent == 1
                for extent, stride in zip(space.shape, space.buffers[array].strides, strict=True)
            )
        ]
