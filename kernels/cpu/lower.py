"""From a schedule to a plan's `host` function."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dlbridge._layout import Layout
from dlbridge.kernels.cpu.interpreter import Routine, routine_for
from dlbridge.kernels.cpu.steps import Step
from dlbridge.kernels.graph.cuts import Backend
from dlbridge.kernels.graph.nodes import LibraryCall, Load, Scalar
from dlbridge.kernels.graph.schedule import Schedule, Stage, library_arrays
from dlbridge.kernels.runtime._replay import array_inside
from dlbridge.kernels.runtime.plan import Array

# Each operation is a pass over memory here, so none is repeated.
BACKEND = Backend(holds_rows=lambda _: True, cheap=0)


def host_function(schedule: Schedule, slots: Sequence[object], has_outs: bool) -> Step | None:
    """`slots` describes what the function is called with, as an Array wherever that is an array."""
    routines = [_routine(stage, has_outs) for stage in schedule.stages]
    if not routines:
        return None
    calls = [(function, [_source(each, slots) for each in arguments]) for function, arguments in routines]
    if len(calls) == 1 and calls[0][1] == list(range(len(slots))):
        return calls[0][0]
    temporaries = schedule.temporaries

    def run(*given: Any) -> None:
        values = [*given, *[np.empty(nbytes, np.uint8) for nbytes in temporaries]] if temporaries else given
        for function, sources in calls:
            function(
                *[values[each] if type(each) is int else array_inside(values[each[0]], each[1], each[2])
                  for each in sources]
            )  # fmt: skip

    return run


def _routine(stage: Stage, has_outs: bool) -> Routine:
    node = stage.targets[0].node
    if isinstance(node, LibraryCall):
        arrays = library_arrays(stage)
        return Routine(node.routine([each.described for each in arrays], False), arrays)
    return routine_for(stage, has_outs)


def _source(node: Load | Scalar, slots: Sequence[object]) -> Any:
    """A slot's number where its value serves as it is; else that, with the layout and offset of a view."""
    if isinstance(node, Scalar):
        return node.slot
    whole = slots[node.slot] if node.slot < len(slots) else None
    if isinstance(whole, Array) and node.is_all_of(whole):
        return node.slot
    return node.slot, Layout(node.shape, node.strides, node.dtype), node.offset
