"""What an op would give, for torch.compile's tensors that have symbolic shapes and no memory."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from dlbridge._dtype import as_dtype
from dlbridge.kernels.frontend.autodiff import Derivative
from dlbridge.kernels.frontend.definition import Definition
from dlbridge.kernels.frontend.planner import graph_op, returns_its_operand
from dlbridge.kernels.frontend.recording import Graph, Sizes, record_op
from dlbridge.kernels.graph.simplify import as_result
from dlbridge.kernels.runtime._dispatch import Op
from dlbridge.kernels.runtime.plan import VECTOR_BYTES, Array, Operand, Request

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Outline(NamedTuple):
    """All that a compiled graph is built on. The last three are as in `Derivative`."""

    outputs: tuple[Array, ...]
    result_count: int  # 0 if the result is the operand itself
    returns_tuple: bool
    differentiable: tuple[bool, ...] = ()
    saved_arrays: tuple[int, ...] = ()
    reach: tuple[int, ...] = ()


class SymbolicSizes(Sizes):
    """The op is recorded for the example's extents, each of which stands for the symbols that have it."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._symbols: dict[int, list[Any]] = {0: [0], 1: [1]}
        for extent in (extent for tensor in tensors for extent in tensor.shape):
            self._symbols.setdefault(self.example(extent), []).append(extent)

    def extent(self, example: int) -> Any:
        first, *others = self._symbols.get(example, [example])
        for other in others:
            torch._check(other == first)  # the example could not tell these apart
        return first

    def example(self, value: Any) -> Any:
        return value.node.hint if type(value) in _SYMBOLIC else value

    def fix(self) -> None:
        for example, symbols in self._symbols.items():
            for symbol in symbols:
                torch._check(symbol == example)
        self._symbols = {}

    def request(
        self, operands: Sequence[Any], parameters: Mapping[str, Any], needed: Sequence[bool]
    ) -> Request:
        device = next(operand.device for operand in operands if isinstance(operand, torch.Tensor))
        device_id = device.index if device.type == "cuda" else None
        flags = {
            slot: bool(each) for slot, each in enumerate(operands) if type(each) in (bool, torch.SymBool)
        }
        described = tuple(map(self._described, operands))
        is_recording = torch.is_grad_enabled if any(needed) else None
        return Request(described, parameters, (), device_id, tuple(needed), is_recording, flags)

    def _described(self, operand: Any) -> Operand:
        if not isinstance(operand, torch.Tensor):
            return None if operand is None else type(self.example(operand))
        shape, strides = (tuple(map(self.example, numbers)) for numbers in (operand.shape, operand.stride()))
        return Array(shape, strides, as_dtype(operand.dtype), VECTOR_BYTES)

    def fake(self, array: Array, device: torch.device) -> torch.Tensor:
        order = sorted(range(len(array.shape)), key=lambda axis: -array.strides[axis])
        shape, dtype = list(map(self.extent, array.shape)), getattr(torch, array.dtype.name)
        return torch.empty_permuted(shape, order, dtype=dtype, device=device)


def outline_of(op: Op, request: Request, sizes: Sizes | None = None) -> tuple[Outline, Graph]:
    """This compiles nothing."""
    if isinstance(op.definition, Definition):
        graph = record_op(op.definition, request, sizes)
    else:
        with torch.enable_grad():  # as in the call that is recorded
            graph = op.definition.record(request, sizes)
    count = 0 if returns_its_operand(graph) else len(graph.results)
    derivative = Derivative(graph, request, graph_op) if count and any(request.needs_gradient) else None
    nodes = [as_result(each.node) for each in (derivative.outputs if derivative else graph.results[:count])]
    outputs = tuple(Array(node.shape, node.strides, node.dtype, VECTOR_BYTES) for node in nodes)
    if derivative is None:
        return Outline(outputs, count, graph.returns_tuple), graph
    return Outline(
        outputs,
        count,
        graph.returns_tuple,
        derivative.differentiable,
        derivative.saved_arrays,
        derivative.reach,
    ), graph
