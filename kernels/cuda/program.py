"""One stage as a kernel sees it, with its arrays numbered."""

from collections.abc import Sequence

from dlbridge.kernels.cuda.index_space import Buffer, Space
from dlbridge.kernels.graph.nodes import Load, Position, Reduce, walk
from dlbridge.kernels.graph.schedule import Kind, Stage, Target
from dlbridge.kernels.graph.shapes import Shape, broadcast_strides, collapsed
from dlbridge.kernels.runtime.plan import VECTOR_BYTES


def _strides_over(target: Target, shape: Shape) -> Shape:
    node, memory = target
    if not isinstance(node, Reduce) or node.lines_up:
        return memory.strides_at(len(shape))
    strides = list(memory.strides)
    for axis in node.axes:
        strides.insert(axis, 0)
    return broadcast_strides(collapsed(shape, node.axes), tuple(strides), len(shape))


class Program:
    """Arrays are numbered in this order: the targets, the loads, the positions."""

    def __init__(self, name: str, stage: Stage, device_id: int) -> None:
        self.name, self.targets, self.axes, self.device_id = name, stage.targets, stage.axes, device_id
        targets, rank = stage.targets, len(stage.shape)
        hidden = [node.position for node, _ in targets if isinstance(node, Reduce) and node.position]
        self.nodes = walk([*hidden, *(target.node for target in targets)])
        self.loads = dict(enumerate((node for node in self.nodes if isinstance(node, Load)), len(targets)))
        self.positions = dict(
            enumerate(
                (node for node in self.nodes if isinstance(node, Position)), len(targets) + len(self.loads)
            )
        )
        # The row kernel's reductions. Their values are known inside it, and are written like any others.
        self.totals = [node for node in self.nodes if isinstance(node, Reduce) and stage.kind is Kind.ROWS]
        self.outputs = [
            array for array, (node, _) in enumerate(targets) if self.totals or not isinstance(node, Reduce)
        ]
        self.space = Space(
            stage.shape,
            [
                *(
                    Buffer(_strides_over(each, stage.shape), each.node.dtype, each.memory.alignment)
                    for each in targets
                ),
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
