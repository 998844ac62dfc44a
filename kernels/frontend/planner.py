"""From an expression graph to a plan, on either device."""

from collections.abc import Iterable, Sequence

from dlbridge._layout import Layout
from dlbridge.kernels.cpu.interpreter import host_function
from dlbridge.kernels.cuda.index_space import VECTOR_BYTES
from dlbridge.kernels.cuda.map import map_launch
from dlbridge.kernels.cuda.program import Program, Target
from dlbridge.kernels.cuda.reduce import MOST_REDUCTIONS, reduce_launches
from dlbridge.kernels.graph import nodes as graph
from dlbridge.kernels.graph.nodes import Node, Reduce, Scalar
from dlbridge.kernels.graph.shapes import Shape
from dlbridge.kernels.runtime.plan import Launch, Plan, Request, Slot, result_layout


def result_alignment(request: Request) -> int:
    return request.out.alignment if request.out else VECTOR_BYTES


def plan_graph(name: str, results: Sequence[Node], request: Request, returns_tuple: bool = False) -> Plan:
    """`results` are distinct Apply or Reduce nodes, and nothing is computed from a Reduce."""
    layouts = [result_layout(request.out, node.shape, node.strides, node.dtype) for node in results]
    launches: list[Launch] = []
    workspace_bytes = 0
    host = None
    if request.device_id is None:
        host = host_function(results, [layout.strides for layout in layouts], len(request.operands))
    else:
        workspace = Slot(len(request.operands) + len(results))
        for shape, axes, targets in _kernels(_targets(results, layouts, request)):
            program = Program(name, shape, targets, request.device_id)
            if axes is None:
                launches.append(map_launch(program))
            else:
                passes, nbytes = reduce_launches(program, axes, workspace)
                launches += passes
                workspace_bytes = max(workspace_bytes, nbytes)
    return Plan(
        results=layouts,
        returns_tuple=returns_tuple,
        scalar_dtypes={node.slot: node.dtype for node in graph.walk(results) if isinstance(node, Scalar)},
        in_place=not any(isinstance(node, Reduce) for node in results),
        launches=launches,
        workspace_bytes=workspace_bytes,
        host=host,
    )


def _targets(results: Sequence[Node], layouts: Sequence[Layout], request: Request) -> list[Target]:
    return [
        Target(node, slot, layout.strides, result_alignment(request))
        for slot, (node, layout) in enumerate(zip(results, layouts, strict=True), len(request.operands))
        if 0 not in node.shape
    ]


def _kernels(targets: Sequence[Target]) -> Iterable[tuple[Shape, Shape | None, list[Target]]]:
    """Results share a kernel if they run over one shape and reduce the same axes, or none."""
    elementwise: dict[Shape, list[Target]] = {}
    reductions: dict[tuple[Shape, Shape], list[Target]] = {}
    for target in targets:
        if isinstance(target.node, Reduce):
            reductions.setdefault((target.node.domain, target.node.axes), []).append(target)
        else:
            elementwise.setdefault(target.node.shape, []).append(target)
    for (shape, axes), group in reductions.items():
        for start in range(0, len(group), MOST_REDUCTIONS):
            yield shape, axes, group[start : start + MOST_REDUCTIONS] + elementwise.pop(shape, [])
    for shape, group in elementwise.items():
        yield shape, None, group
