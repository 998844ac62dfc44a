"""The results that an op would give, for torch.compile's tensors that have symbolic shapes and no memory."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from dlbridge._dtype import as_dtype
from dlbridge.kernels.cuda.index_space import VECTOR_BYTES
from dlbridge.kernels.frontend.definition import Definition
from dlbridge.kernels.frontend.fuse import Trace
from dlbridge.kernels.runtime._dispatch import Op
from dlbridge.kernels.runtime.plan import Array, Operand, Request


def _example(number: Any) -> Any:
    return number.node.hint if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool) else number


def _described(operand: Any) -> Operand:
    if not isinstance(operand, torch.Tensor):
        return None if operand is None else type(_example(operand))
    shape, strides = (tuple(map(_example, numbers)) for numbers in (operand.shape, operand.stride()))
    return Array(shape, strides, as_dtype(operand.dtype), VECTOR_BYTES)


def fake_results(op: Op, operands: Sequence[Any], parameters: Mapping[str, Any]) -> Any:
    """Plan for the example's sizes. Ops only pick extents among their operands', so each maps back."""
    tensors = [operand for operand in operands if isinstance(operand, torch.Tensor)]
    described = tuple(map(_described, operands))
    extents: dict[int, list[Any]] = {0: [0], 1: [1]}
    for extent in (extent for tensor in tensors for extent in tensor.shape):
        extents.setdefault(_example(extent), []).append(extent)

    def symbolic(extent: int) -> Any:
        first, *others = extents[extent]
        for other in others:
            torch._check(other == first)  # the example could not tell these apart
        return first

    def fake(result: Any) -> torch.Tensor:
        order = sorted(range(len(result.shape)), key=lambda axis: -result.strides[axis])
        shape, dtype = list(map(symbolic, result.shape)), getattr(torch, result.dtype.name)
        return torch.empty_permuted(shape, order, dtype=dtype, device=tensors[0].device)

    if isinstance(op.definition, Definition):
        # The layout is the same on both devices, and planning for the CPU compiles nothing.
        on_cpu = {name: None if name == "device" else value for name, value in parameters.items()}
        results = op.definition.plan(Request(described, on_cpu, None, None)).results
        return fake(results[0] if results else described[0])  # astype(copy=False) gives its operand
    trace = Trace(op.definition, described, parameters)
    if trace.read_extents:  # so other sizes may give other results
        for example, symbols in extents.items():
            for symbol in symbols:
                torch._check(symbol == example)
    return tuple(map(fake, trace.results)) if trace.returns_tuple else fake(trace.results[0])
