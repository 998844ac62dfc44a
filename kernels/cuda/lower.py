"""From a schedule to a plan's launches."""

import itertools

from dlbridge._layout import Layout
from dlbridge.kernels.cuda.index_space import ceil_div
from dlbridge.kernels.cuda.map import map_launch
from dlbridge.kernels.cuda.program import Program
from dlbridge.kernels.cuda.reduce import reduce_launches
from dlbridge.kernels.cuda.rows import holds_rows, rows_launch
from dlbridge.kernels.graph.cuts import Backend
from dlbridge.kernels.graph.nodes import LibraryCall
from dlbridge.kernels.graph.schedule import Kind, Schedule, library_arrays
from dlbridge.kernels.runtime.plan import Delegation, Launch, Slot

# This much arithmetic costs less than writing a value to memory and reading it again.
BACKEND = Backend(holds_rows, cheap=64)
_ALIGNMENT = 256


def launches(
    name: str, schedule: Schedule, workspace: int, device_id: int
) -> tuple[list[Launch | Delegation], int]:
    """What to run, and the bytes of the slot `workspace`: the temporaries, then partial reductions."""
    padded = (ceil_div(nbytes, _ALIGNMENT) * _ALIGNMENT for nbytes in schedule.temporaries)
    starts = list(itertools.accumulate(padded, initial=0))
    partials, partial_bytes = Slot(workspace + len(schedule.temporaries)), 0

    def placed(slot: Slot) -> Slot:
        return (
            slot
            if slot.number < workspace
            else Slot(workspace, starts[slot.number - workspace] + slot.offset)
        )

    steps: list[Launch | Delegation] = []
    for stage in schedule.stages:
        node = stage.targets[0].node
        if isinstance(node, LibraryCall):
            arrays = library_arrays(stage)
            views = [(placed(each.address), Layout(each.shape, each.strides, each.dtype)) for each in arrays]
            steps.append(Delegation(node.routine([each.described for each in arrays], True), views))
            continue
        program = Program(name, stage, device_id)
        if stage.kind is Kind.REDUCE:
            passes, nbytes = reduce_launches(program, stage.axes, partials)
            partial_bytes = max(partial_bytes, nbytes)
        else:
            passes = [map_launch(program) if stage.kind is Kind.MAP else rows_launch(program, stage.axes)]
        for launch in passes:
            arguments = [placed(each) if isinstance(each, Slot) else each for each in launch.arguments]
            steps.append(launch._replace(arguments=arguments))
    return steps, max(starts[-1] + partial_bytes, len(schedule.temporaries))
